"""The shared service in the API's terms: its names for models, its errors and its metrics."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.types import Scope

from vargen.models.edits import Size
from vargen.server.errors import ApiError
from vargen.server.metrics import Metrics
from vargen.server.schemas import Generation
from vargen.server.sizes import choose_sizes
from vargen.serving.limits import SIZE_PIXELS
from vargen.serving.requests import Busy, ImageRequest, InvalidField, blaming
from vargen.serving.served_model import ServedModel
from vargen.serving.service import Service
from vargen.utils.errors import quoted
from vargen.utils.sampling import SAMPLING_KEYS

MAX_RETRY_SECONDS = 120  # OpenAI's client ignores a longer wait
MAX_LARGE = 2  # images decoded or encoded at once; each takes a core, and hundreds of megabytes
_OPENAI_MODEL = re.compile(r"(dall-e|gpt-image|chatgpt-image)-[\w.-]+")

T = TypeVar("T")
log = logging.getLogger("vargen.server")


class ApiService(Service):
    """Loads every model and method at once.

    Attributes:
        stopping: Whether it refuses new requests, while it finishes the `unanswered` ones.
        image_seconds: Those of the latest image.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.metrics = Metrics(self.models, self.worker.load)
        self.stopping, self.unanswered, self.image_seconds = False, 0, 1.0
        self._large, self._uploads = asyncio.Semaphore(MAX_LARGE), 0
        self.warm_up()

    def model(self, name: object) -> ServedModel:
        """OpenAI's names, which front ends send unasked, mean the first."""
        try:
            return super().model(name)
        except InvalidField as error:
            if _OPENAI_MODEL.fullmatch(str(name)):
                return super().model(None)
            raise ApiError(404, str(error), "model_not_found", "model") from None

    def read(self, given: Generation, pastes: bool = False) -> tuple[ImageRequest, Size]:
        """The request in these fields, and the size that is sent."""
        sampling = {key: getattr(given, key, None) for key in SAMPLING_KEYS}
        seed, negative = None if given.seed == -1 else given.seed, given.negative_prompt
        request = self.check(
            given.prompt, given.model, [given.method], seed, given.n, negative, **sampling
        )
        most = self.limits.max_pixels or SIZE_PIXELS
        with blaming("size"):
            native, size = choose_sizes(request.served, given.size, most, pastes)
        if native != request.served.size:
            request.options.update(width=native[0], height=native[1])
        notes = ("Drawn at {}x{} and resized to {}x{}.".format(*native, *size),)
        return replace(request, notes=notes * (native != size and not pastes)), size

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """An upload takes memory before it joins the queue, so it needs room before it is read."""
        self.worker.check_room(self._uploads + 1)
        self._uploads += 1
        try:
            yield
        finally:
            self._uploads -= 1

    async def run_large(self, work: Callable[[], T]) -> T:
        """Work on a large image, away from the event loop and the worker."""
        async with self._large:
            return await asyncio.to_thread(work)

    def refusal(self, scope: Scope, cause: Exception) -> ApiError:
        """What the client is told of an error. It is logged, as some front ends do not show it."""
        error = self._worded(scope, cause)
        self.metrics.errors.labels(error.status).inc()
        line = f"{error.status} {scope['method']} {quoted(scope['path'])}: {error.message}"
        level, trace = (logging.ERROR, cause) if error.status == 500 else (logging.WARNING, None)
        log.log(level, "[%s] %s", scope["request_id"], line, exc_info=trace)
        error.message = self.names.text(error.message)
        return error

    def _worded(self, scope: Scope, cause: Exception) -> ApiError:
        if isinstance(cause, ApiError):
            return cause
        if isinstance(cause, InvalidField):
            return ApiError(400, str(cause), "invalid_value", cause.field)
        if isinstance(cause, Busy):
            wait = min(max(math.ceil(self.image_seconds), 1), MAX_RETRY_SECONDS)
            if self.stopping or self.worker.closed:
                return ApiError(503, str(cause), "unavailable", retry_after=wait)
            return ApiError(429, str(cause), "queue_full", retry_after=wait)
        if isinstance(cause, HTTPException):
            text = f"{cause.detail.rstrip('.')}."
            if cause.status_code > 400 and re.match("/v1/(?!v1/)", scope["path"]):
                route = f"{scope['method']} {quoted(scope['path'])}"
                text = f"{route} is not supported. /docs lists the routes that are."
            elif cause.status_code > 400:
                text += " The base URL ends in /v1; /docs lists the routes."
            return ApiError(cause.status_code, text, "invalid_request")
        text = f"The server failed on this request. Its log has the cause at {scope['request_id']}."
        return ApiError(500, text, "failed")
