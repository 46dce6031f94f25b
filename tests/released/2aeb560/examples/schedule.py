"""A schedule: draw several cells a step, and let a neighbour stand in for those not drawn yet.

vargen --plugin examples/schedule.py generate fox --method chunks:size=2
"""

import torch

from vargen.acceleration import (
    Feed,
    Job,
    MethodType,
    Option,
    RasterDecoder,
    Scores,
    Setup,
    register_method,
)


class Chunks(RasterDecoder):
    state = ("fed",)  # what a step changes, beside the base class's own

    def __init__(self, setup: Setup, size: int) -> None:
        super().__init__(setup)
        self.offsets = torch.arange(-size, size - 1, device=self.device)
        self.fed = self.zeros(1)  # slots before this hold settled tokens

    def restart(self, row: int, job: Job, first: Scores) -> None:
        super().restart(row, job, first)
        self.fed[row] = job.start

    def step(self) -> None:
        # The last chunk is fed again, now that it is known, and then the stand-ins.
        positions, last = self.count + self.offsets, self.count - 1
        active = (positions >= self.fed) & (positions < self.layout.length - 1)
        tokens = self.tokens.gather(1, torch.minimum(positions, last).clamp(min=0))
        scores = self.run(Feed(tokens, positions, active & self.running[:, None]))
        drawn = active & (positions >= last)
        self.commit(positions + 1, self.pick(scores, positions + 1), drawn)
        self.fed.copy_(self.count)
        self.advance(drawn.sum(1, keepdim=True))


options = {"size": Option(2, "cells a step; 1 is plain sampling", limits=(1, 64))}
register_method(MethodType("chunks", "Chunks", "lossy", Chunks, options, mixed_sampling=True))
