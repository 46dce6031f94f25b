"""Images travel inside the replies, so the demo writes no file and serves none."""

from __future__ import annotations

import base64
import io

from PIL import Image

from vargen.png import Settings, encode_image

PREVIEW_SIDE = 384
SMALL_SIDE = 128  # up to this an image is shown enlarged, with square pixels


def png_base64(image: Image.Image, settings: Settings | None = None) -> str:
    """A PNG file with the settings inside, as `vargen generate` writes it."""
    return base64.b64encode(encode_image(image, "PNG", settings)).decode()


def data_url(image: Image.Image, settings: Settings | None = None) -> str:
    """A PNG; or, for a large image with no settings to keep, a smaller WebP."""
    if settings is not None or max(image.size) <= SMALL_SIDE:
        return f"data:image/png;base64,{png_base64(image, settings)}"
    image, data = image.copy(), io.BytesIO()
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    image.save(data, "WEBP", quality=80, method=0)
    return f"data:image/webp;base64,{base64.b64encode(data.getvalue()).decode()}"
