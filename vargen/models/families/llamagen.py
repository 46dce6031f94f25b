"""LlamaGen (Sun et al., arXiv 2406.06525), conditioned on a class or on T5's features."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.models.adapters import Adaptable
from vargen.models.base import Conditioning, Embedder, Prefix, Prompt
from vargen.models.conditioning.classes import ClassModel
from vargen.models.conditioning.t5 import T5Encoder
from vargen.models.conditioning.text import EXAMPLE_PROMPTS, checked_text
from vargen.models.families.keys import Keys, Names
from vargen.models.layout import Layout
from vargen.models.transformer.core import CoreConfig
from vargen.models.transformer.rotary import grid_rotations
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.arithmetic import wide
from vargen.utils.errors import VargenError, quoted, warn
from vargen.utils.lazy import lazy
from vargen.utils.sampling import Sampling

CLASS_TABLE = "cls_embedding.embedding_table.weight"
NULL_CAPTION = "cls_embedding.uncond_embedding"
_PROJECTIONS = ("cls_embedding.cap_proj.fc1.weight", "cls_embedding.cap_proj.fc2.weight")
LAYER_NAMES: Names = {
    "attention_norm": "attention_norm",
    "qkv": "attention.wqkv",
    "out": "attention.wo",
    "ffn_norm": "ffn_norm",
    "gate_up": ("feed_forward.w1", "feed_forward.w3"),
    "down": "feed_forward.w2",
}
_NAMES: Names = {**LAYER_NAMES, "norm": "norm", "head": "output"}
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


def rotation_table(layout: Layout, head_size: int) -> Tensor:
    """Row 0 serves every condition slot, and row p + 1 position p.

    Row 0 is zero, not the identity: the model was trained with no queries or keys there.
    """
    cells = grid_rotations(layout.rows, layout.columns, head_size)
    return torch.cat((torch.zeros_like(cells[:1]), cells))


def condition_prefix(embeddings: Tensor) -> Prefix:
    """Condition slots, [tokens, width], placed in that table."""
    return Prefix(embeddings.float(), torch.zeros(len(embeddings), dtype=torch.int64), 1)


def stored_shapes(core: CoreConfig, condition: tuple[int, ...], text: bool) -> Shapes:
    """A checkpoint's shapes, given that of its class table or of its null caption."""
    shapes = Keys(core, "layers", _NAMES).shapes()
    shapes["tok_embeddings.weight"] = (core.vocab_size, core.width)
    if not text:
        return shapes | {CLASS_TABLE: (condition[0], core.width)}
    return shapes | {
        NULL_CAPTION: condition,
        _PROJECTIONS[0]: (core.width, condition[1]),
        _PROJECTIONS[1]: (core.width, core.width),
    }


class LlamaGen(Adaptable):
    """What both kinds share."""

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, canvas: Canvas) -> None:
        self.name, self.core = name, core
        self.grid, self.scale = (canvas.side, canvas.side), canvas.scale
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        self._load_tokenizer = canvas.load_tokenizer

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return Keys(self.core, "layers", _NAMES).read(self.checkpoint)

    def embedder(self, layout: Layout) -> Embedder:
        return Embedder(layout, self.checkpoint["tok_embeddings.weight"])

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        return rotation_table(layout, self.core.head_size)

    def load_tokenizer(self) -> ImageTokenizer:
        return self._load_tokenizer()


class ClassLlamaGen(LlamaGen, ClassModel):
    """One slot holds the class."""

    defaults = Sampling(guidance_scale=4.0, top_k=2000)

    def __init__(self, name: str, checkpoint: Checkpoint, core: CoreConfig, canvas: Canvas) -> None:
        super().__init__(name, checkpoint, core, canvas)
        self.set_classes(checkpoint.shapes[CLASS_TABLE][0] - 1)

    def class_prefix(self, index: int) -> Prefix:
        return condition_prefix(self.checkpoint.rows(CLASS_TABLE, [index]))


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

    def place_encoder(self, device: torch.device, room: float) -> None:
        if isinstance(self.text_encoder, T5Encoder):
            self.text_encoder.place(device, room)

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        caption = self._embeds(prompt) if isinstance(prompt, Tensor) else self._tokens(prompt)
        other = self._tokens(negative) if negative and negative.strip() else None

        def encode() -> tuple[Prefix, Prefix]:
            # The null caption shares its caption's mask, which leaves its last rows.
            against = self.checkpoint[NULL_CAPTION][-len(caption) :] if other is None else other
            return self._project(caption), self._project(against)

        return Conditioning(max(len(caption), len(other or ())), encode)

    def null_prefix(self) -> Prefix:
        """The whole null caption, with the rows that a shorter caption's mask hides."""
        return self._project(self.checkpoint[NULL_CAPTION])

    def _tokens(self, prompt: Prompt) -> list[int]:
        from vargen.models.conditioning.caption_cleaning import clean_caption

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
            warn(message)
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

    @lazy
    def _projections(self) -> list[Tensor]:
        return [self.checkpoint[key].float() for key in _PROJECTIONS]

    def _project(self, caption: Tensor | list[int]) -> Prefix:
        features = caption if isinstance(caption, Tensor) else self.text_encoder.features(caption)
        first, second = map(wide, self._projections)
        hidden = F.gelu(F.linear(wide(features.float()), first), approximate="tanh")
        return condition_prefix(F.linear(hidden, second))
