"""One thread that runs schedulers for many callers, and shares its time among them."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from vargen.runtime.call import Arguments, Call
from vargen.scheduler import Scheduler
from vargen.serving.limits import Limits
from vargen.serving.requests import Busy
from vargen.serving.submission import Preview, Submission, settle
from vargen.utils.errors import RequestError, collected_warnings

# A small model's steps are so short that looking after the queue between each two would slow it.
TIME_SLICE = 0.002
HEAD_START = 0.25  # seconds that an idle batch saves up, so that a short request runs at one go
STOPPED = "The engine has stopped. Try again soon."

Key = tuple[object, str]  # a model and a method


@dataclass
class _Batch:
    scheduler: Scheduler
    used: float  # the worker's seconds that it is charged with
    owners: dict[int, tuple[Submission, int]] = field(default_factory=dict)  # by ticket


class Worker:
    """Keeps a scheduler for each model and method in use. Any thread may call it.

    Steps differ a hundredfold in cost, so the next is that of the batch that has had least time.
    """

    def __init__(self, limits: Limits, batch_size: int | None = None) -> None:
        self._limits, self._batch_size = limits, batch_size
        self._changed = threading.Condition()
        self._queue: dict[Submission, Key | None] = {}
        self._held: set[Submission] = set()
        self._batches: OrderedDict[Key, _Batch] = OrderedDict()  # the last to get work is last
        self.closed, self._used = False, 0.0  # every busy batch has had this much time
        self._thread = threading.Thread(target=self._work, name="vargen-worker", daemon=True)
        self._thread.start()

    def load(self, model: str | None = None) -> list[str]:
        """The state of each image that has not been released, or of one model's."""
        return [
            "sending" if future.done() else "running" if index in one.began else "waiting"
            for one in list(self._held)
            if model in (None, one.request.model)
            for index, future in enumerate(one.results)
        ]

    def check_room(self, images: int = 1) -> None:
        """Raise `Busy` if that many could not be submitted now."""
        if self.closed:
            raise Busy(STOPPED)
        if sum(one.request.images for one in list(self._held)) + images > self._limits.max_queue:
            raise Busy(f"The queue of {self._limits.max_queue} images is full. Try again soon.")

    def submit(self, submission: Submission) -> Submission:
        """Queue a request. Its images count against the limit until it is given to `release`."""
        with self._changed:
            self.check_room(submission.request.images)
            self._held.add(submission)
            self._queue[submission] = None
            self._changed.notify()
        return submission

    def release(self, submission: Submission) -> None:
        """Abort whatever of it has not finished, and free its places in the queue."""
        self._held.discard(submission)
        for future in submission.futures:
            future.cancel()

    def close(self) -> None:
        """Fail all that is unfinished, and wait for the step under way."""
        self._fail_all()
        self._thread.join()

    def _fail_all(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()
        for submission in list(self._held):
            submission.fail(Busy(STOPPED))

    def _work(self) -> None:
        try:
            while self._wait():
                self._start_queued()
                self._step()
        finally:  # nobody may be left waiting for ever
            self._fail_all()
            self._batches.clear()

    def _busy(self) -> list[Key]:
        return [key for key, batch in self._batches.items() if batch.owners]

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._busy() or self.closed)
            return not self.closed

    def _start_queued(self) -> None:
        """A request that waits for a scheduler is passed by those that have one.

        So that it does not wait for ever, the batch that has gone longest without work gets none.
        """
        emptying: Key | None = None
        for submission in list(self._queue):
            if submission.results[0].done():
                pass
            elif submission.alone:
                if self._busy():
                    return
                _run_alone(submission, submission.alone)
            elif not self._admit(submission, emptying):
                emptying = next(iter(self._batches))
                continue
            del self._queue[submission]

    def _admit(self, submission: Submission, emptying: Key | None) -> bool:
        """False if it has to wait. Even then it is checked, so that a mistake is told at once."""
        request, began = submission.request, time.perf_counter()
        pipe, method = request.pipe, request.methods[0]
        try:
            with collected_warnings(submission.notes):
                if (key := self._queue[submission]) is None:
                    key = pipe.loaded_model, str(method.resolved(pipe.loaded_model).explicit())
                    self._queue[submission] = key
                if key == emptying or not self._make_room(key):
                    if not submission.accepted.done():
                        Call(pipe.load_method(method), Arguments(**request.arguments(0)))
                    return False
                if key not in self._batches:
                    scheduler = Scheduler(pipe, method, self._batch_size)
                    self._batches[key] = _Batch(scheduler, self._used)
                self._batches.move_to_end(key)
                batch = self._batches[key]
                for index in range(request.images):
                    ticket = batch.scheduler.add(**request.arguments(index))
                    batch.owners[ticket] = (submission, index)
            submission.prompt_tokens = batch.scheduler.prompt_length(ticket)
            batch.used = max(batch.used, self._used - HEAD_START) + time.perf_counter() - began
        except Exception as error:
            submission.fail(error)  # those that were added are dropped before the next step
        finally:
            settle(submission.accepted.set_result, None)
        return True

    def _make_room(self, key: Key) -> bool:
        if key in self._batches or len(self._batches) < self._limits.max_schedulers:
            return True
        idle = next((key for key, batch in self._batches.items() if not batch.owners), None)
        return idle is not None and bool(self._batches.pop(idle))

    def _step(self) -> None:
        for batch in self._batches.values():
            for ticket, (submission, index) in list(batch.owners.items()):
                if submission.results[index].done():
                    batch.scheduler.abort(ticket)
                    del batch.owners[ticket]
        if not (busy := self._busy()):
            return
        key = min(busy, key=lambda key: self._batches[key].used)
        batch, began = self._batches[key], time.perf_counter()
        self._used, owners = max(self._used, batch.used), batch.owners
        try:
            watched = any(submission.watch for submission, _ in owners.values())
            results = batch.scheduler.step(0 if watched else TIME_SLICE)
            for ticket in (*batch.scheduler.progress.indices, *(one.index for one in results)):
                submission, index = owners[ticket]
                submission.began.setdefault(index, began)
            for result in results:
                submission, index = owners.pop(result.index)
                submission.ended[index] = time.perf_counter()
                settle(submission.results[index].set_result, result)
            if watched:
                _show(batch)
        except RequestError as error:
            for submission, index in map(owners.pop, error.tickets):
                settle(submission.results[index].set_exception, error.__cause__ or error)
        except Exception as error:  # the scheduler itself is in doubt
            for submission, _ in owners.values():
                submission.fail(error)
            del self._batches[key]
        batch.used += time.perf_counter() - began


def _run_alone(submission: Submission, work: Callable[[], object]) -> None:
    submission.began[0] = time.perf_counter()
    try:
        with collected_warnings(submission.notes):
            settle(submission.results[0].set_result, work())
    except Exception as error:
        submission.fail(error)
    settle(submission.accepted.set_result, None)


def _show(batch: _Batch) -> None:
    now, progress = time.monotonic(), batch.scheduler.progress
    running = [batch.owners[ticket] for ticket in progress.indices]
    due = {one: one.watch for one, _ in running if one.watch and now >= one.watch_at}
    if not due:
        return
    grids = zip(running, progress.tokens.cpu(), progress.settled.cpu(), strict=True)
    for (submission, index), tokens, settled in grids:
        if watch := due.get(submission):
            submission.watch_at = now + submission.interval
            try:
                watch(Preview(index, tokens, settled))
            except Exception as error:
                submission.fail(error)
