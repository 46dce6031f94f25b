"""`vargen train-drafter`."""

from __future__ import annotations

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_table, progress_bars, say
from vargen.cli.train import LOG_SECONDS, deferred_interrupt
from vargen.utils.errors import VargenError
from vargen.utils.files import locked_folder
from vargen.utils.sampling import check_number

if TYPE_CHECKING:
    from vargen.training.drafter import DrafterRun
    from vargen.training.drafter_trial import Trial

MAX_MINUTES = 10**6


@options.shared(options.MODEL, options.SAMPLING)
def train_drafter(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The drafter's folder; a run in it is resumed. Default: in the cache, where "
            "`exact` finds it.",
        ),
    ] = None,
    prompt_file: options.PromptFile = None,
    column: options.Column = None,
    minutes: Annotated[
        float, typer.Option(help="Not counting start-up. A greater value extends a finished run.")
    ] = 10.0,
    seed: Annotated[int, typer.Option(help="Seeds the weights and the samples.")] = 0,
    **arguments: Any,
) -> None:
    """Learn a drafter from a model's own samples. It makes `exact` faster, with the same images."""
    seconds = 60 * check_number("--minutes", minutes, 0.001, MAX_MINUTES)
    check_number("--seed", seed, 0, 2**63 - 1, whole=True)
    if "," in str(output):
        raise VargenError("A comma would end `draft=` in a method. Choose an --output without one.")

    from vargen.data.prompts import read_prompts
    from vargen.runtime.drafter_cache import cached_folder
    from vargen.training.drafter import DrafterRun, check_draftable

    prompts = None if prompt_file is None else read_prompts(prompt_file, column)
    sampling = options.given(arguments, options.SAMPLING)
    with ExitStack() as stack:
        if output:  # a folder that cannot be had is refused before a download
            stack.enter_context(locked_folder(output))
        pipe = options.open_pipeline(arguments)
        check_draftable(pipe.model)
        if not (folder := output):
            stack.enter_context(locked_folder(folder := cached_folder(pipe.model)))
        run = DrafterRun(pipe, folder, prompts, sampling, seconds, seed)
        _train(run)
        trial = run.trial()
        _print_trial(trial, bool(run.held_out))
        faster = run.conclude(trial)
    name = str(folder) if folder.is_absolute() else f"./{folder}"  # never read as an alias
    method = f"--method {shlex.quote(f'exact:draft={name}')}"
    if output:
        say(f"Done. Use it with {method}")
    elif not pipe.loaded_model.backend.batch_invariant:
        say(f"Done. On this back end a drafter may change the picture, so name it: {method}")
    elif faster:
        say(f"Done. From now on `exact` uses it for {pipe.model.name}. It lies in {folder}.")
    else:
        say(f"Done. It saves no time here, so `exact` uses it only if it is named: {method}")


def _print_trial(trial: Trial, held_out: bool) -> None:
    kind = "held-out prompts" if held_out else "held-out seeds (too few prompts to spare one)"
    count = trial.plain.images
    say(f"exact at window {trial.window}, on {count} image{'s' * (count > 1)} of {kind}:")
    print_table(
        ("drafts", "tokens a step", "drafter passes", "seconds an image", "speed over ar"),
        (
            (
                one.label,
                f"{one.tokens_per_step:.2f}",
                f"{one.draft_passes:.0f}",
                f"{one.seconds:.3f}",
                f"{trial.plain.seconds / one.seconds:.2f}x",
            )
            for one in (trial.plain, trial.jacobi, trial.drafter)
        ),
    )


def _train(run: DrafterRun) -> None:
    from vargen.models.drafters.catalog import LOOKUP_FOLDER

    if run.finished:
        further = "train a corrector in its place" if run.was_lookup else "go on with it"
        say(f"This run has finished. A greater --minutes would {further}.")
    elif run.starts_afresh:
        say(
            "This run trained a lookup drafter, so a corrector starts from nothing. The old "
            f"drafter is now in {run.folder / LOOKUP_FOLDER}, and its pictures still redraw."
        )
    elif run.resumed:
        say(f"Resuming after {run.resumed:.0f} s, at step {run.learner.steps}.")
    with progress_bars() as bars:
        task = bars.add_task("Drawing samples", total=run.seconds, completed=int(run.spent))
        logged_at = -LOG_SECONDS

        def report() -> None:
            nonlocal logged_at
            line = f"{run.store.drawn} samples, step {run.learner.steps}, overlap {run.overlap:.3f}"
            bars.update(task, completed=run.spent, description=line)
            if bars.disable and run.spent - logged_at > LOG_SECONDS:
                say(f"{run.spent:.0f} of {run.seconds:.0f} s: {line}")
                logged_at = run.spent

        with deferred_interrupt() as interrupted:
            run.train(report, interrupted.is_set)
    if not run.finished:
        say("Stopped and saved. The same command resumes.")
        raise typer.Exit(130)
