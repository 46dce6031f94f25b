"""Drafts from a smaller model that shares the tokenizer."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Proposer, Verified
from vargen.acceleration.rules.base import Proposal
from vargen.acceleration.schedules.raster import SpeculativeDecoder
from vargen.engine.feed import Feed
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.engine.step import Setup


class DraftModelProposer(Proposer):
    """Grows the tree one depth to a pass of the small model, which has a cache of its own."""

    def __init__(self, decoder: SpeculativeDecoder, setup: Setup) -> None:
        super().__init__(decoder)
        tree = decoder.tree
        self.engine = decoder.add_engine(setup, spare_slots=tree.size)
        self.levels = tree.levels

    def restart(self, row: int, job: Job, first: Scores) -> None:
        assert job.draft_conditioning is not None
        self.engine.admit(row, job.draft_conditioning, job.start)

    def passes(self, row: int) -> int:
        return 1 + (int(self.decoder.steps[row]) - 1) * len(self.levels)

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder, tree = self.decoder, self.decoder.tree
        candidates = decoder.zeros(tree.size, tree.siblings)
        offered = decoder.zeros(tree.size, tree.siblings, dtype=torch.bool)
        reads_q = decoder.acceptance.reads_q
        q = decoder.zeros(
            tree.size, decoder.noise.vocab_size if reads_q else 0, dtype=torch.float32
        )
        proposal = Proposal(candidates, offered, q, offered[..., 0])
        for depth, nodes in enumerate(self.levels):
            scores = self._score_root() if depth == 0 else self._score(nodes, proposal)
            best, allowed = self.sample(scores, shared, depth, nodes)
            candidates[:, nodes] = best
            offered[:, nodes] = allowed & (tree.nodes[: tree.siblings] < tree.children[nodes, None])
            if reads_q:
                q[:, nodes] = scores.p
        return proposal

    def update(self, step: Verified) -> None:
        self.decoder.keep_path(self.decoder.tree, step.on_path, self.engine)

    def _score_root(self) -> Scores:
        """Feed the last two tokens: the one before the root may have been a leaf, never fed."""
        decoder = self.decoder
        positions = decoder.count - 2 + decoder.engine.slots[:2]
        active = (positions >= 0) & decoder.running[:, None]
        tokens = decoder.tokens.gather(1, positions.clamp(min=0))
        return self.engine.step(Feed(tokens, positions, active)).select(slice(1, None))

    def _score(self, nodes: Tensor, so_far: Proposal) -> Scores:
        feed = self.decoder.feed(so_far)
        parts = [feed.tokens, feed.positions, feed.active]
        if feed.slots is not None:
            parts += [feed.slots, feed.mask(feed.slots, self.engine.slots)]
        return self.engine.step(Feed(*(part[:, nodes] for part in parts)))
