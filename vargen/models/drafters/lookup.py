"""The drafter of format 1, which reads the cell to the left and the row above, a cell to a pass.

Nothing trains one now. It stays because its folders open, and pictures that it drafted redraw.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.drafters.parts import ABOVE, EDGE_KINDS, Block


@dataclass(frozen=True)
class LookupConfig:
    """`width` is the model's."""

    width: int
    ffn_width: int
    blocks: int


class LookupNetwork(nn.Module):
    """Estimates the guided state that predicts a position."""

    def __init__(self, config: LookupConfig) -> None:
        super().__init__()
        self.config = config
        self.mix = nn.Linear((2 + ABOVE) * config.width, config.width, bias=False)
        self.edges = nn.Parameter(torch.zeros(EDGE_KINDS, config.width))
        blocks = (Block(config.width, config.ffn_width) for _ in range(config.blocks))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, left: Tensor, fed: Tensor, above: Tensor, edge: Tensor) -> Tensor:
        """Returns [..., width].

        Args:
            left: The state that predicted the position before, or its estimate; [..., width].
            fed: The model's input for the token there, guided likewise; [..., width].
            above, edge: See `surroundings`; [..., ABOVE, width], with zeros for none, and [...].
        """
        parts = [part.to(self.edges.dtype) for part in (left, fed, above.flatten(-2))]
        return self.blocks(self.mix(torch.cat(parts, dim=-1)) + F.embedding(edge, self.edges))
