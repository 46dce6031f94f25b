"""The files that go into a bug report. They name no folder of the user's."""

from __future__ import annotations

import io
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from vargen.acceleration import Method
from vargen.benchmark.sheet import comparison_sheet
from vargen.doctor.check import NO_REFERENCE, Check
from vargen.runtime.outputs import Generated
from vargen.utils.files import cache_folder, user_path, write_bytes

REPORT, SHEET = "report.md", "sheet.png"
_FOLDERS = re.compile(r"""(?<![\w.:/%-])(?:[A-Za-z]:|~|\.{1,2})?[\\/](?:[^\s\\/'"]+[\\/])+""")


def without_paths(text: str, given: Iterable[str] = ()) -> str:
    """Leave only the last part of each path. `given` are the user's own, which may hold spaces."""
    typed = [path for one in given if user_path(one).exists() for path in (one, user_path(one))]
    known = [Path.home(), Path.cwd(), cache_folder(), Path(sys.prefix)]
    known += [path for one in typed for path in (Path(one).parent, Path(one).resolve().parent)]
    for folder in sorted({str(path) for path in known if path.name}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/\\]){re.escape(folder)}(?![\w-])", "/.../...", text)
    return _FOLDERS.sub(".../", text)


def summary(checks: Sequence[Check]) -> str:
    """How many checks ended each way."""
    counts = Counter(check.status for check in checks)
    text = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    unchecked = any(check.detail.startswith(NO_REFERENCE) for check in checks)
    return f"{text}. {NO_REFERENCE}" if unchecked else text


def _plain(text: str) -> str:
    """Text that stays text in a cell of Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))


def write_report(
    folder: Path, title: str, checks: Sequence[Check], drawn: Sequence[tuple[Method, Generated]]
) -> None:
    """Write the report, and the contact sheet if anything was drawn."""
    lines = [f"# vargen doctor: {_plain(title)}", "", f"{summary(checks)}.", ""]
    lines += ["| Check | Status | Detail |", "|---|---|---|"]
    for check in checks:
        status = "**failed**" if check.status == "failed" else check.status
        lines.append(f"| {_plain(check.check)} | {status} | {_plain(check.detail)} |")
    folder.mkdir(parents=True, exist_ok=True)
    if drawn:
        encoded = io.BytesIO()
        comparison_sheet(title, drawn).save(encoded, "PNG")
        write_bytes(folder / SHEET, encoded.getvalue())
        lines += ["", f"![The same seed under each method]({SHEET})"]
    write_bytes(folder / REPORT, "\n".join((*lines, "")).encode())
