"""Reads a request's `size`."""

from __future__ import annotations

import re

from vargen.models.edits import Size
from vargen.serving.served_model import ServedModel
from vargen.utils.errors import VargenError, collected_warnings, quoted

_SIZE = re.compile(r"([0-9]{1,9})\s*[x×]\s*([0-9]{1,9})")
MAX_AREA = 1.25  # times the model's own, for a size that is drawn as it is asked for


def choose_sizes(served: ServedModel, text: str, most: int, pastes: bool) -> tuple[Size, Size]:
    """The size to draw and the size to send. An edit that `pastes` can be sent in any shape."""
    if text == "auto":
        return served.size, served.size
    width, height = served.size
    right = (
        f"Use auto, {width}x{height}, or another size of those proportions, such as "
        f"{width * 2}x{height * 2}, up to {most:,} pixels."
    )
    found = _SIZE.fullmatch(text)
    asked = (int(found[1]), int(found[2])) if found else (0, 0)
    if not 0 < asked[0] * asked[1] <= most:
        raise VargenError(f"The size {quoted(text)} is not offered. {right}")
    if abs(asked[0] * height - asked[1] * width) < max(width, height):  # to within a pixel
        return served.size, asked
    try:
        with collected_warnings([]):  # the worker meets them again
            served.pipe.model.layout(asked[1], asked[0])
        if asked[0] * asked[1] <= (area := int(MAX_AREA * width * height)):
            return asked, asked
        message = f"Other proportions are drawn up to {area:,} pixels. {right}"
    except VargenError as error:
        message = f"{served.name} cannot draw {asked[0]}x{asked[1]}. {right}"
        if shapes := str(error).partition("for example")[2]:  # a model may list its own
            message += f" It also draws, for example{shapes}"
    if not pastes:
        raise VargenError(message)
    return served.size, asked
