"""What a source of drafts must do, and two helpers for writing one."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.rules.base import Proposal, Verdict
from vargen.engine.feed import Feed
from vargen.engine.noise import Purpose, SharedNoise
from vargen.engine.scores import Scores
from vargen.engine.state import Stateful
from vargen.utils.errors import expect_shape

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder


@dataclass(frozen=True)
class Verified:
    """What a step found, before it is committed.

    Attributes:
        ahead: The position that each depth predicted, int64 [images, depths].
        feed, scores, verdict: For each node of the tree.
        on_path: The accepted nodes, the root included; bool [images, nodes].
        hidden: If the proposer `reads_hidden`, float32 [images, branches, nodes, width].
        on_spine: The nodes that are first choices all the way, bool [images or 1, nodes].
    """

    ahead: Tensor
    feed: Feed
    scores: Scores
    verdict: Verdict
    on_path: Tensor
    hidden: Tensor | None
    on_spine: Tensor


class Proposer(Stateful, ABC):
    """Fills a decoder's tree with drafts at every step.

    Attributes:
        reads_hidden: Whether it gets the model's last hidden states: a step's in `Verified`, and
            during `restart` the prefill's, in `decoder.engine.prefilled`.
        reads_scores: The fields of a step's scores that it reads, as a hint for `Scores.pick`.
        uses_shared_noise: Whether `sample` does so under every rule. That is lossless only if no
            q depends on the shared noise of its own or of a later position.
    """

    reads_hidden = False
    uses_shared_noise = False
    reads_scores: tuple[str, ...] = ()

    def __init__(self, decoder: SpeculativeDecoder) -> None:
        self.decoder = decoder

    @property
    def decoder(self) -> SpeculativeDecoder:
        """Its owner. The reference is weak, so that dropping a decoder frees its cache at once."""
        decoder = self._decoder()
        assert decoder is not None
        return decoder

    @decoder.setter
    def decoder(self, decoder: SpeculativeDecoder) -> None:
        self._decoder = weakref.ref(decoder)

    def restart(self, row: int, job: Job, first: Scores) -> None:
        """Start a lane afresh. `first` are the scores of `job.start`, its last committed token."""

    @abstractmethod
    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        """The candidates after each node.

        Args:
            ahead: The position that each depth predicts, int64 [images, depths].
            shared: The shared noise of those.
        """

    def update(self, step: Verified) -> None:
        """Learn from the step."""

    def passes(self, row: int) -> int:
        """Forward passes of a model of its own that a lane's image has taken."""
        return 0

    def sample(
        self, scores: Scores, shared: SharedNoise, depth: int, nodes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Draw the children of `nodes` [n], all at one depth, with the noise that suits the rule.

        Returns:
            Their codes, and whether `scores` [images, n, vocab] allow each; [images, n, siblings].
        """
        decoder, siblings = self.decoder, self.decoder.tree.siblings
        here = shared.select(slice(depth, depth + 1))
        if decoder.acceptance.reads_q and not self.uses_shared_noise:
            positions = here.positions.expand(-1, len(nodes))
            gumbel = decoder.noise.gumbel(Purpose.DRAFT, positions, nodes)
        elif siblings == 1:
            best = scores.pick(here)[..., None]
            return best, best >= 0
        else:
            gumbel = here.gumbel()
        return best_candidates(scores.logits + gumbel, siblings)


ProposerFactory = Callable[["SpeculativeDecoder"], Proposer]


class GuessProposer(Proposer):
    """Drafts that involve no chance. Override `guess`; any rule can then verify them."""

    @abstractmethod
    def guess(self, ahead: Tensor) -> Tensor:
        """A code for each of the positions `ahead`; both int64 [images, depths].

        `decoder.tokens` holds the first `decoder.count` tokens. Positions may lie past the end.
        """

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder, tree = self.decoder, self.decoder.tree
        guess = self.guess(ahead)
        expect_shape(self, "guess", guess, ahead.shape)
        if decoder.layout.end_of_line:
            guess = guess.masked_fill(decoder.layout.is_forced(ahead), 0)
        drafts = decoder.by_node(guess)[..., None]
        vocab = decoder.noise.vocab_size if decoder.acceptance.reads_q else 0
        q = decoder.zeros(tree.size, vocab, dtype=torch.float32)
        if vocab:
            q.scatter_(-1, drafts, 1.0)
        offered = F.pad(drafts >= 0, (0, tree.siblings - 1))
        return Proposal(drafts.expand_as(offered), offered, q, offered[..., 0])


def best_candidates(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top codes of log q + Gumbel noise [..., vocab]: a sample without replacement.

    Returns:
        The codes, and whether `q` allows each; both [..., count].
    """
    values, codes = keys.topk(min(count, keys.shape[-1]))
    gap = (0, count - codes.shape[-1])
    return F.pad(codes, gap), F.pad(values > -torch.inf, gap)
