"""Keeps a host program's autocast and float32 precision away from vargen's own work."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_LOWERED = ("tf32", "bf16")
_backends: Any = torch.backends
# From torch 2.9 on, each library's operations have a precision of their own.
_BY_OPERATION = hasattr(_backends.mkldnn, "matmul")
_ON_CPU = (_backends.mkldnn.matmul, _backends.mkldnn.conv) if _BY_OPERATION else ()
_ON_CUDA = (*_ON_CPU, _backends.cuda.matmul) if _BY_OPERATION else ()


class _FullPrecision:
    """torch has one float32 precision for all threads, so the last to leave puts it back.

    It is only ever raised, which costs the host's other threads speed and no accuracy.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._overall: str | None = None
        self._each: dict[Any, str] = {}

    def acquire(self, cuda: bool) -> None:
        with self._lock:
            self._users += 1
            found = {one: one.fp32_precision for one in (_ON_CUDA if cuda else _ON_CPU)}
            if (cuda or not _BY_OPERATION) and (overall := _overall()) not in ("highest", None):
                self._overall, self._each = overall, found | self._each
                torch.set_float32_matmul_precision("highest")
            for operation, precision in found.items():
                if precision in _LOWERED:
                    self._each[operation], operation.fp32_precision = precision, "ieee"

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users or not (self._overall or self._each):
                return
            # What the host has lowered in the meantime stands.
            now = {one: one.fp32_precision for one in self._each}
            each = self._each | {one: x for one, x in now.items() if x in _LOWERED}
            if self._overall and _overall() == "highest":
                torch.set_float32_matmul_precision(self._overall)
            for operation, precision in each.items():
                operation.fp32_precision = "none"  # it may have been inherited, and must stay so
                if operation.fp32_precision != precision:
                    operation.fp32_precision = precision
            self._overall, self._each = None, {}


def _overall() -> str | None:
    with suppress(RuntimeError):  # torch refuses to name one if the operations' own disagree
        return torch.get_float32_matmul_precision()
    return None


_full_precision = _FullPrecision()


@contextmanager
def own_settings(device: torch.device) -> Iterator[None]:
    """No autocast and full float32 precision, on the CPU and on this device."""
    with ExitStack() as stack:
        for kind in {"cpu", device.type} - {"meta"}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        _full_precision.acquire(device.type == "cuda")
        stack.callback(_full_precision.release)
        yield
