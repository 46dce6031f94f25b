"""Grouped Speculative Decoding (So et al., arXiv 2508.07747)."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.acceleration.rules.base import RejectionSampling, Trial
from vargen.engine.loaded_model import PerModel
from vargen.engine.step import Setup
from vargen.utils.arithmetic import wide

SAMPLED_CODES = 512
_THRESHOLDS: PerModel[float] = PerModel(most=64)


def _quantile(embeddings: Tensor, share: float) -> float:
    """Of the squared distances between a sample of the codes."""
    sample = embeddings[:: max(1, len(embeddings) // SAMPLED_CODES)].cpu()
    return float(torch.pdist(wide(sample)).square().quantile(share).float())


class Grouped(RejectionSampling):
    """Tests the mass of a group of like codes around the draft, instead of the draft's own.

    Ours: `distance` is a quantile of the squared distances between input embeddings, so it carries
    over between models; codes that the filters forbid join no group and never pass.
    """

    def __init__(self, setup: Setup, group: int, epsilon: float, distance: float) -> None:
        super().__init__(setup)
        self.embeddings = setup.loaded_model.embedder(setup.layout).codes
        vocab = len(self.embeddings)
        self.codes = torch.arange(vocab, device=self.embeddings.device)
        self.above, self.below = min((group - 1) // 2, vocab), min(group // 2, vocab)
        self.epsilon = epsilon
        threshold = _THRESHOLDS.get(
            setup.loaded_model, distance, lambda: _quantile(self.embeddings, distance)
        )
        self.threshold = {0.0: 0.0, 1.0: torch.inf}.get(distance, threshold)

    def chance(self, trial: Trial) -> Tensor:
        p, p_draft = trial.p, trial.p_draft
        ahead = (p > p_draft) | ((p == p_draft) & (self.codes < trial.draft))
        behind = ~ahead & (self.codes != trial.draft)
        # The nearest in rank on each side; a side that runs out is filled with infinities.
        above = torch.where(ahead, p, torch.inf).topk(self.above, largest=False)
        below = torch.where(behind, p, -torch.inf).topk(self.below)
        mass, members = (torch.cat(sides, dim=-1) for sides in zip(above, below, strict=True))
        gaps = self.embeddings[members].float() - self.embeddings[trial.draft].float()
        alike = (mass > 0) & ((mass - p_draft).abs() < self.epsilon)
        alike &= wide(gaps).square().sum(-1).float() < self.threshold
        p_group = p_draft + wide(torch.where(alike, mass, 0)).sum(-1, keepdim=True).float()
        q_others = wide(trial.q.gather(-1, members) * alike).sum(-1, keepdim=True).float()
        q_group = trial.q_draft + q_others
        return torch.where(p_draft > 0, p_group / q_group, 0)
