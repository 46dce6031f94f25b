"""The errors and warnings that are meant for users, and help in wording them."""

from __future__ import annotations

import difflib
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

MAX_WARNINGS_OF_A_KIND = 5
_thread = threading.local()
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class VargenError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class VargenWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def warn(message: str, stacklevel: int = 2) -> None:
    """Warn of something in a request. A server hands that to the client that sent it."""
    if (notes := _collected.get()) is None:
        warnings.warn(message, VargenWarning, stacklevel=stacklevel + 1)
    elif message not in notes:
        notes.append(message)


@contextmanager
def collected_warnings(notes: list[str]) -> Iterator[None]:
    """Within it, this thread's `warn` adds to `notes`. Other threads are not touched."""
    token = _collected.set(notes)
    try:
        yield
    finally:
        _collected.reset(token)


@contextmanager
def few_warnings() -> Iterator[None]:
    """Within it, this thread's `warn_sparingly` gives a few of each kind, and counts the rest."""
    if getattr(_thread, "subjects", None) is not None:
        yield
        return
    subjects: dict[str, set[Hashable]] = defaultdict(set)
    _thread.subjects = subjects
    try:
        yield
    finally:
        _thread.subjects = None
    for kind, seen in subjects.items():
        if len(seen) > MAX_WARNINGS_OF_A_KIND:
            message = f"In all there were {len(seen):,} {kind}; only the first few are shown."
            warn(message, 3)


def warn_sparingly(kind: str, subject: Hashable, message: str | Callable[[], str]) -> None:
    """Warn of what may be true of thousands of prompts or files, which `kind` names."""
    if (subjects := getattr(_thread, "subjects", None)) is not None:
        known = subject in subjects[kind]
        subjects[kind].add(subject)
        if known or len(subjects[kind]) > MAX_WARNINGS_OF_A_KIND:
            return
    warn(message() if callable(message) else message, 3)


def printable(text: str) -> str:
    """Text that cannot drive a terminal: its control characters are spelled out."""
    unsafe = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def nearest(word: str, choices: Iterable[str], count: int = 1, cutoff: float = 0.0) -> list[str]:
    """The choices that are spelled most like `word`, best first."""
    return difflib.get_close_matches(word[:100].lower(), list(choices), n=count, cutoff=cutoff)


def quoted(text: object, limit: int = 60) -> str:
    """A user's value, cut and escaped so that it is safe to show in a message."""
    shown = str(text)
    return repr(shown if len(shown) <= limit else shown[:limit] + "...")


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few of a user's values, quoted, and how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(quoted(item) for item in items[:most]) + more


def unknown(kind: str, word: object, choices: Iterable[str]) -> VargenError:
    """The error for a name that is not among `choices`; it suggests the nearest one."""
    names = list(choices)
    hint = "".join(f" Did you mean {name!r}?" for name in nearest(str(word), names))
    return VargenError(f"Unknown {kind} {quoted(word)}.{hint} Choose from: {', '.join(names)}.")


class UnknownPrompt(VargenError):
    """A prompt that a model cannot draw. `problem` leaves out the advice, which names commands."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem = problem


class UnknownInMethod(VargenError):
    """A method string, `text`, has an unknown name or key. The advice is better with a model."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class FaultyMethod(VargenError):
    """A decoding method broke its contract. The loop adds the method's name to the message."""


class RequestError(VargenError):
    """Some of a `Scheduler`'s requests have failed and left it. The others go on.

    Attributes:
        tickets: Those that failed. The cause is in `__cause__`.
    """

    def __init__(self, message: str, tickets: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.tickets = tuple(tickets)


def expect_shape(owner: object, function: str, result: object, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of another shape from a part of a method. It might broadcast unnoticed."""
    if (found := getattr(result, "shape", None)) != shape:
        what = type(result).__name__ if found is None else f"a tensor {list(found)}"
        raise FaultyMethod(
            f"{type(owner).__name__}.{function} gave {what} where {list(shape)} is due."
        )


class UnknownArgument(VargenError, TypeError):
    """A keyword that a call does not take. Python's own error for that is a `TypeError`."""
