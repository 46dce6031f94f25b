"""What the page and the API share: each visitor's requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from vargen.demo.drawing import Drawing, PreviewBudget
from vargen.demo.racing import Race
from vargen.demo.requests import LIMITS, MAX_REQUESTS
from vargen.demo.updates import TICK_SECONDS, Update
from vargen.pipeline import VargenPipeline
from vargen.serving.requests import Busy, ImageRequest
from vargen.serving.service import Service

CHECK_SECONDS = 1.0  # a mistake that is found by then leaves the last results on the page
HANDOVER_SECONDS = 3.0

Updates = Generator[Update, None, None]


class Task(Protocol):
    """A request that the worker has been given."""

    @property
    def futures(self) -> Sequence[Future[Any]]:
        """It has ended when these have."""

    @property
    def checked(self) -> bool:
        """Whether the model has read the prompt."""

    @property
    def started(self) -> bool:
        """Whether it has left the queue."""

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings so far."""

    def progress(self) -> Any:
        """Its work so far."""

    def result(self) -> Any:
        """Its work once it has ended. Raises what made it fail."""

    def cancel(self) -> None:
        """Drop it, whether it waits or runs."""


@dataclass(eq=False)
class _Entry:
    task: Task
    owner: object
    stopped: bool = False
    told: threading.Event = field(default_factory=threading.Event)  # its last update has gone


class DemoService(Service):
    """Visitors' images share the worker's batches. A race has the worker to itself."""

    def __init__(self, pipelines: Mapping[str, VargenPipeline]) -> None:
        super().__init__(pipelines, LIMITS, models_draft=True, show_paths=True)
        self.budget = PreviewBudget()
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []

    def generate(self, request: ImageRequest, owner: object = None) -> Updates:
        """Updates whose work is a `Frame` for each image. It replaces its owner's last request."""
        return self._follow(partial(Drawing, self.worker, self.budget, request), owner)

    def race(self, request: ImageRequest, owner: object = None) -> Updates:
        """The same, but the work is a `Lap`, and at last a `Lane` for each method."""
        return self._follow(partial(Race, self.worker, request), owner)

    def stop(self, owner: object) -> None:
        """Stop one visitor's requests, whether they wait or run."""
        self._stop(lambda entry: entry.owner == owner)

    def close(self) -> None:
        """Stop every request, and wait for the step under way."""
        self._stop(lambda _: True)
        self.worker.close()

    def _stop(self, chosen: Callable[[_Entry], bool]) -> list[_Entry]:
        entries = list(filter(chosen, list(self._entries)))
        for entry in entries:
            entry.stopped = True
            entry.task.cancel()
        return entries

    def _follow(self, submit: Callable[[], Task], owner: object) -> Updates:
        """Yield the task's state at every tick. Closing the iterator stops the task."""
        with self._lock:
            replaced = self._stop(lambda entry: owner is not None and entry.owner == owner)
            if sum(not entry.stopped for entry in self._entries) >= MAX_REQUESTS:
                raise Busy(f"The queue is full, with {MAX_REQUESTS} requests. Try again soon.")
            self._entries.append(entry := _Entry(submit(), owner))
        last = None
        try:
            for old in replaced:  # or its "stopped" might cover this one's results
                old.told.wait(HANDOVER_SECONDS)
            deadline = time.monotonic() + CHECK_SECONDS
            while not (entry.task.checked or entry.stopped):
                if time.monotonic() > deadline or not _tick(entry.task, 0.005):
                    break
            while last is None or last.state in ("waiting", "running"):
                if last:
                    _tick(entry.task, TICK_SECONDS)
                yield (last := self._update(entry))
        except Exception:
            if last:
                yield Update("stopped", last.work, notes=last.notes)
            raise
        finally:
            entry.task.cancel()
            self._entries.remove(entry)
            entry.told.set()

    def _ahead(self, entry: _Entry) -> int:
        earlier = list(self._entries)
        earlier = earlier[: earlier.index(entry)]
        return sum(not all(future.done() for future in one.task.futures) for one in earlier)

    def _update(self, entry: _Entry) -> Update:
        task = entry.task
        ended = all(future.done() for future in task.futures)  # first, as stopping ends them too
        if entry.stopped:
            return Update("stopped", task.progress(), notes=task.notes)
        if ended:
            return Update("done", task.result(), notes=task.notes)
        ahead = 0 if task.started else self._ahead(entry)
        return Update("waiting" if ahead else "running", task.progress(), ahead, task.notes)


def _tick(task: Task, seconds: float) -> bool:
    """Wait that long, or until a part of the task ends. False if all had ended."""
    pending = [future for future in task.futures if not future.done()]
    wait(pending, seconds, FIRST_COMPLETED)
    return bool(pending)
