"""What every command does around its own work."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from vargen.cli.options import peek_model
from vargen.utils.errors import UnknownInMethod, VargenError, few_warnings, quoted


def checked(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with its text options checked first and its like warnings counted."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        options = {name: _text(name, value) for name, value in options.items()}
        try:
            with few_warnings():
                command(**options)
        except UnknownInMethod as error:  # commands read their methods before any download
            from vargen.acceleration import parse_method

            parse_method(error.text, peek_model(options))
            raise

    return run


def _text(name: str, value: Any) -> Any:
    """Python keeps the bytes that it could not decode as surrogates, which no library takes."""
    if isinstance(value, list):
        return [_text(name, one) for one in value]
    if not isinstance(value, str) or not re.search("[\ud800-\udfff]", value):
        return value
    if "prompt" not in name and os.path.exists(value):  # noqa: PTH110  (a file's name is any bytes)
        return value
    try:
        return os.fsencode(value).decode()  # UTF-8, in a terminal that calls itself ASCII
    except UnicodeError:
        raise VargenError(
            f"The {name.replace('_', ' ')} {quoted(value)} is not UTF-8 text. "
            "Set the terminal or script to UTF-8, and type it again."
        ) from None
