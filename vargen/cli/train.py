"""`vargen train`."""

from __future__ import annotations

import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vargen.cli import options
from vargen.cli.console import progress_bars, say, show
from vargen.training.recipe import Recipe
from vargen.utils.errors import VargenError, quoted, some
from vargen.utils.files import locked_folder
from vargen.utils.sampling import check_number

if TYPE_CHECKING:
    from vargen.models.families.mini import MiniModel
    from vargen.training.run import TrainingRun

LOG_SECONDS = 30.0
CAPTIONS_SHOWN = 3
MIN_MINUTES, MAX_MINUTES = 0.01, 100_000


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


def _parent(source: str, recipe: Recipe, chosen: set[str]) -> MiniModel:
    from vargen.models.catalog import find_entry
    from vargen.models.families.mini import MiniModel
    from vargen.models.loading import load_model
    from vargen.training.run import inherit

    entry = find_entry(source)
    model = None if entry and entry.repo else load_model(source)  # no download, only to refuse it
    if not isinstance(model, MiniModel):
        raise VargenError(f"{source} was not made by `vargen train`. Use mini, or such a folder.")
    _refuse_overruled(recipe, inherit(recipe, model, new_words=True), chosen)
    return model


def _refuse_overruled(asked: Recipe, settled: Recipe, chosen: set[str]) -> None:
    for name, value in vars(settled).items():
        if value != getattr(asked, name) and name in chosen:
            flag = f"--{name.replace('_', '-')}"
            raise VargenError(f"--from settles {flag} at {value}. Omit one of the two.")


def train(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="A folder of captioned pictures.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The model folder. A run in it is resumed.")
    ],
    minutes: Annotated[
        float | None,
        typer.Option(help="Finish in this time: it picks the steps, and any size that you omit."),
    ] = None,
    objective: Annotated[
        str,
        typer.Option(help="raster, lpd (position queries) or ctf (coarse-to-fine)."),
    ] = Recipe.objective,
    start: Annotated[
        str | None,
        typer.Option("--from", help="Fine-tune this model, such as mini. It learns new words."),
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
    began, sources = time.monotonic(), map(context.get_parameter_source, context.params)
    chosen = {k for k, x in zip(context.params, sources, strict=True) if x and x.name != "DEFAULT"}
    if minutes is not None:
        check_number("minutes", minutes, MIN_MINUTES, MAX_MINUTES)
        for name in chosen & {"steps", "decoder_steps", "refiner_steps"}:
            raise VargenError(f"--minutes settles --{name.replace('_', '-')}. Omit one of the two.")

    from vargen.training.budget import Budget
    from vargen.training.memory import explained_exhaustion
    from vargen.training.run import TrainingRun
    from vargen.utils.devices import choose_device

    parent = None if start is None else _parent(start, recipe, chosen)
    budget = None if minutes is None else Budget(minutes, chosen, began)
    place = choose_device(device or "auto")
    with locked_folder(output), explained_exhaustion():
        say(f"Reading {data} ...")
        run = TrainingRun(data, output, recipe, place, compiled, parent, budget)
        _refuse_overruled(recipe, run.recipe, chosen)  # the decoder, if no word is new
        _introduce(run, data, parent)
        _train(run)
    folder = str(output) if output.is_absolute() else f"./{output}"  # never read as an alias
    prompt = (run.prompts or run.examples())[0]
    say(f"Done. Try: vargen generate {shlex.join([prompt, '--model', folder])}")
    show(output)


def _introduce(run: TrainingRun, data: Path, parent: MiniModel | None) -> None:
    """What a user should check before waiting: the captions, the sizes and the time."""
    from vargen.models.conditioning.words import Vocabulary

    first: dict[str, Path] = {}
    for path, caption in run.pairs:
        first.setdefault(caption, path)
    say(f"Images: {len(run.pairs):,}. Different captions: {len(first):,}, such as:")
    for caption, path in islice(first.items(), CAPTIONS_SHOWN):
        say(f"  {path.relative_to(data)}: {quoted(caption, 100)}")
    if run.new_words:
        say(f"New words: {some(run.new_words, 10)}.")
    if parent is not None:  # a pet's name may be one of its terms
        read, known = Vocabulary("", run.terms).read, set(parent.config.terms.names)
        if retrained := sorted(known & {term for text in first for term in read(text).terms}):
            say(f"Terms of the parent that it retrains: {some(retrained, 10)}.")
    if all(stage.done >= stage.steps for stage in run.stages):
        say(f"Resuming a finished run: nothing is left to train in {run.output}.")
        return
    if done := sum(stage.done for stage in run.stages):
        say(f"Resuming after step {done}.")
    recipe = run.recipe
    say(
        f"Training {recipe.layers} layers of width {recipe.width} at {recipe.size} px, with "
        f"{recipe.codes:,} codes, on {run.device} in {recipe.precision}."
    )
    hint = " To choose the time, pass --minutes N." * (not done and run.budget is None)
    say(f"It will take about {_duration(run.seconds_left())}.{hint}")
    if run.prompts:
        say(f"Samples will appear in {run.output / 'preview.png'} as it goes.")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _train(run: TrainingRun) -> None:
    with progress_bars() as bars:
        tasks = {s.name: bars.add_task(s.name, total=s.steps, completed=s.done) for s in run.stages}
        logged_at = -LOG_SECONDS

        def report(stage: str, done: int, total: int, loss: float) -> None:
            nonlocal logged_at
            line = f"{stage}: step {done}{'' if run.budget else f' of {total}'}, loss {loss:.3f}"
            bars.update(tasks[stage], completed=done, total=total, description=line)
            if bars.disable and (done == total or time.monotonic() - logged_at > LOG_SECONDS):
                left = run.seconds_left()
                say(f"{line}; about {_duration(left)} left" if left else line)
                logged_at = time.monotonic()

        with deferred_interrupt() as interrupted:
            run.train(report, interrupted.is_set, previews=True)
    if interrupted.is_set():
        say("Stopped and saved. The same command resumes.")
        raise typer.Exit(130)
