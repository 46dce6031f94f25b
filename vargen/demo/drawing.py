"""One visitor's images in the shared batch, with previews that take a bounded share of the time."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from PIL import Image

from vargen.demo import cells
from vargen.demo.updates import TICK_SECONDS
from vargen.png import Settings
from vargen.runtime.outputs import Generated
from vargen.serving.requests import ImageRequest
from vargen.serving.submission import Preview
from vargen.serving.worker import Worker

PREVIEW_SHARE = 0.2  # of the time spent on tokens
MAX_CREDIT_SECONDS = 0.1  # so that an idle server saves up no long run of previews


@dataclass(frozen=True)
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

    @property
    def settings(self) -> Settings | None:
        """What its PNG holds, once it is finished."""
        return self.result.settings if self.result else None


class PreviewBudget:
    """Decodes previews for all visitors together, in turns, on the worker's thread."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._spent = clock, 0.0
        self._credit, self._counted = 0.0, clock()
        self._costs: dict[str, float] = {}  # of the latest preview, by model
        self._line: list[Future[Generated]] = []

    def now(self) -> float:
        """A clock that stands still during previews."""
        return self._clock() - self._spent

    def decode(
        self, model: str, image: Future[Generated], work: Callable[[], Image.Image]
    ) -> Image.Image | None:
        """`work()`, or None if it is another image's turn or there is no time to spare."""
        cost, now = self._costs.get(model, 0.0), self.now()
        self._line = [one for one in self._line if not one.done()]
        if image not in self._line:
            self._line.append(image)
        if self._line[0] is not image:
            return None
        earned = PREVIEW_SHARE * (now - self._counted)
        self._credit, self._counted = min(self._credit + earned, cost + MAX_CREDIT_SECONDS), now
        if self._credit < cost:
            return None
        self._line.pop(0)
        start, preview = self._clock(), work()
        self._costs[model] = cost = self._clock() - start
        self._credit, self._spent = self._credit - cost, self._spent + cost
        return preview


class Drawing:
    """A `Task` whose work is a `Frame` for each image."""

    def __init__(self, worker: Worker, budget: PreviewBudget, request: ImageRequest) -> None:
        self.request, self._worker, self._budget = request, worker, budget
        seeds = range(request.seed, request.seed + request.images)
        self._frames = tuple(map(Frame, seeds))
        self._began: dict[int, float] = {}
        self._lock = threading.Lock()
        with self._lock:  # the first preview may come before `submit` has returned
            self._submission = worker.submit(request, self._watch, TICK_SECONDS)
            self.futures = self._submission.results

    @property
    def checked(self) -> bool:
        return self._submission.accepted.done()

    @property
    def started(self) -> bool:
        return bool(self._began)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._submission.notes)

    def progress(self) -> tuple[Frame, ...]:
        for index, future in enumerate(self.futures):
            if future.done() and not future.cancelled() and not self._frames[index].result:
                result = future.result()
                seed, steps, seconds = (
                    result.settings.seed,
                    result.stats.steps,
                    result.stats.seconds,
                )
                chart = cells.order_map(result.settled_map, steps)
                self._set(index, Frame(seed, result.image, chart, 1.0, steps, seconds, result))
        return self._frames

    result = progress

    def cancel(self) -> None:
        self._worker.release(self._submission)

    def _set(self, index: int, frame: Frame) -> None:
        with self._lock:
            self._frames = (*self._frames[:index], frame, *self._frames[index + 1 :])

    def _watch(self, preview: Preview) -> None:
        with self._lock:
            frame, future = self._frames[preview.index], self.futures[preview.index]
        pipe, now = self.request.pipe, self._budget.now()
        seconds = now - self._began.setdefault(preview.index, now)
        decode, image = partial(cells.preview, pipe, preview.tokens, preview.settled), frame.image
        if pipe.model.decodes_tokens_alone:
            image = self._budget.decode(self.request.model, future, decode) or image
        chart = cells.order_map(pipe.model.layout().to_map(preview.settled), preview.steps)
        self._set(
            preview.index, Frame(frame.seed, image, chart, preview.share, preview.steps, seconds)
        )
