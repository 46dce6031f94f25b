"""One thread that runs schedulers for many callers; the server and the demo build on it."""

from __future__ import annotations

import threading
import time
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from vargen.acceleration import Method, default_method, parse_method
from vargen.pipeline import VargenPipeline
from vargen.runtime.outputs import Generated
from vargen.scheduler import Scheduler
from vargen.utils.errors import RequestError, VargenError, VargenWarning

# A small model's steps are so short that looking after the queue between each two would slow it.
TIME_SLICE = 0.002

T = TypeVar("T")


class Busy(VargenError):
    """The queue is full, or the worker has closed. The same request may work later."""


@dataclass(frozen=True)
class Preview:
    """An unfinished image. The tensors are copies on the CPU, shaped as in `Generated`.

    Attributes:
        index: Its place in the submission.
        share: Of its tokens, those that are settled.
        steps: Those that it has taken.
    """

    index: int
    share: float
    steps: int
    tokens: Tensor
    settled: Tensor


@dataclass(eq=False)
class Submission:
    """Some images that one caller waits for. A cancelled future aborts its image.

    Attributes:
        accepted: Ends once all are checked and queued, or with the error that refuses them all.
        results: One for each image.
        notes: The warnings that checking them gave.
        prompt_tokens: Those of all its prompts, once it is accepted.
    """

    pipe: VargenPipeline
    method: Method
    requests: Sequence[Mapping[str, Any]]
    watch: Callable[[Preview], object] | None
    interval: float
    results: list[Future[Generated]]
    accepted: Future[None] = field(default_factory=Future)
    notes: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    watched_at: float = 0.0

    @property
    def _futures(self) -> list[Future[Any]]:
        return [self.accepted, *self.results]

    def cancel(self) -> None:
        """Abort whatever has not finished."""
        for future in self._futures:
            future.cancel()

    def fail(self, error: BaseException) -> None:
        """End whatever has not finished with an error."""
        for future in self._futures:
            _settle(future.set_exception, error)


@dataclass
class _Batch:
    scheduler: Scheduler
    owners: dict[int, tuple[Submission, int]] = field(default_factory=dict)  # by ticket


class Worker:
    """Keeps a scheduler for each pipeline and method in use, and steps them in turn.

    Submissions start in order. Its methods may be called from any thread.

    Args:
        max_schedulers: A submission that needs one more waits until another is idle.
        max_images: The most that may wait or run.
    """

    def __init__(
        self, batch_size: int | None = None, max_schedulers: int = 4, max_images: int = 64
    ) -> None:
        self.batch_size, self.max_schedulers, self.max_images = (
            batch_size,
            max_schedulers,
            max_images,
        )
        self._changed = threading.Condition()
        self._queue: deque[Submission | tuple[Callable[[], Any], Future[Any]]] = deque()
        self._unfinished: dict[Future[Any], None] = {}  # in order
        self._batches: OrderedDict[tuple[object, str], _Batch] = OrderedDict()
        self._closed, self._running = False, 0
        self._thread = threading.Thread(target=self._work, name="vargen-worker", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        """Whether it still takes work."""
        return self._thread.is_alive() and not self._closed

    def load(self) -> tuple[int, int]:
        """How many images are running, and how many are waiting."""
        running = min(self._running, len(self._unfinished))
        return running, len(self._unfinished) - running

    def ahead(self, future: Future[Any]) -> int:
        """How many unfinished images, and works that run alone, were submitted before this one."""
        order = list(self._unfinished)
        return order.index(future) if future in order else 0

    def submit(
        self,
        pipe: VargenPipeline,
        requests: Sequence[Mapping[str, Any]],
        method: str | Method | None = None,
        watch: Callable[[Preview], object] | None = None,
        interval: float = 0.0,
    ) -> Submission:
        """Queue images, each given by the arguments of `Scheduler.add`.

        Args:
            watch: Called on the worker's thread for each running image, at most every `interval`
                seconds. Everyone waits for it, so it should only hand the preview on.

        Raises:
            Busy: If there is no room for them all.
        """
        chosen = parse_method(default_method(pipe.model) if method is None else method)
        submission = Submission(
            pipe, chosen, requests, watch, interval, [Future() for _ in requests]
        )
        self._enqueue(submission, submission.results)
        return submission

    def run_alone(self, work: Callable[[], T]) -> Future[T]:
        """Call `work` once all that came before is done, and before anything later starts."""
        future: Future[T] = Future()
        self._enqueue((work, future), [future])
        return future

    def close(self, finish: bool = True) -> None:
        """Take no more work, then wait for what was submitted, or abort it."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if not finish:
            for future in list(self._unfinished):
                future.cancel()
        self._thread.join()

    def _enqueue(self, item: Any, futures: Sequence[Future[Any]]) -> None:
        with self._changed:
            if not self.alive:
                raise Busy("The worker is shutting down. Try again soon.")
            if len(self._unfinished) + len(futures) > self.max_images:
                raise Busy(
                    f"The queue is full: it holds {len(self._unfinished)} of {self.max_images} "
                    "images. Try again soon."
                )
            self._unfinished.update(dict.fromkeys(futures))
            for future in futures:
                future.add_done_callback(self._unfinished.pop)
            self._queue.append(item)
            self._changed.notify()

    def _work(self) -> None:
        try:
            while self._wait():
                while self._queue and self._start(self._queue[0]):
                    self._queue.popleft()
                for key, batch in list(self._batches.items()):
                    if batch.owners:
                        self._step(key, batch)
                self._running = sum(
                    min(len(batch.owners), batch.scheduler.batch_size)
                    for batch in self._batches.values()
                )
        finally:  # nobody may be left waiting for ever
            with self._changed:
                self._closed = True
            stopped = Busy("The worker has stopped. Try again soon.")
            for item in self._queue:
                if isinstance(item, Submission):
                    item.fail(stopped)
            for future in list(self._unfinished):
                _settle(future.set_exception, stopped)
            self._batches.clear()

    def _busy(self) -> bool:
        return any(batch.owners for batch in self._batches.values())

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._busy() or self._closed)
            return bool(self._queue or self._busy())

    def _start(self, item: Submission | tuple[Callable[[], Any], Future[Any]]) -> bool:
        """False if it has to wait."""
        if isinstance(item, Submission):
            return self._admit(item)
        work, future = item
        if self._busy() and not future.cancelled():
            return False
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        return True

    def _admit(self, submission: Submission) -> bool:
        if submission.accepted.cancelled() or all(one.cancelled() for one in submission.results):
            submission.cancel()
            return True
        network = submission.pipe.network
        try:
            key = (network, str(submission.method.resolved(network).explicit()))
        except Exception as error:  # the weights may be read only now
            submission.fail(error)
            _settle(submission.accepted.set_result, None)
            return True
        if key not in self._batches and len(self._batches) >= self.max_schedulers:
            idle = next((key for key, batch in self._batches.items() if not batch.owners), None)
            if idle is None:
                return False
            del self._batches[idle]
        try:
            with noted_warnings(submission.notes):
                if key not in self._batches:
                    scheduler = Scheduler(submission.pipe, submission.method, self.batch_size)
                    self._batches[key] = _Batch(scheduler)
                self._batches.move_to_end(key)
                batch = self._batches[key]
                for index, request in enumerate(submission.requests):
                    ticket = batch.scheduler.add(**request)
                    batch.owners[ticket] = (submission, index)
                    submission.prompt_tokens += batch.scheduler.prompt_length(ticket)
        except Exception as error:
            submission.fail(error)  # those that were added are dropped before the next step
        _settle(submission.accepted.set_result, None)
        return True

    def _step(self, key: tuple[object, str], batch: _Batch) -> None:
        scheduler, owners = batch.scheduler, batch.owners
        try:
            for ticket, (submission, index) in list(owners.items()):
                if submission.results[index].done():
                    scheduler.abort(ticket)
                    del owners[ticket]
            watched = any(submission.watch for submission, _ in owners.values())
            for result in scheduler.step(0 if watched else TIME_SLICE):
                submission, index = owners.pop(result.index)
                _settle(submission.results[index].set_result, result)
            _show(batch)
        except RequestError as error:
            for submission, index in map(owners.pop, error.tickets):
                _settle(submission.results[index].set_exception, error.__cause__ or error)
        except Exception as error:  # the scheduler itself is in doubt
            for submission, _ in owners.values():
                submission.fail(error)
            del self._batches[key]


def _show(batch: _Batch) -> None:
    now = time.monotonic()
    due = {
        ticket: (submission, index)
        for ticket, (submission, index) in batch.owners.items()
        if submission.watch and now - submission.watched_at >= submission.interval
    }
    if not due:
        return
    progress = batch.scheduler.progress
    running = zip(progress.indices, progress.tokens.cpu(), progress.settled.cpu(), strict=True)
    for ticket, tokens, settled in running:
        if ticket in due:
            submission, index = due[ticket]
            submission.watched_at = now
            assert submission.watch
            try:
                share = float((settled > 0).float().mean())
                submission.watch(Preview(index, share, int(settled.max()), tokens, settled))
            except Exception as error:
                submission.fail(error)


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # its caller has cancelled it meanwhile
        setter(outcome)


@contextmanager
def noted_warnings(notes: list[str]) -> Iterator[None]:
    """Collect vargen's warnings. The filters are the process's, so use it on one thread only."""
    show = warnings.showwarning

    def note(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if not issubclass(category, VargenWarning):
            show(message, category, *rest, **more)
        elif str(message) not in notes:
            notes.append(str(message))

    with warnings.catch_warnings(action="always", category=VargenWarning):
        warnings.showwarning = note
        yield
