"""The EAGLE drafters that LANTERN published (arXiv 2410.03355), for LlamaGen and Lumina-mGPT.

One transformer layer with a cache of its own. Its entry j reads the model's state at slot j and the
token in the next slot, and estimates the state there.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.models.base import Model, Prefix, Stack
from vargen.models.families.backbones import WORDS
from vargen.models.families.keys import Keys, Names, paired
from vargen.models.families.llamagen import ClassLlamaGen, TextLlamaGen
from vargen.models.families.lumina import FIRST, Lumina
from vargen.models.transformer.config import CoreConfig
from vargen.utils.errors import VargenError

NAMES: Names = {
    "attention_norm": "input_layernorm",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": "mlp.down_proj",
}
_HEAD_NORMS = "layers.0.self_attn.{}_norm.{}"
# LlamaGen's `input_type`: the kind of model, and the side of its grid.
INPUT_TYPES = {"t2i": (TextLlamaGen, 16), "t2i2": (TextLlamaGen, 32), "c2i": (ClassLlamaGen, 24)}


class PromptEntries(NamedTuple):
    """What a drafter reads before the first image token.

    Attributes:
        states: The model's, [entries, width].
        tokens: The drafter's embedding of the token after each, [entries, width].
        rotations: Rows of the model's rotation table, int64 [entries].
    """

    states: Tensor
    tokens: Tensor
    rotations: Tensor


# Runs a prefix through the model by itself. Returns its states, [tokens, width].
RunPrefix = Callable[[Prefix], Tensor]


class Eagle(Stack):
    """A checkpoint, checked against the model that it is to draft for.

    Attributes:
        levels: Of its dynamic tree.
        lag: How far an image entry's rotation lies behind that of the token which it holds.
        min_prefix: Prompt slots that its cache needs, however short the prompt.
    """

    levels, lag, min_prefix = 5, 0, 0

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, words: int) -> None:
        self.name, self.checkpoint, self.core = name, checkpoint, core
        self.keys, width = Keys(core, "layers", NAMES), core.width
        shapes = self.keys.shapes() | {WORDS: (words, width), "fc.weight": (width, 2 * width)}
        if "fc.bias" in checkpoint:
            shapes["fc.bias"] = (width,)
        if core.qk_norm:
            norms = [_HEAD_NORMS.format(x, kind) for x in "qk" for kind in ("weight", "bias")]
            shapes |= dict.fromkeys(norms, (1, core.head_size))
        checkpoint.require(shapes)

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.keys.read(self.checkpoint)

    def fc(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias that map [embedding; state] to the layer's input."""
        return self.checkpoint["fc.weight"], self.checkpoint.get("fc.bias")

    @abstractmethod
    def codes(self) -> tuple[Tensor, Tensor | None]:
        """Its own embeddings of the image codes, and of the end of a line if there is one."""

    @abstractmethod
    def prompt_entries(self, prefix: Prefix, states: Tensor, run: RunPrefix) -> PromptEntries:
        """For one branch, given the model's `states` at the prefix, [tokens, width]."""


class LlamaGenEagle(Eagle):
    """It was trained with no padding mask, so it reads the slots that the model leaves out."""

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, model: Model) -> None:
        core = replace(core, attention_norm=False)
        super().__init__(name, checkpoint, core, model.core.vocab_size)
        self.null = model.null_prefix() if isinstance(model, TextLlamaGen) else None
        self.min_prefix = 0 if self.null is None else len(self.null.embeddings)
        self._null_states: Tensor | None = None

    def codes(self) -> tuple[Tensor, None]:
        return self.checkpoint[WORDS], None

    def prompt_entries(self, prefix: Prefix, states: Tensor, run: RunPrefix) -> PromptEntries:
        padding = max(self.min_prefix - len(states), 0)
        # A caption's padding is zero and stays zero. The null caption's is its own first rows.
        if self.null is not None and torch.allclose(
            prefix.embeddings, self.null.embeddings[padding:], rtol=1e-3, atol=1e-4
        ):
            if self._null_states is None:
                self._null_states = run(self.null)
            states = torch.cat((self._null_states[:padding], states))
        else:
            states = F.pad(states, (0, 0, padding, 0))
        count = len(states) - 1
        tokens = self.checkpoint.rows(WORDS, [0]).expand(count, -1)
        return PromptEntries(states[:-1], tokens, torch.zeros(count, dtype=torch.int64))


class LuminaEagle(Eagle):
    """It reads the prompt's own words, and an entry has the position of its state."""

    levels, lag = 6, 1

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, model: Lumina) -> None:
        super().__init__(name, checkpoint, replace(core, qk_norm="layer"), model.backbone.words)
        self.model = model

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        core = self.core
        for name, weight in super().core_weights():
            if name.endswith("qkv.weight"):
                turned = 2 * core.width
                weight = torch.cat((paired(weight[:turned], core.head_size), weight[turned:]))
            yield name, weight
        for kind in ("weight", "bias"):
            parts = [self.checkpoint[_HEAD_NORMS.format(x, kind)] for x in "qk"]
            each_head = torch.cat(parts).repeat_interleave(core.heads, dim=0)
            yield f"layers.0.qk_norm.{kind}", paired(each_head.flatten(), core.head_size)

    def codes(self) -> tuple[Tensor, Tensor]:
        codes, end_of_line = self.model.code_ids, self.model.end_of_line or 0
        return self.checkpoint.rows(WORDS, codes), self.checkpoint.rows(WORDS, [end_of_line])[0]

    def prompt_entries(self, prefix: Prefix, states: Tensor, run: RunPrefix) -> PromptEntries:
        assert prefix.ids is not None
        tokens = self.checkpoint.rows(WORDS, prefix.ids)[1:]
        return PromptEntries(states[:-1], tokens, prefix.rotations[:-1])


def open_eagle(name: str, config: Settings, checkpoint: Checkpoint, model: Model) -> Eagle:
    """Refuses a model of another family, size or grid. The files say no more about theirs."""
    if _HEAD_NORMS.format("q", "weight") in checkpoint:
        if checkpoint.shapes[_HEAD_NORMS.format("q", "weight")][:1] != (1,):
            raise VargenError(f"{name} is a drafter for Anole, which vargen does not run.")
        wanted, fits = "Lumina-mGPT", isinstance(model, Lumina) and model.version is FIRST
    else:
        if (input_type := str(config.get("input_type"))) not in INPUT_TYPES:
            raise config.invalid("input_type", " or ".join(INPUT_TYPES))
        kind, side = INPUT_TYPES[input_type]
        wanted = f"LlamaGen ({input_type}, {side} by {side} cells)"
        fits = isinstance(model, kind) and model.grid == (side, side)
    width, own = checkpoint.shape("fc.weight", 2, "an EAGLE drafter")[0], model.core
    heads = config.number("num_attention_heads", own.heads)
    if not fits or (width, heads) != (own.width, own.heads):
        raise VargenError(
            f"{name} is a drafter for {wanted} of width {width} with {heads} heads, and "
            f"{model.name} is another model. Train one for it with `vargen train-drafter`, or "
            "omit draft."
        )
    if config.get("hidden_act", "silu") != "silu":
        raise config.invalid("hidden_act", "silu")
    if bool(config.get("bias", True)) != ("fc.bias" in checkpoint):
        raise config.invalid("bias", "it to say whether the weights have fc.bias")
    ffn_width = checkpoint.shape("layers.0.mlp.up_proj.weight", 2, "an EAGLE drafter")[0]
    eps = config.number("rms_norm_eps", 1e-5 if isinstance(model, Lumina) else 1e-6)
    core = CoreConfig(width, 1, heads, heads, own.head_size, ffn_width, 0, eps)
    if not isinstance(model, Lumina):
        return LlamaGenEagle(name, checkpoint, core, model)
    if config.number("rope_theta", 1e4) != model.backbone.rope.base:
        raise config.invalid("rope_theta", f"the model's own, {model.backbone.rope.base}")
    return LuminaEagle(name, checkpoint, core, model)
