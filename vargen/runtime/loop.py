"""Continuous batching: the one loop behind every call and every `Scheduler`."""

from __future__ import annotations

import gc
import time
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import torch

from vargen.acceleration.decoder import Job
from vargen.acceleration.registry import Method
from vargen.engine.loaded_model import way_out
from vargen.engine.step import Setup
from vargen.models.layout import Layout
from vargen.runtime.checks import check_finished, check_known, never_finishes, step_limit
from vargen.runtime.progress import Finished, Progress, Stats, settled_share
from vargen.runtime.stepping import IdleSteppers, Stepper
from vargen.utils.devices import free_memory, is_out_of_memory
from vargen.utils.errors import FaultyMethod, VargenError, VargenWarning

# Asking a GPU what has finished makes the host wait, so it is asked only this often.
STEPS_BETWEEN_POLLS = {"cpu": 1, "cuda": 8, "mps": 8}
LARGE_MODEL = 50_000_000  # weights; a collection costs less than a few of its steps

T = TypeVar("T")


@dataclass
class Request:
    """One image, waiting or running.

    Attributes:
        alone: Whether it shared a batch that failed, and is now tried by itself.
        started, deadline: The loop's clock when it got its lane, and the step by which it must end.
    """

    ticket: int
    job: Job
    layout: Layout
    alone: bool = False
    started: float = 0.0
    deadline: int = 0


class Loop:
    """Gives each free lane to the next waiting request. If memory runs out it halves the batch.

    The running requests then start again, which changes no image: noise depends on seeds alone.
    A request that cannot share the decoder, for its size or its settings, waits until the running
    ones have finished, and holds up those behind it.

    Attributes:
        ready: Finished images, for the owner to take.
        failed: Requests that have left with an error, for the owner to take.
        paused: Seconds that the owner has spent on other things, which no image is charged.
        watched: Whether `progress` will be read between a GPU's polls.
    """

    def __init__(
        self, method: Method, setup: Setup, idle: IdleSteppers, isolates: bool = False
    ) -> None:
        """If it `isolates`, an error in a step fails only the requests that also fail alone."""
        self.method, self.setup, self.idle, self.isolates = method, setup, idle, isolates
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # by lane
        self.ready: deque[Finished] = deque()
        self.failed: deque[tuple[int, Exception]] = deque()
        self.steps = self.finished = 0
        self.paused, self.watched = 0.0, False
        self._stepper: Stepper | None = None
        self._until_poll = 0
        self._share: float | None = None
        self.within_memory(self._open)  # now, so that the method checks its options

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running) + len(self.ready) + len(self.failed)

    def add(self, request: Request) -> None:
        """Queue a request."""
        self.waiting[request.ticket] = request

    def abort(self, ticket: int) -> None:
        """Drop a request, wherever it is."""
        self.waiting.pop(ticket, None)
        for lane in [lane for lane, one in self.running.items() if one.ticket == ticket]:
            self._vacate(lane)
        self.ready = deque(one for one in self.ready if one.index != ticket)
        self.failed = deque(one for one in self.failed if one[0] != ticket)

    def close(self) -> None:
        """Drop what is running, and leave the decoder for a later loop."""
        for lane in list(self.running):
            self._vacate(lane)
        if self._stepper:
            self.idle.keep((self.method, self.setup), self._stepper)
        self._stepper = None

    @property
    def progress(self) -> Progress:
        """The running requests."""
        lanes = {lane: request.ticket for lane, request in self.running.items()}
        return Progress(self.steps, self.finished, self._open().decoder, lanes, self._share)

    def advance(self) -> bool:
        """Fill the free lanes, and take one step. False if no step was due."""
        try:
            with self.setup.network.computing():
                return self.within_memory(self._advance)
        except FaultyMethod as error:
            self._recover(VargenError(f"The method {self.method.name} is faulty: {error}"), error)
        except Exception as error:
            self._recover(error, error.__cause__)
        return False

    def collect(self) -> None:
        """Move finished images to `ready`, if it is time to look."""
        if self._until_poll or not self.running:
            return
        try:
            decoder, start = self._open().decoder, time.perf_counter()
            running = decoder.running.tolist()
            decoder.step_seconds += time.perf_counter() - start  # a GPU's steps end only now
        except Exception as error:  # a GPU reports its errors when it is next read
            return self._recover(error, error.__cause__)
        for lane, request in list(self.running.items()):
            if running[lane] and self.steps < request.deadline:
                continue
            try:
                if running[lane]:
                    raise never_finishes(self.method, request.layout)
                self.ready.append(self._finished(lane, request))
                self.finished += 1
            except Exception as error:
                self.failed.append((request.ticket, error))
            self._vacate(lane)

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do some work, with ever smaller batches until there is room for it."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.setup.batch_size == 1 and not self.idle.cache_bytes:
                    network = self.setup.network
                    fix = way_out(network.model.core, network.device, network.precision)
                    raise VargenError(
                        f"{network.device} ran out of memory with one image of "
                        f"{network.model.name} in flight. Close other programs, use a "
                        f"smaller window or image, or {fix}"
                    ) from error
            self._make_room()  # out here, where no traceback holds on to the old tensors

    def _open(self) -> Stepper:
        if self._stepper is None:
            self._stepper = self.idle.take((self.method, self.setup))
        if self._stepper is None:
            network = self.setup.network
            if network.device.type == "cuda" or network.model.core.parameters > LARGE_MODEL:
                gc.collect()  # an old decoder's cache may be waiting in a reference cycle
            with torch.inference_mode(), network.computing():
                self._stepper = Stepper(self.method.decoder(self.setup))
        return self._stepper

    @torch.inference_mode()
    def _advance(self) -> bool:
        if not self._until_poll and self.waiting and self._admit():
            running = self._open().decoder.running.tolist()
            if not all(running[lane] for lane in self.running):  # done by its prefill alone
                return False
        if not self.running:
            self._until_poll = 0
            return False
        stepper = self._open()
        if not self._until_poll:
            decoder = stepper.decoder
            burst = (
                1 if decoder.tunes_every_step else STEPS_BETWEEN_POLLS.get(decoder.device.type, 1)
            )
            # The device has just caught up, so this is the time to read from it.
            watched = self.watched and burst > 1
            self._share = settled_share(decoder, self.running) if watched else None
            stepper.tune()
            self._until_poll = burst
        start = time.perf_counter()
        stepper.step()
        stepper.decoder.step_seconds += time.perf_counter() - start
        self.steps += 1
        self._until_poll -= 1
        return True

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
            request.started = time.perf_counter() - self.paused
            request.deadline = self.steps + step_limit(request.layout)
            self.running[lane], jobs[lane] = self.waiting.pop(request.ticket), request.job
        decoder = self._open().decoder
        for lane, job in jobs.items():
            decoder.configure(lane, job)  # here too, for a method that has its own `admit`
        if len(jobs) > 1:
            decoder.prepare(jobs)
        for lane, job in jobs.items():
            decoder.admit(lane, job)
        return bool(jobs)

    def _fits(self, request: Request) -> bool:
        sampling, own = request.job.sampling or self.setup.sampling, self.setup.sampling
        mixes = self.method.kind.mixed_sampling and (own.guided or not sampling.guided)
        return request.layout == self.setup.layout and (mixes or sampling == own)

    def _refit(self, request: Request) -> None:
        sampling, own = request.job.sampling or self.setup.sampling, self.setup.sampling
        if self.method.kind.mixed_sampling and own.guided:
            sampling = own
        self.close()
        self.setup = self.setup.changed(layout=request.layout, sampling=sampling)

    def _finished(self, lane: int, request: Request) -> Finished:
        decoder = self._open().decoder
        with torch.inference_mode(), self.setup.network.computing():
            check_finished(self.method, decoder, lane)
            tokens = decoder.final_tokens(lane, request.job)
        check_known(self.method, request.job, request.layout, tokens)
        stats = Stats(
            steps=int(decoder.steps[lane]) + decoder.engine.closing_passes,
            seconds=time.perf_counter() - self.paused - request.started,
            tokens_processed=int(decoder.processed[lane]),
            draft_passes=decoder.draft_passes(lane),
            window=decoder.usual_window(lane),
            batch_size=self.setup.batch_size,
            draft_depth=decoder.draft_depth(lane),
        )
        settled = decoder.layout.to_grid(decoder.settled[lane].cpu())
        return Finished(request.ticket, tokens.clone(), settled, stats)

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
        self.failed.append((ticket, error))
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
                f"{setup.network.device} ran out of memory with a batch of {setup.batch_size}. "
                f"Going on with {setup.batch_size // 2}; set batch_size to start there.",
                VargenWarning,
                stacklevel=2,
            )
            self.setup = setup.changed(batch_size=setup.batch_size // 2)
        self._start_again(self.running.values())
        self.idle.clear()
        free_memory(setup.network.device)
