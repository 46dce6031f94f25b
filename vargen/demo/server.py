"""Starts the demo, with those of Gradio's routes shut that it does not use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import gradio as gr
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vargen.demo.page import build_page
from vargen.demo.service import DemoService
from vargen.demo.views import asset
from vargen.utils.errors import VargenError

MAX_BODY_BYTES = 8_000_000  # an edit brings its picture
# The rest serve, fetch, upload or write files.
OPEN_ROUTES = {
    *("app_id", "call", "cancel", "heartbeat", "info", "openapi.json"),
    *("queue", "reset", "run", "startup-events"),
}
# Its fonts come with Gradio, so the page asks no other host for anything.
THEME = gr.themes.Base(
    primary_hue="teal",
    neutral_hue="slate",
    font=[gr.themes.LocalFont("IBM Plex Sans", (400, 700)), gr.themes.Font("sans-serif")],
    font_mono=[gr.themes.LocalFont("IBM Plex Mono", (400, 700)), gr.themes.Font("monospace")],
).set(
    body_background_fill="#f4f6f9",
    body_background_fill_dark="#0c111b",
    color_accent="*primary_700",
)


def _gate(app: ASGIApp) -> ASGIApp:
    """Refuses the routes that touch files, and bodies that no request could fill."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        _, is_api, route = scope.get("path", "").partition("/gradio_api/")
        headers = dict(scope.get("headers", ()))
        if is_api and route.partition("/")[0] not in OPEN_ROUTES:
            status, message = 403, "The demo neither serves nor takes files."
        elif b"transfer-encoding" in headers:
            status, message = 411, "Send the request with a Content-Length."
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            status, message = 413, f"A request may have {MAX_BODY_BYTES:,} bytes. Shorten it."
        else:
            return await app(scope, receive, send)
        # Gradio's page reads `error`, and its Python client `detail`.
        await JSONResponse({"error": message, "detail": message}, status)(scope, receive, send)

    return call


@contextmanager
def serving(
    service: DemoService,
    report: str | None = None,
    host: str = "127.0.0.1",
    port: int | None = None,
) -> Iterator[str]:
    """Serve the demo while the block runs, and give its address.

    Args:
        report: A benchmark's page, from `read_report`.
        port: By default the first free one from 7860.
    """
    page = build_page(service, report)
    try:
        try:
            # All that an environment variable could switch on is switched off by name.
            _, address, _ = page.launch(
                server_name=f"[{host}]" if ":" in host and "[" not in host else host,
                server_port=port,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                pwa=False,
                run_history=False,
                enable_monitoring=False,
                footer_links=[],
                quiet=True,
                _frontend=False,  # Gradio would fetch the page, and give up on a busy machine
                prevent_thread_lock=True,
                app_kwargs={"middleware": [Middleware(_gate)]},
                theme=THEME,
                css=asset("style.css"),
            )
        except OSError as error:
            raise VargenError(
                f"Cannot listen on {host}{f', port {port}' if port else ''}: the port is taken, "
                "or the address is not this machine's. Choose another --port or --host."
            ) from error
        yield address
    finally:
        service.worker.close()
        page.close(verbose=False)
