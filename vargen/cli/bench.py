"""`vargen bench`: speed against quality, for several methods."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options, score
from vargen.cli.console import say
from vargen.cli.report import Baseline, print_report
from vargen.data.prompts import read_prompts


@options.shared(options.MODEL, options.SAMPLING)
def bench(
    method: Annotated[
        list[str] | None,
        typer.Option(
            help="A method to set against ar. Repeat it for more.", show_default="the model's"
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(help="Values for an option, such as window=4,8,16 or guidance_scale=1.5,3."),
    ] = None,
    baseline: Baseline = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Shuffle the prompts first.")] = False,
    num_images: Annotated[
        int | None, typer.Option(help="Images a method.", show_default="one a prompt, or 256")
    ] = None,
    seed: Annotated[int, typer.Option(help="Image i of every method uses this plus i.")] = 0,
    repeats: Annotated[int, typer.Option(help="Sets of seeds; their spread is reported.")] = 1,
    preset: Annotated[
        str | None,
        typer.Option(help="imagenet-50k, imagenet-50k-balanced, coco-30k, coco-val2017 or parti."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The run's folder. A run found there is resumed.")
    ] = Path("vargen-bench"),
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the run in --output, and start again.")
    ] = False,
    redraw: Annotated[
        list[str] | None, typer.Option(help="Replace only this method's images. Repeatable.")
    ] = None,
    export: Annotated[
        list[str] | None, typer.Option(help="Also write the folders of geneval or dpg.")
    ] = None,
    export_npz: Annotated[
        bool, typer.Option("--export-npz", help="Also write the pictures for ADM's evaluator.")
    ] = False,
    latency_images: Annotated[int, typer.Option(help="Images to time one at a time.")] = 8,
    audit_images: Annotated[int, typer.Option(help="The most images to audit a method.")] = 1024,
    reference: score.Reference = None,
    features: Annotated[
        str | None,
        typer.Option(
            help=f"{score.FEATURES_HELP} Or none.",
            show_default="inception",
            rich_help_panel="Scoring",
        ),
    ] = None,
    features_weights: score.FeaturesWeights = None,
    crop: score.Crop = None,
    clip: Annotated[
        bool, typer.Option(help="Measure CLIP score.", rich_help_panel="Scoring")
    ] = True,
    clip_model: score.ClipModel = score.CLIP_MODEL,
    clip_weights: score.ClipWeights = score.CLIP_WEIGHTS,
    clip_prefix: score.ClipPrefix = score.CLIP_PREFIX,
    sfid: score.Sfid = False,
    hps: score.Hps = False,
    hps_weights: score.HpsWeights = None,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
    **arguments: Any,
) -> None:
    """Draw the same prompts and seeds with several methods, and report speed against quality."""
    listed = None if prompts is None else read_prompts(prompts, column)

    from vargen.benchmark.plan import Plan
    from vargen.benchmark.run import run_benchmark

    plan = Plan(
        methods=method or (),
        sweeps=sweep or (),
        prompts=listed,
        num_images=num_images,
        shuffle=shuffle,
        seed=seed,
        options=options.given(arguments, options.SAMPLING),
        batch_size=batch_size,
        latency_images=latency_images,
        audit_images=audit_images,
        preset=preset,
        export_npz=export_npz,
        reference=reference,
        features=features,
        features_weights=features_weights,
        crop=crop,
        clip=clip,
        clip_model=clip_model,
        clip_weights=clip_weights,
        clip_prefix=clip_prefix,
        sfid=sfid or None,
        hps=hps,
        hps_weights=hps_weights,
        repeats=repeats,
        baseline=baseline,
        fresh=fresh,
        redraw=redraw or (),
        export=export or (),
        prompt_file=prompts,
        column=column,
    ).checked()
    pipe = options.open_pipeline(arguments)
    with score.reporting() as progress:
        report = run_benchmark(pipe, plan, output, progress, say)
    if report is not None:  # or else another rank reports
        print_report(report, output, as_json)
