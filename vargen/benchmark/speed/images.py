"""Times whole images under several methods, which take turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from vargen.acceleration import Method, parse_method
from vargen.benchmark.variants import without_default_drafter
from vargen.pipeline import VargenPipeline
from vargen.runtime.progress import Stats

Record = dict[str, Any]


def time_images(
    pipe: VargenPipeline,
    methods: Sequence[Method],
    batches: Sequence[int],
    rounds: int,
    known: Tensor | None = None,
    on_call: Callable[[float], object] = lambda share: None,
) -> Iterator[Record]:
    """A record for `ar` and each method, at each batch size. All get the same prompts and seeds.

    Args:
        rounds: How many batches each method draws, each with other seeds.
        known: For a video model, the tokens that each clip starts with.
        on_call: Gets the share of the whole work that each timed call was.
    """
    named = {str(one): without_default_drafter(one) for one in (parse_method("ar"), *methods)}
    batches = list(dict.fromkeys(batches))
    for batch in batches:
        calls: dict[str, list[tuple[float, list[Stats]]]] = {name: [] for name in named}
        for first in range(0, rounds * batch, batch):
            arguments = request(pipe, first, batch, known)
            for name, method in named.items():
                # Each time, as the one before may have displaced its drafter, table or graph.
                pipe.warm_up(method=method, **arguments)
                started = time.perf_counter()
                stats = pipe(method=method, **arguments).stats
                calls[name].append((time.perf_counter() - started, stats))
                on_call(1 / (len(batches) * rounds * len(named)))
        figures = {name: _figures(calls[name]) for name in named}
        for name, method in named.items():
            yield {
                "kind": "image",
                "method": name,
                "batch": batch,
                "guarantee": method.guarantee,
                **figures[name],
                "speedup": figures["ar"]["seconds"] / figures[name]["seconds"],
            }


def request(pipe: VargenPipeline, first: int, batch: int, known: Tensor | None = None) -> Record:
    """A call's arguments for the examples from the `first` on, or for a clip's `known` tokens."""
    call = {"batch_size": batch, "seed": first, "output_type": "tokens"}
    if known is not None:
        return call | {"prompt": None, "known_tokens": [known] * batch}
    examples = pipe.model.examples
    return call | {"prompt": [examples[(first + i) % len(examples)] for i in range(batch)]}


def _figures(calls: Sequence[tuple[float, Sequence[Stats]]]) -> Record:
    """From each call's seconds and its images' statistics."""
    images = [image for _, batch in calls for image in batch]
    return {
        "window": statistics.mode(image.window for image in images),
        "steps": statistics.fmean(image.steps for image in images),
        # A batch takes as many steps as its slowest image.
        "step_seconds": statistics.median(
            seconds / max(image.steps for image in batch) for seconds, batch in calls
        ),
        "seconds": statistics.median(seconds / len(batch) for seconds, batch in calls),
    }
