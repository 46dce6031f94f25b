"""What the demo adds to a request: its limits, its list of methods, and redrawing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from vargen.acceleration import method_names
from vargen.runtime.outputs import Generated
from vargen.serving.limits import Limits
from vargen.serving.requests import ImageRequest
from vargen.serving.served_model import ServedModel
from vargen.utils.errors import VargenError

MAX_REQUESTS, MAX_IMAGES = 16, 4
LIMITS = Limits(
    max_n=MAX_IMAGES, max_prompt=1000, max_queue=MAX_REQUESTS * MAX_IMAGES, max_schedulers=2
)
DRAFTED = ("exact", "mc-sjd")  # listed once more for each drafter; any other takes `draft=` too


def offered_methods(served: ServedModel) -> list[str]:
    """The method strings to list for a model."""
    listed = []
    for name in method_names(served.pipe.model):
        drafters = served.drafters if name in DRAFTED else ()
        listed += [name, *(f"{name}:draft={drafter}" for drafter in drafters)]
    return listed


def redraw(
    request: ImageRequest, results: Sequence[Generated | None], index: object, cells: object
) -> ImageRequest:
    """The request, keeping all of one earlier result but the painted cells.

    Args:
        cells: A 1 for each painted cell and a 0 for each other, row by row.
    """
    source = results[index] if isinstance(index, int) and 0 <= index < len(results) else None
    if source is None:
        raise VargenError("The server no longer has that image. Press Generate, then edit it.")
    drawn = source.settings
    if drawn.model != request.pipe.source["model"]:
        raise VargenError(f"That image was drawn by {drawn.model}. Choose that model to edit it.")
    if not isinstance(cells, str) or len(cells) != source.tokens.numel() or "1" not in cells:
        raise VargenError("No cell of that image is painted. Paint over the part to redraw.")
    painted = torch.tensor([cell == "1" for cell in cells]).view(source.tokens.shape)
    notes = []
    if drawn.prompt == request.prompt and 0 <= drawn.seed - request.seed < request.images:
        notes.append(
            f"Seed {drawn.seed} drew the original from this prompt, so it may draw the same "
            "again. Change or empty the seed for something new."
        )
    return replace(request, known_tokens=source.tokens.masked_fill(painted, -1), notes=tuple(notes))
