"""The `vargen` command. Commands import torch only once they run."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import vargen
from vargen.cli.audit import audit
from vargen.cli.bench import bench
from vargen.cli.checks import checked
from vargen.cli.compare import compare
from vargen.cli.console import say
from vargen.cli.demo import demo
from vargen.cli.doctor import doctor
from vargen.cli.generate import generate, info
from vargen.cli.generate_help import GenerateCommand
from vargen.cli.methods import methods
from vargen.cli.models import models
from vargen.cli.report import report
from vargen.cli.score import score
from vargen.cli.serve import ServeCommand, serve
from vargen.cli.speed import speed
from vargen.cli.train import train
from vargen.cli.train_drafter import train_drafter
from vargen.utils.errors import VargenError

CLASSES: dict[str, type[TyperCommand]] = {"generate": GenerateCommand, "serve": ServeCommand}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    generate,
    compare,
    demo,
    serve,
    bench,
    audit,
    report,
    score,
    models,
    speed,
    doctor,
    methods,
    info,
    train,
    train_drafter,
):
    app.command(cls=CLASSES.get(command.__name__))(checked(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vargen {vargen.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE_OR_MODULE",
            envvar="VARGEN_PLUGIN",
            help="Load your own methods first. It may be repeated.",
        ),
    ] = None,
) -> None:
    """Draw pictures with autoregressive models, fast, and measure what the speed costs."""
    if plugin:
        from vargen.acceleration import load_plugin

        for source in plugin:
            load_plugin(source)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits with 2 and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # not every console can show every prompt
    shown: set[str] = set()

    def show_once(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            say(f"Warning: {message}", "yellow")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_once
            app(arguments, prog_name="vargen")
    except VargenError as error:
        say(f"Error: {error}", "red")
        sys.exit(2)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        say(
            f"Error: {error.strerror or error}{place}. Check the path, its permissions and the "
            "free space. Finished work is kept.",
            "red",
        )
        sys.exit(2)
