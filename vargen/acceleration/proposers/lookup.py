"""Drafts from vargen's own drafter; see `models/drafters/lookup.py`.

Drafting under the position's own noise with a learned forecaster is Predictive Sampling (Wiggers
and Hoogeboom, arXiv 2002.09928).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Verified
from vargen.acceleration.proposers.growing import GrowingProposer, LearnedDrafter
from vargen.acceleration.rules.base import Proposal
from vargen.engine.backends.base import FusedLookup
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.models.drafters.lookup import LookupNetwork, surroundings
from vargen.utils.lazy import lazy

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder


class LookupDrafter(LearnedDrafter):
    """Its weights are made ready for a kernel or for tensor code, whichever is first needed."""

    def __init__(self, weights: LookupNetwork, network: LoadedModel) -> None:
        super().__init__(network)
        self.weights = weights

    def __call__(self, decoder: SpeculativeDecoder) -> LookupProposer:
        return LookupProposer(decoder, self)

    @lazy
    def fused(self) -> FusedLookup | None:
        """The back end's own way to run it, if it has one."""
        return self.backend.fused_lookup(self.weights.state_dict())

    @lazy
    def module(self) -> LookupNetwork:
        """For tensor code. Its products are the back end's."""
        with torch.device("meta"):
            module = LookupNetwork(self.weights.config).requires_grad_(False)
        module.edges = torch.nn.Parameter(self.placed(self.weights.edges), requires_grad=False)
        for name, layer in self.weights.named_modules():
            if isinstance(layer, torch.nn.Linear):
                module.set_submodule(name, self.backend.linear(layer.weight.detach()))
        return module


class LookupProposer(GrowingProposer):
    """A node's estimate is the left state of its children.

    Attributes:
        states: The model's hidden states, guided as its logits are, by the position that each
            predicts; float32 [images, length + 1, width]. The last takes masked writes.
    """

    state = ("states",)
    drafter: LookupDrafter

    def __init__(self, decoder: SpeculativeDecoder, drafter: LookupDrafter) -> None:
        super().__init__(decoder, drafter)
        shape = (decoder.layout.length + 1, drafter.backend.config.width)
        self.states = decoder.zeros(*shape, dtype=torch.float32)
        self.above, self.edge = (x.to(decoder.device) for x in surroundings(decoder.layout))
        self.fused = drafter.fused if decoder.engine.embedder.is_table else None
        if self.fused is None:
            self.module = drafter.module  # made now, and not within a step

    def restart(self, row: int, job: Job, first: Scores) -> None:
        super().restart(row, job, first)
        engine, known, lanes = self.decoder.engine, job.start + 1, slice(row, row + 1)
        assert engine.prefilled is not None and engine.prefilled.hidden is not None
        hidden, predicted = engine.prefilled.hidden[None, :, -known:], engine.slots[None, :known]
        self.states[lanes, :known] = engine.sampler.guide(hidden, predicted, lanes)

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        if self.fused is None:
            return super().propose(ahead, shared)
        decoder = self.decoder
        candidates, offered, q = self.fused.draft(
            decoder.engine,
            decoder.tree,
            decoder.noise,
            (decoder.tokens, decoder.count),
            self.states,
            (self.above, self.edge),
            self._passes,
            decoder.acceptance.reads_q,
        )
        return Proposal(candidates, offered, q, offered[..., 0])

    def estimate_root(self) -> Tensor:
        root = self.decoder.count - 1
        return self.estimate(self._at(root), self.decoder.tokens.gather(1, root), 0)

    def estimate(self, parents: Tensor, tokens: Tensor, depth: int, *_: Tensor) -> Tensor:
        decoder, engine = self.decoder, self.decoder.engine
        position = (decoder.count + depth).clamp(max=decoder.layout.length)
        before = (position - 1).expand_as(tokens)
        fed = engine.embedder(tokens, before)
        if (vectors := engine.prompts.vectors) is not None:
            index = before[:, None, :1, None].expand(-1, engine.branches, -1, fed.shape[-1])
            fed = fed + engine.sampler.guide(vectors.gather(2, index), position)
        places = self.above[position[:, 0]]
        above = torch.where(places[..., None] < 0, 0.0, self._at(places.clamp(min=0)))
        above = above[:, None].expand(-1, tokens.shape[1], -1, -1)
        estimates = self.module(parents, fed, above, self.edge[position]).float()
        self._put(position, estimates[:, :1])  # drafts a whole row deeper look at it
        return estimates

    def update(self, step: Verified) -> None:
        assert step.hidden is not None
        engine, positions = self.decoder.engine, step.feed.positions
        if self.fused:
            return self.fused.keep(engine, self.states, step.hidden, positions, step.on_path)
        predicted = torch.where(step.on_path, positions + 1, self.decoder.layout.length)
        self._put(predicted, engine.sampler.guide(step.hidden, predicted))

    def _at(self, positions: Tensor) -> Tensor:
        """int64 [images, n] -> [images, n, width]."""
        return self.states.gather(1, positions[..., None].expand(-1, -1, self.states.shape[-1]))

    def _put(self, positions: Tensor, states: Tensor) -> None:
        self.states.scatter_(1, positions[..., None].expand_as(states), states)
