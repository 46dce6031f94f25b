"""LANTERN (Jang et al., arXiv 2410.03355) and LANTERN++ (Park et al., arXiv 2502.06352)."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from vargen.acceleration.rules.base import RejectionSampling, Trial
from vargen.engine.loaded_model import PerModel
from vargen.engine.step import Setup
from vargen.tokenizers.neighbours import neighbour_table
from vargen.utils.arithmetic import is_portable, wide
from vargen.utils.sampling import check_number

PAPER_CODEBOOK = 16_384
SHARED_ENTRIES, MAX_TABLE_ENTRIES = 2**24, 2**28
_TABLES: PerModel[Tensor] = PerModel(most=2)


def _scaled(k: int, vocab: int) -> int:
    return min(max(5, round(k * vocab / PAPER_CODEBOOK)), vocab - 1)


class Lantern(RejectionSampling):
    """Lets a draft borrow the mass of its nearest codes, nearest first, up to a bound.

    Ours: a rejection draws from the ordinary residual, which COOL-SD shows to bias least.
    """

    paper_k: int

    def __init__(self, setup: Setup, k: int | None) -> None:
        super().__init__(setup)
        loaded_model = setup.loaded_model
        vocab = loaded_model.model.core.vocab_size
        most = min(vocab - 1, MAX_TABLE_ENTRIES // vocab)
        k = _scaled(self.paper_k, vocab) if k is None else k
        count = width = check_number("k", k, 0, most, whole=True)
        if is_portable():  # one table for the usual values; the first arithmetic's ties follow k
            width = max(count, min(_scaled(Additive.paper_k, vocab), most, SHARED_ENTRIES // vocab))
        tokenizer = loaded_model.model.tokenizer
        self.neighbours = _TABLES.get(
            loaded_model,
            (tokenizer, width),
            lambda: neighbour_table(tokenizer.code_vectors()[:vocab], width).to(
                loaded_model.device
            ),
        )[:, :count]

    @abstractmethod
    def bound(self, p_draft: Tensor) -> Tensor | float:
        """The most mass that may move onto a draft of probability `p_draft`, [..., 1]."""

    def lent(self, p: Tensor, draft: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The neighbours of `draft` [..., 1], what each lends of `p`, [..., k], and its new p."""
        near, p_draft = self.neighbours[draft[..., 0]].long(), p.gather(-1, draft)
        mass = p.gather(-1, near)
        moved = mass * (mass.cumsum(-1) <= self.bound(p_draft))
        return near, moved, p_draft + wide(moved).sum(-1, keepdim=True).float()

    def relax(self, p: Tensor, draft: Tensor) -> Tensor:
        """`p` [..., vocab] with the neighbours' mass moved onto `draft` [..., 1]."""
        near, moved, p_draft = self.lent(p, draft)
        return p.scatter_add(-1, near, -moved).scatter_(-1, draft, p_draft)

    def chance(self, trial: Trial) -> Tensor:
        chance = self.lent(trial.p, trial.draft)[2] / trial.q_draft
        if trial.greedy is None:
            return chance
        best = self.relax(wide(trial.guided).softmax(-1).float(), trial.draft).argmax(
            -1, keepdim=True
        )
        return torch.where(trial.greedy, (best == trial.draft).float(), chance)


class Additive(Lantern):
    """LANTERN: at most `delta` moves, which bounds the total variation at each draft."""

    paper_k = 1000

    def __init__(self, setup: Setup, k: int | None, delta: float) -> None:
        super().__init__(setup, k)
        self.delta = delta

    def bound(self, p_draft: Tensor) -> float:
        return self.delta


class Multiplicative(Lantern):
    """LANTERN++: a draft's probability grows by a factor of at most `lambda`."""

    paper_k = 10

    def __init__(self, setup: Setup, k: int | None, **options: Any) -> None:
        super().__init__(setup, k)
        self.factor: float = options["lambda"]  # a keyword, so it cannot be a parameter

    def bound(self, p_draft: Tensor) -> Tensor:
        return (self.factor - 1) * p_draft
