"""The raster schedule: verify a chain or tree of drafts after the last committed token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job, RasterDecoder, is_built_in
from vargen.acceleration.proposers.base import Proposer, Verified
from vargen.acceleration.proposers.dynamic import DynamicTree
from vargen.acceleration.rules.base import Acceptance, Proposal
from vargen.engine.feed import Feed
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.engine.step import Engine, Setup
from vargen.engine.tree import Path, Tree
from vargen.utils.errors import expect_shape

WIDEST_TUNED = 32


class SpeculativeDecoder(RasterDecoder):
    """Node i of the tree is cached i slots after the root; the accepted path is then moved up."""

    state = ("drafts", "acceptance")
    grows_trees = False  # whether a step shapes its own tree, in tensor code

    def __init__(
        self,
        setup: Setup,
        shape: Callable[[int], list[Path]],
        window: int | None,
        drafts: Callable[[SpeculativeDecoder], Proposer],
        acceptance: Acceptance,
        spare_slots: int = 0,
    ) -> None:
        """`shape` makes the tree for a window. With no `window`, the runtime tunes it."""
        self.tunable, window = window is None, window or WIDEST_TUNED
        self.tree = Tree(shape(window), setup.loaded_model.device)
        super().__init__(setup, spare_slots if self.tree.is_chain else self.tree.size)
        self._shape, self._trees = shape, {window: self.tree}
        self.acceptance, self.drafts = acceptance, drafts(self)
        self.engine.keeps_hidden = self.drafts.reads_hidden
        self.repeatable = is_built_in(type(self), type(self.drafts), acceptance.verify)

    def restart(self, row: int, job: Job, first: Scores) -> None:
        super().restart(row, job, first)
        self.drafts.restart(row, job, first)

    def set_window(self, window: int) -> None:
        if window not in self._trees:
            self._trees[window] = Tree(self._shape(window), self.device)
        self.tree = self._trees[window]

    @property
    def current_window(self) -> int:
        return self.tree.size

    @property
    def draft_depth(self) -> int:
        return max(self.tree.spine - 1, self.tree.side_depth)

    def draft_passes(self, lane: int) -> int:
        return self.drafts.passes(lane)

    def step(self) -> None:
        tree = self.tree
        if self.tunable and tree.size == 1 and not self.drafts.reads_hidden:
            return self.sample_next(tree)  # with no drafts, it costs what plain sampling does
        shared = SharedNoise(
            self.noise, self.operations.offset(self.count, tree.nodes[: tree.spine])
        )
        proposal = self._checked(self.drafts.propose(shared.positions, shared))
        self.verify(tree, self.feed(proposal), proposal, shared)

    def verify(
        self, tree: Tree | DynamicTree, feed: Feed, proposal: Proposal, shared: SharedNoise
    ) -> None:
        """Run a tree, and commit the path that stands. `shared` is the noise after each depth."""
        engine, rule, ahead, hidden = self.engine, self.acceptance, shared.positions, None
        if self.drafts.reads_hidden:
            shape = (engine.branches, feed.tokens.shape[1], engine.backend.config.width)
            hidden = self.zeros(*shape, dtype=torch.float32)
        scores = self.run(feed, hidden)
        if not tree.is_chain:
            shared = shared.select(tree.depth)
        predicted = shared.positions
        target_token = scores.pick(shared, *rule.reads_scores, *self.drafts.reads_scores)
        proposal = replace(proposal, depth=tree.distance, greedy=engine.sampler.greedy())
        verdict = rule.verify(scores, proposal, target_token, predicted, self.noise)
        expect_shape(rule, "verify", verdict.token, target_token.shape)
        tokens, on_path = self.operations.accept(
            feed, tree.parent, tree.ancestors, predicted, verdict.token, engine.sampler
        )
        verdict = replace(verdict, token=tokens)
        self.drafts.update(Verified(ahead, feed, scores, verdict, on_path, hidden, tree.on_spine))
        self.keep_path(tree, on_path, engine)
        self.advance(self.commit(predicted, tokens, on_path))

    def _checked(self, proposal: Proposal) -> Proposal:
        nodes = (self.setup.batch_size, self.tree.size)
        for part in (proposal.candidates, proposal.offered):
            expect_shape(self.drafts, "propose", part, (*nodes, self.tree.siblings))
        expect_shape(self.drafts, "propose", proposal.drawn, nodes)
        if self.acceptance.reads_q:
            expect_shape(self.drafts, "propose", proposal.q, (*nodes, self.noise.vocab_size))
        return proposal

    def by_node(self, by_depth: Tensor) -> Tensor:
        """[images, depths, ...] -> [images, nodes, ...]."""
        return by_depth if self.tree.is_chain else by_depth[:, self.tree.depth]

    def feed(self, proposal: Proposal) -> Feed:
        """The tree as inputs."""
        sampler, drafts = self.engine.sampler, proposal.drafts
        return self.operations.lay_out(self.tree, self.tokens, self.count, sampler, drafts)

    def keep_path(self, tree: Tree | DynamicTree, on_path: Tensor, engine: Engine) -> None:
        """Move the accepted nodes' cache entries to the slots of their positions."""
        if not tree.is_chain:
            root, depths = self.count - 1, engine.slots[1 : tree.side_depth + 1]
            at_depth = on_path[:, None] & (tree.depth[..., None, :] == depths[:, None])
            engine.move(root + (at_depth * tree.nodes).sum(-1), root + depths)
