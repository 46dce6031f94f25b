"""Which parts of a picture have settled, whatever the shape of a model's tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vargen.benchmark.sheet import step_map
from vargen.pipeline import VargenPipeline

DRAFT_OPACITY = 70


def layers(pipe: VargenPipeline, settled: Tensor) -> list[Tensor]:
    """One image's `settled` as grids [rows, columns] that each cover it, coarse to fine."""
    if settled.ndim == 3:  # a cell has settled once all its sub-tokens have
        return [settled.amax(-1) * (settled > 0).all(-1)]
    return [settled]


def flat_map(pipe: VargenPipeline, settled: Tensor) -> Tensor:
    """The layers as one grid."""
    return layers(pipe, settled)[-1]


def order_map(pipe: VargenPipeline, settled: Tensor, steps: int) -> Image.Image:
    """A pixel a cell, coloured by the step at which it settled; clear if it has not."""
    grid = flat_map(pipe, settled)
    return uncovered(step_map(grid, steps), [grid], steps)


def uncovered(image: Image.Image, grids: Sequence[Tensor], step: int) -> Image.Image:
    """The cells of `image` that had settled by `step`, on a clear ground; as in `replay.js`."""
    result = Image.new("RGBA", image.size)
    for grid in grids:
        source = image
        if grid is not grids[-1]:  # a coarse scale is shown at its own resolution
            small = image.resize((grid.shape[1], grid.shape[0]), Image.Resampling.BOX)
            source = small.resize(image.size, Image.Resampling.NEAREST)
        result.paste(source, mask=_mask(255 * ((grid > 0) & (grid <= step)), image.size))
    return result


def preview(pipe: VargenPipeline, tokens: Tensor, settled: Tensor) -> Image.Image:
    """An unfinished picture. Drafts are faint, and cells with no token yet are clear."""
    (image,), (grid,) = pipe.decode(tokens[None]), layers(pipe, settled)
    drafted = (tokens != 0).reshape(*grid.shape, -1).any(-1)
    image.putalpha(_mask(torch.where(grid > 0, 255, DRAFT_OPACITY * drafted), image.size))
    return image


def _mask(opacity: Tensor, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(opacity.numpy().astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
