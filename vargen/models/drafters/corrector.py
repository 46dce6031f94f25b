"""vargen's own drafter. It corrects the model's last pass for the tokens that have changed since.

A pass leaves a state for every position of its window, stale only because some tokens before it are
now others. The corrector never reads its own estimates, only tokens, so it can draft a whole window
at once, and again on its own drafts: a *sweep*.

It works on *guided* states, u + s (c - u), so one pass of it and one of the head serve both
branches of classifier-free guidance.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.base import Model
from vargen.models.drafters.parts import ABOVE, EDGE_KINDS, Block, unit_rms

STATES = 2 + ABOVE  # of the cell, of the one before it, and of those above
LEFT = 3  # tokens before the cell
TOKENS = 2 * LEFT + 2  # those as they are now, two above, and those as the model was fed them
REACHES = 8  # how far a cell lies past the last pass; the last stands for all further ones
CHANGES = EDGE_KINDS + REACHES  # the first of the kinds that say which left tokens have changed
RANK, MAX_FFN_WIDTH = 64, 2048


@dataclass(frozen=True)
class CorrectorConfig:
    """`width` and `vocab_size` are the model's.

    Attributes:
        rank: The size of its own embedding of a code.
        reads_prompt: Whether the model adds a vector of the prompt to every input.
    """

    width: int
    vocab_size: int
    ffn_width: int
    blocks: int
    rank: int
    reads_prompt: bool

    @staticmethod
    def suiting(model: Model) -> CorrectorConfig:
        """The size that `vargen train-drafter` gives a model."""
        core = model.core
        sizes = (min(core.ffn_width, MAX_FFN_WIDTH), 1, min(core.width, RANK))
        return CorrectorConfig(core.width, core.vocab_size, *sizes, model.prompts_every_position)


class CorrectorNetwork(nn.Module):
    """Estimates the guided state that predicts a cell."""

    def __init__(self, config: CorrectorConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.codes = nn.Parameter(torch.zeros(config.vocab_size, config.rank))
        self.kinds = nn.Parameter(torch.zeros(CHANGES + 2**LEFT, width))
        self.context = nn.Linear((STATES + config.reads_prompt) * width, width, bias=False)
        self.mix = nn.Linear(TOKENS * config.rank, width, bias=False)
        self.blocks = nn.Sequential(*(Block(width, config.ffn_width) for _ in range(config.blocks)))
        self.gate = nn.Linear(width, width, bias=False)

    def read(self, states: Tensor, edge: Tensor, reach: Tensor) -> Tensor:
        """The part of its input that is the same in every sweep of a step, [..., width].

        Args:
            states: The `STATES`, then any vector of the prompt; [..., 5 or 6, width].
            edge, reach: A row of `surroundings`' table, and how far past the last pass; [...].
        """
        reach = EDGE_KINDS + reach.clamp(0, REACHES - 1)
        x = self.context(states.flatten(-2).to(self.kinds.dtype))
        return x + F.embedding(edge, self.kinds) + F.embedding(reach, self.kinds)

    def forward(self, context: Tensor, stale: Tensor, tokens: Tensor) -> Tensor:
        """What `read` gave and the cell's state, [..., width], and `TOKENS` -> [..., width]."""
        changed = tokens[..., :LEFT] != tokens[..., -LEFT:]
        kind = CHANGES + changed[..., 0] + 2 * changed[..., 1] + 4 * changed[..., 2]
        x = self.mix(F.embedding(tokens, self.codes).flatten(-2))
        x = self.blocks(x + context + F.embedding(kind, self.kinds))
        gate = self.gate(unit_rms(x)).float()
        # Not a sigmoid: an exponential would round by the processor.
        return stale + (0.5 + 0.5 * gate / (1 + gate.abs())) * (x - stale)
