"""Keeps a host program's autocast, float32 precision and default device away from vargen's work."""

from __future__ import annotations

import threading
from contextlib import ExitStack, suppress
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


class own_settings:
    """No autocast and full float32 precision, on the CPU and on `device`; new tensors on the CPU.

    A scheduler enters it at every step, so it does little unless a setting must change. torch's
    default dtype belongs to all threads and is left alone: vargen names its tensors' dtypes.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._kind = "cpu" if device is None else device.type

    def __enter__(self) -> None:
        # A default device is a torch function mode, and asking for one of those is quick.
        elsewhere = torch.overrides.has_torch_function((None,)) and not torch.empty(0).is_cpu
        changes: list[Any] = [torch.device("cpu")] if elsewhere else []
        for kind in ("cpu",) if self._kind in ("cpu", "meta") else ("cpu", self._kind):
            if torch.is_autocast_enabled(kind):
                changes.append(torch.autocast(kind, enabled=False))
        self._undo = ExitStack() if changes else None
        if self._undo:
            for change in changes:
                self._undo.enter_context(change)
        _full_precision.acquire(self._kind == "cuda")

    def __exit__(self, *_: object) -> None:
        _full_precision.release()
        if self._undo:
            self._undo.close()
