"""Reads a request's `size`."""

from __future__ import annotations

import re

from vargen.serving.served_model import ServedModel
from vargen.utils.errors import VargenError, collected_warnings, quoted

_SIZE = re.compile(r"\s*([0-9]{1,9})\s*[x×]\s*([0-9]{1,9})\s*", re.IGNORECASE)
MAX_AREA = 1.25  # times the model's own, for a size that is drawn as it is asked for

Size = tuple[int, int]  # width, height


def is_auto(text: str) -> bool:
    """Whether a request leaves the size open."""
    return text.strip().lower() == "auto"


def choose_sizes(
    served: ServedModel, text: str, max_pixels: int, pastes: bool = False
) -> tuple[Size, Size]:
    """The size to draw and the size to send. An edit that `pastes` can be sent in any shape."""
    if is_auto(text):
        return served.size, served.size
    width, height = served.size
    right = (
        f"Use auto, {width}x{height}, or another size of those proportions, such as "
        f"{width * 2}x{height * 2}, up to {max_pixels:,} pixels."
    )
    found = _SIZE.fullmatch(text)
    asked = (int(found[1]), int(found[2])) if found else (0, 0)
    if not 0 < asked[0] * asked[1] <= max_pixels:
        raise VargenError(f"The size {quoted(text)} is not offered. {right}")
    if abs(asked[0] * height - asked[1] * width) < max(width, height):  # to within a pixel
        return served.size, asked
    try:
        with collected_warnings([]):  # the worker meets them again
            served.pipe.model.layout(asked[1], asked[0])
    except VargenError as error:
        if pastes:
            return served.size, asked
        # A model that draws several shapes lists them.
        shapes = str(error).partition("for example")[2]
        others = f" It also draws, for example{shapes}" if shapes else ""
        message = f"{served.name} cannot draw {asked[0]}x{asked[1]}. {right}{others}"
        raise VargenError(message) from error
    if asked[0] * asked[1] > (most := int(MAX_AREA * width * height)):
        if pastes:
            return served.size, asked
        raise VargenError(f"Other proportions are drawn up to {most:,} pixels. {right}")
    return asked, asked
