"""Keeps quantised weights on disk, so that a model is quantised once."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from vargen import __version__
from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.kernels.cpu.matrices import empty_values
from vargen.models.base import Stack
from vargen.utils.arithmetic import is_portable
from vargen.utils.errors import VargenError
from vargen.utils.files import atomic_path, cache_folder

FORMAT_VERSION = 1
MIN_WEIGHTS = 20_000_000  # fewer are quantised in a blink


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _entry(model: Stack, bits: int) -> Path | None:
    """SOURCE-STATE.pt: the first part names the weights, the second all that could change."""
    files = [file.resolve() for file in model.weight_files]
    if not files or model.core.parameters < MIN_WEIGHTS:
        return None
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]
    state = (stamps, model.core, FORMAT_VERSION, __version__, is_portable())
    source = (files, type(model).__name__, *model.weights_key)  # one file may hold two stacks
    return cache_folder() / f"int{bits}" / f"{_digest(source)}-{_digest(state)}.pt"


def cached_weights(
    model: Stack, make: Callable[[], dict[str, Tensor]], bits: int
) -> dict[str, Tensor]:
    """`make()`, from the cache if it is there. A damaged entry is made again."""
    path = _entry(model, bits)
    if path is None:
        return make()
    with suppress(VargenError):
        return {
            name: empty_values(*x.shape).copy_(x) if x.dtype == torch.uint8 else x
            for name, x in open_checkpoint(path).items()
        }
    tensors = make()
    with suppress(OSError, RuntimeError):  # a full or read-only cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        for outdated in path.parent.glob(f"{path.name.partition('-')[0]}-*.pt"):
            outdated.unlink()
        if shutil.disk_usage(path.parent).free > 2 * sum(x.nbytes for x in tensors.values()):
            with atomic_path(path) as scratch:
                torch.save(tensors, scratch)
    return tensors
