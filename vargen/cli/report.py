"""`vargen report`: the tables and figures of finished benchmark runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, say, show
from vargen.utils.files import user_path

Baseline = Annotated[
    str | None, typer.Option(help="Pair the changes with this method, in place of ar.")
]


def report(
    runs: Annotated[list[Path], typer.Argument(help="The --output folders of `vargen bench`.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The folder to write in.",
            show_default="the run's own, or vargen-report for several",
        ),
    ] = None,
    baseline: Baseline = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild a benchmark's report without its model, or set several runs side by side."""
    from vargen.benchmark.report.writer import rebuild

    folder = user_path(output or (runs[0] if len(runs) == 1 else "vargen-report"))
    print_report(rebuild(list(map(user_path, runs)), folder, baseline), folder, as_json)


def print_report(result: dict[str, Any], folder: Path, as_json: bool) -> None:
    """The tables, then what was run, then the headline, where it stays in sight."""
    from vargen.benchmark.report import tables

    unlike = tables.differences(result)
    if as_json:
        for row in result["rows"]:
            print_json(row | (result["runs"][row["run"]] if "run" in row else result)["protocol"])
    else:
        for table in tables.tables(result):
            print_table([table.title, *(column.title for column in table.columns)], table.cells())
            show(table.note + "\n" * bool(table.note))
        for title, text in tables.facts(result):
            show(f"{title}: {text}")
        if unlike:
            show()
            print_table(unlike[0], unlike[1:])
        show(f"\n{result['headline']}")
    if unlike:
        say(f"Warning: {result['notes'][0]}", "yellow")
    for note in result["notes"]:
        if note.startswith(tables.UNLIKE_THROUGHPUT):
            say(f"Warning: {note}", "yellow")
    say(f"The report is in {folder / 'report.html'}.")
