"""Jacobi drafts that need no distribution, for codes too many to hold one over."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Proposer, Verified
from vargen.acceleration.proposers.jacobi import guess_distance
from vargen.acceleration.rules.base import Proposal
from vargen.acceleration.schedules.raster import SpeculativeDecoder
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores


class ChoiceProposer(Proposer):
    """A chain in which each draft is the seed's last choice there. Only `SeedChoice` can verify it.

    A position that is met for the first time repeats the nearest token to its left, or above.

    Attributes:
        reach: Positions before this have a token, int64 [images, 1].
    """

    state = ("reach",)

    def __init__(self, decoder: SpeculativeDecoder, init: str) -> None:
        super().__init__(decoder)
        self.stride = guess_distance(decoder.layout, init)
        self.reach = decoder.zeros(1)

    def restart(self, row: int, job: Job, first: Scores) -> None:
        self.reach[row] = job.start + 1

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder = self.decoder
        last = torch.maximum(self.reach, decoder.count).clamp(max=decoder.layout.length) - 1
        source = ahead + ((last - ahead) // self.stride * self.stride).clamp(max=0)
        drafts = decoder.tokens.gather(1, source.clamp(min=0))[..., None]
        return Proposal(drafts, drafts >= 0, drafts[..., :0].float(), ahead <= last)

    def update(self, step: Verified) -> None:
        decoder, ahead = self.decoder, step.ahead
        decoder.tokens.scatter_(
            1, ahead.clamp(max=decoder.layout.length), step.verdict.target_token
        )
        self.reach.copy_(torch.maximum(self.reach, ahead[:, -1:] + 1))
