"""A checked request, and the errors by which one is refused."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vargen.acceleration import Method
from vargen.pipeline import VargenPipeline
from vargen.serving.served_model import ServedModel
from vargen.utils.errors import VargenError


class Busy(VargenError):
    """The queue is full, or the worker has closed. The same request may work later."""


class InvalidField(VargenError):
    """A mistake in a request. `field` names the one at fault, if there is one."""

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """A `VargenError` in the block is a mistake in this field."""
    try:
        yield
    except VargenError as error:
        raise InvalidField(field, str(error)) from error


@dataclass(frozen=True)
class ImageRequest:
    """Checked, as far as it can be away from the worker's thread.

    Attributes:
        methods: One, or for a race two.
        seed: That of its first image.
        options: The pipeline's other keywords.
        notes: Warnings from before it was submitted.
    """

    served: ServedModel
    prompt: str | int
    methods: tuple[Method, ...]
    seed: int
    images: int
    options: dict[str, Any]
    notes: tuple[str, ...] = ()

    @property
    def model(self) -> str:
        return self.served.name

    @property
    def pipe(self) -> VargenPipeline:
        return self.served.pipe

    @property
    def size(self) -> tuple[int, int]:
        """The width and height that are drawn."""
        width, height = self.served.size
        return self.options.get("width", width), self.options.get("height", height)

    def arguments(self, index: int) -> dict[str, Any]:
        """Those of `Scheduler.add`, for one of its images."""
        return {"prompt": self.prompt, "seed": self.seed + index} | self.options
