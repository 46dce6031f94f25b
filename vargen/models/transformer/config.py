"""Which layers a transformer has, and the shapes of their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CoreConfig:
    """The shape of a transformer. The defaults describe a Llama.

    Attributes:
        vocab_size: Image codes that the head scores. Text tokens never get logits. With 0 there
            is neither a final norm nor a head, and the output is the residual stream.
        head_width: Width of a biased GELU layer before the head, or 0 for none.
        layer_norm: LayerNorm with a bias, in place of RMSNorm.
        bias: Whether the layers' matrices have biases.
        qk_norm: On each head's query and key: a LayerNorm, an RMSNorm, or weighted unit length.
        input_norm: Whether the embeddings are normalised first.
        post_norm: Whether a block normalises its output in place of its input.
        sandwich_norm: Whether it normalises both, with two norms. Neither goes with modulation.
        modulation: adaLN. From SiLU(condition), each block gets a scale, a shift and a gate, in
            that order, and the head a scale and a shift. With `shared`, all layers use one matrix
            and differ by their biases.
        attention_norm: False only in an EAGLE drafter, which the Triton kernels do not run.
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
    layer_norm: bool = False
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"
    bias: bool = False
    rotary: bool = True
    qk_norm: Literal["layer", "rms", "unit"] | None = None
    qk_eps: float = 1e-5
    input_norm: bool = False
    post_norm: bool = False
    modulation: Literal["own", "shared"] | None = None
    attention_norm: bool = True
    sandwich_norm: bool = False

    @property
    def outputs(self) -> int:
        """Numbers that a pass returns for each input."""
        return self.vocab_size or self.width

    @property
    def head_norm_eps(self) -> float:
        """`qk_eps` as the kernels take it: with no bias, 0 is unit length and more an RMSNorm."""
        return 0.0 if self.qk_norm == "unit" else self.qk_eps

    @property
    def up_name(self) -> str:
        """What the feed-forward block's first matrix is called."""
        return "gate_up" if self.activation == "swiglu" else "up"

    @property
    def parameters(self) -> int:
        """How many weights it has."""
        return sum(map(math.prod, self.shapes().values()))

    def norms_around(self, block: str) -> tuple[str | None, str | None]:
        """What the norms before and after `attention` or `ffn` are called in a layer."""
        if self.post_norm:
            return None, f"{block}_norm"
        return f"{block}_norm", f"{block}_post_norm" if self.sandwich_norm else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each of the core's weights."""
        width, inner = self.width, self.heads * self.head_size
        keys, gated = self.kv_heads * self.head_size, self.activation == "swiglu"
        shapes: dict[str, tuple[int, ...]] = {}

        def add(name: str, bias: bool, *shape: int) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        for layer in (f"layers.{index}" for index in range(self.layers)):
            if self.attention_norm:
                add(f"{layer}.attention_norm", self.layer_norm, width)
            add(f"{layer}.qkv", self.bias, inner + 2 * keys, width)
            if self.qk_norm:
                add(f"{layer}.qk_norm", self.qk_norm == "layer", inner + keys)
            add(f"{layer}.out", self.bias, width, inner)
            add(f"{layer}.ffn_norm", self.layer_norm, width)
            add(f"{layer}.{self.up_name}", self.bias, (1 + gated) * self.ffn_width, width)
            add(f"{layer}.down", self.bias, width, self.ffn_width)
            for block in ("attention", "ffn") * self.sandwich_norm:
                add(f"{layer}.{block}_post_norm", self.layer_norm, width)
            if self.modulation == "own":
                add(f"{layer}.modulation", True, 6 * width, width)
            elif self.modulation:
                shapes[f"{layer}.modulation.bias"] = (6 * width,)
        if self.modulation == "shared":
            add("modulation", False, 6 * width, width)
        if self.input_norm:
            add("input_norm", self.layer_norm, width)
        if self.vocab_size:
            add("norm", self.layer_norm, width)
            if self.modulation:
                add("head_modulation", True, 2 * width, width)
            if self.head_width:
                add("head_hidden", True, self.head_width, width)
            add("head", self.head_bias, self.vocab_size, self.head_width or width)
        return shapes
