"""A digest of what a method's name does not tell: a plug-in's code, and a local drafter's files.

It follows the code in memory, which is what runs, through whatever that refers to. So a notebook's
rule has a digest too, and neither a comment nor another rule in the same file changes it.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from vargen.acceleration import Method
from vargen.utils.files import find_files, user_path

_LIBRARIES = [Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib")]
_PLAIN = (type(None), Number, str, bytes, range, PurePath, torch.dtype)


def method_digest(method: Method) -> str | None:
    """None for a built-in method that needs no local file."""
    kind, draft, proposer = method.kind, method.draft, method.proposer
    roots = [kind.build, *kind.others.values(), *kind.parts, proposer and proposer.build]
    walk = _Walk({_package(getattr(root, "func", root)) for root in roots if root})
    parts = [str(part) for root in roots for part in walk.parts(root)]
    parts = [*parts, *map(str, walk.remaining_parts())] if walk.found else []
    if draft and not proposer and (path := user_path(draft)).exists():
        parts += map(_file_hash, find_files(path) if path.is_dir() else [path])
    return _hash(repr(parts).encode()) if parts else None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _module(value: Any) -> str:
    return value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "") or ""


def _package(value: Any) -> str:
    return _module(value).partition(".")[0]


class _Walk:
    """Describes the user's code in full, and vargen's or a library's by name alone."""

    def __init__(self, packages: set[str]) -> None:
        self.packages, self.found = packages, False
        self._seen: dict[tuple[int, tuple[str, ...]], object] = {}
        self._texts: set[str] = set()
        self._unread: dict[ModuleType, dict[str, Any]] = {}  # the members not described yet

    def _is_own(self, value: Any) -> bool:
        package = _package(value)
        if package == "vargen" or package in sys.stdlib_module_names:
            return False
        file = Path(getattr(sys.modules.get(_module(value)), "__file__", None) or ".")
        installed = any(map(file.is_relative_to, _LIBRARIES))
        return package in self.packages or not (installed or package in ("torch", "numpy"))

    def parts(self, value: Any, names: tuple[str, ...] = ()) -> Iterator[object]:
        """`names` are those that the code which refers to `value` mentions."""
        if isinstance(value, _PLAIN):
            self._texts.update([value] if isinstance(value, str) else [])
            yield repr(value)
        elif (key := (id(value), names if inspect.ismodule(value) else ())) not in self._seen:
            self._seen[key] = value  # held, so that no later object takes its id
            yield getattr(value, "__qualname__", type(value).__qualname__)
            for inner in self._contents(value, names):
                yield from self.parts(inner, _names(value) or names)

    def remaining_parts(self) -> Iterator[object]:
        """A module may be handed on, as in `self.config = config`, and read by any other code."""
        while late := [
            unread.pop(name)
            for unread in self._unread.values()
            for name in sorted(unread.keys() & self._texts)
        ]:
            for value in late:
                yield from self.parts(value)

    def _contents(self, value: Any, names: tuple[str, ...]) -> list[Any]:
        match value:
            case torch.Tensor():
                return [] if value.is_meta else [value.detach().cpu().double().numpy()]
            case np.ndarray() | np.generic():
                return [value.shape, _hash(value.tobytes())]
            case set() | frozenset():
                return sorted(text for text in map(repr, value) if " at 0x" not in text)
            case list() | tuple():
                return [*value, *filter(self._is_own, [type(value)])]
            case Mapping():
                return [*chain(*value.items()), *filter(self._is_own, [type(value)])]
            case partial():
                return [value.func, *value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case classmethod() | staticmethod():
                return [value.__func__]
            case CodeType():
                return [value.co_code, *value.co_names, *value.co_consts]
            case torch.jit.ScriptFunction():
                return [value.code]
            case FunctionType():
                return self._function(value)
        if not self._is_own(value) and isinstance(value, Namespace | torch.nn.Module):
            return [vars(value)]
        if not self._is_own(value):  # such as a cache around the user's function
            return [vars(value).get("__wrapped__")] if hasattr(value, "__dict__") else []
        self.found = True
        members = dict(getattr(value, "__dict__", {}))
        if isinstance(value, ModuleType):
            public = {k: x for k, x in members.items() if not k.startswith("__")}
            unread = self._unread.setdefault(value, public)
            return [unread.pop(name, members[name]) for name in names if name in members]
        if isinstance(value, type):  # pydantic takes the defaults out of a class
            members |= {k: x.default for k, x in members.get("__pydantic_fields__", {}).items()}
        else:
            slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
            members |= {name: getattr(value, name, None) for name, _ in slots}
        kept = {k: x for k, x in members.items() if not k.startswith("__") or callable(x)}
        return [kept, *(value.__bases__ if isinstance(value, type) else [type(value)])]

    def _function(self, function: FunctionType) -> list[Any]:
        if "__wrapped__" in vars(function) and not self._is_own_code(function):
            return [vars(function)["__wrapped__"], *vars(function).get("registry", {}).values()]
        if not self._is_own(function):
            return []
        self.found = True
        found: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
        found += [value for name, value in vars(function).items() if not name.startswith("_")]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                found.append(cell.cell_contents)
        steps = [one for one in _instructions(function.__code__) if one.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.append(function.__globals__.get(step.argval))
            elif step.opname == "IMPORT_NAME":
                # With any list of names, __import__ returns the module itself and not its package.
                level, listed = steps[at - 2].argval, steps[at - 1].argval or ("__name__",)
                with suppress(ImportError):
                    found.append(__import__(step.argval, function.__globals__, {}, listed, level))
        return found

    def _is_own_code(self, function: FunctionType) -> bool:
        """A decorator's wrapper takes the module name of what it wraps, but not its globals."""
        return self._is_own(sys.modules.get(function.__globals__.get("__name__", ""), function))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, FunctionType):
        return ()
    steps = _instructions(value.__code__)
    return tuple(dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname))
