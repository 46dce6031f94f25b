"""A request's images as one JSON reply, or as a stream of events."""

from __future__ import annotations

import asyncio
import base64
import json
import time
import zlib
from contextlib import closing
from typing import Any

from PIL import Image
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vargen.models.edits import Size
from vargen.png import Settings, encode_image
from vargen.server.pending import Partial, PendingRequest
from vargen.server.schemas import Edit, Generation
from vargen.server.service import ApiService, log
from vargen.server.uploads import Uploaded
from vargen.serving.requests import ImageRequest

KEEP_ALIVE_SECONDS = 10.0
CHECK_SECONDS = 0.5  # a mistake that is found later is an event of the stream
INLINE_PIXELS = 128 * 128  # up to this, encoding costs less than handing it to a thread
LARGE_PIXELS = 1024 * 1024
CHUNK_BYTES = 2**18  # a client that takes one in time has not stalled


class Reply(Response):
    """Draws as it is sent. Its images keep their places in the queue until the last byte goes."""

    def __init__(
        self,
        service: ApiService,
        given: Generation,
        request: ImageRequest,
        size: Size,
        upload: Uploaded | None = None,
    ) -> None:
        super().__init__()
        self._service, self._given, self._request = service, given, request
        self._size, self._upload = size, upload
        self._method = service.names.method(request.methods[0].resolved(request.pipe.loaded_model))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request, given = self._service, self._request, self._given
        self._send, metrics = send, service.metrics
        previews = given.partial_images * given.stream
        self._pending = PendingRequest(service.worker, request, previews, receive)
        with closing(self._pending):
            try:
                answered = await (self._stream(scope) if given.stream else self._whole())
            except ClientDisconnect:
                answered = False
            if self._pending.listener.done():
                metrics.aborts.labels(request.model).inc()
                log.info("[%s] The client has gone.", scope["request_id"])
            elif answered:
                elapsed = time.perf_counter() - self._pending.submitted
                metrics.successes.labels(request.model).inc()
                metrics.latency.labels(request.model).observe(elapsed)
                about = scope["request_id"], request.model, self._method, given.n, elapsed
                log.info("[%s] 200 %s, %s: %d in %.3f s", *about)
        await send({"type": "http.response.body"})

    async def _whole(self) -> bool:
        entries = {}
        while self._pending.left:
            if not isinstance(index := await self._pending.next(), int):
                continue
            entry = await self._finished(index)
            if self._given.response_format == "url":
                kind = self._given.output_format
                entry["url"] = f"data:image/{kind};base64,{entry.pop('b64_json')}"
            entries[index] = b", " * bool(index) + json.dumps(entry).encode()
        about = {"created": int(time.time()), **self._about(), "usage": self._usage(*entries)}
        parts = [b'{"data": [', *map(entries.pop, sorted(entries))]
        parts.append(b"], " + json.dumps(about).encode()[1:])
        length = sum(map(len, parts))
        await self._start({"content-type": "application/json", "content-length": str(length)})
        for part in [b"".join(parts)] if length < CHUNK_BYTES else parts:
            await self._write(part)
        return True

    async def _stream(self, scope: Scope) -> bool:
        await self._pending.next(CHECK_SECONDS)  # its acceptance, or the mistake that refuses it
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._start(headers | {"content-type": "text/event-stream; charset=utf-8"})
        await self._write(waiting := b": waiting\n\n")
        try:
            while self._pending.left:
                item = await self._pending.next(KEEP_ALIVE_SECONDS)
                await self._write(waiting if item is None else await self._event(item))
        except ClientDisconnect:
            raise
        except Exception as error:  # the status has gone out, and a stream that ends looks whole
            body = self._service.refusal(scope, error).body()
            await self._write(f"event: error\ndata: {json.dumps(body)}\n\n".encode())
            return False
        return True

    async def _event(self, item: Partial | int) -> bytes:
        kind = "image_edit" if isinstance(self._given, Edit) else "image_generation"
        body: dict[str, Any] = {"created_at": int(time.time()), "quality": "auto"}
        if isinstance(item, tuple):
            body |= {"type": f"{kind}.partial_image", "b64_json": await self._encoded(item[1])}
            body |= item[0]
        else:
            body |= {"type": f"{kind}.completed", "index": item, "usage": self._usage(item)}
            body |= await self._finished(item)
        return f"event: {body['type']}\ndata: {json.dumps(body | self._about())}\n\n".encode()

    async def _start(self, headers: dict[str, str]) -> None:
        pairs = [(key.encode(), value.encode()) for key, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})

    async def _write(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _finished(self, index: int) -> dict[str, Any]:
        service, submission, name = self._service, self._pending, self._request.model
        result, began = submission.results[index].result(), submission.began[index]
        seconds, waited = submission.ended[index] - began, max(began - submission.submitted, 0)
        service.image_seconds = seconds
        service.metrics.images.labels(name).inc()
        service.metrics.tokens.labels(name).inc(result.settled.numel())
        service.metrics.steps.labels(name).inc(result.stats.steps)
        service.metrics.queue_time.labels(name).observe(waited)
        return {
            "b64_json": await self._encoded(result.image, service.names.settings(result.settings)),
            "seed": result.settings.seed,
            "steps": result.stats.steps,
            "seconds": seconds,
            "queue_seconds": waited,
        }

    async def _encoded(self, image: Image.Image, settings: Settings | None = None) -> str:
        if settings and self._upload:
            settings = self._upload.recorded(settings)
        upload = self._upload if self._upload and self._upload.given.pastes else None

        def encode() -> str:
            quality, kind = self._given.output_compression, self._given.output_format.upper()
            if upload:
                sized = upload.pasted(image, self._size)
            else:
                sized = image.resize(self._size, Image.Resampling.LANCZOS)
            # For a PNG, run lengths take under half of the default's time, at about its size.
            options = {"quality": quality, "lossless": quality == 100, "compress_type": zlib.Z_RLE}
            return base64.b64encode(encode_image(sized, kind, settings, **options)).decode()

        pixels = max(image.width * image.height, self._size[0] * self._size[1])
        pixels = max(pixels, upload.pixels if upload else 0)
        if pixels <= INLINE_PIXELS:
            return encode()
        run = self._service.run_large if pixels > LARGE_PIXELS else asyncio.to_thread
        return await run(encode)

    def _about(self) -> dict[str, Any]:
        return {
            "model": self._request.model,
            "method": self._method,
            "output_format": self._given.output_format,
            "background": "transparent" if self._upload and self._upload.transparent else "opaque",
            "size": "{}x{}".format(*self._size),
            "native_size": "{}x{}".format(*self._request.size),
            "warnings": list(map(self._service.names.text, self._pending.notes)),
        }

    def _usage(self, *indices: int) -> dict[str, Any]:
        read = self._pending.prompt_tokens * len(indices)
        drawn = sum(self._pending.results[index].result().settled.numel() for index in indices)
        counts = {"input_tokens": read, "output_tokens": drawn, "total_tokens": read + drawn}
        return counts | {"input_tokens_details": {"text_tokens": read, "image_tokens": 0}}
