"""`vargen demo`."""

from __future__ import annotations

import importlib.util
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import say
from vargen.models.catalog import CATALOG
from vargen.utils.errors import VargenError
from vargen.utils.sampling import check_number

LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
CHECKPOINT_OPTIONS = ("size", "heads", "tokenizer", "text_encoder")


@options.shared({key: kind for key, kind in options.MODEL.items() if key != "model"})
def demo(
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model", "-m", help="A model to offer; repeatable.", show_default="the bundled ones"
        ),
    ] = None,
    run: Annotated[
        Path | None, typer.Option(help="A folder of `vargen bench`, for the Benchmark tab.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK[0],
    port: Annotated[
        int | None, typer.Option(help="The port.", show_default="the first free one from 7860")
    ] = None,
    **arguments: Any,
) -> None:
    """Serve a web page that draws images, races two methods and shows a benchmark."""
    if port is not None:
        check_number("--port", port, 1, 65535, whole=True)
    if not host.strip():
        raise VargenError("--host is empty. Omit it, or name an address such as 127.0.0.1.")
    bundled = [alias for alias, entry in CATALOG.items() if entry.source == "bundled"]
    names = list(dict.fromkeys(model or bundled))
    if len(names) > 1 and (given := options.given(arguments, CHECKPOINT_OPTIONS)):
        flag = next(iter(given)).replace("_", "-")
        raise VargenError(f"--{flag} describes one checkpoint. Name exactly one --model with it.")
    if importlib.util.find_spec("gradio") is None:
        raise VargenError(
            "The demo needs the demo extra. In vargen's folder, run: pip install '.[demo]'."
        )
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # parts of Gradio read only this

    from vargen.demo.reports import read_report
    from vargen.demo.server import serving
    from vargen.demo.service import DemoService

    report = None if run is None else read_report(run)
    pipelines = {name: options.open_pipeline(arguments | {"model": name}) for name in names}
    say(f"Loading {', '.join(names)} ...", "dim")
    service = DemoService(pipelines)
    service.warm_up()
    if host not in LOOPBACK:
        say(f"Warning: there is no login. Anyone who can reach {host} can use the demo.", "yellow")
    with serving(service, report, host, port) as address, suppress(KeyboardInterrupt):
        print(address, flush=True)
        say("Open that address in a browser. Ctrl-C stops the demo.")
        _wait()


def _wait() -> None:
    while True:
        time.sleep(3600)
