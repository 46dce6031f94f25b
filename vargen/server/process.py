"""Runs the app under uvicorn until a signal stops it."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from vargen.server.connection import Connection
from vargen.server.service import ApiService
from vargen.utils.errors import VargenError, printable, quoted

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none


def bind(host: str, port: int) -> socket.socket:
    """Take the address now, before the models load. It accepts nothing until `run`."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(*found[:3]) as bound:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(found[4])
            return bound.dup()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise VargenError(
            f"Cannot listen on {quoted(host)}, port {port}: {reason}. Change --host or --port."
        ) from error


def base_url(bound: socket.socket) -> str:
    """What OpenAI's clients take as their base URL."""
    host, port = bound.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record)).replace("\n", r"\n")


class _Server(uvicorn.Server):
    """It listens while it finishes its work, so that a balancer sees 503 and not a lost server."""

    service: ApiService

    def handle_exit(self, sig: int, frame: object) -> None:
        if self.service.stopping and sig != _HANG_UP:  # a closing terminal sends that one twice
            os._exit(128 + sig)
        self.service.stopping = True

    async def on_tick(self, counter: int) -> bool:
        done = self.service.stopping and not self.service.unanswered
        return await super().on_tick(counter) or done


def run(
    app: FastAPI, bound: socket.socket, ready: Callable[[], None], level: str, patience: float
) -> None:
    """Serve until a signal comes, then finish the requests that were accepted."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name in ("vargen.server", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel("WARNING" if (name, level) == ("uvicorn", "info") else level.upper())
    # Longer than the clients' and balancers' own, so that none reuses a connection as it closes.
    options: dict[str, Any] = {"timeout_keep_alive": 75, "ws": "none", "access_log": False}
    options["http"] = partial(Connection, app.state.service, patience)
    server = _Server(uvicorn.Config(app, log_config=None, **options))
    server.service = app.state.service
    for stop in {signal.SIGINT, signal.SIGTERM, _HANG_UP or signal.SIGTERM}:
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, server.handle_exit)
    gc.freeze()  # or each full collection would walk torch and the models while requests wait
    bound.listen(server.config.backlog)
    ready()
    server.run([bound])
