"""The text encoder of models that `vargen train` makes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.utils.arithmetic import working_dtype

LARGEST_MAP = 16


def _table(spread: float, *shape: int) -> nn.Parameter:
    # Arithmetic on the meta device would import torch's compiler, which takes seconds.
    table = torch.empty(shape)
    return nn.Parameter(table if table.is_meta else spread * torch.randn(shape))


class Sketcher(nn.Module):
    """Turns a prompt's terms into one vector for each cell.

    A term has a vector for the whole picture and a small map of where things go. A table learns
    a subject's outline many times sooner than the transformer's matrices would.
    """

    def __init__(self, terms: int, width: int, grid: int, channels: int) -> None:
        super().__init__()
        self.grid, self.side = grid, min(grid, LARGEST_MAP)
        self.vectors = _table(0.2, terms, width)
        self.maps = _table(0.02, terms, channels * self.side**2)
        self.no_prompt = nn.Parameter(torch.zeros(width))
        self.spread = nn.Conv2d(2 * channels, width, 3, padding=1, bias=False)

    def forward(self, terms: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Term ids [batch, terms], padded with -1 -> [batch, cells, width], worked in `dtype`."""
        present = (terms >= 0).unsqueeze(-1)
        count = present.sum(1)
        share = present / count.clamp(min=1).to(dtype).sqrt().unsqueeze(-1)
        vector, maps = (
            (F.embedding(terms.clamp(min=0), table) * share).sum(1)
            for table in (self.vectors, self.maps)
        )
        maps = maps.unflatten(1, (-1, self.side, self.side))
        if self.side < self.grid:
            maps = F.interpolate(maps, self.grid, mode="bilinear")
        # With its mirror image beside it, one map serves a subject that faces either way.
        maps = torch.cat((maps, maps.flip(-1)), dim=1)
        cells = F.conv2d(maps, self.spread.weight.to(dtype), padding=1).flatten(2).transpose(1, 2)
        return cells + torch.where(count > 0, vector, self.no_prompt)[:, None]

    def sketch(self, terms: list[int]) -> Tensor:
        """One prompt's vectors as drawing reads them, float32 [cells, width]."""
        return self(torch.tensor([terms or [-1]]), working_dtype())[0].float()
