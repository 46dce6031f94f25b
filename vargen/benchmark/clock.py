"""Timing of short, repeatable work."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from vargen.runtime.loop import STEPS_BETWEEN_POLLS
from vargen.utils.devices import synchronise

WARM_UP_CALLS = 2
MIN_CALLS = 5


def seconds_in_turns(
    works: Sequence[Callable[[], object]], device: torch.device, budget: float
) -> list[list[float]]:
    """The times of each work's calls. They take turns, so a change of load touches all alike.

    On a GPU a turn is the mean of as many calls as a pipeline queues before it waits for them.
    """
    queued = STEPS_BETWEEN_POLLS.get(device.type, 1)
    for work in [*works] * WARM_UP_CALLS:
        work()
    times: list[list[float]] = [[] for _ in works]
    synchronise(device)
    deadline = time.perf_counter() + budget
    while len(times[0]) < MIN_CALLS or time.perf_counter() < deadline:
        for work, own in zip(works, times, strict=True):
            started = time.perf_counter()
            for _ in range(queued):
                work()
            synchronise(device)
            own.append((time.perf_counter() - started) / queued)
    return times


def median_seconds(work: Callable[[], object], device: torch.device, budget: float) -> float:
    """The median time of a call, after warming up, over about `budget` seconds of calls."""
    return statistics.median(seconds_in_turns([work], device, budget)[0])
