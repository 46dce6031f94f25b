"""The one transformer that every model family runs on.

It maps embeddings to logits. How tokens and prompts become embeddings, and which rotation a
position gets, is the family's business.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.transformer.config import CoreConfig

# (queries [rows, heads, tokens, size], keys and values [rows, kv_heads, tokens, size]) -> like
# the queries. Training attends causally; the engine attends through its cache.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate adjacent channel pairs, in float32.

    Args:
        x: Queries or keys, [rows, tokens, heads, size].
        rotation: Cosine and sine for each pair, [rows or 1, tokens, size / 2, 2].
    """
    first, second = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotation.unsqueeze(2).unbind(-1)
    turned = torch.stack((first * cos - second * sin, second * cos + first * sin), dim=-1)
    return turned.flatten(-2).to(x.dtype)


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention over a whole sequence, with no cache."""
    grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=grouped)


class RMSNorm(nn.Module):
    """Normalises in float32 and scales in the input's dtype, as the published models do."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return normed.to(x.dtype) * self.weight


def new_norm(config: CoreConfig) -> nn.Module:
    """The kind of norm that a core has around its blocks."""
    return (nn.LayerNorm if config.layer_norm else RMSNorm)(config.width, config.norm_eps)


class HeadNorm(nn.Module):
    """Normalises queries and keys, [..., heads + kv_heads, size]. Each head has its own weights."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.eps, count = config.head_norm_eps, (config.heads + config.kv_heads) * config.head_size
        self.weight = nn.Parameter(torch.ones(count))
        self.bias = nn.Parameter(torch.zeros(count)) if config.qk_norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(x.shape[-2:])
        if self.bias is None and self.eps:
            return (F.rms_norm(x.float(), x.shape[-1:], eps=self.eps) * weight).to(x.dtype)
        if self.bias is None:
            return (F.normalize(x.float(), dim=-1) * weight).to(x.dtype)
        return F.layer_norm(x, x.shape[-1:], eps=self.eps) * weight + self.bias.view_as(weight)


class Offset(nn.Module):
    """A layer's own part of a shared modulation."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class Layer(nn.Module):
    """Attention, then a feed-forward block; each adds to the residual stream."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.config, width, bias = config, config.width, config.bias
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.attention_norm = new_norm(config) if config.attention_norm else nn.Identity()
        self.qkv = nn.Linear(width, sum(self.head_counts) * config.head_size, bias)
        self.qk_norm = HeadNorm(config) if config.qk_norm else None
        self.out = nn.Linear(config.heads * config.head_size, width, bias)
        self.ffn_norm = new_norm(config)
        if config.activation == "swiglu":
            self.gate_up = nn.Linear(width, 2 * config.ffn_width, bias)
        else:
            self.up = nn.Linear(width, config.ffn_width, bias)
        self.down = nn.Linear(config.ffn_width, width, bias)
        if config.sandwich_norm:
            self.attention_post_norm, self.ffn_post_norm = new_norm(config), new_norm(config)
        if config.modulation:
            own = config.modulation == "own"
            self.modulation = nn.Linear(width, 6 * width) if own else Offset(6 * width)

    def forward(
        self, x: Tensor, rotation: Tensor, attend: Attend, condition: Tensor | None = None
    ) -> Tensor:
        first, second = (
            (None,) * 2 if condition is None else self.modulation(condition).chunk(2, -1)
        )
        x = self._add(x, "attention", lambda y: self._attend(y, rotation, attend), first)
        return self._add(x, "ffn", self._feed_forward, second)

    def _add(
        self, x: Tensor, name: str, block: Callable[[Tensor], Tensor], by: Tensor | None
    ) -> Tensor:
        before, after = self.config.norms_around(name)
        y = getattr(self, before)(x) if before else x
        if by is None:
            return x + (getattr(self, after)(block(y)) if after else block(y))
        scale, shift, gate = by.chunk(3, dim=-1)
        return x + gate * block(y * (1 + scale) + shift)

    def _attend(self, x: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        counts = self.head_counts
        heads = self.qkv(x).unflatten(-1, (sum(counts), -1))
        queries, keys, values = heads.split(counts, dim=2)
        if self.qk_norm is not None:
            queries, keys = self.qk_norm(heads[:, :, : -counts[2]]).split(counts[:2], dim=2)
        if self.config.rotary:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        mixed = attend(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2))
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _feed_forward(self, x: Tensor) -> Tensor:
        if self.config.activation == "swiglu":
            gate, up = self.gate_up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * up)
        exact = self.config.activation == "gelu"
        return self.down(F.gelu(self.up(x), approximate="none" if exact else "tanh"))


class Transformer(nn.Module):
    """The layers, the final norm and the head."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.input_norm = new_norm(config) if config.input_norm else nn.Identity()
        shared = config.modulation == "shared"
        self.modulation = nn.Linear(width, 6 * width, bias=False) if shared else nn.Identity()
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.head_hidden = nn.Linear(width, config.head_width) if config.head_width else None
        if config.vocab_size:
            self.norm = new_norm(config)
            self.head_modulation = nn.Linear(width, 2 * width) if config.modulation else None
            self.head = nn.Linear(config.head_width or width, config.vocab_size, config.head_bias)

    def hidden(
        self,
        x: Tensor,
        rotation: Tensor,
        attend: Sequence[Attend] | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Run the layers and the final norm.

        Args:
            x: Embeddings, [rows, tokens, width].
            rotation: [rows or 1, tokens, head_size / 2, 2].
            attend: One function for each layer. The default is causal and has no cache.
            condition: For a modulated core, [rows, tokens or 1, width].

        Returns:
            [rows, tokens, width].
        """
        x = self.input_norm(x)
        condition = None if condition is None else F.silu(condition)
        common = self.modulation(condition)
        for index, layer in enumerate(self.layers):
            x = layer(x, rotation, causal_attention if attend is None else attend[index], common)
        if not self.config.vocab_size:
            return x
        if self.head_modulation is None:
            return self.norm(x)
        scale, shift = self.head_modulation(condition).chunk(2, dim=-1)
        return self.norm(x) * (1 + scale) + shift

    def logits(self, hidden: Tensor) -> Tensor:
        """Score the image codes: [..., width] -> float32 [..., outputs]."""
        if self.head_hidden is not None:
            hidden = F.gelu(self.head_hidden(hidden))
        if self.config.vocab_size:  # the head may be wider than the layers
            hidden = self.head(hidden.to(self.head.weight.dtype))
        return hidden.float()
