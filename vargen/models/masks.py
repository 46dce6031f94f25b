"""Reads masks, which say what part of an image is redrawn."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from PIL import Image

from vargen.data.images import MAX_PIXELS, ImageSource, decode_image
from vargen.utils.errors import VargenError, quoted, unknown

MASK_MODES = ("strokes", "holes")
HALF = 128  # of 255


def has_holes(image: Image.Image) -> bool:
    """Whether a part of a decoded image is more transparent than not."""
    return image.mode == "RGBA" and np.asarray(image.getchannel("A")).min() < HALF


def read_mask(
    source: ImageSource,
    mode: str | None = None,
    name: object = None,
    *,
    max_pixels: int = MAX_PIXELS,
) -> Image.Image:
    """A mask in mode `L`: 255 where the image is to be redrawn, and 0 elsewhere.

    Args:
        mode: Which part of a mask with transparency is redrawn: its `strokes`, of any colour and
            opacity, or its `holes`, as in OpenAI's masks. Of any other mask it is the white part.
    """
    if mode not in (None, *MASK_MODES):
        raise unknown("mask_mode", mode, MASK_MODES)
    image = decode_image(source, name, max_pixels=max_pixels)
    if not has_holes(image):
        grey = np.asarray(image.convert("L"))
        marked = grey >= (1 if grey.max() == 1 else HALF)  # as saved from zeros and ones
    elif mode is None:
        raise VargenError(
            "The mask has transparency, which can be read in two ways. Set mask_mode (--mask-mode) "
            "to 'strokes' to redraw what is painted on it, or to 'holes' to redraw its transparent "
            "part."
        )
    else:
        opacity = np.asarray(image.getchannel("A"))
        marked = opacity > 0 if mode == "strokes" else opacity < HALF
    return Image.fromarray(marked.astype(np.uint8) * 255)


def read_box(given: Any) -> list[int]:
    """`mask_box` as left, top, right and bottom, from four whole numbers or the text `L,T,R,B`."""
    given = given.tolist() if hasattr(given, "tolist") else given
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    found = re.fullmatch(",".join([r"\s*([0-9]{1,9})\s*"] * 4), text)
    left, top, right, bottom = map(int, found.groups()) if found else (0, 0, 0, 0)
    if left >= right or top >= bottom:
        raise VargenError(
            f"mask_box (--mask-box) is {quoted(text)}. Give the left, top, right and bottom edges "
            "of a box, in whole pixels from the image's top left corner, such as 0,32,64,64."
        )
    return [left, top, right, bottom]


def box_mask(given: Any, image: Image.Image) -> Image.Image:
    """The mask of `mask_box`. As in Pillow, the right and bottom edges lie just outside it."""
    left, top, right, bottom = read_box(given)
    if right > image.width or bottom > image.height:
        raise VargenError(
            f"mask_box (--mask-box) reaches to {right},{bottom}, but the image is only "
            f"{image.width}x{image.height}. Give edges within it."
        )
    mask = Image.new("L", image.size)
    mask.paste(255, (left, top, right, bottom))
    return mask
