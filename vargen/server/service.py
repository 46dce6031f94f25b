"""What all requests share: the models, the worker that draws, the limits and the metrics."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from starlette.types import Scope

from vargen.acceleration import Method
from vargen.pipeline import VargenPipeline
from vargen.runtime.requests import list_seeds
from vargen.server.errors import ApiError, blaming, invalid
from vargen.server.limits import Limits
from vargen.server.metrics import Metrics
from vargen.server.schemas import Generation
from vargen.server.served_model import ServedModel, Size, choose_model, served_models
from vargen.serving import Worker
from vargen.utils.errors import quoted
from vargen.utils.sampling import Sampling, check_number

MAX_RETRY_SECONDS = 120  # OpenAI's client ignores a longer wait

log = logging.getLogger("vargen.server")


@dataclass
class ImageRequest:
    """A request whose fields are checked, as far as they can be without its model's thread.

    Attributes:
        native, size: What the model draws, and what is sent.
        arguments: Those of `Scheduler.add`, less the seed.
        notes: Warnings for the reply.
    """

    given: Generation
    served: ServedModel
    method: Method
    native: Size
    size: Size
    seeds: Sequence[int]
    arguments: dict[str, Any]
    notes: list[str] = field(default_factory=list)


class Service:
    """Loads every model and method at once, so that a missing file shows before any request."""

    def __init__(
        self,
        pipelines: Mapping[str, VargenPipeline],
        methods: Sequence[str],
        limits: Limits,
        batch_size: int | None,
    ) -> None:
        self.models, self.limits = served_models(pipelines, methods), limits
        self.created = int(time.time())
        self.worker = worker = Worker(batch_size, limits.max_schedulers, limits.max_queue)
        self.metrics = Metrics(lambda: worker.load()[0], lambda: worker.load()[1])
        self.image_seconds = 1.0  # those of the latest image
        try:
            for served in self.models:
                self._warm_up(served)
        except BaseException:
            worker.close(finish=False)
            raise

    def _warm_up(self, served: ServedModel) -> None:
        for prompt in served.pipe.model.examples[:1]:
            for method in reversed(served.methods):  # so that the default's scheduler stays
                self.worker.run_alone(partial(served.pipe.warm_up, prompt, method=method)).result()
                submission = self.worker.submit(served.pipe, [{"prompt": prompt}], method)
                submission.accepted.result()
                submission.cancel()

    def check(self, given: Generation) -> ImageRequest:
        """Check a request's fields against the limits and the model."""
        served, limits = choose_model(self.models, given.model), self.limits
        with blaming("n"):
            check_number("n", given.n, 1, min(limits.max_n, limits.max_queue), whole=True)
        arguments: dict[str, Any] = {}
        for name in ("prompt", "negative_prompt"):
            arguments[name] = text = getattr(given, name)
            if isinstance(text, str) and len(text) > limits.max_prompt:
                counts = f"{len(text):,} characters, and the limit is {limits.max_prompt:,}"
                raise invalid(name, f"The {name} has {counts}. Shorten it.")
        for name in (one.name for one in fields(Sampling)):
            if (value := getattr(given, name, None)) is not None:
                arguments[name] = value
                with blaming(name):
                    Sampling(guidance_scale=2).updated(**{name: value})
        with blaming("seed"):
            seeds = list_seeds(None if given.seed == -1 else given.seed, None, given.n)
        native, size = served.sizes(given.size, limits)
        if native != served.size:
            arguments["width"], arguments["height"] = native
        request = ImageRequest(
            given, served, served.method(given.method, limits), native, size, seeds, arguments
        )
        if native != size:
            request.notes.append("Drawn at {}x{} and resized to {}x{}.".format(*native, *size))
        return request

    def check_room(self) -> None:
        """Refuse a request before its body is read, if not even one image could join."""
        if sum(self.worker.load()) >= self.limits.max_queue:
            raise self.busy()

    def busy(self) -> ApiError:
        """The answer when the worker takes no more."""
        wait = min(max(math.ceil(self.image_seconds), 1), MAX_RETRY_SECONDS)
        if not self.worker.alive:
            return ApiError(503, "The engine has stopped.", "unavailable", retry_after=wait)
        message = f"The queue of {self.limits.max_queue} images is full. Try again in {wait} s."
        return ApiError(429, message, "queue_full", retry_after=wait)

    def record(self, scope: Scope, error: ApiError) -> ApiError:
        """Log and count an error. Some front ends never show its text to their user."""
        self.metrics.errors.labels(error.status).inc()
        line = f"{error.status} {scope['method']} {quoted(scope['path'])}: {error}"
        if error.status == 500:
            log.error("%s", line, exc_info=error.__cause__)
        else:
            log.warning("%s", line)
        return error
