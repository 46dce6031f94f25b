"""A request in the worker's hands, as its caller sees it."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vargen.pipeline import VargenPipeline
from vargen.serving.requests import ImageRequest

DRAFT_OPACITY = 70


@dataclass(frozen=True)
class Preview:
    """Image `index` of a request, unfinished. The tensors are CPU copies, as in `Generated`."""

    index: int
    tokens: Tensor
    settled: Tensor

    @property
    def share(self) -> float:
        """Of its tokens, those that are settled."""
        return float((self.settled > 0).float().mean())

    def picture(self, pipe: VargenPipeline) -> Image.Image:
        """In RGBA: drafts are faint, and cells with no token yet are clear."""
        (image,) = pipe.decode(self.tokens[None])
        if self.tokens.ndim != 2:  # with scales, those so far cover the whole image
            return image.convert("RGBA")
        opacity = torch.where(self.settled > 0, 255, DRAFT_OPACITY * (self.tokens != 0)).byte()
        cells = Image.fromarray(opacity.numpy())
        image.putalpha(cells.resize(image.size, Image.Resampling.NEAREST))
        return image


class Submission:
    """The images of a request, for `Worker.submit`.

    Args:
        watch: Called on the worker's thread for each running image, at most every `interval`
            seconds. Everyone waits for it.
        alone: Work in place of the one image. It is called once all that came before is done, and
            before anything later starts.

    Attributes:
        accepted: Ends once all are checked, or with the error that refuses them all.
        results: A `Generated` for each image, or what `alone` returns.
        notes: The request's warnings, and those that the model gave.
        prompt_tokens: Of one image, once it has joined a scheduler.
        submitted, began, ended: By `time.perf_counter`; the last two for each image, by index.
    """

    def __init__(
        self,
        request: ImageRequest,
        watch: Callable[[Preview], object] | None = None,
        interval: float = 0.0,
        alone: Callable[[], object] | None = None,
    ) -> None:
        self.request, self.watch, self.interval, self.alone = request, watch, interval, alone
        self.futures: list[Future[Any]] = [Future() for _ in range(request.images + 1)]
        self.accepted, *self.results = self.futures
        self.notes, self.prompt_tokens = list(request.notes), 0
        self.submitted, self.watch_at = time.perf_counter(), 0.0
        self.began: dict[int, float] = {}
        self.ended: dict[int, float] = {}

    def fail(self, error: BaseException) -> None:
        """End whatever has not finished with an error."""
        for future in self.futures:
            settle(future.set_exception, error)


def settle(setter: Callable[[Any], None], outcome: object) -> None:
    """Set a future's outcome, unless it has one, or its caller has cancelled it meanwhile."""
    with suppress(InvalidStateError):
        setter(outcome)
