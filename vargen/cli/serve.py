"""`vargen serve`."""

from __future__ import annotations

import importlib.util
import os
import re
from dataclasses import fields
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from vargen.cli import options
from vargen.cli.console import say, show
from vargen.serving.limits import Limits
from vargen.utils.errors import VargenError, quoted, unknown
from vargen.utils.sampling import check_number

EXTRAS = {
    "serve": ("fastapi", "uvicorn", "prometheus_client", "python_multipart", "httptools"),
    "demo": ("gradio",),
}
LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
LOG_LEVELS = ("debug", "info", "warning", "error")
MODEL_OPTIONS = {key: kind for key, kind in options.MODEL.items() if key != "model"}


class ServeCommand(TyperCommand):
    """Reads each flag from a variable too, and refuses one that is given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.auto_envvar_prefix = "VARGEN"
        if "://" in os.environ.get("VARGEN_PORT", ""):  # Kubernetes' own, for a service "vargen"
            del os.environ["VARGEN_PORT"]
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                raise VargenError(
                    f"{option.opts[0]} is given twice, and holds for the whole server. Keep one, "
                    "and start another server for the other."
                )
        return super().parse_args(ctx, args)


def _limit(help: str, default: object = None) -> Any:
    return typer.Option(help=help, rich_help_panel="Limits", show_default=str(default or ""))


LIMITS = {
    one.name: Annotated[int | None, _limit(one.metadata["help"], one.default)]
    for one in fields(Limits)
}


@options.shared(LIMITS, MODEL_OPTIONS)
def serve(
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="Repeatable; the first is the default. Default: mini."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What clients call each --model, in order.")
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="The default method. Repeat it to load more drafters for requests."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(help="A key that clients must send; repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web page's origin that may call it; repeatable.")
    ] = None,
    show_paths: Annotated[
        bool, typer.Option("--show-paths", help="Let clients see the paths of models and drafters.")
    ] = False,
    log_level: Annotated[str, typer.Option(help="debug, info, warning or error.")] = "info",
    batch_size: options.BatchSize = None,
    client_timeout: Annotated[float, _limit("Seconds that a client may stall.", 30)] = 30,
    **arguments: Any,
) -> None:
    """Serve the OpenAI Images API, with continuous batching."""
    check_number("--port", port, 0, 65535, whole=True)
    check_number("--client-timeout", client_timeout, 0.1, 86_400)
    if log_level.lower() not in LOG_LEVELS:
        raise unknown("log level", log_level, LOG_LEVELS)
    origins = [_origin(text) for text in allow_origin or ()]
    limits = Limits(**options.given(arguments, LIMITS))
    keys = [key.strip() for key in api_key or ()]
    if not all(keys):
        raise VargenError("--api-key is empty. Give it a value.")
    models = model or ["mini"]
    names = served_model_name or models
    if len(names) != len(models) or len(set(names)) != len(names) or not all(names):
        raise VargenError("Name each --model once, and give each its own --served-model-name.")
    check_start("serve", host, "" if keys else "Set --api-key.", models, arguments)

    from vargen.server import process
    from vargen.server.app import create_app

    with process.bind(host, port) as bound:
        app = create_app(
            open_models(names, models, arguments),
            methods=method or (),
            api_keys=keys,
            limits=limits,
            batch_size=batch_size,
            allow_origins=origins,
            show_paths=show_paths,
        )

        def ready() -> None:
            show(process.base_url(bound))
            say("That is the base URL for OpenAI's clients. Ctrl-C stops the server.")

        process.run(app, bound, ready, log_level.lower(), client_timeout)


def _origin(text: str) -> str:
    """As a browser spells it."""
    origin = re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", text.strip().lower().rstrip("/"))
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*?#@,]+", origin):
        raise VargenError(
            f"{quoted(text)} is no origin. Give --allow-origin a scheme and a host with no path, "
            "such as https://example.com or http://localhost:3000, or * for every page."
        )
    return origin


def check_start(extra: str, host: str, unguarded: str, models: list[str], arguments: dict) -> None:
    """The server's and the demo's first checks. `unguarded` says why anyone could use it, if so."""
    if not host.strip():
        raise VargenError("--host is empty. Omit it, or name an address such as 127.0.0.1.")
    if len(models) > 1 and (given := options.given(arguments, options.OPENING)):
        flag = min(given).replace("_", "-")
        raise VargenError(f"--{flag} describes one checkpoint. Name exactly one --model with it.")
    if not all(map(importlib.util.find_spec, EXTRAS[extra])):
        raise VargenError(
            f"This needs the {extra} extra. In vargen's folder, run: pip install '.[{extra}]'."
        )
    if unguarded and host not in LOOPBACK:
        say(f"Warning: anyone who can reach {host} can use this. {unguarded}", "yellow")


def open_models(names: list[str], models: list[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """Each model's pipeline, by the name that clients use."""
    pipelines = {}
    for name, source in zip(names, models, strict=True):
        say(f"Loading {source} ...", "dim")
        pipelines[name] = pipe = options.open_pipeline(arguments | {"model": source})
        say(f"It runs on {pipe.device} at {pipe.precision}.", "dim")
    return pipelines
