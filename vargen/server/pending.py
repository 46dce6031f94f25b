"""One request in flight: the bridge between its connection and the worker's thread."""

from __future__ import annotations

import asyncio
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

from vargen.server.service import ApiService
from vargen.serving.requests import Busy, ImageRequest, InvalidField
from vargen.serving.submission import Preview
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


class PendingRequest:
    """Submits a request at once. `close` it in every case: that aborts whatever is unfinished."""

    def __init__(
        self, service: ApiService, request: ImageRequest, previews: int, receive: Receive
    ) -> None:
        self._service, self._request, self._previews = service, request, previews
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Partial | int] = asyncio.Queue()
        self._previewed = [0] * request.images
        interval = 0 if request.pipe.device.type == "cpu" else GPU_WATCH_SECONDS
        watch = self._watch if previews and request.pipe.model.decodes_tokens_alone else None
        self.submission = service.worker.submit(request, watch, interval)
        for index, future in enumerate(self.submission.results):
            future.add_done_callback(partial(_post, self._loop, self._inbox, index))
        self._listener = asyncio.create_task(self._listen(receive))

    async def checked(self, patience: float) -> None:
        """Wait a while for the model to check the request, so that a mistake gets its status."""
        told: asyncio.Queue[None] = asyncio.Queue()
        self.submission.accepted.add_done_callback(partial(_post, self._loop, told, None))
        with suppress(TimeoutError):
            await asyncio.wait_for(told.get(), patience)
        if self.submission.accepted.done():
            self._raise_if_failed(self.submission.accepted)

    async def events(self, patience: float | None = None) -> AsyncIterator[Partial | int | None]:
        """Previews, and each finished image's index; None after `patience` seconds without any."""
        left = self._request.images
        while left:
            item = None
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    item = await self._inbox.get()
            if self._listener.done():
                raise ClientDisconnect
            if isinstance(item, int):
                self._raise_if_failed(self.submission.results[item])
                left -= 1
            yield item

    def close(self) -> None:
        """Abort whatever is unfinished, and leave the queue."""
        self._listener.cancel()
        self.submission.watch = None
        self._service.worker.release(self.submission)

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.worker.release(self.submission)

    @property
    def abandoned(self) -> bool:
        """Whether its client has gone."""
        return self._listener.done()

    def _raise_if_failed(self, future: Future[Any]) -> None:
        if future.cancelled():
            raise ClientDisconnect
        if (error := future.exception()) is None:
            return
        refused = self.submission.accepted.exception() is error and not isinstance(error, Busy)
        raise (
            InvalidField(None, str(error)) if refused and isinstance(error, VargenError) else error
        )

    def _watch(self, preview: Preview) -> None:
        """On the worker's thread, which alone uses the device. Previews are evenly spaced."""
        number, wanted = self._previewed[preview.index], self._previews
        if number < wanted and (number + 1) / (wanted + 1) <= preview.share < 1:
            self._previewed[preview.index] += 1
            shown = Partial(preview.index, number, preview.share, self._picture(preview))
            _post(self._loop, self._inbox, shown)

    def _picture(self, preview: Preview) -> Image.Image:
        (image,) = self._request.pipe.decode(preview.tokens[None])
        if preview.tokens.ndim == 2:  # with scales, those so far cover the whole image
            opacity = np.where(preview.settled.numpy() > 0, 255, UNSETTLED_OPACITY).astype(np.uint8)
            mask = Image.fromarray(opacity).resize(image.size, Image.Resampling.NEAREST)
            image = Image.composite(image, Image.new("RGB", image.size, "grey"), mask)
        # An image-to-image prompt draws its result below its input.
        height = self._request.options.get("height", self._request.served.size[1])
        return image.crop((0, max(image.height - height, 0), *image.size))


def _post(
    loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue[Any], item: object, _: object = None
) -> None:
    """Not a method, as a future that held its request would keep the images until a collection."""
    with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
        loop.call_soon_threadsafe(inbox.put_nowait, item)
