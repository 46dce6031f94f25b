"""Images travel inside the replies, so the demo writes no file and serves none."""

from __future__ import annotations

import base64
import io
import json

from PIL import Image, PngImagePlugin

from vargen.png import KEY, Settings

PREVIEW_SIDE = 384
SMALL_SIDE = 128  # up to this an image is shown enlarged, with square pixels


def png_base64(image: Image.Image, settings: Settings | None = None) -> str:
    """A PNG file with the settings inside, as `vargen generate` writes it."""
    info, data = PngImagePlugin.PngInfo(), io.BytesIO()
    if settings is not None:
        info.add_text(KEY, json.dumps(settings.record()))
    image.save(data, "PNG", pnginfo=info)
    return base64.b64encode(data.getvalue()).decode()


def data_url(image: Image.Image, settings: Settings | None = None) -> str:
    """A PNG; or, for a large image with no settings to keep, a smaller WebP."""
    if settings is not None or max(image.size) <= SMALL_SIDE:
        return f"data:image/png;base64,{png_base64(image, settings)}"
    image, data = image.copy(), io.BytesIO()
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    image.save(data, "WEBP", quality=80, method=0)
    return f"data:image/webp;base64,{base64.b64encode(data.getvalue()).decode()}"
