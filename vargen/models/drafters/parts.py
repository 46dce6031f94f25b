"""What vargen's own drafters are made of."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.layout import Layout
from vargen.utils.arithmetic import wide

ABOVE = 3  # the states that predicted the cell above and the two after it
EDGE_KINDS = 15  # five kinds of column by three of row
NORM_EPS = 1e-6


def unit_rms(x: Tensor) -> Tensor:
    """A norm with no weight, as the product after it would absorb that."""
    return F.rms_norm(_exact(x), x.shape[-1:], eps=NORM_EPS).to(x.dtype)


def _exact(x: Tensor) -> Tensor:
    return x.float() if x.requires_grad else wide(x)  # for drafts that no processor changes


class Block(nn.Module):
    """SwiGLU with a residual."""

    def __init__(self, width: int, ffn_width: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * ffn_width, bias=False)
        self.down = nn.Linear(ffn_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(unit_rms(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(_exact(gate)).to(up.dtype) * up)


def surroundings(layout: Layout) -> tuple[Tensor, Tensor]:
    """Where each position looks, and how it lies to the image's edges. Any size will do.

    Returns:
        The positions above, negative outside the image, int64 [length + 1, ABOVE]; and one of
        the `EDGE_KINDS`, int64 [length + 1].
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
