"""What every learned drafter shares: a tree grows from the model's states, a depth to a pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Proposer, best_candidates
from vargen.acceleration.rules.base import Proposal
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.utils.lazy import lazy

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder

MAX_LOGIT = 1e4


class LearnedDrafter(ABC):
    """A drafter made ready for one model. Called with a decoder, it gives that its proposer.

    Attributes:
        levels: Of its dynamic tree.
    """

    levels = 5

    def __init__(self, loaded_model: LoadedModel) -> None:
        # Not the loaded model itself, which holds the drafter and would then never be freed.
        self.model, self.backend, self.device = (
            loaded_model.model,
            loaded_model.backend,
            loaded_model.device,
        )

    @abstractmethod
    def __call__(self, decoder: SpeculativeDecoder) -> GrowingProposer: ...

    def placed(self, tensor: Tensor) -> Tensor:
        """On its back end's device, in its dtype."""
        return tensor.to(self.backend.dtype).to(self.device)

    @lazy
    def head(self) -> Callable[[Tensor], Tensor]:
        """The model's, as a drafter has none of its own."""
        return self.backend.head(self.model)


class GrowingProposer(Proposer):
    """A node's *estimate* stands for the model's state there; float32 [images, nodes, channels]."""

    reads_hidden = True
    state: ClassVar[tuple[str, ...]] = ("_passes",)

    def __init__(self, decoder: SpeculativeDecoder, drafter: LearnedDrafter) -> None:
        super().__init__(decoder)
        self.drafter, self._passes = drafter, decoder.zeros()

    @abstractmethod
    def estimate_root(self) -> Tensor:
        """That of the last committed token, [images, 1, channels]."""

    @abstractmethod
    def estimate(
        self, parents: Tensor, tokens: Tensor, depth: int, nodes: Tensor, ancestors: Tensor, /
    ) -> Tensor:
        """Those of some nodes at one depth, the likeliest first.

        Args:
            parents, tokens: Their parents' estimates, and their own tokens, int64 [images, n].
            nodes: Their numbers, int64 [n]. The root is 0, and a parent's is less than its child's.
            ancestors: The numbers on the way to each, with its own; bool [images or 1, n, numbers].
        """

    def guided(self, estimates: Tensor, position: Tensor) -> Tensor:
        """The states that the head reads for `position` [images, 1]; [images, n, width]."""
        return estimates

    def restart(self, row: int, job: Job, first: Scores) -> None:
        self._passes[row].zero_()

    def passes(self, row: int) -> int:
        return int(self._passes[row])

    def score(self, estimates: Tensor, depth: int) -> Scores:
        """What follows nodes at one depth, filtered as the model's own logits are."""
        position = self.decoder.count + depth
        states = self.guided(estimates, position)
        return self.score_states(states, position.expand(-1, states.shape[1]))

    def score_states(self, states: Tensor, positions: Tensor) -> Scores:
        """Count a pass, whose `states` [images, n, width] predict `positions`, the least first."""
        decoder = self.decoder
        self._passes += positions[:, 0] < decoder.layout.length - 1
        # A drafter that overflows must lose its drafts, and not fail the image.
        finite = self.drafter.head(states).nan_to_num(0.0).clamp(-MAX_LOGIT, MAX_LOGIT)
        return decoder.engine.score(finite[:, None], positions)

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder, tree = self.decoder, self.decoder.tree
        candidates = decoder.zeros(tree.size, tree.siblings)
        offered = decoder.zeros(tree.size, tree.siblings, dtype=torch.bool)
        vocab = decoder.noise.vocab_size if decoder.acceptance.reads_q else 0
        q = decoder.zeros(tree.size, vocab, dtype=torch.float32)
        if tree.levels:
            level = self.estimate_root()
            estimates = level.repeat(1, tree.size, 1)
        for depth, nodes in enumerate(tree.levels):
            if depth:
                parents, ancestors = tree.parent[nodes], tree.ancestors[None, nodes]
                tokens = candidates[:, parents, tree.rank[nodes]]
                level = self.estimate(estimates[:, parents], tokens, depth, nodes, ancestors)
                estimates[:, nodes] = level
            scores = self.score(level, depth)
            best, allowed = self.sample(scores, shared, depth, nodes)
            if tree.siblings > 1 and (greedy := decoder.engine.sampler.greedy()) is not None:
                likeliest, possible = best_candidates(scores.guided, tree.siblings)
                best, allowed = likeliest.where(greedy, best), possible.where(greedy, allowed)
            candidates[:, nodes] = best
            offered[:, nodes] = allowed & (tree.nodes[: tree.siblings] < tree.children[nodes, None])
            if vocab:
                q[:, nodes] = scores.p
        # The last token is never fed, so it needs no draft.
        offered &= decoder.by_node(ahead < decoder.layout.length - 1)[..., None]
        return Proposal(candidates, offered, q, offered[..., 0])
