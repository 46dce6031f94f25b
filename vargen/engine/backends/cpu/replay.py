"""The one door through which a step calls the kernel, so that the calls can be replayed.

On a small model, Python between the calls would cost several times the forward pass. So, as with a
CUDA graph, a step is recorded once, and then repeated on the same memory in a single call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from ctypes import Structure, addressof, c_int64, c_void_p
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from vargen.engine.graphs import Step
from vargen.kernels.cpu.binding import Kernel, check_status

Argument = Tensor | Structure | int | None

# Torch functions that compute nothing from a tensor's values: its description, or a constant.
INERT = frozenset({"__get__", "__len__", "data_ptr", "is_contiguous", "full", "zeros"})
# The same, provided that they return a view.
VIEWS = frozenset({"__getitem__", "view", "expand", "expand_as", "flatten"})


class Call(NamedTuple):
    """An operation's address and its struct. It keeps what that points to alive."""

    operation: int
    words: Any
    arguments: tuple[Argument, ...]


class Tape(TorchFunctionMode):
    """Lists a step's calls. Work of torch's between them spoils it: a replay would skip that."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Call | Step] = []
        self.spoilt = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__
        if not (self.spoilt or _tape.get() is None or name in INERT):
            self.spoilt = name not in VIEWS or _memory(result) != _memory(args[0])
        return result


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return 0 if argument is None else addressof(argument)


def run(kernel: Kernel, name: str, *arguments: Argument) -> None:
    """Call an operation of `step.h`, with the fields of its struct."""
    operation = c_void_p.from_buffer(getattr(kernel.library, f"vargen_{name}")).value
    assert operation
    call = Call(operation, (c_int64 * len(arguments))(*map(_word, arguments)), arguments)
    _joined(kernel, [call])()
    if (tape := _tape.get()) is not None:
        tape.entries.append(call)


def _joined(kernel: Kernel, calls: list[Call]) -> Step:
    words = [word for call in calls for word in (call.operation, addressof(call.words))]
    return partial(_replay, kernel, (c_int64 * (len(words) + 1))(*words), calls)


def _replay(kernel: Kernel, table: Any, calls: list[Call]) -> None:
    if status := kernel.library.vargen_replay(kernel.machine(), table):
        check_status(status)


def each_step(compute: Callable[[], Tensor]) -> Tensor:
    """See `Operations.each_step`. A replay writes the new result over the first."""
    if (tape := _tape.get()) is None:
        return compute()
    token = _tape.set(None)
    try:
        result = compute().contiguous().clone()
    finally:
        _tape.reset(token)

    def again() -> None:
        result.copy_(compute())

    tape.entries.append(again)
    return result


def whole_step(kernel: Kernel, step: Step) -> Step:
    """See `Operations.whole_step`."""
    token = _tape.set(tape := Tape())
    try:
        with tape:
            step()
    finally:
        _tape.reset(token)
    if tape.spoilt:
        return step
    parts: list[Any] = []
    for in_kernel, entries in groupby(tape.entries, lambda entry: isinstance(entry, Call)):
        group: list[Any] = list(entries)
        parts += [_joined(kernel, group)] if in_kernel else group

    def replay() -> None:
        for part in parts:
            part()

    return parts[0] if len(parts) == 1 else replay
