"""Where an image's cells lie in the token sequence."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A raster of cells. A *position* indexes the sequence, forced tokens included.

    Attributes:
        end_of_line: Whether a forced token stands between rows. Methods see it as code 0, drawn
            with certainty; the model's `Embedder` feeds the real token in its place.
    """

    rows: int
    columns: int
    end_of_line: bool = False

    @property
    def stride(self) -> int:
        """Positions from a cell to the one below it."""
        return self.columns + self.end_of_line

    @property
    def length(self) -> int:
        """Positions up to and including the last cell."""
        return self.rows * self.stride - self.end_of_line

    def is_forced(self, positions: Tensor) -> Tensor:
        """bool, shaped like `positions`."""
        return positions % self.stride >= self.columns

    def cell_positions(self) -> Tensor:
        """int64 [rows, columns]."""
        return torch.arange(self.rows)[:, None] * self.stride + torch.arange(self.columns)

    def to_grid(self, sequence: Tensor) -> Tensor:
        """[..., length or more] -> [..., rows, columns]."""
        return sequence[..., self.cell_positions().to(sequence.device)]

    def to_sequence(self, grid: Tensor) -> Tensor:
        """[..., rows, columns] -> [..., length], with 0 at forced positions."""
        padded = torch.nn.functional.pad(grid, (0, int(self.end_of_line)))
        return padded.flatten(-2)[..., : self.length]
