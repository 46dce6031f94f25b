"""A connection that drops a client which keeps it waiting. uvicorn's own would wait for ever."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from vargen.server.service import ApiService, log


class Connection(HttpToolsProtocol):
    """A client may stall for `patience` seconds at a time, or in all once the server stops."""

    def __init__(self, service: ApiService, patience: float, **options: Any) -> None:
        super().__init__(**options)
        self._service, self._patience, self._left = service, patience, patience
        self._awaited: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # or a reply's unread end would go unnoticed
        self._await("send")

    def connection_lost(self, exc: Exception | None) -> None:
        self._await("send", "read", waiting=False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._await("send")
        super().data_received(data)

    def on_message_complete(self) -> None:
        self._await("send", waiting=False)
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._await("read")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._await("read", waiting=False)
        super().resume_writing()

    def _await(self, *deeds: str, waiting: bool = True) -> None:
        """Note what the client has to do, or has done. Either is progress."""
        self._awaited = self._awaited.union(deeds) if waiting else self._awaited.difference(deeds)
        if self._timer:
            self._left = self._timer.when() - self.loop.time()
            self._timer.cancel()
        self._left = self._left if self._service.stopping else self._patience
        self._timer = self.loop.call_later(self._left, self._drop) if self._awaited else None

    def _drop(self) -> None:
        if self.scope:  # a balancer may open a connection before it needs it
            about = self.scope.get("request_id", "-"), min(self._awaited), self._patience
            log.warning("[%s] Dropped a client that did not %s for %g s.", *about)
        self.transport.abort()
