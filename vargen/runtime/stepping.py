"""Runs a decoder's steps as its model is configured to, and keeps it for the next call."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from vargen.acceleration.decoder import Decoder, Job
from vargen.engine.graphs import Step
from vargen.engine.runner import Runner
from vargen.runtime.tuning import Tuning

# Beside the one in use, so that calls which take turns need not record their graphs again.
MAX_IDLE, MAX_IDLE_BYTES = 3, 2**30
SMALL_CACHE = 2**26  # bytes; a larger model's kernel calls cost nothing to record again


class Stepper:
    """A decoder, with a compiled or recorded step for each shape that it has taken.

    Shapes that `Decoder.tune` gives one name must use the very same tensors.

    Attributes:
        seconds: The loop adds each step's time to this, and `tune` clears it.
        replayed: Whether the latest step ran without Python, a rule's `chance` aside.
    """

    def __init__(self, decoder: Decoder, method: Hashable = None) -> None:
        self.decoder, self.seconds, self.replayed = decoder, 0.0, False
        self.tuning = Tuning(decoder, method) if decoder.tunable else None
        self._runner = Runner(decoder.setup.loaded_model, decoder, lambda: _results(decoder))
        self._steps: dict[Hashable, tuple[Step, bool]] = {}
        self._shape: Hashable = None
        self._memory: list[int] = []

    def admit(self, lane: int, job: Job) -> None:
        """See `Decoder.admit`."""
        self.decoder.admit(lane, job)
        if self.tuning:
            self.tuning.restart(lane)

    def tune(self) -> None:
        """Choose the shapes of the steps that follow."""
        if self.tuning:
            self._shape, self.seconds = self.tuning.next_window(self.seconds), 0.0
            self.decoder.set_window(self._shape)
        else:
            self._shape = self.decoder.tune()

    def step(self) -> None:
        """Take one step. The first of each shape also pays for compilation and capture."""
        engines = self.decoder.engines
        if (memory := [engine.cache.prefix_length for engine in engines]) != self._memory:
            self._memory, self._steps = memory, {}  # a cache has grown, and so has moved
            self._runner.forget()
        key = (self._shape, *[engine.variant for engine in engines])
        if known := self._steps.get(key):
            step, self.replayed = known
            return step()
        step = self._runner.first_step(eager := self.decoder.step, self.decoder.repeatable)
        self.replayed = step is not eager
        self._steps[key] = step, self.replayed
        self.seconds = math.nan  # it says nothing about the later ones

    @property
    def has_recordings(self) -> bool:
        """Whether some shape's steps are replayed."""
        return any(replayed for _, replayed in self._steps.values())

    def usual_shape(self, lane: int) -> tuple[int | None, int | None]:
        """The window and draft depth of most of an image's steps. Call `tune` before the next."""
        if self.tuning:
            self.decoder.set_window(self.tuning.usual_window(lane))
        return self.decoder.current_window, self.decoder.draft_depth


def step_function(decoder: Decoder) -> Step:
    """Steps a decoder at its present width, as a pipeline would. Call it in inference mode.

    Its first call is slow on CUDA, or when compiling, so leave that one out of a timing.
    """
    stepper = Stepper(decoder)
    stepper.tune()
    return stepper.step


def _results(decoder: Decoder) -> Tensor:
    """int64 [images, n]. It omits the column for masked writes, which race on a GPU."""
    counts = torch.stack((decoder.steps, decoder.processed, decoder.running.long()), dim=1)
    return torch.cat((decoder.tokens[:, :-1], decoder.settled[:, :-1], counts), dim=1)


class IdleSteppers:
    """Holds the steppers of the latest calls. A call takes its own out, so no two share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: list[tuple[object, Stepper]] = []

    def take(self, key: object) -> Stepper | None:
        """The stepper that was kept under `key`. Large others are dropped, to make room."""
        with self._lock:
            found = next((pair for pair in self._held if pair[0] == key), None)
            self._held = [pair for pair in self._held if pair is not found]
            while len(self._held) > MAX_IDLE or self.cache_bytes > MAX_IDLE_BYTES:
                del self._held[0]
        return found[1] if found else None

    def keep(self, key: object, stepper: Stepper) -> None:
        """Hold it, unless it has no graph or compiled code that would be worth the memory."""
        small = stepper.has_recordings and _cache_bytes(stepper) < SMALL_CACHE
        if small or not stepper.decoder.setup.loaded_model.execution.is_eager:
            with self._lock:
                self._held = [*self._held[-MAX_IDLE:], (key, stepper)]

    def clear(self) -> None:
        """Drop them all."""
        with self._lock:
            self._held = []

    @property
    def cache_bytes(self) -> int:
        """Memory that looks taken, but can be the next call's."""
        return sum(_cache_bytes(held) for _, held in self._held)


def _cache_bytes(stepper: Stepper) -> int:
    return sum(engine.cache.tensor.nbytes for engine in stepper.decoder.engines)
