"""Redraws a part of a picture. The page sends the picture back, so the server keeps none."""

from __future__ import annotations

import base64
import io
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vargen.data.images import decode_image
from vargen.png import Settings, read_settings
from vargen.serving.requests import ImageRequest
from vargen.utils.errors import VargenError

MAX_PIXELS = 2048 * 2048
Edit = tuple[int, Settings]  # the page's number for the results that it replaces; the original's


def redraw(request: ImageRequest, sent: Any) -> tuple[ImageRequest, Edit]:
    """The request, as an edit of the picture that `paint.js` sent.

    Args:
        sent: `turn`; `picture`, a data URL; and `cells`, row by row, with 1 for each painted one.
    """
    model = request.pipe.model
    try:
        turn, data = int(sent["turn"]), base64.b64decode(sent["picture"].partition(",")[2])
        painted = np.array([cell == "1" for cell in sent["cells"]])
        original = decode_image(data, max_pixels=MAX_PIXELS)  # first, as it checks the size
        drawn = read_settings(io.BytesIO(data))  # type: ignore[arg-type]
    except (AttributeError, KeyError, TypeError, ValueError, VargenError):
        raise VargenError("The edit is damaged. Reload the page, and try again.") from None
    fits = original.size == request.served.size and painted.size == np.prod(model.grid)
    if not (fits and model.keeps_tokens):
        raise VargenError(f"That image was drawn by {drawn.model}. Choose that model to edit it.")
    cells = Image.fromarray(painted.reshape(model.grid).astype(np.uint8) * 255)
    mask, notes = cells.resize(original.size, Image.Resampling.NEAREST), list(request.notes)
    if drawn.prompt == request.prompt and 0 <= drawn.seed - request.seed < request.images:
        notes.append(
            f"Seed {drawn.seed} drew the original from this prompt, so it may draw the same "
            "again. Change or empty the seed for something new."
        )
    options = request.options | {"image": original, "mask_image": mask}
    return replace(request, options=options, notes=tuple(notes)), (turn, drawn)
