"""Where an image's cells lie in the token sequence."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

UNKNOWN = -1  # among known tokens, one that is to be drawn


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

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's tokens, as a call returns them."""
        return self.rows, self.columns

    @property
    def grids(self) -> list[tuple[int, Layout]]:
        """The rasters that are drawn in turn, each with its first position. Most have one."""
        return [(0, self)]

    def is_forced(self, positions: Tensor) -> Tensor:
        """bool, shaped like `positions`."""
        return positions % self.stride >= self.columns

    def cell_positions(self) -> Tensor:
        """int64 [rows, columns]."""
        rows, columns = (torch.arange(side, device="cpu") for side in (self.rows, self.columns))
        return rows[:, None] * self.stride + columns

    def to_grid(self, sequence: Tensor) -> Tensor:
        """[..., length or more] -> [..., *shape]."""
        return sequence[..., self.cell_positions().to(sequence.device)]

    def to_sequence(self, grid: Tensor) -> Tensor:
        """[..., *shape] -> [..., length], with 0 at forced positions."""
        padded = torch.nn.functional.pad(grid, (0, int(self.end_of_line)))
        return padded.flatten(-2)[..., : self.length]

    def to_map(self, values: Tensor) -> Tensor:
        """A value for each token as a picture: [..., *shape] -> [..., rows, columns]."""
        return values

    def to_layers(self, values: Tensor) -> list[Tensor]:
        """One image's values as grids [rows, columns] that each cover it, coarse to fine."""
        return [values]


@dataclass(frozen=True)
class TwoGridLayout(Layout):
    """A coarse raster, and straight after it a fine one. Rows, columns and stride are the latter's.

    An image's tokens are the whole sequence, as the fine ones cannot be scored without the coarse.
    """

    coarse: Layout = Layout(1, 1)

    @property
    def length(self) -> int:
        return self.coarse.length + self.rows * self.columns

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def grids(self) -> list[tuple[int, Layout]]:
        return [(0, self.coarse), (self.coarse.length, Layout(self.rows, self.columns))]

    def cell_positions(self) -> Tensor:
        return torch.arange(self.length, device="cpu")

    def to_sequence(self, grid: Tensor) -> Tensor:
        return grid

    def to_map(self, values: Tensor) -> Tensor:
        return self.to_layers(values)[-1]

    def to_layers(self, values: Tensor) -> list[Tensor]:
        return [grid.to_grid(values[..., first:]) for first, grid in self.grids]


@dataclass(frozen=True)
class ScaleLayout(Layout):
    """Square maps from coarse to fine, one after another. Rows and columns are the last one's."""

    sides: tuple[int, ...] = (1,)

    @property
    def starts(self) -> list[int]:
        """Each scale's first position, and then the length."""
        return [0, *accumulate([side * side for side in self.sides])]

    @property
    def length(self) -> int:
        return self.starts[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def levels(self) -> Tensor:
        """The scale of each position, int64 [length]."""
        return torch.repeat_interleave(torch.tensor(self.sides, device="cpu").square())

    def cell_positions(self) -> Tensor:
        return torch.arange(self.length, device="cpu")

    def to_sequence(self, grid: Tensor) -> Tensor:
        return grid

    def to_map(self, values: Tensor) -> Tensor:
        """The scales are stacked in the top left corner, each on top of the next finer one."""
        picture = values.new_zeros(*values.shape[:-1], self.rows, self.columns)
        for side, start in reversed(list(zip(self.sides, self.starts, strict=False))):
            scale = values[..., start : start + side * side]
            picture[..., :side, :side] = scale.unflatten(-1, (side, side))
        return picture

    def to_layers(self, values: Tensor) -> list[Tensor]:
        parts = values.split([side * side for side in self.sides])
        return [part.view(side, side) for part, side in zip(parts, self.sides, strict=True)]
