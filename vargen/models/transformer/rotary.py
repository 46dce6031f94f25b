"""Tables of rotations, float32 [positions, head_size / 2, 2] with cosine then sine."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.utils.arithmetic import rounded


def pair_rates(channels: int, base: float) -> Tensor:
    """The angle by which each pair of channels turns from one position to the next."""
    return 1.0 / rounded(lambda x: base**x, torch.arange(0, channels, 2).float() / channels)


def _angles(count: int, channels: int, base: float) -> Tensor:
    # Rates and angles are float32, as the published models were trained with that rounding.
    return torch.outer(torch.arange(count).float(), pair_rates(channels, base))


def rotations_by(angles: Tensor) -> Tensor:
    """The table for float32 angles [positions, head_size / 2]."""
    return torch.stack((rounded(torch.cos, angles), rounded(torch.sin, angles)), dim=-1)


def no_rotations(length: int, head_size: int) -> Tensor:
    """The identity at every position."""
    return rotations_by(torch.zeros(length, head_size // 2, dtype=torch.float32))


def sequence_rotations(length: int, head_size: int, base: float) -> Tensor:
    """1-D RoPE for positions 0 to `length - 1`."""
    return rotations_by(_angles(length, head_size, base))


def grid_rotations(rows: int, columns: int, head_size: int, base: float = 10_000.0) -> Tensor:
    """2-D RoPE in raster order: half of the pairs turn with the row, half with the column."""
    by_row = _angles(rows, head_size // 2, base).repeat_interleave(columns, dim=0)
    by_column = _angles(columns, head_size // 2, base).repeat(rows, 1)
    return rotations_by(torch.cat((by_row, by_column), dim=-1))
