"""Continuous batching: the one loop behind every call and every `Scheduler`."""

from __future__ import annotations

import time
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import torch

from vargen.acceleration.decoder import Job
from vargen.acceleration.registry import Method
from vargen.engine.loaded_model import way_out
from vargen.engine.step import Setup
from vargen.models.layout import Layout
from vargen.runtime.checks import check_finished, check_known, step_limit
from vargen.runtime.outputs import Generated
from vargen.runtime.progress import Finished, Progress, Stats, settled_share
from vargen.runtime.stepping import IdleSteppers, Stepper
from vargen.utils.devices import free_memory, is_out_of_memory
from vargen.utils.errors import FaultyMethod, VargenError, VargenWarning

# Asking a GPU what has finished makes the host wait, so it is asked only this often.
STEPS_BETWEEN_POLLS = {"cpu": 1, "cuda": 8, "mps": 8}

T = TypeVar("T")


@dataclass
class Request:
    """One image, waiting or running.

    Attributes:
        finish: Turns its tokens into its result. None says that it has none of its own.
        alone: Whether it shared a batch that failed, and is now tried by itself.
        started, deadline: The loop's clock when it got its lane, and the step by which it must end.
    """

    ticket: int
    job: Job
    layout: Layout
    finish: Callable[[Finished], Generated | None]
    alone: bool = False
    started: float = 0.0
    deadline: int = 0


class Loop:
    """Gives each free lane to the next waiting request. If memory runs out it halves the batch.

    The running requests then start again, which changes no image: noise depends on seeds alone.
    A request that cannot share the decoder, for its size or its settings, waits until the running
    ones have finished, and holds up those behind it.

    Attributes:
        on_step: Called after each forward pass, before the images that it finished leave.
    """

    def __init__(
        self, method: Method, setup: Setup, idle: IdleSteppers, isolates: bool = False
    ) -> None:
        """If it `isolates`, an error in a step fails only the requests that also fail alone."""
        self.method, self.setup, self.idle, self.isolates = method, setup, idle, isolates
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # by lane
        self.on_step: Callable[[Progress], object] | None = None
        self._ready: deque[tuple[Request, Finished]] = deque()
        self._failed: deque[tuple[int, Exception]] = deque()
        self._steps = self._finished = self._until_poll = 0
        self._paused, self._left = 0.0, time.perf_counter()  # no image is charged for a pause
        self._stepper: Stepper | None = None
        self._share: float | None = None
        self._device = setup.loaded_model.device.type
        self._within_memory(self._open)  # now, so that the method checks its options

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running) + len(self._ready) + len(self._failed)

    def add(self, request: Request) -> None:
        """Queue a request."""
        self.waiting[request.ticket] = request

    def abort(self, ticket: int) -> bool:
        """Drop a request that is waiting or running. False if there is none."""
        for lane, request in self.running.items():
            if request.ticket == ticket:
                self._vacate(lane)
                return True
        return self.waiting.pop(ticket, None) is not None

    def close(self) -> None:
        """Drop every request, and leave the decoder for a later loop."""
        for queue in (self.waiting, self._ready, self._failed):
            queue.clear()
        for lane in list(self.running):
            self._vacate(lane)
        self._shelve()

    @property
    def progress(self) -> Progress:
        """The running requests."""
        lanes = {lane: request.ticket for lane, request in self.running.items()}
        return Progress(self._steps, self._finished, self._open().decoder, lanes, self._share)

    def step(self, seconds: float = 0.0) -> Iterator[tuple[int, Generated | Exception]]:
        """Fill the free lanes, and take a step; then more for `seconds`, unless an image finishes.

        Returns:
            The requests that have left, by ticket: the results, each decoded as it is read, and
            then the errors. Read them all.
        """
        now = time.perf_counter()
        self._paused += now - self._left
        before, ended = self._steps, []
        try:
            ended = self._within_memory(self._advance, now + seconds)
        except FaultyMethod as error:
            self._recover(VargenError(f"The method {self.method.name} is faulty: {error}"), error)
        except Exception as error:
            self._recover(error, error.__cause__)
        if self.on_step and self._steps > before:
            self.on_step(self.progress)
        for lane in ended:
            request = self.running[lane]
            try:
                self._ready.append((request, self._read(lane, request)))
                self._finished += 1
            except Exception as error:
                self._failed.append((request.ticket, error))
            self._vacate(lane)
        self._left = time.perf_counter()
        return self._outcomes()

    def _outcomes(self) -> Iterator[tuple[int, Generated | Exception]]:
        while self._ready:
            request, done = self._ready.popleft()
            try:
                result = self._within_memory(request.finish, done)
            except Exception as error:
                self._failed.append((request.ticket, error))
            else:
                if result:
                    yield request.ticket, result
        while self._failed:
            yield self._failed.popleft()

    def _within_memory(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do some work, with ever smaller batches until there is room for it."""
        while True:
            try:
                return work(*arguments)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.setup.batch_size == 1 and not self.idle.cache_bytes:
                    loaded_model = self.setup.loaded_model
                    fix = way_out(
                        loaded_model.model.core, loaded_model.device, loaded_model.precision
                    )
                    raise VargenError(
                        f"{loaded_model.device} ran out of memory with one image of "
                        f"{loaded_model.model.name} in flight. Close other programs, use a "
                        f"smaller window or image, or {fix}"
                    ) from error
            self._make_room()  # out here, where no traceback holds on to the old tensors

    def _open(self) -> Stepper:
        if self._stepper is None:
            self._stepper = self.idle.take((self.method, self.setup))
        if self._stepper is None:
            loaded_model = self.setup.loaded_model
            with torch.inference_mode(), loaded_model.computing():
                self._stepper = Stepper(self.method.decoder(self.setup), str(self.method))
        return self._stepper

    def _shelve(self) -> None:
        if self._stepper:
            self.idle.keep((self.method, self.setup), self._stepper)
        self._stepper = None

    def _advance(self, until: float) -> list[int]:
        """Returns the lanes whose images are finished or overdue."""
        with torch.inference_mode(), self.setup.loaded_model.computing():
            if not self._until_poll and self.waiting and self._admit() and (ended := self._poll()):
                return ended  # by their prefill alone
            if not self.running:
                self._until_poll = 0
                return []
            stepper = self._open()
            decoder = stepper.decoder
            burst = 1 if decoder.tunes_every_step else STEPS_BETWEEN_POLLS.get(self._device, 1)
            while True:
                if not self._until_poll:
                    if self.on_step and burst > 1:  # the device has caught up, so read it now
                        self._share = settled_share(decoder, self.running)
                    stepper.tune()
                    self._until_poll = burst
                start = time.perf_counter()
                stepper.step()
                self._steps += 1
                self._until_poll -= 1
                ended = [] if self._until_poll else self._poll()
                end = time.perf_counter()  # a GPU's steps end only at the poll
                stepper.seconds += end - start
                if ended or end >= until:
                    return ended

    def _poll(self) -> list[int]:
        running, now = self._open().decoder.running.tolist(), self._steps
        return [lane for lane, x in self.running.items() if not running[lane] or now >= x.deadline]

    def _admit(self) -> bool:
        """Prefill as many waiting requests as can start. False if none can."""
        if len(self.running) == self.setup.batch_size:
            return False
        first = next(iter(self.waiting.values()))
        if not self.running and not self._fits(first):
            self._refit(first)
        free = (lane for lane in range(self.setup.batch_size) if lane not in self.running)
        jobs = {}
        for lane, request in zip(
            free, list(islice(self.waiting.values(), self.setup.batch_size)), strict=False
        ):
            company = next(iter(self.running.values()), None)
            if not self._fits(request) or (company and (company.alone or request.alone)):
                break
            request.started = time.perf_counter() - self._paused
            request.deadline = self._steps + step_limit(request.layout)
            self.running[lane], jobs[lane] = self.waiting.pop(request.ticket), request.job
        decoder = self._open().decoder
        for lane, job in jobs.items():
            decoder.configure(lane, job)  # here too, for a method that has its own `admit`
        if len(jobs) > 1:
            decoder.prepare(jobs)
        for lane, job in jobs.items():
            self._open().admit(lane, job)
        return bool(jobs)

    def _fits(self, request: Request) -> bool:
        sampling, own = request.job.sampling or self.setup.sampling, self.setup.sampling
        mixes = self.method.kind.mixed_sampling and (own.guided or not sampling.guided)
        return request.layout == self.setup.layout and (mixes or sampling == own)

    def _refit(self, request: Request) -> None:
        sampling, own = request.job.sampling or self.setup.sampling, self.setup.sampling
        if self.method.kind.mixed_sampling and own.guided:
            sampling = own
        self._shelve()
        self.setup = self.setup.changed(layout=request.layout, sampling=sampling)

    def _read(self, lane: int, request: Request) -> Finished:
        stepper, decoder = self._open(), self._open().decoder
        with torch.inference_mode(), self.setup.loaded_model.computing():
            window, draft_depth = stepper.usual_shape(lane)
            settled = decoder.layout.to_grid(decoder.settled[lane].cpu())
            check_finished(self.method, decoder, lane, settled)
            tokens = decoder.final_tokens(lane, request.job)
        check_known(self.method, request.job, request.layout, tokens)
        stats = Stats(
            steps=int(decoder.steps[lane]) + decoder.engine.closing_passes,
            seconds=time.perf_counter() - self._paused - request.started,
            tokens_processed=int(decoder.processed[lane]),
            draft_passes=decoder.draft_passes(lane),
            window=window,
            batch_size=self.setup.batch_size,
            draft_depth=draft_depth,
            replayed=self._open().replayed,
        )
        return Finished(request.ticket, tokens.clone(), settled.clone(), stats)

    @torch.inference_mode()
    def _vacate(self, lane: int) -> None:
        del self.running[lane]
        if self._stepper:
            self._stepper.decoder.abort(lane)
            for engine in self._stepper.decoder.engines:
                engine.release(lane)

    def _recover(self, error: Exception, cause: BaseException | None) -> None:
        """After an error in mid-step no lane can be trusted, so the decoder is dropped."""
        suspects = list(self.running.values())
        if not self.isolates:
            raise error from cause
        if len(suspects) > 1:
            self._start_again(replace(request, alone=True) for request in suspects)
            return
        ticket = suspects[0].ticket if suspects else self.waiting.popitem(last=False)[0]
        self._failed.append((ticket, error))
        self._start_again([])

    def _start_again(self, requests: Iterable[Request]) -> None:
        for request in sorted(requests, key=lambda request: -request.ticket):
            self.add(request)
            self.waiting.move_to_end(request.ticket, last=False)
        self.running, self._stepper, self._until_poll = {}, None, 0

    def _make_room(self) -> None:
        setup = self.setup
        if not self.idle.cache_bytes:
            warnings.warn(
                f"{setup.loaded_model.device} ran out of memory with a batch of "
                f"{setup.batch_size}. Going on with {setup.batch_size // 2}; set batch_size to "
                "start there.",
                VargenWarning,
                stacklevel=2,
            )
            self.setup = setup.changed(batch_size=setup.batch_size // 2)
        self._start_again(self.running.values())
        self.idle.clear()
        free_memory(setup.loaded_model.device)
