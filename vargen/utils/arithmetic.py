"""The arithmetic of the torch operations that feed the CPU kernel. Pictures record its number.

In float32, torch rounds sums, roots and cosines by the processor and the thread count, and one last
bit can change every later token. So in arithmetic 2 those run in float64, and are rounded to
float32 once, which hides the difference. Elementwise `+`, `-`, `*` and `/` round alike everywhere.

Arithmetic 1 ran them in float32. It remains for the pictures and runs that it drew.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

from vargen.utils.torch_settings import own_settings

FIRST, LATEST = 1, 2

_in_use = ContextVar("arithmetic", default=LATEST)


class computing(own_settings):
    """Work in this arithmetic, whatever the caller's torch settings. Never yield from inside it."""

    def __init__(self, arithmetic: int, device: torch.device) -> None:
        super().__init__(device)
        self._arithmetic = arithmetic

    def __enter__(self) -> None:
        super().__enter__()
        self._token = _in_use.set(self._arithmetic)

    def __exit__(self, *_: object) -> None:
        _in_use.reset(self._token)
        super().__exit__()


def is_portable() -> bool:
    """Whether this thread's work must give the same bits on every processor."""
    return _in_use.get() != FIRST


def working_dtype() -> torch.dtype:
    """For whatever on the CPU would round by the processor."""
    return torch.float64 if is_portable() else torch.float32


def wide(x: Tensor) -> Tensor:
    """`x` in the `working_dtype`, or on a GPU in float32. Round the result with `float()`."""
    return x.to(working_dtype() if x.is_cpu else torch.float32)


def rounded(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(wide(x))` as float32."""
    return function(wide(x)).float()
