"""The fast CPU back end: int8 or int4 weights and a 16-bit cache, run by the C kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.backends.base import Backend, Inputs
from vargen.engine.backends.cpu.arguments import fitted, held, new
from vargen.engine.backends.cpu.drafter import KernelDrafter
from vargen.engine.backends.cpu.operations import CpuOperations
from vargen.engine.backends.cpu.quantisation import quantise_model
from vargen.engine.backends.cpu.replay import run
from vargen.engine.backends.cpu.weight_cache import cached_weights
from vargen.kernels.cpu import binding
from vargen.kernels.cpu.binding import LANES, PANEL, Kernel
from vargen.kernels.cpu.denoise import KernelHead
from vargen.kernels.cpu.matrices import PARTS, Int8Linear, describe, multiply, round_up
from vargen.models.base import Stack
from vargen.models.drafters.folder import Drafter
from vargen.utils.arithmetic import wide


class CpuBackend(Backend):
    """A token's logits are the same bits whatever the batch, window or thread count.

    They differ from the model's by a constant, which no distribution depends on.
    """

    name = "c"
    batch_invariant = True
    device = torch.device("cpu")
    cache_dtype = torch.float16
    dtype = torch.float32
    skips_padding = True
    reads_hidden_slots = False

    def __init__(self, model: Stack, kernel: Kernel, bits: int = 8) -> None:
        config = self.config = model.core
        self.kernel, self.operations = kernel, CpuOperations(kernel)
        self._outputs, self._head_room = config.outputs, round_up(config.head_size, LANES)
        tensors = self.tensors = cached_weights(
            model, partial(quantise_model, kernel, model, bits), bits
        )

        def matrix(name: str, shared: str = "") -> binding.Matrix:
            stem = shared if f"{shared}.values" in tensors else name
            if f"{stem}.values" not in tensors:
                return binding.Matrix()
            values, scales, gains = (tensors[f"{stem}.{part}"] for part in PARTS)
            return describe(values, scales, gains, tensors.get(f"{name}.bias"))

        def norm(name: str) -> binding.Norm:
            parts = (tensors.get(f"{name}.{part}") for part in ("weight", "bias"))
            return binding.Norm(*(None if part is None else part.data_ptr() for part in parts))

        norms = (*config.norms_around("attention"), *config.norms_around("ffn"), "qk_norm")

        def layer(name: str) -> binding.Layer:
            return binding.Layer(
                *(norm(f"{name}.{part}") if part else binding.Norm() for part in norms),
                *(matrix(f"{name}.{part}") for part in ("qkv", "out", config.up_name, "down")),
                matrix(f"{name}.modulation", shared="modulation"),
            )

        layers = [layer(f"layers.{index}") for index in range(config.layers)]
        self.network = binding.Network(
            (binding.Layer * config.layers)(*layers),
            *map(norm, ("input_norm", "norm")),
            *map(matrix, ("head_modulation", "head_hidden", "head")),
            config.layers,
            config.width,
            config.heads,
            config.kv_heads,
            config.head_size,
            config.outputs,
            binding.ACTIVATIONS.index(config.activation),
            config.norm_eps,
            config.head_norm_eps,
        )

    def new_cache(self, rows: int, slots: int) -> Tensor:
        # Only written slots are read.
        return torch.empty(self._cache_shape(rows, slots), dtype=self.cache_dtype, device="cpu")

    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        config, (rows, count, _), slots = self.config, inputs.x.shape, cache.shape[-2]
        logits, conditions, each = new(torch.float32, rows, count, self._outputs), None, 0
        if config.modulation:
            assert inputs.conditions is not None
            each = 1 if inputs.conditions.shape[1] == 1 else count
            conditions = fitted(inputs.conditions, torch.float32, rows, each, config.width)
        run(
            self.kernel,
            "forward",
            self.network,
            fitted(inputs.x, torch.float32, rows, count, config.width),
            fitted(inputs.rotations, torch.float32, rows, count, config.head_size // 2, 2),
            fitted(inputs.slots, torch.int64, rows, count),
            fitted(inputs.visible, torch.bool, rows, count, slots),
            fitted(inputs.active, torch.bool, rows, count),
            fitted(inputs.wanted, torch.bool, rows, count),
            held(cache, torch.float16, *self._cache_shape(rows, slots)),
            *(logits, rows, count, slots, conditions, each),
            held(inputs.hidden, torch.float32, rows, count, config.width),
        )
        return logits

    def beside(self, stack: Stack) -> Backend:
        return CpuBackend(stack, self.kernel)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Int8Linear:
        return Int8Linear(self.kernel, weight, bias)

    def head(self, model: Stack) -> Callable[[Tensor], Tensor]:
        return self._logits

    def fused_denoiser(self, weights: Mapping[str, Tensor], blocks: int) -> KernelHead | None:
        whole_panels = not any(side % PANEL for side in weights["input.weight"].shape)
        return KernelHead(self.kernel, weights, blocks) if whole_panels else None

    def fused_drafter(self, weights: Drafter) -> KernelDrafter:
        return KernelDrafter(self.kernel, weights, self.network)

    def _logits(self, states: Tensor) -> Tensor:
        network = self.network
        if network.head_hidden.values:
            states = F.gelu(wide(multiply(self.kernel, network.head_hidden, states)))
        return multiply(self.kernel, network.head, states)[..., : network.outputs]

    def _cache_shape(self, rows: int, slots: int) -> tuple[int, ...]:
        return rows, self.config.layers, 2, self.config.kv_heads, slots, self._head_room
