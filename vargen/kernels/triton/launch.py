"""The one door through which kernels are launched, so that they can be counted and compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from vargen.kernels.triton.interpreter import interpreting

# Triton decides this as each kernel is defined.
INTERPRETED: bool = triton.knobs.runtime.interpret
# The most that a program may use on sm_86 and sm_89, which have the least.
MIN_SHARED_BYTES = 99 * 1024
ALIGNMENT = 16


@dataclass(frozen=True)
class Launch:
    """A kernel, its grid, and its arguments and options by name."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__


_observer: ContextVar[Callable[[Launch], object] | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Callable[[Launch], object]) -> Iterator[None]:
    """Show each of this thread's launches to `observer`."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Run a kernel where its first tensor lies. On the meta device it is only observed."""
    # Whether a multiply and an add are fused may differ between the copies of unrolled code, and
    # so between the rows of a tile.
    arguments["enable_fp_fusion"] = False
    if observer := _observer.get():
        observer(Launch(kernel, grid, arguments))
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    if device.type == "meta":
        return
    with interpreting() if INTERPRETED else torch.cuda.device(device):
        kernel[grid](**arguments)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. Triton compiles other code for a pointer that is not aligned."""
    aligned = tensor.storage_offset() * tensor.element_size() % ALIGNMENT == 0
    return tensor.contiguous() if aligned else tensor.clone(memory_format=torch.contiguous_format)
