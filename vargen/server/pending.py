"""One request in flight: the bridge between its connection and the worker's thread."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from vargen.runtime.outputs import Generated
from vargen.server.errors import failure, invalid
from vargen.server.service import ImageRequest, Service, log
from vargen.serving import Busy, Preview
from vargen.utils.errors import VargenError

GPU_WATCH_SECONDS = 0.05  # each look makes the host wait for the device
UNSETTLED_OPACITY = 48


@dataclass(frozen=True)
class Partial:
    """Preview `number` of image `index`, with `share` of its tokens settled."""

    index: int
    number: int
    share: float
    image: Image.Image


@dataclass(frozen=True)
class Done:
    """Image `index`, finished."""

    index: int
    result: Generated


class PendingRequest:
    """Submits a request at once. `close` it in every case: that aborts whatever is unfinished."""

    def __init__(self, service: Service, request: ImageRequest, receive: Receive) -> None:
        self.service, self.request, given = service, request, request.given
        self._loop, self._began = asyncio.get_running_loop(), time.perf_counter()
        self._inbox: asyncio.Queue[Partial | int | ClientDisconnect] = asyncio.Queue()
        self._previewed = [0] * given.n
        pipe = request.served.pipe
        try:
            self.submission = service.worker.submit(
                pipe,
                [request.arguments | {"seed": seed} for seed in request.seeds],
                request.method,
                watch=self._watch if given.stream and given.partial_images else None,
                interval=0 if pipe.device.type == "cpu" else GPU_WATCH_SECONDS,
            )
        except Busy as error:
            raise service.busy() from error
        for index, future in enumerate(self.submission.results):
            future.add_done_callback(partial(_post, self._loop, self._inbox, index))
        self._listener = asyncio.create_task(self._listen(receive))

    @property
    def notes(self) -> list[str]:
        """Warnings for the reply."""
        return self.request.notes + self.submission.notes

    async def accepted(self) -> None:
        """Wait until the model has checked the request, so that a mistake still gets its status."""
        checked = asyncio.Event()
        self.submission.accepted.add_done_callback(
            lambda _: self._loop.call_soon_threadsafe(checked.set)
        )
        await checked.wait()
        self._raise_if_failed(self.submission.accepted)

    async def events(self, patience: float | None = None) -> AsyncIterator[Partial | Done | None]:
        """Previews and images as they come; None after `patience` seconds without any."""
        left, metrics, name = len(self._previewed), self.service.metrics, self.request.served.name
        while left:
            try:
                async with asyncio.timeout(patience):
                    item = await self._inbox.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(item, ClientDisconnect):
                raise item
            if isinstance(item, Partial):
                yield item
                continue
            self._raise_if_failed(future := self.submission.results[item])
            result, left = future.result(), left - 1
            stats, elapsed = result.stats, time.perf_counter() - self._began
            self.service.image_seconds = stats.seconds
            metrics.images.labels(name).inc()
            metrics.tokens.labels(name).inc(result.settled.numel())
            metrics.steps.labels(name).inc(stats.steps)
            metrics.queue_time.labels(name).observe(max(elapsed - stats.seconds, 0))
            yield Done(item, result)
        metrics.successes.labels(name).inc()
        metrics.latency.labels(name).observe(elapsed := time.perf_counter() - self._began)
        log.info(
            "200 %s, %s: %d in %.3f s", name, self.request.method, self.request.given.n, elapsed
        )

    def close(self) -> None:
        """Abort whatever is unfinished."""
        self._listener.cancel()
        self.submission.cancel()

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not all(future.done() for future in self.submission.results):
            self.service.metrics.aborts.labels(self.request.served.name).inc()
        self._inbox.put_nowait(ClientDisconnect())
        self.submission.cancel()

    def _raise_if_failed(self, future: Future[None] | Future[Generated]) -> None:
        if future.cancelled():
            raise ClientDisconnect
        if (error := future.exception()) is None:
            return
        if isinstance(error, Busy):
            raise self.service.busy()
        accepted = self.submission.accepted
        refused = accepted.done() and not accepted.cancelled() and accepted.exception() is error
        if refused and isinstance(error, VargenError):
            raise invalid(None, str(error))
        raise failure(error)

    def _watch(self, preview: Preview) -> None:
        """On the worker's thread, which alone uses the device. Previews are evenly spaced."""
        number, wanted = self._previewed[preview.index], self.request.given.partial_images
        if number < wanted and (number + 1) / (wanted + 1) <= preview.share < 1:
            self._previewed[preview.index] += 1
            shown = Partial(preview.index, number, preview.share, self._picture(preview))
            _post(self._loop, self._inbox, shown)

    def _picture(self, preview: Preview) -> Image.Image:
        (image,) = self.request.served.pipe.decode(preview.tokens[None])
        if preview.tokens.ndim == 2:  # with scales, those so far cover the whole image
            opacity = np.where(preview.settled.numpy() > 0, 255, UNSETTLED_OPACITY).astype(np.uint8)
            mask = Image.fromarray(opacity).resize(image.size, Image.Resampling.NEAREST)
            image = Image.composite(image, Image.new("RGB", image.size, "grey"), mask)
        # An image-to-image prompt draws its result below its input.
        return image.crop((0, max(image.height - self.request.native[1], 0), *image.size))


def _post(
    loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue[Any], item: object, _: object = None
) -> None:
    """Not a method, as a future that held its request would keep the images until a collection."""
    with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
        loop.call_soon_threadsafe(inbox.put_nowait, item)
