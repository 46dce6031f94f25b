"""LlamaGen (Sun et al., arXiv 2406.06525), conditioned on a class or on T5's features."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.errors import VargenError, VargenWarning, quoted
from vargen.models import imagenet
from vargen.models.base import Conditioning, Embedder, Model, Prefix, Prompt
from vargen.models.checkpoints import Checkpoint, Shapes
from vargen.models.core import CoreConfig
from vargen.models.layout import Layout
from vargen.models.rotary import grid_rotations
from vargen.models.text import EXAMPLE_PROMPTS, checked_text
from vargen.sampling import Sampling
from vargen.tokenizers.base import ImageTokenizer

CLASS_TABLE = "cls_embedding.embedding_table.weight"
NULL_CAPTION = "cls_embedding.uncond_embedding"
_PROJECTIONS = ("cls_embedding.cap_proj.fc1.weight", "cls_embedding.cap_proj.fc2.weight")
_LAYER_KEYS = {
    "attention_norm": "attention_norm",
    "qkv": "attention.wqkv",
    "out": "attention.wo",
    "ffn_norm": "ffn_norm",
    "down": "feed_forward.w2",
}
_DEMO_CLASSES = (207, 360, 387, 974, 88, 979, 417, 279)
_LONGEST_CAPTION = 5000  # characters: far beyond the token limit, and cleaning is quadratic


@dataclass(frozen=True)
class Canvas:
    """What a checkpoint does not record: its side in cells, their pixels, and its tokenizer."""

    side: int
    scale: int
    load_tokenizer: Callable[[], ImageTokenizer]


class TextEncoder(Protocol):
    """See `T5Encoder`."""

    def tokenize(self, text: str, limit: int) -> tuple[list[int], bool]: ...

    def features(self, ids: list[int]) -> Tensor: ...


def _stored_keys(name: str) -> list[str]:
    """The checkpoint's tensors that are stacked to make one of the core's."""
    if not name.startswith("layers."):
        return ["output.weight" if name == "head.weight" else name]
    _, index, part, _ = name.split(".")
    parts = ["feed_forward.w1", "feed_forward.w3"] if part == "gate_up" else [_LAYER_KEYS[part]]
    return [f"layers.{index}.{stored}.weight" for stored in parts]


def stored_shapes(core: CoreConfig, condition: tuple[int, ...], text: bool) -> Shapes:
    """A checkpoint's shapes, given that of its class table or of its null caption."""
    shapes: dict[str, tuple[int, ...]] = {"tok_embeddings.weight": (core.vocab_size, core.width)}
    for name, (rows, *rest) in core.shapes().items():
        keys = _stored_keys(name)
        shapes |= dict.fromkeys(keys, (rows // len(keys), *rest))
    if not text:
        return shapes | {CLASS_TABLE: (condition[0], core.width)}
    return shapes | {
        NULL_CAPTION: condition,
        _PROJECTIONS[0]: (core.width, condition[1]),
        _PROJECTIONS[1]: (core.width, core.width),
    }


class LlamaGen(Model):
    """What both kinds share."""

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, canvas: Canvas) -> None:
        self.name, self.core = name, core
        self.grid, self.scale = (canvas.side, canvas.side), canvas.scale
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        self._load_tokenizer = canvas.load_tokenizer

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.core.shapes():
            parts = [self.checkpoint[key] for key in _stored_keys(name)]
            yield name, parts[0] if len(parts) == 1 else torch.cat(parts)

    def embedder(self, layout: Layout) -> Embedder:
        return Embedder(layout, self.checkpoint["tok_embeddings.weight"])

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        # Row 0 serves every condition slot. It is zero, not the identity: the model was trained
        # with no queries or keys there.
        cells = grid_rotations(layout.rows, layout.columns, self.core.head_size)
        return torch.cat((torch.zeros_like(cells[:1]), cells))

    def load_tokenizer(self) -> ImageTokenizer:
        return self._load_tokenizer()

    @staticmethod
    def _prefix(embeddings: Tensor) -> Prefix:
        return Prefix(embeddings.float(), torch.zeros(len(embeddings), dtype=torch.int64), 1)


class ClassLlamaGen(LlamaGen):
    """One slot holds the class. A negative prompt is a class that replaces the null one."""

    defaults = Sampling(guidance_scale=4.0, top_k=2000)

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, canvas: Canvas) -> None:
        super().__init__(name, checkpoint, core, canvas)
        self.classes = checkpoint.shapes[CLASS_TABLE][0] - 1  # the last row is the null class
        self._named = self.classes == imagenet.CLASSES
        shown = _DEMO_CLASSES if self._named else range(min(self.classes, 8))
        self.examples = [self.describe(index) for index in shown]

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        wanted = self._class_id(prompt)
        other = self.classes if negative is None or negative == "" else self._class_id(negative)

        def encode() -> tuple[Prefix, Prefix]:
            first, second = self.checkpoint.rows(CLASS_TABLE, [wanted, other]).split(1)
            return self._prefix(first), self._prefix(second)

        return Conditioning(1, encode)

    def describe(self, prompt: str | int) -> str:
        index = self._class_id(prompt)
        return imagenet.class_names()[index][0] if self._named else str(index)

    def _class_id(self, prompt: Prompt) -> int:
        wanted = f"a class id from 0 to {self.classes - 1}"
        if isinstance(prompt, Tensor):
            raise VargenError(f"{self.name} takes no prompt_embeds. Give {wanted}.")
        if isinstance(prompt, str) and re.fullmatch(r"\s*-?\d{1,20}\s*", prompt):
            prompt = int(prompt)
        if isinstance(prompt, str) and self._named:
            return imagenet.find_class(prompt)
        whole = isinstance(prompt, Integral) and not isinstance(prompt, bool)
        if not (whole and 0 <= int(prompt) < self.classes):
            raise VargenError(f"{self.name} has no class {quoted(prompt)}. Give {wanted}.")
        return int(prompt)


class TextLlamaGen(LlamaGen):
    """A slot for each token of the caption; the official padding is masked, so it is left out.

    A negative prompt is a caption that replaces the learned null one.
    """

    defaults = Sampling(guidance_scale=7.5, top_k=1000)
    examples = EXAMPLE_PROMPTS

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        core: CoreConfig,
        canvas: Canvas,
        text_encoder: TextEncoder,
    ) -> None:
        super().__init__(name, checkpoint, core, canvas)
        self.text_encoder = text_encoder
        self._slots, self._features = checkpoint.shapes[NULL_CAPTION]

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        caption = self._embeds(prompt) if isinstance(prompt, Tensor) else self._tokens(prompt)
        other = self._tokens(negative) if negative and negative.strip() else None

        def encode() -> tuple[Prefix, Prefix]:
            # The null caption shares its caption's mask, which leaves its last rows.
            against = self.checkpoint[NULL_CAPTION][-len(caption) :] if other is None else other
            return self._project(caption), self._project(against)

        return Conditioning(max(len(caption), len(other or ())), encode)

    def _tokens(self, prompt: Prompt) -> list[int]:
        from vargen.models.caption_cleaning import clean_caption

        text = checked_text(prompt, self.name)
        cleaned = clean_caption(text[:_LONGEST_CAPTION])
        if not cleaned:
            raise VargenError(
                f"Nothing is left of {quoted(text)} after LlamaGen's caption cleaning, which drops "
                "addresses, file names and Chinese characters. Describe the picture in English."
            )
        ids, cut = self.text_encoder.tokenize(cleaned, self._slots)
        if cut:
            message = f"{self.name} reads only the first {self._slots} tokens of {quoted(text)}."
            warnings.warn(message, VargenWarning, stacklevel=2)
        return ids

    def _embeds(self, features: Tensor) -> Tensor:
        fits = features.shape[1:] == (self._features,) and 0 < len(features) <= self._slots
        if not (fits and features.is_floating_point() and features.isfinite().all()):
            raise VargenError(
                f"{self.name} takes prompt_embeds of 1 to {self._slots} unmasked tokens by "
                f"{self._features} finite floats, but got {features.dtype} {list(features.shape)}. "
                "Pass the last hidden state of its T5 encoder."
            )
        return features.detach().cpu()

    @cached_property
    def _projections(self) -> list[Tensor]:
        return [self.checkpoint[key].float() for key in _PROJECTIONS]

    def _project(self, caption: Tensor | list[int]) -> Prefix:
        features = caption if isinstance(caption, Tensor) else self.text_encoder.features(caption)
        first, second = self._projections
        hidden = F.gelu(F.linear(features.float(), first), approximate="tanh")
        return self._prefix(F.linear(hidden, second))
