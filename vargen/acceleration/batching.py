"""Keeps a decoder's rows full: a finished image's row goes to the next waiting job."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vargen.acceleration.decoder import Decoder, Job

# Asking a GPU what has finished makes the host wait, so it is asked only this often.
STEPS_BETWEEN_POLLS = 8


@dataclass(frozen=True)
class Stats:
    """What one image cost.

    Attributes:
        steps: Forward passes of the model, prefill included. A drafting model's are not counted.
        seconds: From its prefill to its last token, shared with the rest of its batch.
        tokens_processed: Image tokens fed to the model, rejected drafts included.
    """

    steps: int
    seconds: float
    tokens_processed: int


@dataclass(frozen=True)
class Finished:
    """One image's tokens and the step at which each was settled; both int64 [rows, columns]."""

    index: int
    tokens: Tensor
    settled: Tensor
    stats: Stats


@dataclass(frozen=True)
class Progress:
    """The images in flight. Its tensors are read on demand and are valid during the callback.

    Attributes:
        step: Passes that the whole call has made since its first prefill.
        finished: Images that are complete.
    """

    step: int
    finished: int
    _decoder: Decoder
    _rows: dict[int, int]

    @property
    def indices(self) -> list[int]:
        """Each image's place in the call."""
        return list(self._rows.values())

    @property
    def tokens(self) -> Tensor:
        """int64 [images, rows, columns]. A cell that is not settled holds a draft, or 0."""
        return self._decoder.layout.to_grid(self._decoder.tokens[list(self._rows)])

    @property
    def settled(self) -> Tensor:
        """The step at which each cell was settled, or 0; int64 [images, rows, columns]."""
        return self._decoder.layout.to_grid(self._decoder.settled[list(self._rows)])

    @property
    def images_done(self) -> float:
        """Finished images, plus the settled share of the others."""
        return self.finished + float((self.settled > 0).float().mean((1, 2)).sum())


def decode_all(
    decoder: Decoder, jobs: Iterable[Job], on_step: Callable[[Progress], object] | None = None
) -> Iterator[Finished]:
    """Draw the jobs, yielding each as it finishes, which need not be in order."""
    waiting = enumerate(jobs)
    rows: dict[int, int] = {}
    started: dict[int, float] = {}
    burst = 1 if decoder.device.type == "cpu" else STEPS_BETWEEN_POLLS
    step = finished = 0
    paused = 0.0  # time that the caller spends between images is not theirs

    while True:
        # The mode is left around each yield, or it would leak into the caller.
        with torch.inference_mode():
            free = [row for row in range(decoder.setup.batch_size) if row not in rows]
            for row, (index, job) in zip(free, waiting, strict=False):
                rows[row], started[row] = index, time.perf_counter() - paused
                decoder.admit(row, job)
            if not rows:
                return
            while not (done := _finished_rows(decoder, rows)):
                decoder.tune()
                for _ in range(burst):
                    decoder.step()
                    step += 1
                    if on_step:
                        on_step(Progress(step, finished, decoder, rows))
        now = time.perf_counter()
        for row in done:
            stats = Stats(
                int(decoder.steps[row]), now - paused - started[row], int(decoder.processed[row])
            )
            grids = (
                decoder.layout.to_grid(x[row]).cpu() for x in (decoder.tokens, decoder.settled)
            )
            tokens, settled = grids
            finished += 1
            yield Finished(rows.pop(row), tokens, settled, stats)
        paused += time.perf_counter() - now


def _finished_rows(decoder: Decoder, rows: Iterable[int]) -> list[int]:
    running = decoder.running.tolist()
    return [row for row in rows if not running[row]]
