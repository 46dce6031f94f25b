"""Which parts of an image have settled, for a grid of tokens or for several scales."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vargen.benchmark.sheet import step_map
from vargen.pipeline import VargenPipeline

DRAFT_OPACITY = 70


def order_map(settled_map: Tensor, steps: int) -> Image.Image:
    """A pixel a cell, coloured by its step out of `steps`; clear if it has not settled."""
    chart = step_map(settled_map, steps)
    chart.putalpha(_mask(255 * (settled_map > 0), chart.size))
    return chart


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
    """An unfinished image. Drafts are faint, and cells with no token yet are clear."""
    (image,) = pipe.decode(tokens[None])
    if tokens.ndim == 2:  # with scales, those so far cover the whole image
        opacity = torch.where(settled > 0, 255, DRAFT_OPACITY * (tokens != 0))
        image.putalpha(_mask(opacity, image.size))
    return image


def _mask(opacity: Tensor, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(opacity.numpy().astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
