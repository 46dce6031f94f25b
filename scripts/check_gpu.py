"""Tests and times vargen on an NVIDIA card, and leaves one report. Start it with check_gpu.sh.

The parts run in waves. Those of a wave load, compile and test side by side. Then each that is timed
has the machine to itself, while the others wait. This file imports no library, so that it can
report those that are missing.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from vargen.utils.files import cache_folder, write_bytes

Record = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
REPORT = "report.md"
CORES = os.cpu_count() or 1
TOOLS = ("triton", "pytest", "pytest-xdist", "hypothesis")
# In seconds, for a run of nine minutes. The whole leaves time to stop the last part.
WHOLE, SIDE_BY_SIDE, ALONE, COMPILED_ALONE, TO_STOP = 525, 240, 45, 100, 6
OUTPUT_LINES = 300
STAND_IN_METHODS = ("exact:window=16", "exact:draft=stand-in-drafter", "sjd", "mc-sjd")
# A rehearsal runs the same commands, with these words replaced.
ON_THE_CPU = {
    "cuda": "cpu",
    "triton": "c",
    "bf16": "int8",
    "--model llamagen-xl-t2i-512 --random-weights": "--model mini-photo",
    "--model janus-pro-1b --random-weights": "--model mini",
    "--model janus-pro-7b --random-weights": "--model mini",
    "--backend torch --precision int8": "--backend torch --precision fp32",
    "--stand-in xl": "--stand-in l --rounds 1",
    "--stand-in 1b": "--stand-in l --rounds 1",
}


@dataclass
class Part:
    """One command, and what became of it.

    Attributes:
        command: What follows `python -m`.
        alone: The seconds for which it may have the machine to itself; 0 if nothing is timed.
    """

    name: str
    command: str
    alone: float = 0
    status: str = "not run"
    note: str = ""
    records: list[Record] = field(default_factory=list)
    output: list[str] = field(default_factory=list)

    def start(self, scratch: Path, environment: dict[str, str]) -> None:
        command = [sys.executable, "-m", *shlex.split(self.command)]
        if self.name.startswith("doctor"):
            command += ["--output", str(scratch / self.name)]
        self._log = scratch / f"{self.name}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*command, *["--json", "--wait"] * bool(self.alone)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=environment,
                start_new_session=True,  # so that its workers can be stopped with it
            )
        self.status = "running"

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def is_idle(self) -> bool:
        """Whether it has ended, or waits to be timed."""
        return self.has_ended() or b'"kind": "ready"' in self._log.read_bytes()

    def go(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def interrupt(self) -> None:
        """On Ctrl-C pytest still prints the failures so far, and the others where they were."""
        if not self.has_ended():
            self.status = "stopped unfinished"
        self._signal(signal.SIGINT)

    def finish(self) -> None:
        """End it, and read what it wrote."""
        self._signal(signal.SIGKILL)
        code = self._process.wait()
        text = self._log.read_text(errors="replace")
        for line in filter(str.strip, text.splitlines()):
            try:
                self.records.append({"kind": None, **json.loads(line)})
            except (ValueError, TypeError):
                self.output.append(line)
        counts = [line for line in self.output if re.search(r"\d+ (passed|failed|skipped)", line)]
        tally = re.findall(r"\d+ (?:passed|failed|skipped|errors?)", "".join(counts[-1:]))
        missing = dict.fromkeys(re.findall(r"No module named '?(\w+)", text))
        notes = [", ".join(tally)] if tally else self.output[-1:] * bool(code)
        notes = [f"needs the package {name}" for name in missing] + notes
        warnings = [line for line in self.output if line.startswith("Warning:")]
        self.note = "; ".join(notes + warnings)
        if self.status == "running":
            only_skips = tally and all(count.endswith("skipped") for count in tally)
            self.status = "failed" if code else "skipped" if only_skips else "passed"

    def _signal(self, number: int) -> None:
        if not self.has_ended():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def plan() -> list[list[Part]]:
    """The waves, sized for 80 GB on the card. What matters most is timed first."""
    xl, small, large = (
        f"--model {alias} --random-weights"
        for alias in ("llamagen-xl-t2i-512", "janus-pro-1b", "janus-pro-7b")
    )
    methods = " ".join(f"--method {method}" for method in STAND_IN_METHODS)
    windows = "--no-peer --window 16 --window 32"

    def speed(name: str, options: str, backend: str = "triton", precision: str = "bf16") -> Part:
        where = f"--device cuda --backend {backend} --precision {precision}"
        limit = COMPILED_ALONE if "--compile" in options else ALONE
        return Part(name, f"vargen speed {options} {where}", limit)

    # Only these files are collected, as the others import packages that a card's machine may lack.
    tests = " ".join(
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"mark\.cuda|triton_kit", path.read_text(encoding="utf-8"))
    )
    pytest = "pytest -m cuda -q --tb=short --continue-on-collection-errors -p no:cacheprovider"
    if version("pytest-xdist") and CORES >= 4:
        pytest += f" -n {min(8, CORES // 2)}"
    first = [
        Part("tests", f"{pytest} {tests}"),
        Part("doctor", "vargen doctor --device cuda"),
        Part("doctor-xl", f"vargen doctor {xl} --device cuda --precision bf16"),
        Part("doctor-1b", f"vargen doctor {small} --device cuda --precision bf16"),
        speed("xl-triton", f"{xl} {windows} --batch 32"),
        speed("xl-torch", f"{xl} {windows} --batch 1", "torch"),
        speed("1b-triton", f"{small} {windows} --batch 8"),
        speed("1b-torch", f"{small} {windows} --batch 8", "torch"),
        speed("stand-in-xl", f"--stand-in xl {methods}"),
        speed("stand-in-1b", f"--stand-in 1b {methods}"),
        speed("xl-compiled", f"{xl} --no-peer --window 1 --batch 32 --compile", "torch"),
    ]
    second = [
        speed(f"7b-{precision}", f"{large} --no-peer --window 1 --batch 1", "triton", precision)
        for precision in ("bf16", "int8", "int4")
    ]
    return [first, second]


def run_wave(wave: Sequence[Part], scratch: Path, scale: float, end: float, save: Callable) -> None:
    """Run until `end` at the latest. `scale` stretches the limits; `save` follows each part."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "VARGEN_CACHE": str(scratch),  # a doctor that shares the card must leave no verdict
        "OMP_NUM_THREADS": str(min(CORES, max(2, CORES // len(wave)))),
        "OMP_WAIT_POLICY": "PASSIVE",
    }

    def wait(parts: Iterable[Part], until: Callable[[Part], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not all(map(until, parts)) and time.monotonic() < deadline:
            time.sleep(0.1)

    def close(parts: Sequence[Part]) -> None:
        for part in parts:
            part.interrupt()
        wait(parts, Part.has_ended, TO_STOP)
        for part in parts:
            part.finish()
            print(f"{part.name}: {part.status}. {part.note}", file=sys.stderr, flush=True)
        save()

    def running() -> list[Part]:
        return [part for part in wave if part.status == "running"]

    try:
        for part in wave:
            part.start(scratch, environment)
        # If one part hangs, the others still need time to be measured.
        wait(wave, Part.is_idle, min(scale * SIDE_BY_SIDE, 0.75 * (end - time.monotonic())))
        close([part for part in wave if part.has_ended() or not part.is_idle()])
        for part in running():
            if (left := end - time.monotonic()) > 0:
                part.go()
                wait([part], Part.has_ended, min(scale * part.alone, left))
                close([part])
    finally:
        close(running())


def version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def describe_machine() -> list[str]:
    """Lines on the card, the software and the commit."""

    def ask(*command: str) -> str:
        with suppress(OSError, subprocess.SubprocessError):
            options: Record = {"cwd": ROOT, "stderr": subprocess.DEVNULL, "timeout": 10}
            return "; ".join(subprocess.check_output(command, text=True, **options).splitlines())
        return "not found"

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [re.split(r"[^\w-]", line)[0] for line in project["dependencies"]]
    versions = {name: version(name) for name in sorted({*needed, *TOOLS})}
    card = ask(
        "nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
    )
    return [
        f"- Card and driver: {card}",
        f"- Commit: {ask('git', 'describe', '--always', '--dirty')}",
        f"- Python {platform.python_version()} on {CORES} cores, with "
        + ", ".join(f"{name} {found}" for name, found in versions.items() if found),
        f"- Missing packages: {', '.join(x for x in versions if not versions[x]) or 'none'}",
    ]


def table(header: str, rows: Iterable[Iterable[object]]) -> list[str]:
    """Markdown. The `header` has commas between its titles."""
    titles = header.split(", ")
    lines = [titles, ["---"] * len(titles), *rows]
    cells = ([re.sub(r"([\\|<*`])", r"\\\1", str(cell)) for cell in line] for line in lines)
    return ["", *(f"| {' | '.join(line)} |" for line in cells), ""]


def subject(record: Record) -> str:
    return "{model}, {backend}, {precision}".format(**record)


def targets(parts: Sequence[Part]) -> list[tuple[str, ...]]:
    """The figures that the Triton kernels aim at, each beside its target."""
    steps = {
        (part.name, record["batch"], record["window"]): record
        for part in parts
        for record in part.records
        if record["kind"] == "step"
    }
    rows = []

    def add(what: str, target: str, figure: Callable[..., str], *keys: tuple) -> None:
        found = [steps[key] for key in keys if key in steps]
        if len(found) < len(keys):
            rows.append((what, target, "not measured", ""))
        else:
            rows.append((what, target, figure(*found), " against ".join(map(subject, found))))

    def faster(ours: Record, other: Record) -> str:
        return f"{other['seconds'] / ours['seconds']:.2f}x"

    add("ar, a step", "1.0 ms", lambda x: f"{1e3 * x['seconds']:.2f} ms", ("xl-triton", 1, 1))
    for window, most in ((16, "1.15x"), (32, "1.3x")):
        what = f"a window of {window}, over that"
        add(what, most, lambda x: f"{x['of_ar']:.2f}x", ("xl-triton", 1, window))
    for bits, least in (("int8", "1.5x"), ("int4", "2x")):
        add(f"{bits}, speed over bf16", least, faster, (f"7b-{bits}", 1, 1), ("7b-bf16", 1, 1))
    batches = ("xl-triton", 32, 1), ("xl-compiled", 32, 1)
    add("batch 32, speed over torch with --compile", "1x", faster, *batches)
    return rows


def figures(parts: Sequence[Part], heading: Sequence[str]) -> list[str]:
    """The report, up to the commands' own output."""

    def rows(kind: str, cells: str, *in_ms: str) -> list[list[str]]:
        return [
            [part.name, subject(x), *cells.format(*(1e3 * x[k] for k in in_ms), **x).split()]
            for part in parts
            for x in part.records
            if x["kind"] == kind
        ]

    outcomes = [(part.name, part.status, part.note[:400]) for part in parts]
    step = "{batch} {window} {0:.2f} {of_ar:.2f}x {1:.2f}"
    image = "{method} {window} {steps:.1f} {0:.2f} {seconds:.3f} {speedup:.2f}x"
    return [
        *heading,
        *table("Part, Status, Note", outcomes),
        "## Targets for an H100",
        *table("Figure, Target, Measured, On", targets(parts)),
        "## Steps",
        *table(
            "Part, On, Batch, Window, ms, Of ar, Roofline ms",
            rows("step", step, "seconds", "floor_seconds"),
        ),
        "## Whole images",
        "",
        "The cost is the published shape's, and the acceptance is mini-photo's.",
        *table(
            "Part, On, Method, Window, Steps, ms a step, Seconds, Speed over ar",
            rows("image", image, "step_seconds"),
        ),
    ]


def outputs(parts: Sequence[Part]) -> list[str]:
    lines = ["## Output", "", "The doctors shared the machine, so their times are no timings."]
    for part in parts:
        shown = [f"$ python -m {part.command}", *part.output[-OUTPUT_LINES:]]
        lines += ["", f"### {part.name}", "", *(f"    {line}" for line in shown)]
    return lines


def main() -> int:
    waves = plan()
    names = [part.name for wave in waves for part in wave]
    parser = argparse.ArgumentParser("check_gpu.sh", description=__doc__.partition(" Start")[0])
    parser.add_argument("folder", nargs="?", help="For the report, unless $OUT names one.")
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, with small models.")
    parser.add_argument("--only", action="append", choices=names, help="This part; repeatable.")
    parser.add_argument("--minutes", type=float, default=9, help="Scales every limit. Default: 9.")
    given = parser.parse_args()
    if not given.minutes > 0:
        parser.error("--minutes must be above 0.")
    scale = given.minutes / 9
    end = time.monotonic() + scale * WHOLE
    default = ROOT / "outputs" / time.strftime("check-gpu-%Y%m%d-%H%M%S")
    report = Path(os.environ.get("OUT") or given.folder or default) / REPORT
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"Cannot write {report}: {error.strerror}. Name another folder.")

    waves = [[part for part in wave if part.name in (given.only or names)] for wave in waves]
    parts = [part for wave in waves for part in wave]
    title = "vargen on a card"
    if given.rehearse:
        title = "A rehearsal on the CPU, with small models: no figure here is a card's"
        for part in parts:
            for old, new in ON_THE_CPU.items():
                part.command = re.sub(rf"(?<= )(?<!-m ){old}\b", new, part.command)
    heading = [f"# {title}", "", *describe_machine()]

    def save() -> None:
        write_bytes(report, "\n".join((*figures(parts, heading), *outputs(parts), "")).encode())

    save()
    # SIGINT too: a shell's background job ignores it, and the parts would inherit that.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as scratch:
        with suppress(OSError):  # spares compiling it again
            shutil.copytree(cache_folder() / "kernel", Path(scratch, "kernel"))
        for wave in waves:
            if wave and time.monotonic() < end:
                run_wave(wave, Path(scratch), scale, end, save)
    print(*figures(parts, heading), f"The whole report is {report}.", sep="\n")
    return int(any(part.status not in ("passed", "skipped") for part in parts))


if __name__ == "__main__":
    sys.exit(main())
