"""`vargen doctor`."""

from __future__ import annotations

from dataclasses import asdict, replace
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, say, show
from vargen.utils.claims import is_unused
from vargen.utils.errors import VargenError
from vargen.utils.files import check_writable

FOLDER = "vargen-doctor"


@options.shared({key: kind for key, kind in options.MODEL.items() if key != "compile"})
def doctor(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help=f"A folder for the report. Default: a new {FOLDER}."),
    ] = None,
    overwrite: options.Overwrite = False,
    random_weights: options.RandomWeights = False,
    as_json: options.Json = False,
    **arguments: Any,
) -> None:
    """Check this machine and a model's weights, and write a report. Exits with 1 on a failure."""
    numbered = chain([FOLDER], (f"{FOLDER}-{number}" for number in count(2)))
    folder = output or next(path for path in map(Path, numbered) if overwrite or is_unused(path))
    if folder.is_file() or not (overwrite or is_unused(folder)):
        raise VargenError(f"{folder} is in use. Name a new folder, or pass --overwrite.")
    check_writable(folder)

    from vargen.doctor import report
    from vargen.doctor.examination import Examination
    from vargen.doctor.machine import machine_checks
    from vargen.engine.backends.choice import device_for
    from vargen.pipeline import VargenPipeline

    given = options.pipeline_options(arguments)
    source = arguments.get("model") or "mini"
    options.refuse_video_model(arguments)
    # Without the model, or on a Mac `mini` would take the CPU and leave the GPU unchecked.
    device = device_for(*(given.get(key, "auto") for key in ("device", "precision", "backend")))
    placed: dict[str, Any] = given | {"device": device}
    if random_weights:
        pipe = options.random_pipeline(arguments | placed)
    else:
        pipe = VargenPipeline.from_pretrained(source, **placed)  # no weights are read yet
    options.refuse_video_model(arguments, pipe)
    asked = (given.get(key, "auto") for key in ("backend", "precision"))
    examination = Examination(pipe.model, pipe.device, *asked)
    paths = [str(one) for one in (source, *given.values())]
    checks = []
    for check in chain(
        machine_checks(given.get("device", "auto"), pipe.device), examination.checks()
    ):
        checks.append(check := replace(check, detail=report.without_paths(check.detail, paths)))
        if as_json:
            print_json(asdict(check))
        else:
            show(f"{check.status:8}{check.check}: {' '.join(check.detail.split())}")
    title = report.without_paths(f"{pipe.model.name} on {pipe.device}", paths)
    report.write_report(folder, title, checks, examination.drawn)
    say(f"{report.summary(checks)}. Wrote {folder / report.REPORT}.")
    if any(check.status == "failed" for check in checks):
        raise typer.Exit(1)
