"""A model made ready on a device, at a precision."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import psutil
import torch

from vargen.engine.backends.base import Backend
from vargen.engine.backends.choice import (
    BITS,
    BYTES_PER_WEIGHT,
    choose_backend,
    choose_precision,
    load_backend,
    mention_doctor,
    why_no_triton,
)
from vargen.engine.backends.operations import REFERENCE, Operations
from vargen.engine.graphs import Execution
from vargen.models.base import Embedder, Model, Stack
from vargen.models.layout import Layout
from vargen.models.transformer.core import CoreConfig
from vargen.utils.arithmetic import FIRST, LATEST, computing
from vargen.utils.devices import is_out_of_memory
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.lazy import Latest, lazy

# Beside the weights: a cache, the embeddings and the image tokenizer, which grow with the model.
WORKING_SHARE = 0.25
ENCODER_SHARE = 0.65  # of a card, for the model and a text encoder; the rest is for batches
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

T = TypeVar("T")


class WeightsDoNotFit(VargenError, torch.OutOfMemoryError):
    """An allocation failed while a model was being loaded."""


def device_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    memory = psutil.virtual_memory()
    total = memory.total
    with suppress(OSError, ValueError):  # outside a container the file is absent or says "max"
        total = min(total, int(CONTAINER_LIMIT.read_text()))
    return min(memory.available, total), total


def cache_bytes(model: Model, precision: str, slots: int) -> int:
    """The KV cache of one image with that many slots, guided if the model can be."""
    core, value_bytes = model.core, 4 if precision == "fp32" else 2
    branches = 1 if "guidance_scale" in model.unused_settings else 2
    return branches * 2 * core.layers * core.kv_heads * core.head_size * slots * value_bytes


def _needed(core: CoreConfig, precision: str) -> float:
    return core.parameters * (BYTES_PER_WEIGHT[precision] + WORKING_SHARE)


def way_out(core: CoreConfig, device: torch.device, precision: str) -> str:
    """What to do about a model that is too large: the finest lower precision that would fit."""
    smaller = "choose a smaller model (`vargen models`)"
    for lower in ("fp16", *BITS):
        if BYTES_PER_WEIGHT[lower] >= BYTES_PER_WEIGHT[precision]:
            continue
        if lower == "fp16" and device.type == "cpu":  # which is slow there
            continue
        moves = lower in BITS and device.type != "cpu" and why_no_triton(device)
        needed = _needed(core, lower)
        if needed <= device_memory(torch.device("cpu") if moves else device)[1]:
            how = f"{lower} with device cpu (the CPU kernel)" if moves else lower
            return f"{smaller}, or precision {how}, which needs {needed / 1e9:.1f} GB."
    return f"{smaller}."


def check_fits(name: str, core: CoreConfig, device: torch.device, precision: str) -> None:
    """Refuse a model that exceeds the device's memory, and warn if it exceeds what is free."""
    needed = _needed(core, precision)
    free, total = device_memory(device)
    if needed <= free:
        return
    problem = (
        f"{name} needs at least {needed / 1e9:.1f} GB at {precision}, and {device} has "
        f"{free / 1e9:.1f} GB free of {total / 1e9:.1f} GB."
    )
    fix = way_out(core, device, precision)
    if needed > total:
        raise VargenError(f"{problem} {fix[0].upper()}{fix[1:]}")
    warnings.warn(f"{problem} Close other programs, or {fix}", VargenWarning, stacklevel=2)


class LoadedModel:
    """A model and the back end that runs it. The weights are read on first use.

    Attributes:
        backend_name: Never `auto`. It changes if `auto` falls back as the weights are read.
        arithmetic: See `utils/arithmetic.py`.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        precision: str,
        backend: str = "auto",
        arithmetic: int = LATEST,
    ) -> None:
        self.arithmetic = arithmetic
        self.model, self.device, self.asked_backend = model, device, backend
        if model.core.head_size % 2:  # the back ends take a head's channels in pairs
            raise VargenError(
                f"{model.name} has heads of {model.core.head_size} channels, and vargen runs only "
                "even sizes. Check that this is the right file."
            )
        self.precision = choose_precision(precision, device, backend, model)
        self.backend_name = choose_backend(self.precision, device, backend, model)
        check_fits(model.name, model.core, device, self.precision)
        room = 0.0
        if device.type == "cuda":  # by the card's size, so that other programs change no image
            room = ENCODER_SHARE * device_memory(device)[1] - _needed(model.core, self.precision)
        model.place_encoder(device, room)
        self.execution = Execution.choose(device)
        self._embedder: Latest[Embedder] = Latest()

    def computing(self) -> AbstractContextManager[None]:
        """Where all work for its pictures runs, and no callback of the caller's does."""
        # The other back ends round by the device anyway, so float64 would only cost them time.
        return computing(self.arithmetic if self.backend_name == "c" else FIRST, self.device)

    @lazy
    def backend(self) -> Backend:
        """The core, loaded."""
        if (self.device.type, self.asked_backend, self.backend_name) == ("cuda", "auto", "torch"):
            mention_doctor(self.model, self.device)
        backend = self.load(self.model)
        self.backend_name = backend.name
        return backend

    @property
    def operations(self) -> Operations:
        """The back end's. The first arithmetic sampled and verified as torch does."""
        return REFERENCE if self.arithmetic == FIRST else self.backend.operations

    def load(self, stack: Stack) -> Backend:
        """Any core, made ready as the model's own is."""
        may_fall_back = self.asked_backend == "auto"
        how = (self.device, self.precision, self.backend_name)
        try:
            with self.computing():
                return load_backend(stack, *how, self.model, may_fall_back)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WeightsDoNotFit(
                f"{self.device} ran out of memory for the weights of {stack.name}. Close other "
                f"programs, or {way_out(self.model.core, self.device, self.precision)}"
            ) from error

    def embedder(self, layout: Layout) -> Embedder:
        """The model's embedder, on the device."""
        dtype = torch.float32 if self.device.type == "mps" else None  # older Macs have no bf16
        with self.computing():
            return self._embedder.get(
                layout, lambda: self.model.embedder(layout).to(dtype=dtype).to(self.device)
            )


class PerModel(Generic[T]):
    """Something costly made from a model. The `most` latest are kept while the model lives."""

    def __init__(self, most: int = 1) -> None:
        self._most = most
        self._held: WeakKeyDictionary[LoadedModel, Latest[T]] = WeakKeyDictionary()

    def get(self, loaded_model: LoadedModel, key: object, make: Callable[[], T]) -> T:
        """What `make` gave for this key. That must not refer to the model, or neither is freed."""
        return self._held.setdefault(loaded_model, Latest(self._most)).get(key, make)
