"""vargen's own drafter, which looks at the cell to the left and at the row above.

It has no attention and no cache. It works on *guided* states, u + s (c - u), so one pass of it and
one of the head serve both branches of classifier-free guidance.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.layout import Layout
from vargen.models.transformer.config import CoreConfig
from vargen.utils.arithmetic import wide

ABOVE = 3  # the states that predicted the cell above and the two after it
EDGE_KINDS = 15  # five kinds of column by three of row
NORM_EPS = 1e-6
MAX_FFN_WIDTH = 2048


@dataclass(frozen=True)
class LookupConfig:
    """`width` is the model's."""

    width: int
    ffn_width: int
    blocks: int

    @staticmethod
    def suiting(core: CoreConfig) -> LookupConfig:
        """The size that `vargen train-drafter` gives a model."""
        return LookupConfig(core.width, min(core.ffn_width, MAX_FFN_WIDTH), 1)


class Block(nn.Module):
    """SwiGLU with a residual. Its norm has no weight, as `gate_up` would absorb it."""

    def __init__(self, config: LookupConfig) -> None:
        super().__init__()
        self.gate_up = nn.Linear(config.width, 2 * config.ffn_width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float() if x.requires_grad else wide(x)  # for drafts that no processor changes
        normed = F.rms_norm(exact, x.shape[-1:], eps=NORM_EPS).to(x.dtype)
        gate, up = self.gate_up(normed).chunk(2, dim=-1)
        return x + self.down(F.silu(gate.to(exact.dtype)).to(up.dtype) * up)


class LookupNetwork(nn.Module):
    """Estimates the guided state that predicts a position."""

    def __init__(self, config: LookupConfig) -> None:
        super().__init__()
        self.config = config
        self.mix = nn.Linear((2 + ABOVE) * config.width, config.width, bias=False)
        self.edges = nn.Parameter(torch.zeros(EDGE_KINDS, config.width))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.blocks)))

    def forward(self, left: Tensor, fed: Tensor, above: Tensor, edge: Tensor) -> Tensor:
        """Returns [..., width].

        Args:
            left: The state that predicted the position before, or its estimate; [..., width].
            fed: The model's input for the token there, guided likewise; [..., width].
            above, edge: See `surroundings`; [..., ABOVE, width], with zeros for none, and [...].
        """
        parts = [part.to(self.edges.dtype) for part in (left, fed, above.flatten(-2))]
        return self.blocks(self.mix(torch.cat(parts, dim=-1)) + F.embedding(edge, self.edges))


def surroundings(layout: Layout) -> tuple[Tensor, Tensor]:
    """Where each position looks, and how it lies to the image's edges. Any size will do.

    Returns:
        The positions above, negative outside the image, int64 [length + 1, ABOVE]; and a row of
        `LookupNetwork.edges`, int64 [length + 1].
    """
    above, edges = (torch.zeros(layout.length + 1, *x, dtype=torch.int64) for x in ([ABOVE], []))
    for first, grid in layout.grids:  # each overwrites the run-on of the one before
        positions = torch.arange(layout.length + 1 - first)
        places = positions[:, None] - (grid.stride - torch.arange(ABOVE)).clamp(min=1)
        row, column = positions // grid.stride, positions % grid.stride
        across = column.clamp(max=2) + (column + 3 - grid.stride).clamp(min=0)
        above[first:] = places + first * (places >= 0)
        edges[first:] = across * 3 + row.clamp(max=2)
    return above, edges
