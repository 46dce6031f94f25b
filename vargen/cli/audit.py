"""`vargen audit`."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, progress_bars, say
from vargen.utils.limits import MAX_IMAGES
from vargen.utils.sampling import check_number


@options.shared(options.MODEL, options.SAMPLING)
def audit(
    method: Annotated[
        list[str] | None, typer.Option(help="The method to test; repeatable. Default: the model's.")
    ] = None,
    num_images: Annotated[int, typer.Option("--num-images", "-n", help="Images in all.")] = 64,
    seed: Annotated[int, typer.Option(help="Image i uses seed + i.")] = 0,
    against: Annotated[
        str | None, typer.Option(help="Score at this precision (fp32) to audit quantisation.")
    ] = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
    **arguments: Any,
) -> None:
    """Test whether a method samples from the model's distribution."""
    check_number("--num-images", num_images, 1, MAX_IMAGES, whole=True)

    from vargen.acceleration import default_method, parse_method
    from vargen.benchmark.audit import outcome, tally, verdict
    from vargen.benchmark.variants import without_default_drafter
    from vargen.data.prompts import read_prompts
    from vargen.pipeline import VargenPipeline

    chosen = [parse_method(text) for text in method or ()]
    listed = None if prompts is None else read_prompts(prompts, column)
    pipe = options.open_pipeline(arguments)
    chosen = chosen or [parse_method(default_method(pipe.model))]
    chosen = [one.pinned(pipe.device.type) for one in chosen]
    judge = pipe
    if against not in (None, pipe.precision):
        judge = VargenPipeline(pipe.model, pipe.device, str(against))
    texts = list(itertools.islice(itertools.cycle(listed or pipe.model.examples), num_images))
    sampling = options.given(arguments, options.SAMPLING)
    for one in chosen[1:]:  # refuse an option that does not suit the model before any work
        pipe.stream(texts[0], method=without_default_drafter(one), output_type="tokens", **sampling)
    rows = []
    for one in chosen:
        results = pipe.stream(
            texts,
            method=without_default_drafter(one),
            seed=seed,
            batch_size=batch_size,
            output_type="tokens",
            **sampling,
        )
        with progress_bars() as bars:
            found = verdict(
                tally(
                    judge,
                    texts[r.index],
                    r.tokens,
                    r.settings.seed,
                    drawn_at=pipe.precision,
                    **sampling,
                )
                for r in bars.track(results, total=num_images, description=one.name)
            )
        if not found.enough:
            say(
                "Warning: too little randomness for the p-values. Use more images, or, if "
                "sampling is greedy or nearly so, judge by the forbidden tokens alone.",
                "yellow",
            )
        words = outcome(found.passed, found.enough)
        if as_json:
            context = {"method": str(one), "model": pipe.model.name, "images": num_images}
            precisions = {"precision": pipe.precision, "against": judge.precision}
            precisions["backend"] = pipe.backend
            print_json(context | precisions | dataclasses.asdict(found) | {"outcome": words})
        figures = (f"{found.z:+.2f}", f"{found.p_value:.3g}", f"{found.calibration_p:.3g}")
        rows.append((one, *figures, f"{found.forbidden} of {found.tokens}", words))
    if not as_json:
        print_table(("Method", "z", "p", "Calibration p", "Forbidden tokens", "Result"), rows)
    say(
        f"{num_images} images drawn at {pipe.precision}, scored at {judge.precision}. "
        "Passing is evidence, not proof: a small bias needs more images to show."
    )
