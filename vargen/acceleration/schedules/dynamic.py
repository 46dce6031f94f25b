"""The raster schedule, with a tree whose shape a learned drafter chooses at every step."""

from __future__ import annotations

from functools import partial

import torch

from vargen.acceleration.proposers.dynamic import BREADTH, DynamicTree, grow
from vargen.acceleration.proposers.growing import GrowingProposer, LearnedDrafter
from vargen.acceleration.rules.base import Acceptance, Proposal
from vargen.acceleration.schedules.raster import SpeculativeDecoder
from vargen.acceleration.trees import forked
from vargen.engine.feed import Feed
from vargen.engine.noise import SharedNoise
from vargen.engine.step import Setup
from vargen.utils.errors import VargenError


class DynamicTreeDecoder(SpeculativeDecoder):
    """`tree` is only the chain of its depths. Drafts involve no chance, so each has q = 1."""

    drafts: GrowingProposer
    grows_trees = True

    def __init__(self, setup: Setup, window: int, acceptance: Acceptance) -> None:
        if not isinstance(drafter := setup.proposer, LearnedDrafter) or window < 2:
            raise VargenError(
                "tree=dynamic needs a learned drafter, and a window of 2 or more. Name one with "
                "draft=, or omit tree."
            )
        self.size, chain = window, partial(forked, branches=1, depth=1)
        super().__init__(setup, chain, min(drafter.levels + 1, window), drafter, acceptance, window)

    @property
    def current_window(self) -> int:
        return self.size

    def step(self) -> None:
        shared, root = SharedNoise(self.noise, self.count + self.tree.nodes), self.count - 1
        tree = grow(self.drafts, shared, self.tree.size - 1, self.size)
        positions = root + tree.depth
        active = tree.exists & (positions < self.layout.length - 1)
        feed = Feed(tree.tokens, positions, active, root + tree.nodes, ancestors=tree.ancestors)
        self.verify(tree, feed, self._children(tree), shared)

    def _children(self, tree: DynamicTree) -> Proposal:
        nodes = tree.nodes
        siblings = min(BREADTH, len(nodes) - 1)
        room = len(nodes) * siblings
        index = torch.where(tree.exists & (nodes > 0), tree.parent * siblings + tree.rank, room)
        placed = (self.zeros(room + 1) - 1).scatter_(1, index, tree.tokens)[:, :room]
        placed = placed.unflatten(1, (len(nodes), siblings))
        offered, no_q = placed >= 0, self.zeros(len(nodes), 0, dtype=torch.float32)
        return Proposal(placed.clamp(min=0), offered, no_q, offered[..., 0], certain=True)
