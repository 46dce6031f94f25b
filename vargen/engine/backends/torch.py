"""The back end that runs anywhere, and that the others are tested against."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.backends.base import Backend, Inputs, checked_weights
from vargen.engine.backends.operations import REFERENCE
from vargen.models.base import Stack
from vargen.models.transformer.core import Transformer

HEAD_ALIGNMENT = 8  # CUDA's fused attention takes no other head size


class TorchBackend(Backend):
    """Runs on any torch device, with static shapes."""

    name = "torch"
    operations = REFERENCE
    compiles = True

    def __init__(self, model: Stack, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.cache_dtype = model.core, device, dtype
        with torch.device("meta"):
            self.core = Transformer(model.core)
        # Cast on the host: a checkpoint may be in bf16, which older Macs do not have.
        # Guidance magnifies the rounding of the logits, so the head stays in float32.
        weights = {
            name: weight.to(torch.float32 if name.startswith("head.") else dtype).to(device)
            for name, weight in checked_weights(model)
        }
        self.core.load_state_dict(weights, assign=True)
        self.core.requires_grad_(False)

    def new_cache(self, rows: int, slots: int) -> Tensor:
        config = self.config
        channels = config.head_size + -config.head_size % HEAD_ALIGNMENT
        shape = (rows, config.layers, 2, config.kv_heads, slots, channels)
        return torch.zeros(shape, dtype=self.cache_dtype, device=self.device)

    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        config, spare = self.config, cache.shape[-2] - 1
        slots = torch.where(inputs.active, inputs.slots, spare)[:, None, None]
        count = torch.arange(max(cache.shape[:4]), device=cache.device)
        rows, kinds = count[: len(cache), None, None, None], count[:2, None, None]
        heads = count[: config.kv_heads, None]
        # Padding writes to the spare slot, which attention leaves out. Fused kernels can return NaN
        # for a query that sees nothing, so such a one is shown the first slot.
        visible = inputs.visible[..., :spare]
        visible = torch.cat((visible[..., :1] | ~visible.any(-1, True), visible[..., 1:]), dim=-1)
        penalty = torch.where(visible, 0.0, -torch.inf).to(self.cache_dtype)
        penalty = penalty.repeat(1, config.heads // config.kv_heads, 1)[:, None]
        size, gap = config.head_size, cache.shape[-1] - config.head_size

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            entries = torch.stack((keys, values), dim=1)
            if gap:
                queries, entries = F.pad(queries, (0, gap)), F.pad(entries, (0, gap))
            # Into the cache itself: torch.compile copies all of it for a write into a view.
            cache.index_put_((rows, count[layer : layer + 1], kinds, heads, slots), entries)
            keys, values = cache[:, layer, :, :, :spare].unbind(1)
            # Heads that share keys line up as extra queries, so the cache is never copied.
            stacked = queries.reshape(len(queries), config.kv_heads, -1, size + gap)
            mixed = F.scaled_dot_product_attention(stacked, keys, values, penalty, scale=size**-0.5)
            return mixed.reshape(queries.shape)[..., :size]

        layers = [partial(attend, layer) for layer in range(config.layers)]
        x, conditions = inputs.x.to(self.cache_dtype), inputs.conditions
        conditions = None if conditions is None else conditions.to(self.cache_dtype)
        hidden = self.core.hidden(x, inputs.rotations, layers, conditions)
        if inputs.hidden is not None:
            inputs.hidden.copy_(hidden)
        if inputs.last_only:
            return self.core.logits(hidden[:, -1:]).expand(-1, hidden.shape[1], -1)
        return self.core.logits(hidden)

    def beside(self, stack: Stack) -> Backend:
        return TorchBackend(stack, self.device, self.dtype)

    def head(self, model: Stack) -> Callable[[Tensor], Tensor]:
        return lambda states: self.core.logits(states.to(self.cache_dtype))
