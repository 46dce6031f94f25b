"""Runs a decoder's steps as its network is configured to, and keeps it for the next call."""

from __future__ import annotations

import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from vargen.acceleration.decoder import Decoder
from vargen.acceleration.schedules.chain import ChainDecoder
from vargen.engine.graphs import Step
from vargen.engine.runner import Runner

# Beside the one in use, so that calls which take turns need not record their graphs again.
MAX_IDLE, MAX_IDLE_BYTES = 3, 2**30


class Stepper:
    """A decoder, with a compiled or recorded step for each shape that it has taken.

    Shapes that `Decoder.tune` gives one name must use the very same tensors.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._runner = Runner(decoder.setup.network, decoder, lambda: _results(decoder))
        self._steps: dict[Hashable, Step] = {}
        self._shape: Hashable = None
        self._memory: list[int] = []
        self._eager = decoder.setup.network.execution.is_eager

    @property
    def replayed(self) -> bool:
        """Whether a step runs whole, and not as Python."""
        return self._runner.recorder is not None or isinstance(self.decoder, ChainDecoder)

    def tune(self) -> None:
        """Let the decoder choose the shapes of the steps that follow."""
        self._shape = self.decoder.tune()

    def step(self) -> None:
        """Take one step. The first of each shape also pays for compilation and capture."""
        if self._eager:
            return self.decoder.step()
        engines = self.decoder.engines
        if (memory := [engine.cache.prefix_length for engine in engines]) != self._memory:
            self._memory, self._steps = memory, {}  # a cache has grown, and so has moved
            self._runner.forget()
        key = (self._shape, *(engine.variant for engine in engines))
        if (step := self._steps.get(key)) is None:
            self._steps[key] = self._runner.first_step(self.decoder.step)
        else:
            step()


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
        if not stepper.decoder.setup.network.execution.is_eager:
            with self._lock:
                self._held = [*self._held[-MAX_IDLE:], (key, stepper)]

    def clear(self) -> None:
        """Drop them all."""
        with self._lock:
            self._held = []

    @property
    def cache_bytes(self) -> int:
        """Memory that looks taken, but can be the next call's."""
        return sum(
            engine.cache.tensor.nbytes for _, held in self._held for engine in held.decoder.engines
        )
