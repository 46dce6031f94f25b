"""What the families share in which a language model reads the prompt itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint
from vargen.checkpoints.lora import Adapter
from vargen.models.adapters import Adaptable
from vargen.models.base import Conditioning, Embedder, Prefix
from vargen.models.conditioning.text import EXAMPLE_PROMPTS, Vocabulary
from vargen.models.families.backbones import HEAD, WORDS, Backbone
from vargen.models.layout import Layout
from vargen.utils.errors import VargenError


def replace_prefix(key: str, prefixes: Mapping[str, str | None]) -> str | None:
    """Replace the first of these prefixes that `key` has; None drops the key."""
    for old, new in prefixes.items():
        if key.startswith(old):
            return None if new is None else new + key[len(old) :]
    return key


class LlamaFamily(Adaptable):
    """The word table stays on disk: a prompt reads only its own rows.

    Attributes:
        prefixes: Those of its layouts' keys, and ours for each; see `replace_prefix`.
    """

    prefixes: Mapping[str, str | None]
    text: Vocabulary
    examples: Sequence[str] = EXAMPLE_PROMPTS
    truncates_pixels = True

    def __init__(self, name: str, backbone: Backbone, checkpoint: Checkpoint) -> None:
        self.name, self.backbone, self.checkpoint = name, backbone, checkpoint
        self.weight_files = checkpoint.files

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        """All but the head, which each family adds."""
        return self.backbone.weights(self.checkpoint)

    def stored_key(self, name: str) -> str | None:
        # An adapter may have been trained on the language model alone.
        key = replace_prefix(name, self.prefixes)
        return key and key.removeprefix("model.")

    def with_adapter(self, adapter: Adapter | None) -> Adaptable:
        """An image tokenizer among the weights is read again if the adapter changes it."""
        other = super().with_adapter(adapter and self.backbone.upright_adapter(adapter))
        before, after = (model.checkpoint.under("vq.").weights for model in (self, other))
        if before != after and not (self.opened_with or {}).get("tokenizer"):
            vars(other).pop("tokenizer", None)
        return other

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        return self.backbone.rotations(prefix_length + layout.length)

    def special_id(self, token: str, configured: Any = None) -> int:
        """A token's id, by its text first: ids differ between sizes, and configs omit them."""
        found = self.text.find(token)
        found = configured if found is None else found
        if not isinstance(found, int):
            raise VargenError(
                f"The text tokenizer of {self.name} has no {token}. Use the tokenizer.json that "
                "came with these weights."
            )
        return found

    def prefix(self, ids: Sequence[int], layout: Layout) -> Prefix:
        """A row of token ids. It counts its own positions from 0."""
        embeddings = self.checkpoint.rows(WORDS, ids).float()
        return Prefix(embeddings, torch.arange(len(ids)), len(ids), ids=ids)

    def conditioning(self, wanted: list[int], against: list[int], layout: Layout) -> Conditioning:
        """The two branches' token ids, if they fit. An image's last token is never an input."""
        length, room = max(len(wanted), len(against)), self.backbone.context - layout.length + 1
        if length > room:
            raise VargenError(
                f"The prompt or negative prompt takes {length} tokens, and {self.name} has room "
                f"for {max(room, 0)} beside the picture, by its {self.backbone.context_key}. "
                "Shorten it."
            )
        return Conditioning(
            length, lambda: (self.prefix(wanted, layout), self.prefix(against, layout))
        )


class ImageWords(LlamaFamily):
    """Image codes are words of the language model.

    Attributes:
        code_ids: The word of each code.
        end_of_line: The word that closes each row, if there is one.
    """

    code_ids: Sequence[int]
    end_of_line: int | None = None

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().core_weights()
        yield "head.weight", self.checkpoint.rows(HEAD, self.code_ids)

    def embedder(self, layout: Layout) -> Embedder:
        word, rows = self.end_of_line, self.checkpoint.rows
        end_of_line = None if word is None else rows(WORDS, [word])[0].float()
        return Embedder(layout, rows(WORDS, self.code_ids), None, end_of_line)

    def words(self, codes: Tensor, positions: Tensor) -> list[int]:
        """The words that stand at these positions of an image of the default size."""
        pairs = zip(codes.tolist(), self.layout().is_forced(positions).tolist(), strict=True)
        return [self.end_of_line or 0 if forced else self.code_ids[code] for code, forced in pairs]

    def prompt_words(self, prompt: str) -> list[int]:
        """What the conditional branch reads before such an image."""
        return list(self.condition(prompt, None, self.layout()).encode()[0].ids or ())
