"""transformers' language models as cores: their settings, and their weights under our names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.lora import Adapter
from vargen.checkpoints.weight_files import Weight
from vargen.models.families.keys import Keys, paired
from vargen.models.family import Shape
from vargen.models.transformer.core import CoreConfig
from vargen.models.transformer.rope import ROPE_KEYS, Rope
from vargen.models.transformer.rotary import no_rotations
from vargen.utils.errors import VargenError

WORDS, HEAD, PLACES = "embed_tokens.weight", "lm_head.weight", "wpe.weight"
_SHARED = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
LLAMA_DEFAULTS = _SHARED | {
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "attention_bias": False,
    "mlp_bias": False,
}
_QWEN = _SHARED | {
    "intermediate_size": 22016,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "layer_types": None,
}
_ACTIVATIONS: dict[str, Any] = {"gelu": "gelu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


def language_config(shape: Shape) -> dict[str, int]:
    """A shape under the names of transformers' configurations."""
    return {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.ffn_width,
    }


class Backbone:
    """A Llama. Its keys are those of transformers' `LlamaModel`.

    Attributes:
        architecture: transformers' class for it with a head.
        prefixes: Those of that class's keys, and ours for each; see `replace_prefix`.
        parts: What its layers call each of the core's parts, or the matrices that make one.
        defaults: The settings that its class reads. A configuration omits those at their default.
        reads: Every setting that vargen follows.
        context, context_key: The most inputs in a sequence, and the setting that says so.
    """

    architecture = "LlamaForCausalLM"
    prefixes: Mapping[str, str] = {"model.": ""}
    parts: Mapping[str, tuple[str, ...]] = {
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "ffn_norm": ("post_attention_layernorm",),
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
    }
    defaults: Mapping[str, Any] = LLAMA_DEFAULTS
    head_norms = False
    rope_keys: tuple[str, ...] = ()

    def __init__(self, settings: Settings, defaults: Mapping[str, Any] | None = None) -> None:
        self.settings, self.defaults = settings, {**self.defaults, **(defaults or {})}
        number = self._number
        self.reads = {*self.defaults, *ROPE_KEYS, "num_key_value_heads", "head_dim"}
        self.width, self.layers = number("hidden_size"), number("num_hidden_layers")
        self.heads, self.ffn_width = number("num_attention_heads"), number("intermediate_size")
        self.kv_heads = number("num_key_value_heads", self.heads)
        self.head_size = number("head_dim", max(self.width // self.heads, 1))
        self.words, self.norm_eps = number("vocab_size"), number("rms_norm_eps")
        if self.heads % self.kv_heads:
            raise settings.invalid("num_key_value_heads", f"a divisor of {self.heads}")
        if self.setting("hidden_act") not in ("silu", "swish"):
            raise settings.invalid("hidden_act", "silu")
        self.context, self.context_key = number(key := "max_position_embeddings"), key
        base = self.defaults["rope_theta"]
        self.rope = Rope(settings, self.head_size, base, self.context, self.rope_keys)
        if self._slides() and number("sliding_window") < self.context:  # within it, all is seen
            self.context, self.context_key = number(key := "sliding_window"), key

    def setting(self, key: str) -> Any:
        """Its value, or None if this kind of model has no such setting."""
        return self.settings.get(key, self.defaults[key]) if key in self.defaults else None

    def _number(self, key: str, default: int = 0) -> Any:
        return self.settings.number(key, self.defaults.get(key, default))

    def _slides(self) -> bool:
        """Whether any layer attends through a sliding window. Here a null switches that off."""
        if "sliding_window" not in self.defaults or self.setting("use_sliding_window") is False:
            return False
        if self.settings.values.get("sliding_window", True) is None:
            return False
        if kinds := self.setting("layer_types"):
            return kinds != ["full_attention"] * self.layers
        return (self.setting("max_window_layers") or 0) < self.layers

    def biased(self) -> set[str]:
        """The parts that have a bias."""
        switches = {"attention_bias": ("qkv", "out"), "mlp_bias": ("gate_up", "down")}
        return {part for key, parts in switches.items() if self.setting(key) for part in parts}

    def core(self, codes: int, head_width: int = 0) -> CoreConfig:
        """The core with a head over `codes` image codes; a two-layer head has biases."""
        sizes = (self.width, self.layers, self.heads, self.kv_heads, self.head_size, self.ffn_width)
        core = CoreConfig(
            *sizes, codes, self.norm_eps, head_width, head_width > 0, bias=bool(self.biased())
        )
        return replace(core, qk_norm="rms", qk_eps=self.norm_eps) if self.head_norms else core

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The keys and shapes of all but the head."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        core, biased = self.core(1).shapes(), self.biased()
        shapes = {WORDS: (self.words, self.width), "norm.weight": core["norm.weight"]}
        for layer in (f"layers.{index}" for index in range(self.layers)):
            for part, names in self.parts.items():
                total, *rest = core[f"{layer}.{part}.weight"]
                sizes = (queries, keys, keys) if part == "qkv" else (total // len(names),) * 2
                for name, rows in zip(names, sizes, strict=False):
                    shapes[f"{layer}.{name}.weight"] = (rows, *rest)
                    if part in biased:
                        shapes[f"{layer}.{name}.bias"] = (rows,)
            for x in "qk" * self.head_norms:
                shapes[f"{layer}.self_attn.{x}_norm.weight"] = (self.head_size,)
        return shapes

    def weights(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        """The core's weights but the head, a layer at a time."""
        core, biased = self.core(1).shapes(), self.biased()

        def read(key: str) -> Tensor:
            turned = re.search(r"\.[qk]_(proj|norm)\.", key)
            weight = checkpoint[key]
            return paired(weight, self.head_size, self.rope.channels) if turned else weight

        def stacked(keys: list[str]) -> Tensor:
            return read(keys[0]) if len(keys) == 1 else torch.cat([*map(read, keys)])

        for layer in (f"layers.{index}" for index in range(self.layers)):
            for part, names in self.parts.items():
                yield f"{layer}.{part}.weight", stacked([f"{layer}.{x}.weight" for x in names])
                if part in biased:
                    yield f"{layer}.{part}.bias", stacked([f"{layer}.{x}.bias" for x in names])
                elif shape := core.get(f"{layer}.{part}.bias"):
                    yield f"{layer}.{part}.bias", torch.zeros(shape, dtype=torch.float32)
            if self.head_norms:
                q, k = (read(f"{layer}.self_attn.{x}_norm.weight") for x in "qk")
                norms = (q.repeat(self.heads), k.repeat(self.kv_heads))
                yield f"{layer}.qk_norm.weight", torch.cat(norms)
        yield "norm.weight", checkpoint["norm.weight"]

    def rotations(self, length: int) -> Tensor:
        """The table for positions 0 to `length - 1`."""
        return self.rope.table(torch.arange(length)[:, None])

    def stored_name(self, key: str) -> str:
        """What `architecture` calls one of `shapes`."""
        theirs, ours = next(pair for pair in self.prefixes.items() if key.startswith(pair[1]))
        return theirs + key.removeprefix(ours)

    def upright(self, checkpoint: Checkpoint) -> Checkpoint:
        """With every matrix as [outputs, inputs]; or, from that, as it is stored."""
        return checkpoint

    def upright_adapter(self, adapter: Adapter) -> Adapter:
        """Likewise, for the matrices that it holds whole."""
        return adapter


class Mistral(Backbone):
    architecture = "MistralForCausalLM"
    defaults = _SHARED | {
        "intermediate_size": 14336,
        "vocab_size": 32000,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }


class Qwen2(Backbone):
    architecture, defaults = "Qwen2ForCausalLM", _QWEN

    def biased(self) -> set[str]:
        return {"qkv"}


class Qwen3(Backbone):
    architecture, head_norms = "Qwen3ForCausalLM", True
    defaults = _QWEN | {"head_dim": 128, "attention_bias": False}


@dataclass(frozen=True)
class _Transposed:
    stored: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    def read(self, start: int, stop: int) -> Tensor:
        rows, columns = self.stored.shape
        return self.stored.read(0, rows * columns).view(rows, columns).T.flatten()[start:stop]


class GPT2(Backbone):
    """Its positions are learned, in `PLACES`, and its layers store matrices transposed."""

    architecture = "GPT2LMHeadModel"
    prefixes: Mapping[str, str] = {
        "transformer.wte.": "embed_tokens.",
        "wte.": "embed_tokens.",
        "transformer.": "",
    }
    parts: Mapping[str, tuple[str, ...]] = {
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "out": ("attn.c_proj",),
        "ffn_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
        "norm": ("ln_f",),
    }
    defaults: Mapping[str, Any] = {
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "vocab_size": 50257,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    _MATRIX: ClassVar = re.compile(r"\.c_(attn|proj|fc)(\.base_layer)?\.weight$")

    def __init__(self, settings: Settings) -> None:
        self.settings, number = settings, self._number
        self.reads = {*self.defaults, "n_inner", "n_ctx", "reorder_and_upcast_attn"}
        self.width, self.layers, self.heads = map(number, ("n_embd", "n_layer", "n_head"))
        if self.width % self.heads:
            raise settings.invalid("n_head", f"a divisor of {self.width}")
        self.kv_heads, self.head_size = self.heads, self.width // self.heads
        self.ffn_width, self.words = number("n_inner", 4 * self.width), number("vocab_size")
        self.context, self.context_key = number(key := "n_positions"), key
        self.norm_eps = number("layer_norm_epsilon")
        if str(self.setting("activation_function")) not in _ACTIVATIONS:
            raise settings.invalid("activation_function", "gelu or gelu_new")

    def core(self, codes: int, head_width: int = 0) -> CoreConfig:
        activation = _ACTIVATIONS[self.setting("activation_function")]
        llama = super().core(codes, head_width)
        return replace(llama, layer_norm=True, activation=activation, bias=True, rotary=False)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        tables = {WORDS: (self.words, self.width), PLACES: (self.context, self.width)}
        return Keys(self.core(1), "h", self.parts).shapes() | tables

    def weights(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        for name, weight in Keys(self.core(1), "h", self.parts).read(checkpoint):
            if ".qkv." in name:  # any other scale of the attention scores goes into the queries
                scale = 1.0 if self.setting("scale_attn_weights") else self.head_size**0.5
                if self.setting("scale_attn_by_inverse_layer_idx"):
                    scale /= int(name.split(".")[1]) + 1
                weight = weight.float()
                weight[: self.width] *= scale
            yield name, weight

    def rotations(self, length: int) -> Tensor:
        return no_rotations(length, self.head_size)

    def upright(self, checkpoint: Checkpoint) -> Checkpoint:
        weights = {
            key: _Transposed(weight) if self._MATRIX.search(key) else weight
            for key, weight in checkpoint.weights.items()
        }
        return Checkpoint(checkpoint.source, weights, checkpoint.files)

    def upright_adapter(self, adapter: Adapter) -> Adapter:
        tensors = {k: x.t() if self._MATRIX.search(k) else x for k, x in adapter.tensors.items()}
        return replace(adapter, tensors=tensors)


BACKBONES = {"llama": Backbone, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3, "gpt2": GPT2}


def backbone_of(config: Settings) -> Backbone:
    """The one that a causal LM's configuration names."""
    if (kind := str(config.get("model_type"))) not in BACKBONES:
        raise VargenError(
            f"{config.source} has the model_type {kind!r}, and from_transformers takes "
            f"{', '.join(BACKBONES)}. For a family in `vargen models`, use from_pretrained."
        )
    return BACKBONES[kind](config)
