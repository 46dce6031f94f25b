"""What runs the transformer core: the interface, and its implementation in torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.models.base import Stack
from vargen.models.transformer.core import CoreConfig, Transformer
from vargen.utils.errors import VargenError

if TYPE_CHECKING:
    from vargen.engine.noise import Noise
    from vargen.engine.sampler import Sampler

HEAD_ALIGNMENT = 8  # CUDA's fused attention takes no other head size


@dataclass(frozen=True)
class Inputs:
    """One forward pass over some rows of the cache.

    Attributes:
        x: Embeddings, float32 [rows, inputs, width].
        rotations: float32 [rows, inputs, head_size / 2, 2].
        slots: Where each input's keys and values go, int64 [rows, inputs].
        visible: The slots that each input attends to, bool [rows, inputs, slots].
        active: False for padding, which leaves the cache as it is; bool [rows, inputs].
        wanted: Whose logits are needed, bool [rows, inputs]. The others' are arbitrary but finite.
        conditions: For a modulated core, float32 [rows, inputs or 1, width].
        hidden: If given, it receives what the head reads (the state after the final norm) of each
            active input, wanted or not; contiguous float32 [rows, inputs, width].
            The other inputs' entries stay finite.
        last_only: Promises that no input but each row's last is wanted.
    """

    x: Tensor
    rotations: Tensor
    slots: Tensor
    visible: Tensor
    active: Tensor
    wanted: Tensor
    conditions: Tensor | None = None
    hidden: Tensor | None = None
    last_only: bool = False


class FusedChoice(Protocol):
    """Guidance, filters, the shared noise and argmax at once, under a `Sampler`'s settings.

    Attributes:
        undecided: How many tokens the last call left at -1, for torch to choose. One that never
            does so must flag `Sampler.non_finite` itself.
    """

    undecided: int

    def __call__(
        self,
        raw: Tensor,
        positions: Tensor,
        wanted: Tensor | None = None,
        *,
        first_lane: int = 0,
        noise_positions: Tensor | None = None,
    ) -> Tensor:
        """[lanes, branches, inputs, vocab], and the others [lanes, inputs] -> codes like those."""


class Backend(ABC):
    """A core's weights, ready to run. It keeps no state between calls, so threads can share it."""

    name: str  # a key of `choice.BACKENDS`
    config: CoreConfig
    device: torch.device
    cache_dtype: torch.dtype
    batch_invariant = False  # whether a token's logits are the same bits in any batch or window
    settings_dtype = torch.float32  # of a `Sampler`'s temperature and top-p
    reads_hidden_slots = True  # if so, a NaN in a masked slot of the cache would spread

    def fused_choice(self, sampler: Sampler, noise: Noise) -> FusedChoice | None:
        """Its own way to sample, if it has one. Forced tokens are not its concern."""
        return None

    @abstractmethod
    def new_cache(self, rows: int, slots: int) -> Tensor:
        """[rows, layers, 2, kv_heads, slots, head_size or more]. The last slot is never seen."""

    @abstractmethod
    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        """Write the inputs to the cache and return logits, float32 [rows, inputs, outputs]."""


def checked_weights(model: Stack) -> Iterator[tuple[str, Tensor]]:
    """The model's core weights, refusing any that is missing, repeated or misshapen."""
    missing = model.core.shapes()
    for name, weight in model.core_weights():
        if missing.pop(name, None) != tuple(weight.shape):
            raise VargenError(
                f"{model.name} has a weight {name} of shape {tuple(weight.shape)} that does not "
                "fit its configuration. Check that the files belong together."
            )
        yield name, weight
    if missing:
        raise VargenError(
            f"{model.name} lacks the weight {next(iter(missing))}. Restore its files."
        )


class TorchBackend(Backend):
    """Runs on any torch device, with static shapes."""

    name = "torch"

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
