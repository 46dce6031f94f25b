"""The tiles, captions and colours of `make.py`."""

from __future__ import annotations

import io
import math
import textwrap

from PIL import Image, ImageDraw, ImageFont

TILE, GAP = 192, 14
INK, QUIET, PAPER, WELL = "#1c2430", "#566173", "#f4f6f9", "#e1e6ed"
EITHER_THEME = "#7d8590"  # readable on a light page and on a dark one


def tile(image: Image.Image, side: int = TILE) -> Image.Image:
    """Fitted into a square of `side`, on a grey ground, with round corners."""
    scale = side / max(image.size)
    size = (round(image.width * scale), round(image.height * scale))
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    fitted = image.convert("RGBA").resize(size, resample)
    return rounded(
        Image.alpha_composite(Image.new("RGBA", size, WELL), fitted), min(14, side // 14)
    )


def rounded(image: Image.Image, radius: int = 14) -> Image.Image:
    """With round corners, and a thin line that parts a white picture from a white page."""
    fine = 4  # Pillow draws shapes without anti-aliasing
    size = (fine * image.width, fine * image.height)
    mask, line = Image.new("L", size), Image.new("RGBA", size)
    box = (0, 0, size[0] - 1, size[1] - 1)
    ImageDraw.Draw(mask).rounded_rectangle(box, fine * radius, fill=255)
    ImageDraw.Draw(line).rounded_rectangle(box, fine * radius, outline="#7d859050", width=fine)
    result = Image.alpha_composite(image.convert("RGBA"), line.reduce(fine))
    result.putalpha(mask.reduce(fine))
    return result


def write(
    sheet: Image.Image,
    place: tuple[int, int],
    text: str,
    size: int,
    colour: str = INK,
    width: float = math.inf,
    anchor: str = "la",
) -> None:
    """One line, shortened to `width` pixels."""
    font = ImageFont.load_default(size)
    while font.getlength(text) > width:
        text = textwrap.shorten(text, len(text) - 1, placeholder="...")
    ImageDraw.Draw(sheet).text(place, text, colour, font, anchor)


def png(image: Image.Image) -> bytes:
    data = io.BytesIO()
    image.save(data, "PNG", compress_level=9)
    return data.getvalue()
