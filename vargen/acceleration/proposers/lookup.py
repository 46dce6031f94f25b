"""Drafts from a drafter of format 1; see `models/drafters/lookup.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vargen.acceleration.proposers.growing import GrowingProposer
from vargen.acceleration.proposers.own import OwnDrafter, OwnProposer

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder


class LookupDrafter(OwnDrafter):
    def __call__(self, decoder: SpeculativeDecoder) -> LookupProposer:
        return LookupProposer(decoder, self)


class LookupProposer(OwnProposer):
    """A node's estimate is the left state of its children."""

    propose_in_torch = GrowingProposer.propose

    def estimate_root(self) -> Tensor:
        root = self.decoder.count - 1
        return self.estimate(self.memory.states_at(root), self.decoder.tokens.gather(1, root), 0)

    def estimate(self, parents: Tensor, tokens: Tensor, depth: int, *_: Tensor) -> Tensor:
        decoder, memory = self.decoder, self.memory
        position = (decoder.count + depth).clamp(max=decoder.layout.length)
        fed = decoder.engine.embedder(tokens, (position - 1).expand_as(tokens))
        if (vectors := self.prompt_vectors(position)) is not None:
            fed = fed + vectors
        places = memory.above[position]
        above = torch.where(places[..., None] < 0, 0.0, memory.states_at(places.clamp(min=0)))
        above = above.expand(-1, tokens.shape[1], -1, -1)
        estimates = self.module(parents, fed, above, memory.edge[position]).float()
        first = estimates[:, :1]  # drafts a whole row deeper look at it
        memory.states.scatter_(1, position[..., None].expand_as(first), first)
        return estimates
