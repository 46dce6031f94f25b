"""What every request passes first: its id, its key, and the limit on its body."""

from __future__ import annotations

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vargen.server.errors import ApiError
from vargen.server.service import ApiService, log
from vargen.serving.requests import Busy

OPEN_PATHS = frozenset({"/", "/health", "/metrics", "/docs", "/openapi.json"})


class Guard:
    """ASGI middleware, which also answers every error. With no `keys`, anyone may call."""

    def __init__(self, app: ASGIApp, service: ApiService, keys: Sequence[str]) -> None:
        self._app, self._service = app, service
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, service, received = Headers(scope=scope), self._service, 0
        given = re.fullmatch("[!-~]{1,128}", headers.get("x-request-id", ""))
        scope["request_id"] = name = given[0] if given else secrets.token_hex(16)
        log.debug("[%s] %s %.200r from %s", name, scope["method"], scope["path"], scope["client"])

        async def counted() -> Message:  # a chunked body states no length
            nonlocal received
            message = await receive()
            self._check_length(received := received + len(message.get("body", b"")))
            return message

        async def named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", name.encode())]
            await send(message)

        service.unanswered += 1
        try:
            self._check(scope, headers)
            await self._app(scope, counted, named)
        except ClientDisconnect:
            log.info("[%s] The client has gone.", name)
            await ApiError(499, "The client has gone.", "gone").response()(scope, receive, named)
        except Exception as error:
            await service.refusal(scope, error).response()(scope, receive, named)
        finally:
            service.unanswered -= 1

    def _check(self, scope: Scope, headers: Headers) -> None:
        if scope["method"] == "OPTIONS" and "origin" in headers:
            message = "Pages of other origins may not call this server. Set --allow-origin."
            raise ApiError(403, message, "origin_not_allowed")
        if self._digests and scope["path"] not in OPEN_PATHS and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, "invalid_api_key")
        if self._service.stopping and scope["path"] not in OPEN_PATHS:
            raise Busy("The server is stopping. Try again soon.")
        self._check_length(int(headers.get("content-length", 0)))

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return scheme.lower() == "bearer" and any(matches)

    def _check_length(self, length: int) -> None:
        if length > (megabytes := self._service.limits.max_body_mb) * 10**6:
            message = f"The body is larger than the limit of {megabytes} MB. Send a smaller one."
            raise ApiError(413, message, "request_too_large")
