"""`vargen speed`."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, progress_bars, say, show
from vargen.utils.errors import VargenError
from vargen.utils.limits import MAX_BATCH
from vargen.utils.sampling import check_number

if TYPE_CHECKING:
    from vargen.benchmark.speed.images import Record
    from vargen.benchmark.speed.measure import SpeedPlan
    from vargen.pipeline import VargenPipeline

STAND_IN_ROUNDS = 3
TITLE = "{model}, {precision}, {backend} back end, on {machine}\n"


@options.shared(options.MODEL)
def speed(
    stand_in: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Only time whole images, on mini-photo enlarged to the cost of l (LlamaGen-L), "
            "xl (LlamaGen-XL) or 1b (Janus-Pro-1B).",
        ),
    ] = None,
    random_weights: options.RandomWeights = False,
    window: Annotated[
        list[int] | None, typer.Option(help="Tokens a step; repeatable. Default: 2, 4, 8, 16, 32.")
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(help="Images in flight; repeatable. Default: 4, 16; video or stand-in, 1."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="Time whole images with this; repeatable. Default: none; stand-in, all."),
    ] = None,
    video: options.Video = None,
    image: Annotated[Path | None, typer.Option(help="For a video model: start from this.")] = None,
    rounds: Annotated[
        int | None, typer.Option(help="Batches that each method draws. Default: 1; stand-in, 3.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Time spent on each figure of a step. Default: 1.")
    ] = None,
    peer: Annotated[bool, typer.Option(help="Time transformers' Llama of the same shape.")] = True,
    counts: Annotated[
        bool, typer.Option("--counts", help="Only count a GPU step's launches and bytes.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Load and compile, then wait for Enter before timing.")
    ] = False,
    as_json: options.Json = False,
    **arguments: Any,
) -> None:
    """Time a step beside transformers and this machine's roofline, or images on a stand-in."""
    from vargen.acceleration import parse_method
    from vargen.acceleration.methods import MAX_WINDOW
    from vargen.benchmark.speed.measure import SpeedPlan, SpeedRun

    if rounds is None:
        rounds = 1 if stand_in is None else STAND_IN_ROUNDS
    plan = SpeedPlan(
        windows=[
            check_number("--window", w, 1, MAX_WINDOW, True) for w in window or (2, 4, 8, 16, 32)
        ],
        batches=[check_number("--batch", b, 1, MAX_BATCH, True) for b in batch or (4, 16)],
        methods=[parse_method(text) for text in method or ()],
        rounds=check_number("--rounds", rounds, 1, 10_000, whole=True),
        peer=peer,
        budget=check_number("--seconds", 1 if seconds is None else seconds, 0, 3600),
    )
    if stand_in is not None:
        own = {"window": window or None, "seconds": seconds, "video": video, "image": image}
        own |= {"random_weights": random_weights or None, "counts": counts or None}
        for key in options.given(arguments | own, ("model", *options.OPENING, *own)):
            raise VargenError(
                f"--{key.replace('_', '-')} does not go with --stand-in, which times whole images "
                "on a model of its own. Omit one of them."
            )
        plan = replace(plan, batches=plan.batches if batch else [1])
        return _time_stand_in(stand_in, plan, options.pipeline_options(arguments), wait, as_json)
    if random_weights:
        pipe = options.random_pipeline(arguments)
    else:
        pipe = options.open_pipeline(arguments, clips=True)
    start = options.given({"video": video, "image": image}, ("video", "image"))
    if not pipe.model.reads_prompts:
        if plan.methods and not start and not random_weights:
            raise VargenError("How many drafts pass depends on the clip. Give --video or --image.")
        plan = replace(plan, batches=plan.batches if batch else [1], clip_start=start)
    elif start:
        raise VargenError(f"--video and --image are for video models, not {pipe.model.name}.")
    context = _context(pipe)
    counted = _count(pipe, plan, required=counts)
    for record in counted if as_json else ():
        print_json(context | record)
    if counts:
        return _print_counts(() if as_json else counted)
    found = defaultdict(list)
    run = SpeedRun(pipe, plan)
    records = chain(run.loading(), _when_told(wait, run.timings, plan, pipe))
    with progress_bars() as bars:
        for record in bars.track(records, description="Measuring"):
            if random_weights:
                record.pop("steps", None)
            found[record["kind"]].append(record)
            if as_json:
                print_json(context | record)
    if not as_json:
        show(TITLE.format(**context))
        _print_steps(found)
        _print_images(found["image"])
        _print_rest(found)
        _print_counts(counted)
    if peer and not found["peer"]:
        say("transformers has no model of this design, so there is no baseline.")
    if random_weights:
        say("Random weights tell what a step costs, never how many drafts a model accepts.")


def _context(pipe: VargenPipeline) -> dict[str, Any]:
    from vargen.benchmark.generation import describe_machine

    return {
        "model": pipe.model.name,
        "precision": pipe.precision,
        "backend": pipe.backend,
        "machine": describe_machine(pipe.device),
    }


def _when_told(
    wait: bool,
    measure: Callable[[SpeedPlan], Iterator[Record]],
    plan: SpeedPlan,
    pipe: VargenPipeline,
) -> Iterator[Record]:
    """With `wait`, several commands can get ready side by side, and then be timed one by one."""
    from vargen.utils.devices import free_memory

    if wait:
        list(measure(replace(plan, budget=0, rounds=1, peer=False)))
        free_memory(pipe.device)
        yield {"kind": "ready"}
        say("Ready. Enter starts the timing.")
        sys.stdin.readline()
    yield from measure(plan)


def _time_stand_in(
    size: str, plan: SpeedPlan, placing: dict[str, Any], wait: bool, as_json: bool
) -> None:
    from vargen.benchmark.speed.images import time_images
    from vargen.benchmark.speed.stand_in import SOURCE, StandIn
    from vargen.pipeline import VargenPipeline

    model = StandIn(size)
    pipe = VargenPipeline(model, **placing)
    methods = plan.methods or model.default_methods()
    caveats = {str(method): model.caveat(method) for method in methods}
    origins = {"cost_of": model.size.cost_of, "acceptance_of": SOURCE}
    rows = []
    with progress_bars() as bars:

        def measure(plan: SpeedPlan) -> Iterator[Record]:
            advance = partial(bars.advance, bars.add_task("Measuring", total=1))
            for row in time_images(pipe, methods, plan.batches, plan.rounds, on_call=advance):
                yield row | {"caveat": caveats.get(row["method"])}

        for row in _when_told(wait, measure, plan, pipe):
            rows.append(row)
            if as_json:
                print_json(_context(pipe) | origins | row)
    if as_json:
        return
    show(TITLE.format(**_context(pipe)))
    _print_images([row for row in rows if row["kind"] == "image"])
    show(
        f"The seconds are measured, and a step costs what one of {model.size.cost_of} does. The "
        f"steps are {SOURCE}'s: they do not tell how many drafts {model.size.cost_of} accepts."
    )
    for caveat in dict.fromkeys(filter(None, caveats.values())):
        show(f"{', '.join(name for name in caveats if caveats[name] == caveat)}: {caveat}")


def _count(pipe: VargenPipeline, plan: SpeedPlan, required: bool) -> list[Record]:
    from vargen.engine.backends.choice import has_triton

    if not has_triton():
        if required:
            raise VargenError("--counts needs the package triton, 3.4 or newer. Install it.")
        return []
    from vargen.benchmark.speed.counts import count_records

    records = list(count_records(pipe, max(plan.windows), max(plan.batches)))
    if required and not records:
        raise VargenError(f"The steps of {pipe.model.name} all differ in size. Omit --counts.")
    return records


def _print_counts(records: Sequence[Record]) -> None:
    rows = [
        (
            *(row[key] for key in ("method", "batch", "window", "sweeps", "launches")),
            *(row[f"launches_{part}"] for part in ("around_pass", "per_layer")),
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['bytes'] / row['least_bytes']:.2f}x",
        )
        for row in records
    ]
    if rows:
        show(f"\nA step on the triton back end at {records[0]['precision']}; counted, not timed:")
        case = ("Method", "Batch", "Window", "Drafter's sweeps")
        launches = ("Launches", "Around the pass", "A layer")
        print_table((*case, *launches, "MB", "Of weights and cache"), rows)


def _print_steps(found: dict[str, list[Record]]) -> None:
    base = found["step"][0]["seconds"]
    rows: list[tuple[Any, ...]] = []
    for step in found["step"]:
        ours, floor = step["seconds"], step["floor_seconds"]
        figures = (
            f"{1e3 * ours:.2f}",
            f"{step['of_ar']:.2f}x",
            f"{1e3 * floor:.2f}",
            f"{ours / floor:.2f}x",
        )
        rows.append(("vargen", step["batch"], step["window"], *figures))
    for peer in found["peer"]:
        theirs = peer["seconds"]
        shown = (f"{1e3 * theirs:.2f}", f"{theirs / base:.2f}x") if theirs else ("does not fit", "")
        rows.append((f"transformers {peer['precision']}", 1, 1, *shown, "", ""))
    print_table(("Step", "Batch", "Window", "ms", "Of our ar", "Roofline ms", "Of roofline"), rows)
    print()


def _print_images(images: list[Record]) -> None:
    rows = [
        (
            row["method"],
            row["batch"],
            row["window"] or "-",
            "yes" if row["guarantee"] == "lossy" else "no",
            f"{row['steps']:.1f}" if "steps" in row else "-",
            f"{1e3 * row['step_seconds']:.2f}",
            f"{row['seconds']:.3f}",
            f"{row['speedup']:.2f}x",
        )
        for row in images
    ]
    if rows:
        figures = ("Steps", "ms a step", "Seconds an image", "Speed over ar")
        print_table(("Whole images", "Batch", "Window", "Lossy", *figures), rows)
        print()


def _print_rest(found: dict[str, list[Record]]) -> None:
    floor, load, memory = (found[kind][0] for kind in ("floor", "load", "memory"))
    decoding = "a diffusion model, which these times and the peak memory leave out"
    for decoder in found.get("decoder", ()):
        decoding = f"{decoder['seconds']:.3f} s an image"
        if plain := decoder["plain_seconds"]:
            decoding += (
                f", {plain / decoder['seconds']:.2f}x as fast as plain fp32 convolutions, "
                f"PSNR {decoder['psnr']:.0f} dB"
            )
    print(f"Decoder: {decoding}")
    print(
        f"Limits: memory {floor['bandwidth'] / 1e9:.1f} GB/s, {floor['arithmetic'] / 1e9:.0f} GOP/s"
    )
    print(f"Loading the weights: {load['seconds']:.2f} s")
    print(f"Peak memory for one image: {memory['peak_bytes'] / 1e9:.2f} GB")
