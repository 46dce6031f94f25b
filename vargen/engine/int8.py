"""The fast CPU back end: int8 weights and a 16-bit cache, run by the C kernel."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.backend import Backend, Inputs, checked_weights
from vargen.engine.kernel import binding
from vargen.engine.kernel.binding import LANES, PANEL, Kernel, check_status
from vargen.engine.kernel.matrices import PARTS, describe, padded_vector, quantise, round_up
from vargen.engine.weight_cache import cached_weights
from vargen.models.base import Model


def quantise_model(kernel: Kernel, model: Model) -> dict[str, Tensor]:
    """The core in the kernel's layout: each matrix becomes its `PARTS`."""
    tensors = {}
    for name, weight in checked_weights(model):
        if weight.ndim == 1:
            tensors[name] = padded_vector(weight)
            continue
        if name.endswith("gate_up.weight") and (gap := -model.core.ffn_width % PANEL):
            weight = F.pad(weight.unflatten(0, (2, -1)), (0, 0, 0, gap)).flatten(0, 1)
        stem = name.removesuffix(".weight")
        parts = quantise(kernel, weight, head=stem == "head")
        tensors |= {f"{stem}.{part}": x for part, x in zip(PARTS, parts, strict=True)}
    return tensors


class Int8Backend(Backend):
    """A token's logits are the same bits whatever the batch, window or thread count.

    They differ from the model's by a constant, which no distribution depends on.
    """

    device = torch.device("cpu")
    cache_dtype = torch.float16

    def __init__(self, model: Model, kernel: Kernel) -> None:
        config = self.config = model.core
        self.kernel = kernel
        tensors = self.tensors = cached_weights(model, partial(quantise_model, kernel))

        def matrix(name: str) -> binding.Matrix:
            values, scales, gains = (tensors[f"{name}.{part}"] for part in PARTS)
            return describe(values, scales, gains, tensors.get(f"{name}.bias"))

        def layer(name: str) -> binding.Layer:
            norms = (tensors[f"{name}.{part}_norm.weight"] for part in ("attention", "ffn"))
            matrices = (matrix(f"{name}.{part}") for part in ("qkv", "out", "gate_up", "down"))
            return binding.Layer(*(norm.data_ptr() for norm in norms), *matrices)

        layers = [layer(f"layers.{index}") for index in range(config.layers)]
        self.network = binding.Network(
            (binding.Layer * config.layers)(*layers),
            tensors["norm.weight"].data_ptr(),
            matrix("head_hidden") if config.head_width else binding.Matrix(),
            matrix("head"),
            config.layers,
            config.width,
            config.heads,
            config.kv_heads,
            config.head_size,
            config.vocab_size,
            config.norm_eps,
        )

    def new_cache(self, rows: int, slots: int) -> Tensor:
        config = self.config
        shape = (rows, config.layers, 2, config.kv_heads, slots, round_up(config.head_size, LANES))
        # Only written slots are read.
        return torch.empty(shape, dtype=self.cache_dtype, device="cpu")

    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        config = self.config
        rows, count, slots = len(cache), inputs.x.shape[1], cache.shape[-2]
        logits = torch.empty(rows, count, config.vocab_size, dtype=torch.float32, device="cpu")
        buffers = (
            _buffer(inputs.x, torch.float32, rows, count, config.width),
            _buffer(inputs.rotations, torch.float32, rows, count, config.head_size // 2, 2),
            _buffer(inputs.slots, torch.int64, rows, count),
            _buffer(inputs.visible, torch.bool, rows, count, slots),
            _buffer(inputs.active, torch.bool, rows, count),
            _buffer(inputs.wanted, torch.bool, rows, count),
            cache,
            logits,
        )
        work = binding.Pass(*(buffer.data_ptr() for buffer in buffers), rows, count, slots)
        check_status(self.kernel.library.vargen_forward(self.kernel.machine(), self.network, work))
        return logits


def _buffer(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """C checks nothing, so a mistake in a method must be caught here."""
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu:
        raise TypeError(f"Expected {dtype} {shape}, got {tensor.dtype} {tuple(tensor.shape)}.")
    return tensor.contiguous()
