"""`vargen train`."""

from __future__ import annotations

import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vargen.cli import options
from vargen.cli.console import progress_bars, say, show
from vargen.training.recipe import Recipe
from vargen.utils.errors import VargenError
from vargen.utils.files import locked_folder

if TYPE_CHECKING:
    from vargen.models.families.mini import MiniModel
    from vargen.training.run import TrainingRun

LOG_SECONDS = 30.0


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that a step can end; a second one interrupts."""
    event = threading.Event()

    def note(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)


def _parent(source: str, recipe: Recipe, context: typer.Context) -> MiniModel:
    from vargen.models.catalog import find_entry
    from vargen.models.families.mini import MiniModel
    from vargen.models.loading import load_model
    from vargen.training.run import inherit

    entry = find_entry(source)
    model = None if entry and entry.repo else load_model(source)  # no download, only to refuse it
    if not isinstance(model, MiniModel):
        raise VargenError(f"{source} was not made by `vargen train`. Use mini, or such a folder.")
    for name, value in vars(inherit(recipe, model)).items():
        origin = context.get_parameter_source(name)
        if value != getattr(recipe, name) and origin and origin.name != "DEFAULT":
            flag = f"--{name.replace('_', '-')}"
            raise VargenError(f"--from settles {flag} at {value}. Omit one of the two.")
    return model


def train(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="A folder of captioned pictures.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The model folder. A run in it is resumed.")
    ],
    objective: Annotated[
        str,
        typer.Option(help="raster, lpd (position queries) or ctf (coarse-to-fine)."),
    ] = Recipe.objective,
    start: Annotated[
        str | None,
        typer.Option("--from", help="Start from this model, and keep its words and tokenizer."),
    ] = None,
    steps: Annotated[int, typer.Option(help="Steps for the transformer.")] = Recipe.steps,
    decoder_steps: Annotated[
        int, typer.Option(help="Steps for the tokenizer's decoder.")
    ] = Recipe.decoder_steps,
    batch_size: Annotated[int, typer.Option(help="Pictures in a step.")] = Recipe.batch_size,
    size: Annotated[int, typer.Option(help="Side in pixels; a multiple of 4.")] = Recipe.size,
    codes: Annotated[int, typer.Option(help="Size of the codebook.")] = Recipe.codes,
    width: Annotated[int, typer.Option(help="Model width; a multiple of 48.")] = Recipe.width,
    layers: Annotated[int, typer.Option(help="Transformer layers.")] = Recipe.layers,
    mirror: Annotated[bool, typer.Option(help="Add mirror images.")] = Recipe.mirror,
    map_channels: Annotated[
        int, typer.Option(help="Numbers for each cell in a word's map of the image.")
    ] = Recipe.map_channels,
    corruption: Annotated[
        float, typer.Option(help="Largest share of the inputs replaced by another image's.")
    ] = Recipe.corruption,
    softness: Annotated[
        float, typer.Option(help="How far a target spreads over similar codes; 0 for not at all.")
    ] = Recipe.softness,
    muon_rate: Annotated[
        float, typer.Option(help="Peak learning rate of the transformer's layers.")
    ] = Recipe.muon_rate,
    cluster_size: Annotated[
        int, typer.Option(help="For ctf: codes that share a label.")
    ] = Recipe.cluster_size,
    refiner_layers: Annotated[
        int, typer.Option(help="For ctf: layers of the second stage.")
    ] = Recipe.refiner_layers,
    refiner_steps: Annotated[
        int, typer.Option(help="For ctf: steps for the second stage.")
    ] = Recipe.refiner_steps,
    guidance_scale: Annotated[
        float | None,
        typer.Option("--guidance-scale", help="The model's default classifier-free guidance."),
    ] = Recipe.guidance_scale,
    precision: Annotated[
        str, typer.Option(help="fp32, or bf16: faster on a GPU or a CPU with AVX512-BF16 or AMX.")
    ] = Recipe.precision,
    seed: Annotated[int, typer.Option(help="Seeds the weights and batches.")] = Recipe.seed,
    device: options.Device = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Use torch.compile: slower start, faster steps.")
    ] = False,
) -> None:
    """Train a small text-to-image model, like the bundled ones."""
    recipe = Recipe(**options.given(locals(), Recipe.__dataclass_fields__))

    from vargen.training.memory import explained_exhaustion
    from vargen.training.run import TrainingRun
    from vargen.utils.devices import choose_device

    parent = None if start is None else _parent(start, recipe, context)
    chosen = choose_device(device or "auto")
    with locked_folder(output), explained_exhaustion():
        say(f"Reading {data} ...")
        run = TrainingRun(data, output, recipe, chosen, compiled, parent)
        _train(run)
    folder = str(output) if output.is_absolute() else f"./{output}"  # never read as an alias
    say(f"Done. Try: vargen generate {shlex.join([run.examples()[0], '--model', folder])}")
    show(output)


def _train(run: TrainingRun) -> None:
    if all(stage.done >= stage.steps for stage in run.stages):
        say(f"Resuming a finished run: nothing is left to train in {run.output}.")
    elif done := sum(stage.done for stage in run.stages):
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

        with deferred_interrupt() as interrupted:
            run.train(report, interrupted.is_set)
    if interrupted.is_set():
        say("Stopped and saved. The same command resumes.")
        raise typer.Exit(130)
