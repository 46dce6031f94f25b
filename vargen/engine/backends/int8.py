"""The fast CPU back end: int8 or int4 weights and a 16-bit cache, run by the C kernel."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from vargen.engine.backends.base import Backend, Inputs
from vargen.engine.backends.quantisation import quantise_model
from vargen.engine.backends.weight_cache import cached_weights
from vargen.engine.noise import Noise
from vargen.engine.sampler import Sampler
from vargen.kernels.cpu import binding
from vargen.kernels.cpu.binding import LANES, Kernel, address, check_status
from vargen.kernels.cpu.matrices import PARTS, describe, round_up
from vargen.kernels.cpu.sampling import FusedSampler
from vargen.models.base import Stack


class Int8Backend(Backend):
    """A token's logits are the same bits whatever the batch, window or thread count.

    They differ from the model's by a constant, which no distribution depends on.
    """

    name = "c"
    batch_invariant = True
    device = torch.device("cpu")
    cache_dtype = torch.float16
    settings_dtype = torch.float64
    reads_hidden_slots = False

    def __init__(self, model: Stack, kernel: Kernel, bits: int = 8) -> None:
        config = self.config = model.core
        self.kernel = kernel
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

        def layer(name: str) -> binding.Layer:
            return binding.Layer(
                *(norm(f"{name}.{part}_norm") for part in ("attention", "ffn", "qk")),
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
            config.post_norm,
            config.norm_eps,
            config.head_norm_eps,
        )

    def fused_choice(self, sampler: Sampler, noise: Noise) -> FusedSampler:
        settings = (sampler.guided_until, sampler.temperature, sampler.top_k, sampler.top_p)
        return FusedSampler(self.kernel, noise.keys, sampler.guidance_scale, *settings)

    def new_cache(self, rows: int, slots: int) -> Tensor:
        # Only written slots are read.
        return torch.empty(self._cache_shape(rows, slots), dtype=self.cache_dtype, device="cpu")

    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        config = self.config
        rows, _, _, _, slots, _ = cache.shape
        x, rotations = inputs.x.contiguous(), inputs.rotations.contiguous()
        where, visible = inputs.slots.contiguous(), inputs.visible.contiguous()
        active, wanted = inputs.active.contiguous(), inputs.wanted.contiguous()
        count = x.shape[1]
        shape, states = (rows, count), (rows, count, config.width)
        logits = x.new_empty((rows, count, self._outputs))
        work = binding.Pass(
            address(x, torch.float32, states),
            address(rotations, torch.float32, (rows, count, config.head_size // 2, 2)),
            address(where, torch.int64, shape),
            address(visible, torch.bool, (rows, count, slots)),
            address(active, torch.bool, shape),
            address(wanted, torch.bool, shape),
            address(cache, torch.float16, self._cache_shape(rows, slots)),
            logits.data_ptr(),
            rows,
            count,
            slots,
        )
        if config.modulation:
            assert inputs.conditions is not None
            conditions = inputs.conditions.contiguous()
            each = work.conditions_per_row = 1 if conditions.shape[1] == 1 else count
            work.conditions = address(conditions, torch.float32, (rows, each, config.width))
        if inputs.hidden is not None:
            work.hidden = address(inputs.hidden, torch.float32, states)
        kernel = self.kernel
        check_status(kernel.library.vargen_forward(kernel.machine(), self.network, work))
        return logits

    def _cache_shape(self, rows: int, slots: int) -> tuple[int, ...]:
        return rows, self.config.layers, 2, self.config.kv_heads, slots, self._head_room
