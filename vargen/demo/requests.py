"""What a visitor may ask for. A request past a limit is refused before it joins the queue."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vargen.acceleration import Method
from vargen.demo.limits import Pipelines, choose_method
from vargen.pipeline import VargenPipeline
from vargen.runtime.outputs import Generated
from vargen.runtime.requests import list_prompts, list_seeds
from vargen.utils.errors import VargenError, quoted, unknown
from vargen.utils.sampling import check_number

MAX_CHARACTERS = 1000
MAX_IMAGES = 4


@dataclass(frozen=True)
class Request:
    """A checked request.

    Attributes:
        model: The model's name at start-up.
        options: The negative prompt and sampling options, as the pipeline's keywords.
        known_tokens: For a redraw, the tokens to keep and -1 elsewhere; int64 [rows, columns].
        notes: Warnings of the demo's own.
    """

    model: str
    pipe: VargenPipeline
    prompt: str
    methods: tuple[Method, ...]
    seed: int
    images: int
    options: dict[str, Any]
    known_tokens: Tensor | None = None
    notes: tuple[str, ...] = ()

    @property
    def editable(self) -> bool:
        """Whether its model can redraw a part of an image."""
        return self.pipe.model.keeps_tokens


def choose_model(pipelines: Pipelines, name: object) -> str:
    """One of the names given at start-up; by default the first."""
    if name is None:
        return next(iter(pipelines))
    if not isinstance(name, str) or name not in pipelines:
        raise unknown("model", name, pipelines)
    return name


def parse_request(
    pipelines: Pipelines,
    prompt: object,
    model: object = None,
    methods: Sequence[str | None] = (None,),
    seed: object = None,
    images: object = None,
    negative_prompt: object = None,
    **sampling: Any,
) -> Request:
    """Check a visitor's input, which may be any JSON value. None stands for the default."""
    name = choose_model(pipelines, model)
    pipe = pipelines[name]
    text = _text("prompt", prompt)
    list_prompts(text, None, None)
    pipe.model.defaults.updated(**sampling)
    count = check_number("images", 1 if images is None else images, 1, MAX_IMAGES, whole=True)
    chosen = tuple(choose_method(method, pipe.model, pipelines) for method in methods)
    negative = _text("negative prompt", negative_prompt).strip() or None
    options = sampling | {"negative_prompt": negative}
    return Request(name, pipe, text, chosen, _seed(seed, count), count, options)


def redraw(
    request: Request, results: Sequence[Generated | None], index: object, cells: object
) -> Request:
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


def _text(kind: str, value: object) -> str:
    if not isinstance(value, str | int | None) or isinstance(value, bool):
        raise VargenError(f"The {kind} must be text, not {quoted(value)}.")
    text = "" if value is None else str(value)
    if len(text) > MAX_CHARACTERS:
        raise VargenError(
            f"The {kind} is too long: the demo's limit is {MAX_CHARACTERS:,} characters. "
            "Shorten it."
        )
    return text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair


def _seed(seed: Any, count: int) -> int:
    if isinstance(seed, str):
        with suppress(ValueError):  # what stays text is refused below
            seed = int(seed) if seed.strip() else None
    if not isinstance(seed, int | None):
        raise VargenError(f"The seed must be a whole number or empty, not {quoted(seed)}.")
    return list_seeds(seed, None, count)[0]
