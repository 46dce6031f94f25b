"""Tensors as the kernels around the pass take them. Those trust sizes, so all are checked here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vargen.kernels.triton.launch import dense, launch

TILE = 4096  # values that a program reads at once: of one row, or of several short ones


def run(kernel: Any, **arguments: Any) -> None:
    """Launch a program for each `ROWS` of the `rows`."""
    launch(kernel, (cdiv(arguments["rows"], arguments["ROWS"]),), **arguments)


def tile(columns: int) -> dict[str, int]:
    """It follows a row's length alone, and so does the order of each sum."""
    block = min(TILE, next_power_of_2(columns))
    # Left to itself, ptxas spills to fit two programs on a multiprocessor. A step has too few.
    return {"ROWS": TILE // block, "BLOCK": block, "num_warps": 16, "maxnreg": 128}


def fitted(x: Tensor | None, dtype: torch.dtype, *shape: int) -> Any:
    """An input, or None: cast, broadcast and copied if it must be."""
    return None if x is None else dense(x.to(dtype).expand(shape))


def held(x: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """A tensor that is used in place, and so cannot be copied."""
    if (x.dtype, x.shape) != (dtype, shape) or not x.is_contiguous():
        raise TypeError(f"Expected a contiguous {dtype} {shape}, got {x.dtype} {tuple(x.shape)}.")
    return x


def first_lane(lanes: slice, total: int, images: int) -> int:
    """Of the `lanes`, which must be so many `images`."""
    chosen = range(total)[lanes]
    if len(chosen) != images:
        raise IndexError(f"There are settings for {len(chosen)} images, and not {images}.")
    return chosen.start
