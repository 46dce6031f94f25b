"""Triton's interpreter, made to sum a product's rows alike, as a card does."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_lock = threading.Lock()  # it keeps the running program's index in a global


def _dot(left: Any, right: Any, total: Any, *_: Any) -> Any:
    """(rows, depth) by (depth, columns). BLAS would round a row by its place in the tile."""
    a, b = (np.ascontiguousarray(x.data, total.data.dtype) for x in (left, right))
    return TensorHandle(np.einsum("ik,kj->ij", a, b) + total.data, total.dtype.scalar)


@contextmanager
def interpreting() -> Iterator[None]:
    """For one launch, so that other libraries' kernels are left as they are."""
    with _lock, patch.object(interpreter_builder, "create_dot", _dot):
        yield
