"""`vargen train`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from vargen.cli import options
from vargen.cli.console import progress_bars, say
from vargen.training.recipe import Recipe

LOG_SECONDS = 30.0


def train(
    data: Annotated[Path, typer.Argument(help="A folder of captioned pictures.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The model folder. A run in it is resumed.")
    ],
    steps: Annotated[int, typer.Option(help="Steps for the transformer.")] = Recipe.steps,
    decoder_steps: Annotated[
        int, typer.Option(help="Steps for the tokenizer's decoder.")
    ] = Recipe.decoder_steps,
    batch_size: Annotated[int, typer.Option(help="Pictures in a step.")] = Recipe.batch_size,
    size: Annotated[int, typer.Option(help="Side in pixels; a multiple of 4.")] = Recipe.size,
    codes: Annotated[int, typer.Option(help="Size of the codebook.")] = Recipe.codes,
    width: Annotated[int, typer.Option(help="Model width; a multiple of 48.")] = Recipe.width,
    layers: Annotated[int, typer.Option(help="Transformer layers.")] = Recipe.layers,
    mirror: Annotated[bool, typer.Option("--mirror", help="Add mirror images.")] = False,
    seed: Annotated[int, typer.Option(help="Seeds the weights and batches.")] = Recipe.seed,
    device: options.Device = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Use torch.compile: slower start, faster steps.")
    ] = False,
) -> None:
    """Train a small text-to-image model, like the bundled one."""
    keys = (
        "steps",
        "decoder_steps",
        "batch_size",
        "size",
        "codes",
        "width",
        "layers",
        "mirror",
        "seed",
    )
    recipe = Recipe(**options.given(locals(), keys))

    from vargen.devices import choose_device
    from vargen.training.run import TrainingRun

    say(f"Reading and tokenizing {data} ...")
    run = TrainingRun(data, output, recipe, choose_device(device or "auto"), compiled)
    if done := sum(stage.done for stage in run.stages):
        say(f"Resuming after step {done}.")
    with progress_bars() as bars:
        tasks = {s.name: bars.add_task(s.name, total=s.steps, completed=s.done) for s in run.stages}
        logged_at = -LOG_SECONDS

        def report(stage: str, done: int, total: int, loss: float) -> None:
            nonlocal logged_at
            line = f"{stage}: step {done} of {total}, loss {loss:.3f}"
            bars.update(tasks[stage], completed=done, description=line)
            if bars.disable and (done == total or time.monotonic() - logged_at > LOG_SECONDS):
                say(line)
                logged_at = time.monotonic()

        run.train(report)
    say(f'Done. Try: vargen generate "{min(run.captions)}" --model {output}')
    print(output)
