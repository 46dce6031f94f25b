"""`vargen demo`."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import say
from vargen.cli.serve import MODEL_OPTIONS, check_start, open_models
from vargen.models.catalog import CATALOG
from vargen.utils.sampling import check_number


@options.shared(MODEL_OPTIONS)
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
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(help="The port.", show_default="the first free one from 7860")
    ] = None,
    **arguments: Any,
) -> None:
    """Serve a web page that draws images, races two methods and shows a benchmark."""
    if port is not None:
        check_number("--port", port, 1, 65535, whole=True)
    bundled = [alias for alias, entry in CATALOG.items() if entry.source == "bundled"]
    names = list(dict.fromkeys(model or bundled))
    check_start("demo", host, "It has no login.", names, arguments)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # parts of Gradio read only this

    from vargen.demo.reports import read_report
    from vargen.demo.server import serving
    from vargen.demo.service import DemoService

    report = None if run is None else read_report(run)
    service = DemoService(open_models(names, names, arguments))
    service.warm_up()
    with serving(service, report, host, port) as address, suppress(KeyboardInterrupt):
        print(address, flush=True)
        say("Open that address in a browser. Ctrl-C stops the demo.")
        _wait()


def _wait() -> None:
    while True:
        time.sleep(3600)
