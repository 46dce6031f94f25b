"""A request in the worker's hands, as its caller sees it."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vargen.runtime.outputs import Generated
from vargen.serving.requests import ImageRequest


@dataclass(frozen=True)
class Preview:
    """An unfinished image. The tensors are copies on the CPU, shaped as in `Generated`.

    Attributes:
        index: Its place in the request.
        share: Of its tokens, those that are settled.
        steps: Those that it has taken.
    """

    index: int
    share: float
    steps: int
    tokens: Tensor
    settled: Tensor


class Submission:
    """The images of a request.

    Attributes:
        accepted: Ends once all are checked, or with the error that refuses them all.
        results: One for each image.
        notes: The request's warnings, and those that the model gave.
        prompt_tokens: Of one image, once it has joined a scheduler.
        submitted, began, ended: By `time.perf_counter`; the last two for each image, by index.
    """

    def __init__(
        self, request: ImageRequest, watch: Callable[[Preview], object] | None, interval: float
    ) -> None:
        self.request, self.watch, self.interval = request, watch, interval
        self.accepted: Future[None] = Future()
        self.results: list[Future[Generated]] = [Future() for _ in range(request.images)]
        self.notes, self.prompt_tokens = list(request.notes), 0
        self.submitted, self.watched_at = time.perf_counter(), 0.0
        self.began: dict[int, float] = {}
        self.ended: dict[int, float] = {}

    def states(self) -> list[str]:
        """Each image is `waiting`, `running`, or finished and `sending`."""
        return [
            "sending" if future.done() else "running" if index in self.began else "waiting"
            for index, future in enumerate(self.results)
        ]

    @property
    def futures(self) -> list[Future[Any]]:
        """`accepted` and `results`."""
        return [self.accepted, *self.results]

    def fail(self, error: BaseException) -> None:
        """End whatever has not finished with an error."""
        for future in self.futures:
            settle(future.set_exception, error)


def settle(setter: Callable[[Any], None], outcome: object) -> None:
    """Set a future's outcome, unless its caller has cancelled it meanwhile."""
    with suppress(InvalidStateError):
        setter(outcome)
