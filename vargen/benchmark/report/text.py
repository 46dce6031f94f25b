"""A report as Markdown and as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence

from vargen.benchmark.report.tables import LEGEND, Report, differences, facts, tables


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$#@]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def _table(cells: Sequence[Sequence[str]], align: str) -> list[str]:
    rule = ["---", *[align] * (len(cells[0]) - 1)]
    return [f"| {' | '.join(map(_escaped, line))} |" for line in (cells[0], rule, *cells[1:])]


def to_markdown(report: Report, figures: Mapping[str, str]) -> str:
    """The report in Markdown. `figures` has the caption of each PNG by its name."""
    lines = [f"# Speed against quality: {_escaped(report['settings']['model'])}", ""]
    lines += [_escaped(report["headline"])]
    if unlike := differences(report):
        lines += ["", *_table(unlike, "---")]
    for table in tables(report):
        header = ["Method", *(column.title for column in table.columns)]
        lines += ["", f"## {table.title}", "", *_table([header, *table.cells()], "---:")]
        lines += ["", _escaped(table.note)] * bool(table.note)
    for name, caption in figures.items():
        lines += ["", f"![{_escaped(caption)}]({name}.png)"]
    lines += ["", "## Methods", ""]
    lines += [f"- {_escaped(row['title'])}: {_escaped(row['method'])}" for row in report["rows"]]
    lines += ["", "## Notes", "", *(f"- {_escaped(n)}" for n in (*report["notes"], *LEGEND))]
    lines += ["", "## The run", "", *(f"- **{t}:** {_escaped(text)}" for t, text in facts(report))]
    return "\n".join(lines) + "\n"


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    # A spreadsheet would run such text as a formula.
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def to_csv(report: Report) -> str:
    """One line a method. Each carries the protocol, so that lines of several runs can be joined."""
    rows = []
    for row in report["rows"]:
        run = report["runs"][row["run"]] if "run" in row else report
        rows.append(
            {key: value for key, value in row.items() if key not in ("sampling", "acceptance_map")}
            | run["settings"]["sampling"]
            | row["sampling"]
            | {"model": run["settings"]["model"], "baseline": run["baseline"], **run["protocol"]}
            | {"format_version": report["format_version"]}
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()
