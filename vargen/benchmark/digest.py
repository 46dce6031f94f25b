"""A digest of what a method's name does not tell: a plug-in's file, and a local drafter's files."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from vargen.acceleration import Method
from vargen.utils.files import find_files, user_path

_PLUG_IN = "file-"


def method_digest(method: Method) -> str | None:
    """None for a built-in method that needs no local file."""
    kind, draft, proposer = method.kind, method.draft, method.proposer
    roots = [kind.build, *kind.others.values(), *kind.parts, proposer and proposer.build]
    own = [code for root in roots for code in _foreign_code(root)]
    parts = sorted({_file_hash(path) for code in own for path in _source_file(code)})
    if draft and not proposer and (path := user_path(draft)).exists():
        parts += map(_file_hash, find_files(path) if path.is_dir() else [path])
    if not (own or parts):
        return None
    return _PLUG_IN * bool(own) + hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def has_changed(held: str | None, now: str | None) -> bool:
    """Whether two digests show a change. Older runs hold one of bytecode, which shows nothing."""
    incomparable = held and now and now.startswith(_PLUG_IN) and not held.startswith(_PLUG_IN)
    return held != now and not incomparable


def _foreign_code(value: Any) -> Iterator[Any]:
    if isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _foreign_code(part)
    elif callable(value) and not str(value.__module__).startswith("vargen."):
        yield value if inspect.isclass(value) or inspect.isroutine(value) else type(value)


def _source_file(code: Any) -> Iterator[Path]:
    with suppress(TypeError, OSError):  # a notebook's code has none
        if (path := Path(inspect.getfile(inspect.unwrap(code)))).is_file():
            yield path


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
