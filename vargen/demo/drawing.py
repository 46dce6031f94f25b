"""One visitor's images in the shared batch, with previews that take a bounded share of the time."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from PIL import Image

from vargen.demo.pictures import order_map
from vargen.demo.task import TICK_SECONDS, Task
from vargen.runtime.outputs import Generated
from vargen.serving.requests import ImageRequest
from vargen.serving.submission import Preview

PREVIEW_SHARE = 0.2  # of the time spent on tokens
CREDIT_SECONDS = 0.5  # the most that an idle server saves up


@dataclass(frozen=True, eq=False)
class Frame:
    """One image, finished or not.

    Attributes:
        image: The latest preview, or the result; None before the first preview.
        chart: The map of when each cell settled.
        share: Of its cells, those that have settled.
        seconds: Spent on its tokens, without the previews.
        result: None until it is finished.
    """

    seed: int
    image: Image.Image | None = None
    chart: Image.Image | None = None
    share: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    result: Generated | None = None

    @staticmethod
    def of(result: Generated) -> Frame:
        steps, seconds = result.stats.steps, result.stats.seconds
        chart = order_map(result.settled_map, steps)
        return Frame(result.settings.seed, result.image, chart, 1.0, steps, seconds, result)


class PreviewBudget:
    """Decodes previews for all visitors together, in turns, on the worker's thread."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._spent = clock, 0.0
        self._due = clock()  # when the previews so far are paid for, by `now`
        self._line: list[Future] = []

    def now(self) -> float:
        """A clock that stands still during previews."""
        return self._clock() - self._spent

    def decode(self, image: Future, work: Callable[[], Image.Image]) -> Image.Image | None:
        """`work()`, or None if it is another image's turn or there is no time to spare."""
        self._line = [one for one in dict.fromkeys([*self._line, image]) if not one.done()]
        if self._line[:1] != [image] or self.now() < self._due:
            return None
        self._line.pop(0)
        start, preview = self._clock(), work()
        self._spent += (cost := self._clock() - start)
        self._due = max(self._due, self.now() - CREDIT_SECONDS) + cost / PREVIEW_SHARE
        return preview


class Drawing(Task):
    """Its work is a `Frame` for each image."""

    def __init__(self, request: ImageRequest, budget: PreviewBudget) -> None:
        super().__init__(request, self._watch, TICK_SECONDS)
        self._frames = [Frame(request.seed + index) for index in range(request.images)]
        self._budget, self._first_seen = budget, dict[int, float]()

    def work(self) -> tuple[Frame, ...]:
        for index, (future, frame) in enumerate(zip(self.results, self._frames, strict=True)):
            if future.done() and not future.cancelled() and not frame.result:
                self._frames[index] = Frame.of(future.result())
        return tuple(self._frames)

    def _watch(self, preview: Preview) -> None:
        index, pipe, now = preview.index, self.request.pipe, self._budget.now()
        frame, steps = self._frames[index], int(preview.settled.max())
        seconds = now - self._first_seen.setdefault(index, now)
        decode, image = partial(preview.picture, pipe), frame.image
        if pipe.model.decodes_tokens_alone:
            image = self._budget.decode(self.results[index], decode) or image
        chart = order_map(pipe.model.layout().to_map(preview.settled), steps)
        self._frames[index] = Frame(frame.seed, image, chart, preview.share, steps, seconds)
