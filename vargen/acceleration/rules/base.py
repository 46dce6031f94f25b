"""Acceptance: given the model's scores and the drafts for a position, which token stands?"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vargen.engine.backends.operations import Drafts, Tested
from vargen.engine.noise import Noise
from vargen.engine.scores import Scores
from vargen.engine.state import Stateful
from vargen.engine.step import Setup
from vargen.utils.errors import expect_shape


@dataclass(frozen=True)
class Proposal:
    """The drafts for the position after each input.

    Attributes:
        candidates: Sampled from `q` without replacement, int64 [images, inputs, siblings].
        offered: Which candidates exist; shaped like them, and true for a leading run.
        q: The distribution that they were really drawn from, [images, inputs, vocab].
        drawn: True if a model gave `q`, false for a fresh guess; bool [images, inputs].
        depth, greedy: For `Trial`; the schedule fills them in. `depth` is int64 [inputs],
            or [images, inputs].
        certain: Whether each candidate was chosen outright, so that its own q is 1. `q` is unused.
    """

    candidates: Tensor
    offered: Tensor
    q: Tensor
    drawn: Tensor
    depth: Tensor | None = None
    greedy: Tensor | None = None
    certain: bool = False

    @property
    def drafts(self) -> Drafts:
        """As a back end's operations take it."""
        return Drafts(self.candidates, self.offered, self.q, self.drawn)


@dataclass(frozen=True)
class Verdict:
    """What verification made of each input; all int64 [images, inputs].

    Attributes:
        token: What to commit if the input turns out to be right.
        unbiased: What the lossless test gives with the same numbers: a sample from the model.
        target_token: The seed's own choice, as plain sampling would make it.
    """

    token: Tensor
    unbiased: Tensor
    target_token: Tensor


class Acceptance(Stateful, ABC):
    """Verifies every input of a step at once.

    Attributes:
        reads_q: If false, a proposer may leave `Proposal.q` empty, and samples its drafts with
            the shared noise, which makes them likelier to be the seed's own choice.
    """

    reads_q = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @property
    def reads_scores(self) -> tuple[str, ...]:
        """The fields that `verify` reads, as a hint for `Scores.pick`."""
        return ()

    @abstractmethod
    def verify(
        self,
        scores: Scores,
        proposal: Proposal,
        target_token: Tensor,
        positions: Tensor,
        noise: Noise,
    ) -> Verdict:
        """`target_token` is the seed's choice at the predicted `positions`; [images, inputs]."""


class SeedChoice(Acceptance):
    """A draft passes only if it is the seed's own choice, so the tokens are plain sampling's."""

    reads_q = False

    def verify(
        self,
        scores: Scores,
        proposal: Proposal,
        target_token: Tensor,
        positions: Tensor,
        noise: Noise,
    ) -> Verdict:
        return Verdict(target_token, target_token, target_token)


@dataclass(frozen=True)
class Trial:
    """One draft before the test.

    Attributes:
        draft: int64 [..., 1], ready for `gather`.
        p: The model's distribution, less what earlier siblings used up; [..., vocab].
        q: The distribution that the draft was drawn from, [..., vocab].
        guided: The model's logits before temperature and filters, [..., vocab].
        position: The draft's place in the token sequence, int64 [..., 1].
        depth: How far it lies past the last committed token, from 1; int64 [..., 1].
        greedy: Which images have a temperature of 0, bool [images, 1, 1]; None if none has.
    """

    draft: Tensor
    p: Tensor
    q: Tensor
    guided: Tensor
    position: Tensor | None = None
    depth: Tensor | None = None
    greedy: Tensor | None = None

    @property
    def p_draft(self) -> Tensor:
        """[..., 1]."""
        return self.p.gather(-1, self.draft)

    @property
    def q_draft(self) -> Tensor:
        """[..., 1]."""
        return self.q.gather(-1, self.draft)


class RejectionSampling(Acceptance):
    """Speculative sampling (Leviathan et al., 2023), over siblings in turn. It is lossless.

    A relaxed rule overrides `chance`. That applies only to drafts that a model drew; fresh guesses
    always face the strict test. After a rejection the token comes from the ordinary residual.
    """

    def chance(self, trial: Trial) -> Tensor:
        """The probability of accepting each draft, [..., 1]. Values above 1 count as 1."""
        return trial.p_draft / trial.q_draft

    @property
    def is_relaxed(self) -> bool:
        """Whether `chance` is overridden."""
        return type(self).chance is not RejectionSampling.chance

    @property
    def reads_scores(self) -> tuple[str, ...]:
        return ("p", "guided") if self.is_relaxed else ("p",)

    def verify(
        self,
        scores: Scores,
        proposal: Proposal,
        target_token: Tensor,
        positions: Tensor,
        noise: Noise,
    ) -> Verdict:
        operations, tested = self.setup.loaded_model.operations, Tested(scores.p, proposal.q)
        chance = None
        position = positions[..., None]
        depth = None if proposal.depth is None else proposal.depth[..., None].expand_as(position)
        for rank in range(proposal.candidates.shape[-1]):
            draft = proposal.candidates[..., rank, None]
            if proposal.certain:
                tested = tested._replace(q=torch.zeros_like(tested.p).scatter_(-1, draft, 1.0))
            if self.is_relaxed:
                trial = Trial(draft, *tested[:2], scores.guided, position, depth, proposal.greedy)
                chance = operations.each_step(partial(self._checked_chance, trial))
            tested = operations.verify(
                tested, proposal.drafts, rank, chance, target_token, positions, noise
            )
        assert tested.token is not None and tested.unbiased is not None
        return Verdict(tested.token, tested.unbiased, target_token)

    def _checked_chance(self, trial: Trial) -> Tensor:
        """float32 [images, inputs]."""
        chance = self.chance(trial)
        if isinstance(chance, int | float):
            chance = trial.p.new_full((), chance)
        # One value for all, for each image or for each input is fine.
        if not isinstance(chance, Tensor) or (
            chance.numel() > 1 and (chance.ndim, chance.shape[-1]) != (trial.draft.ndim, 1)
        ):
            expect_shape(self, "chance", chance, trial.draft.shape)
        return chance.float().expand_as(trial.draft)[..., 0]
