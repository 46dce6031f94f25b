"""The fast GPU back end: fused, batch-invariant Triton kernels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vargen.engine.backends.base import Backend, Inputs
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.backends.triton.drafter import TritonCorrector
from vargen.engine.backends.triton.forward import Pass, chunk_size
from vargen.engine.backends.triton.operations import TritonOperations
from vargen.engine.backends.triton.weights import PackedWeights
from vargen.models.base import Stack
from vargen.models.drafters.corrector import CorrectorNetwork
from vargen.models.drafters.folder import Drafter
from vargen.models.transformer.config import CoreConfig

MAX_SCRATCH_BYTES = 2**29  # a larger pass is run a few rows at a time, which changes no bit


class TritonBackend(Backend):
    """A token's logits are the same bits whatever the batch, window, tree or padding.

    With quantised weights they differ from the model's by a constant, as on the CPU.
    """

    name = "triton"
    operations = TritonOperations()
    batch_invariant = True
    reads_hidden_slots = False

    def __init__(
        self,
        config: CoreConfig,
        weights: Iterable[tuple[str, Tensor]],
        device: torch.device,
        dtype: torch.dtype,
        bits: int | None = None,
    ) -> None:
        """`dtype` is that of the activations and the cache. `bits` quantises the weights."""
        self.config, self.device, self.cache_dtype = config, device, dtype
        self.weights = PackedWeights(config, weights, bits or 8 * dtype.itemsize, dtype, device)

    @classmethod
    def without_weights(
        cls, config: CoreConfig, dtype: torch.dtype, bits: int | None = None
    ) -> TritonBackend:
        """On the meta device, where launches can be observed but compute nothing."""
        meta = torch.device("meta")
        weights = ((key, torch.empty(size, device=meta)) for key, size in config.shapes().items())
        return cls(config, weights, meta, dtype, bits)

    def beside(self, stack: Stack) -> Backend:
        return TorchBackend(stack, self.device, self.dtype)

    def fused_drafter(self, weights: Drafter) -> TritonCorrector | None:
        if not isinstance(weights, CorrectorNetwork):
            return None
        return TritonCorrector(weights, self.weights, self.dtype)

    def new_cache(self, rows: int, slots: int) -> Tensor:
        config = self.config
        shape = (rows, config.layers, 2, config.kv_heads, slots, config.head_size)
        return torch.zeros(shape, dtype=self.cache_dtype, device=self.device)

    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        self._check(inputs, cache)
        rows, count = inputs.x.shape[:2]
        step = max(1, MAX_SCRATCH_BYTES // self._scratch_bytes(inputs, cache.shape[-2]))
        parts = []
        for some in (slice(start, start + step) for start in range(0, rows, step)):
            fields: dict[str, Any] = {
                key: x[some] for key, x in vars(inputs).items() if isinstance(x, Tensor)
            }
            parts.append(
                Pass(self.config, self.weights, replace(inputs, **fields), cache[some]).run()
            )
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(rows, count, -1)

    def _scratch_bytes(self, inputs: Inputs, slots: int) -> int:
        """A row's share of the buffers that grow with the cache's length or the core's depth."""
        config, dtype = self.config, self.cache_dtype
        chunks = -(-slots // chunk_size(dtype))
        token = 4 * slots + chunks * config.heads * (config.head_size * dtype.itemsize + 4)
        needed = token * inputs.x.shape[1]
        if config.modulation and inputs.conditions is not None:
            needed += 4 * self.weights.matrices["modulation"].outputs * inputs.conditions.shape[1]
        return needed

    def _check(self, inputs: Inputs, cache: Tensor) -> None:
        """A kernel checks nothing, so a mistake in a method must be caught here."""
        config, slots = self.config, cache.shape[-2]
        each = (len(cache), inputs.x.shape[1])
        planes = (len(cache), config.layers, 2, config.kv_heads)
        expected = [
            (cache, self.cache_dtype, (*planes, slots, config.head_size)),
            (inputs.x, torch.float32, (*each, config.width)),
            (inputs.rotations, torch.float32, (*each, config.head_size // 2, 2)),
            (inputs.slots, torch.int64, each),
            (inputs.visible, torch.bool, (*each, slots)),
            (inputs.active, torch.bool, each),
            (inputs.wanted, torch.bool, each),
        ]
        if config.modulation:
            assert inputs.conditions is not None
            count = 1 if inputs.conditions.shape[1] == 1 else each[1]
            expected.append((inputs.conditions, torch.float32, (each[0], count, config.width)))
        for tensor, dtype, shape in expected:
            if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, self.device):
                raise TypeError(
                    f"Expected {dtype} {shape} on {self.device}, got {tensor.dtype} "
                    f"{tuple(tensor.shape)} on {tensor.device}."
                )
        if not cache.is_contiguous():
            raise TypeError("The cache must be contiguous.")
