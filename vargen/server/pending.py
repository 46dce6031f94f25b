"""One request in flight: the bridge between its connection and the worker's thread."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from PIL import Image
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from vargen.serving.requests import Busy, ImageRequest, InvalidField
from vargen.serving.submission import Preview, Submission
from vargen.serving.worker import Worker
from vargen.utils.errors import VargenError

GPU_WATCH_SECONDS = 0.05  # each look makes the host wait for the device

Partial = tuple[dict[str, Any], Image.Image]  # an event's fields, and its preview


class PendingRequest(Submission):
    """Submits a request at once. `close` it in every case: that aborts whatever is unfinished.

    Attributes:
        left: The images that `next` has not given yet.
        listener: Ends when the client has gone.
    """

    def __init__(
        self, worker: Worker, request: ImageRequest, previews: int, receive: Receive
    ) -> None:
        interval = 0 if request.pipe.device.type == "cpu" else GPU_WATCH_SECONDS
        watch = self._watch if previews and request.pipe.model.decodes_tokens_alone else None
        super().__init__(request, watch, interval)
        self._worker, self._previews, self.left = worker, previews, request.images
        self._inbox: asyncio.Queue[Partial | int] = asyncio.Queue()
        self._post = partial(_post, asyncio.get_running_loop(), self._inbox)
        self._previewed = [0] * request.images
        for index, future in enumerate(self.futures, -1):
            future.add_done_callback(partial(self._post, index))
        worker.submit(self)
        self.listener = asyncio.create_task(self._listen(receive))

    async def next(self, patience: float | None = None) -> Partial | int | None:
        """A preview or a finished image's index; None once it is accepted, or after `patience`."""
        try:
            async with asyncio.timeout(patience):
                item = await self._inbox.get()
        except TimeoutError:
            return None
        if self.listener.done():
            raise ClientDisconnect
        if not isinstance(item, int):
            return item
        if error := self.futures[item + 1].exception():
            mistake = item < 0 and isinstance(error, VargenError) and not isinstance(error, Busy)
            raise InvalidField(None, str(error)) if mistake else error
        self.left -= item >= 0
        return item if item >= 0 else None

    def close(self) -> None:
        """Abort whatever is unfinished, and leave the queue."""
        self.listener.cancel()
        self.watch = None
        self._worker.release(self)

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.release(self)

    def _watch(self, preview: Preview) -> None:
        """On the worker's thread, which alone uses the device. Previews are evenly spaced."""
        number, wanted, share = self._previewed[preview.index], self._previews, preview.share
        if number < wanted and (number + 1) / (wanted + 1) <= share < 1:
            self._previewed[preview.index] += 1
            drawn = preview.picture(self.request.pipe)
            # An image-to-image prompt draws its result below its input.
            image = Image.new("RGB", (drawn.width, min(drawn.height, self.request.size[1])), "grey")
            image.paste(drawn, (0, image.height - drawn.height), drawn)
            about = {"index": preview.index, "partial_image_index": number, "share": share}
            self._post((about, image))


def _post(loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue, item: object, *_: object) -> None:
    """Not a method, as a future that held its request would keep the images until a collection."""
    with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
        loop.call_soon_threadsafe(inbox.put_nowait, item)
