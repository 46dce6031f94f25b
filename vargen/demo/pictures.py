"""Pictures travel inside the replies, so the demo writes no file and serves none."""

from __future__ import annotations

import base64

from PIL import Image
from torch import Tensor

from vargen.benchmark.sheet import step_map
from vargen.png import Settings, encode_image

PREVIEW_SIDE = 384
SMALL_SIDE = 128  # up to this an image is shown enlarged, with square pixels


def order_map(settled_map: Tensor, steps: int) -> Image.Image:
    """A pixel a cell, coloured by its step out of `steps`; clear if it has not settled."""
    chart = step_map(settled_map, steps)
    opacity = Image.fromarray((255 * (settled_map > 0)).byte().numpy())
    chart.putalpha(opacity.resize(chart.size, Image.Resampling.NEAREST))
    return chart


def png_base64(image: Image.Image, settings: Settings | None = None) -> str:
    """A PNG file with the settings inside, as `vargen generate` writes it."""
    return base64.b64encode(encode_image(image, "PNG", settings)).decode()


def data_url(image: Image.Image, settings: Settings | None = None) -> str:
    """A PNG; or, for a large image with no settings to keep, a smaller WebP."""
    if settings is not None or max(image.size) <= SMALL_SIDE:
        return f"data:image/png;base64,{png_base64(image, settings)}"
    (image := image.copy()).thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    data = encode_image(image, "WEBP", lossless=False, quality=80, method=0)
    return f"data:image/webp;base64,{base64.b64encode(data).decode()}"
