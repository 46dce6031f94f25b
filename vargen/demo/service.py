"""What the page and the API share: the demo's limits, and each visitor's requests."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, wait
from contextlib import suppress
from threading import Event, Lock

from vargen.demo.drawing import Drawing, PreviewBudget
from vargen.demo.racing import Race
from vargen.demo.task import TICK_SECONDS, Task, Update
from vargen.pipeline import VargenPipeline
from vargen.serving.limits import Limits
from vargen.serving.requests import ImageRequest
from vargen.serving.service import Service

LIMITS = Limits(max_n=4, max_prompt=1000, max_queue=64, max_schedulers=2)
CHECK_SECONDS = 1.0  # a mistake that is found by then leaves the last results on the page
HANDOVER_SECONDS = 3.0

Updates = Generator[Update, None, None]


class DemoService(Service):
    """Visitors' images share the worker's batches. A race has the worker to itself."""

    def __init__(self, pipelines: Mapping[str, VargenPipeline]) -> None:
        super().__init__(pipelines, LIMITS, models_draft=True, show_paths=True)
        self._budget, self._lock = PreviewBudget(), Lock()
        self._owners: dict[Task, tuple[object, Event]] = {}

    def generate(self, request: ImageRequest, owner: object = None) -> Updates:
        """Updates whose work is a `Frame` for each image. It replaces its owner's last request."""
        return self._follow(Drawing(request, self._budget), owner)

    def race(self, request: ImageRequest, owner: object = None) -> Updates:
        """The same, but the work is a `Lap`, and at last a `Lane` for each method."""
        return self._follow(Race(request), owner)

    def stop(self, owner: object) -> list[Event]:
        """Stop a visitor's requests. Each has an event, which is set after its last update."""
        tasks = {task: told for task, (its, told) in self._owners.copy().items() if its == owner}
        for task in tasks:
            self.worker.release(task)
        return list(tasks.values())

    def _follow(self, task: Task, owner: object) -> Updates:
        """Yield the task's state at every tick. Closing the iterator stops the task."""
        with self._lock:
            replaced, earlier, last = self.stop(owner) if owner else [], list(self._owners), None
            self.worker.submit(task)
            self._owners[task] = owner, Event()
        try:
            for old in replaced:  # or its "stopped" might cover this one's results
                old.wait(HANDOVER_SECONDS)
            with suppress(CancelledError, TimeoutError):
                task.accepted.result(CHECK_SECONDS)
            while last is None or last.state in ("waiting", "running"):
                wait(task.unfinished, TICK_SECONDS if last else 0, FIRST_COMPLETED)
                yield (last := task.update(sum(bool(one.unfinished) for one in earlier)))
        except Exception:
            if last:
                yield Update("stopped", last.work, 0, last.notes)
            raise
        finally:
            self.worker.release(task)
            self._owners.pop(task)[1].set()
