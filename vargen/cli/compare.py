"""`vargen compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, progress_bars, show
from vargen.cli.destination import Destination
from vargen.utils.files import slug
from vargen.utils.sampling import check_number

MAX_METHODS = 40


@options.shared(options.MODEL, options.SAMPLING)
def compare(
    prompt: Annotated[str, typer.Argument(help="Text, or a class name or id.")],
    method: Annotated[
        list[str] | None, typer.Option(help="A method to show; repeatable. Default: all that suit.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Shared by all methods. Default: drawn.")] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder, or a .png, .jpg or .webp file.")
    ] = Path(),
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    **arguments: Any,
) -> None:
    """Draw one labelled sheet: the same seed under several methods, with steps and seconds."""
    destination = Destination(output, 1, overwrite)

    from vargen.acceleration import parse_method, ready_methods
    from vargen.benchmark.sheet import comparison_sheet
    from vargen.runtime.requests import list_seeds

    chosen = [parse_method(text) for text in method or ()]
    check_number("The number of methods", len(chosen), 0, MAX_METHODS, whole=True)
    seed = list_seeds(seed, None, 1)[0]
    pipe = options.open_pipeline(arguments)
    chosen = chosen or [parse_method(name) for name in ready_methods(pipe.model)]
    sampling = options.given(arguments, options.SAMPLING)
    for one in chosen:  # refuse any option that does not suit the model before drawing
        pipe.stream(prompt, method=one, seed=seed, **sampling)
    results = []
    with progress_bars() as bars:
        for one in bars.track(chosen, description="Drawing"):
            pipe.warm_up(prompt, method=one, **sampling)  # each method has a graph of its own
            drawn = next(pipe.stream(prompt, method=one, seed=seed, **sampling))
            results.append((one.resolved(pipe.loaded_model), drawn))
    subject = pipe.model.describe(prompt)
    title = f'"{subject}", seed {seed}: {pipe.model.name} on {pipe.device} ({pipe.precision})'
    name = f"compare-{slug(subject)}-{seed}"
    path = destination.save(comparison_sheet(title, results), 0, name, None)
    rows = [
        (str(one), one.guarantee, r.stats.steps, round(r.stats.seconds, 3)) for one, r in results
    ]
    if as_json:
        for row in rows:
            record = dict(zip(("method", "guarantee", "steps", "seconds"), row, strict=True))
            print_json({"path": str(path), "prompt": prompt, "seed": seed} | record)
    else:
        print_table(("Method", "Guarantee", "Steps", "Seconds"), rows)
        show(path)
