"""The one transformer that every model family runs on.

It maps embeddings to logits. How tokens and prompts become embeddings, and which rotation a
position gets, is the family's business.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# (queries [rows, heads, tokens, size], keys and values [rows, kv_heads, tokens, size]) -> like
# the queries. Training attends causally; the engine attends through its cache.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class CoreConfig:
    """The shape of a Llama-style transformer.

    Attributes:
        vocab_size: Image codes that the head scores. Text tokens never get logits.
        head_width: Width of a biased GELU layer before the head, or 0 for none.
    """

    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    vocab_size: int
    norm_eps: float = 1e-5
    head_width: int = 0
    head_bias: bool = False

    @property
    def parameters(self) -> int:
        """How many weights it has."""
        return sum(map(math.prod, self.shapes().values()))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each of the core's weights."""
        width, inner = self.width, self.heads * self.head_size
        layer = {
            "attention_norm": (width,),
            "qkv": (inner + 2 * self.kv_heads * self.head_size, width),
            "out": (width, inner),
            "ffn_norm": (width,),
            "gate_up": (2 * self.ffn_width, width),
            "down": (width, self.ffn_width),
        }
        shapes: dict[str, tuple[int, ...]] = {
            f"layers.{index}.{name}.weight": shape
            for index in range(self.layers)
            for name, shape in layer.items()
        }
        shapes["norm.weight"] = (width,)
        if self.head_width:
            shapes["head_hidden.weight"] = (self.head_width, width)
            shapes["head_hidden.bias"] = (self.head_width,)
        shapes["head.weight"] = (self.vocab_size, self.head_width or width)
        if self.head_bias:
            shapes["head.bias"] = (self.vocab_size,)
        return shapes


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


class Layer(nn.Module):
    """Attention, then a SwiGLU feed-forward block; each adds to the residual stream."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.qkv = nn.Linear(config.width, sum(self.head_counts) * config.head_size, bias=False)
        self.out = nn.Linear(config.heads * config.head_size, config.width, bias=False)
        self.ffn_norm = RMSNorm(config.width, config.norm_eps)
        self.gate_up = nn.Linear(config.width, 2 * config.ffn_width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.head_counts), -1))
        queries, keys, values = heads.split(self.head_counts, dim=2)
        mixed = attend(
            rotate(queries, rotation).transpose(1, 2),
            rotate(keys, rotation).transpose(1, 2),
            values.transpose(1, 2),
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.ffn_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    """The layers, the final norm and the head."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.head_hidden = nn.Linear(config.width, config.head_width) if config.head_width else None
        self.head = nn.Linear(
            config.head_width or config.width, config.vocab_size, bias=config.head_bias
        )

    def hidden(self, x: Tensor, rotation: Tensor, attend: Sequence[Attend] | None = None) -> Tensor:
        """Run the layers and the final norm.

        Args:
            x: Embeddings, [rows, tokens, width].
            rotation: [rows or 1, tokens, head_size / 2, 2].
            attend: One function for each layer. The default is causal and has no cache.

        Returns:
            [rows, tokens, width].
        """
        for index, layer in enumerate(self.layers):
            x = layer(x, rotation, causal_attention if attend is None else attend[index])
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Score the image codes: [..., width] -> float32 [..., vocab_size]."""
        if self.head_hidden is not None:
            hidden = F.gelu(self.head_hidden(hidden))
        return self.head(hidden).float()
