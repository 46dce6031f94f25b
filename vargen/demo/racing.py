"""Times methods one after another on one prompt and seed, for a replay side by side."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vargen.acceleration import Method, default_method
from vargen.acceleration.registry import ready_methods
from vargen.demo.task import Task
from vargen.models.base import Model
from vargen.runtime.outputs import Generated
from vargen.runtime.progress import Progress
from vargen.serving.requests import ImageRequest
from vargen.serving.submission import settle

# Runs of each method, by the seconds that the first round stays under: a short race is noisy,
# and cheap to repeat.
ROUNDS = {0.6: 7, 1.5: 5, 10.0: 3, float("inf"): 1}
REPLAY_SECONDS = 4.0
PACES = sorted(digit * 10.0**power for digit in (1, 2, 5) for power in range(-3, 4))


@dataclass(frozen=True)
class Lane:
    """One method's median run: when each step ended, the prefill first, and all runs' seconds."""

    method: Method
    result: Generated
    times: list[float]
    runs: tuple[float, ...] = ()


Lap = tuple[Method, float]  # the run under way, and the share of it that is done
Watch = Callable[[Lap | None], None]


class Race(Task):
    """It has the worker to itself, so that it times true. Its work is a `Lap`, then the lanes."""

    def __init__(self, request: ImageRequest) -> None:
        super().__init__(replace(request, images=1), alone=lambda: race(request, self._watch))
        self._lap: Lap | None = None

    def work(self) -> Lap | tuple[Lane, ...] | None:
        (lanes,) = self.results
        return lanes.result() if lanes.done() and not lanes.cancelled() else self._lap

    def _watch(self, lap: Lap | None) -> None:
        if self.results[0].done():
            raise InterruptedError  # which the pipeline takes as a clean stop
        if lap:
            self._lap = lap
            settle(self.accepted.set_result, None)


def default_rivals(model: Model) -> tuple[str, str]:
    """Plain sampling, against the default method or else the next that suits the model."""
    names = ready_methods(model)
    first = "ar" if "ar" in names else names[0]
    return first, next((name for name in (default_method(model), *names) if name != first), first)


def race(request: ImageRequest, watch: Watch = lambda lap: None) -> tuple[Lane, ...]:
    """A lane for each method: the median of its runs, which take turns with the others'.

    Args:
        watch: Called after every step, now and then with a `Lap`. It may raise to stop the race.
    """
    for method in request.methods:
        watch(None)
        request.pipe.warm_up(request.prompt, method=method, **request.options)
    start = time.perf_counter()
    runs = [[_run(request, method, watch)] for method in request.methods]
    seconds = time.perf_counter() - start
    turns = list(zip(request.methods, runs, strict=True))
    for _ in range(next(count for limit, count in ROUNDS.items() if seconds < limit) - 1):
        turns.reverse()  # so that neither always has the warmer, or the hotter, processor
        for method, own in turns:
            own.append(_run(request, method, watch))
    ranked = (sorted(own, key=lambda lane: lane.times[-1]) for own in runs)
    return tuple(
        replace(own[len(own) // 2], runs=tuple(lane.times[-1] for lane in own)) for own in ranked
    )


def identical(lanes: Sequence[Lane]) -> bool:
    """Whether the images are the same in every pixel."""
    return len({lane.result.image.tobytes() for lane in lanes}) == 1


def replay_pace(lanes: Sequence[Lane]) -> float:
    """Seconds of replay for each measured second: a round number that makes it easy to watch."""
    longest = max(lane.times[-1] for lane in lanes)
    if REPLAY_SECONDS / 2 <= longest <= 3 * REPLAY_SECONDS:
        return 1.0
    return min(PACES, key=lambda pace: abs(np.log(pace * longest / REPLAY_SECONDS)))


def _run(request: ImageRequest, method: Method, watch: Watch) -> Lane:
    ticks: list[float] = []
    told = 0.0

    def tick(progress: Progress) -> None:
        nonlocal told
        ticks.append(time.perf_counter())
        lap = None
        if ticks[-1] - told > 0.5:  # seldom, as it is on the clock
            told, lap = ticks[-1], (method, progress.images_done)
        watch(lap)

    (result,) = request.pipe.stream(
        request.prompt, method=method, seed=request.seed, on_progress=tick, **request.options
    )
    # The prefill has no tick, and a GPU takes a few idle steps past the end.
    ticks, seconds = ticks[: result.stats.steps - 1], result.stats.seconds
    times = [max(0.0, seconds - (ticks[-1] - moment)) for moment in ticks]
    if len(times) < 2:
        return Lane(method, result, [seconds / 2, *times] if times else [seconds])
    return Lane(method, result, [max(0.0, 2 * times[0] - times[1]), *times])
