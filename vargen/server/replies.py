"""A request's images as one JSON reply, or as a stream of events."""

from __future__ import annotations

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, closing
from typing import Any

from PIL import Image
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from vargen.png import Settings, encode_image
from vargen.server.errors import ApiError, failure
from vargen.server.pending import Done, Partial, PendingRequest
from vargen.server.service import ImageRequest

KEEP_ALIVE_SECONDS = 10.0
INLINE_PIXELS = 128 * 128  # up to this, encoding costs less than handing it to a thread


async def reply(pending: PendingRequest, scope: Scope, event: str) -> Response:
    """Answer a request, and see that it is closed. `event` starts the type of a stream's events."""
    if not pending.request.given.stream:
        with closing(pending):
            return await _whole(pending)
    try:
        await pending.accepted()
    except BaseException:
        pending.close()
        raise
    return _EventStream(pending, _events(pending, scope, event))


async def _whole(pending: PendingRequest) -> Response:
    request, tokens = pending.request, 0
    data: list[dict[str, Any]] = [{} for _ in request.seeds]
    async for done in pending.events():
        assert isinstance(done, Done)
        encoded = await _encoded(request, done.result.image, done.result.settings)
        image = {"b64_json": encoded}
        if request.given.response_format == "url":
            image = {"url": f"data:image/{request.given.output_format};base64,{encoded}"}
        data[done.index], tokens = image | _cost(done), tokens + done.result.settled.numel()
    body = {"created": int(time.time()), "data": data} | _about(pending)
    body["usage"] = _usage(pending.submission.prompt_tokens, tokens)
    return Response(json.dumps(body), media_type="application/json")


async def _events(pending: PendingRequest, scope: Scope, event: str) -> AsyncIterator[str]:
    request = pending.request
    try:
        async for item in pending.events(KEEP_ALIVE_SECONDS):
            if item is None:
                yield ": waiting\n\n"
                continue
            body: dict[str, Any]
            if isinstance(item, Partial):
                body = {"type": f"{event}.partial_image", "partial_image_index": item.number}
                body |= {"b64_json": await _encoded(request, item.image), "share": item.share}
            else:
                result, read = item.result, pending.submission.prompt_tokens // request.given.n
                body = {"type": f"{event}.completed", "usage": _usage(read, result.settled.numel())}
                body |= {"b64_json": await _encoded(request, result.image, result.settings)}
                body |= _cost(item)
            body |= {"index": item.index, "created_at": int(time.time()), "quality": "auto"}
            yield f"event: {body['type']}\ndata: {json.dumps(body | _about(pending))}\n\n"
    except ClientDisconnect:
        return
    except Exception as cause:  # the status has gone out, and a stream that just ends looks whole
        error = cause if isinstance(cause, ApiError) else failure(cause)
        yield f"event: error\ndata: {json.dumps(pending.service.record(scope, error).body())}\n\n"


class _EventStream(StreamingResponse):
    """The pending request listens for a disconnect itself, also while nothing is being sent."""

    def __init__(self, pending: PendingRequest, events: Any) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._pending, self._events = pending, events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._pending):
            async with aclosing(self._events):
                await self.stream_response(send)


async def _encoded(
    request: ImageRequest, image: Image.Image, settings: Settings | None = None
) -> str:
    def encode() -> str:
        quality, kind = request.given.output_compression, request.given.output_format.upper()
        sized = image.resize(request.size, Image.Resampling.LANCZOS)
        # PNG's lightest compression takes a third of the time, for a file 8% larger.
        options = {"quality": quality, "lossless": quality == 100, "compress_level": 1}
        data = encode_image(sized, kind, settings, **options)
        return base64.b64encode(data).decode()

    small = max(image.width * image.height, request.size[0] * request.size[1]) <= INLINE_PIXELS
    return encode() if small else await asyncio.to_thread(encode)


def _cost(done: Done) -> dict[str, Any]:
    stats = done.result.stats
    return {"seed": done.result.settings.seed, "steps": stats.steps, "seconds": stats.seconds}


def _about(pending: PendingRequest) -> dict[str, Any]:
    request = pending.request
    return {
        "model": request.served.name,
        "method": str(request.method),
        "output_format": request.given.output_format,
        "background": "opaque",
        "size": "{}x{}".format(*request.size),
        "native_size": "{}x{}".format(*request.native),
        "warnings": pending.notes,
    }


def _usage(read: int, drawn: int) -> dict[str, Any]:
    details = {"input_tokens_details": {"text_tokens": read, "image_tokens": 0}}
    return {"input_tokens": read, "output_tokens": drawn, "total_tokens": read + drawn} | details
