"""A causal language model and its `Description`, as a raster model."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint
from vargen.models.base import Conditioning, Prefix, Prompt
from vargen.models.causal_lm.description import CLASS, TEXT, Description, Template, token_ids
from vargen.models.conditioning.classes import ClassModel
from vargen.models.conditioning.text import TextTokenizer, checked_text
from vargen.models.families.backbones import HEAD, PLACES, WORDS, Backbone
from vargen.models.families.llama import ImageWords, replace_prefix
from vargen.models.layout import Layout
from vargen.models.reference import stored_network, word_logits
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.errors import VargenError, quoted
from vargen.utils.sampling import Sampling

# Tables that earlier releases of transformers saved, and now work out.
_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")


class CausalLM(ImageWords):
    """Its prompts are text, or whatever the description's function takes.

    Attributes:
        text_tokenizer: For the text in its templates, if they have any.
    """

    truncates_pixels = False
    scale = 1  # until it has a tokenizer

    def __init__(
        self,
        name: str,
        backbone: Backbone,
        stored: Checkpoint,
        description: Description,
        text: TextTokenizer | None,
    ) -> None:
        self.prefixes = backbone.prefixes
        super().__init__(name, backbone, our_weights(stored, backbone))
        self.description, self.text_tokenizer = description, text
        self.grid, self.code_ids = description.grid, description.codes
        self.core, self.defaults = backbone.core(len(self.code_ids)), description.sampling
        self.weights_key = (self.code_ids, backbone.settings.values)
        self.prompts_every_position = PLACES in self.checkpoint
        if description.unconditional is None:
            self.unused_settings = ("guidance_scale", "guidance_interval")
        if description.end_of_line is not None:
            self.end_of_line, *more = self._ids("end_of_line", (description.end_of_line,), "")
            if more:
                raise VargenError(
                    f"end_of_line is {quoted(description.end_of_line)}, which is not one token of "
                    f"the text tokenizer of {name}. Give its id."
                )
        for key in ("prompt", "unconditional"):  # a mistake in a template shows now
            if isinstance(template := getattr(description, key), tuple):
                self._ids(key, template, 0 if description.class_ids else "a")

    def layout(self, height: int | None = None, width: int | None = None) -> Layout:
        return replace(super().layout(height, width), end_of_line=self.end_of_line is not None)

    def choose_sampling(self, **changes: float | None) -> Sampling:
        if self.unused_settings and self.defaults.updated(**changes).guided:
            raise VargenError(
                f"{self.name} has no unconditional prompt to guide against. Give unconditional to "
                "from_transformers or in vargen.json, or omit guidance_scale."
            )
        return super().choose_sampling(**changes)

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        template = self.description.prompt
        if not (isinstance(prompt, int) and callable(template)):
            prompt = checked_text(prompt, self.name)
        against = self._unconditional(prompt)
        if negative and negative.strip():
            against = self._ids("prompt", template, negative)
        wanted = self._ids("prompt", template, prompt)
        return self.conditioning(wanted, against or wanted, layout)

    def prefix(self, ids: Any, layout: Layout) -> Prefix:
        """Learned positions follow on from each branch's own prompt."""
        prefix, length = super().prefix(ids, layout), len(ids)
        if not self.prompts_every_position:
            return prefix
        places = self.checkpoint.rows(PLACES, range(length + layout.length - 1)).float()
        vectors = F.pad(places[length:], (0, 0, 0, 1))
        return replace(prefix, embeddings=prefix.embeddings + places[:length], vectors=vectors)

    def _unconditional(self, prompt: str | int) -> list[int]:
        template = self.description.unconditional
        return [] if template is None else self._ids("unconditional", template, prompt)

    def _ids(self, name: str, template: Template, prompt: str | int) -> list[int]:
        """Fill in a template with a prompt, or with the number of a class."""
        if callable(template):
            return token_ids(f"What {name} returned", template(prompt), self.backbone.words)
        ids: list[int] = []
        for part in template:
            if isinstance(part, int):
                ids.append(part)
                continue
            for index, text in enumerate(part.split(CLASS)):
                ids += [self.description.class_ids[int(prompt)]] if index else []
                if text:
                    assert self.text_tokenizer
                    ids += self.text_tokenizer.encode(text.replace(TEXT, str(prompt)))
        return token_ids(f"the {name} of {self.name}", ids, self.backbone.words)

    def load_tokenizer(self) -> ImageTokenizer:
        raise VargenError(
            f"{self.name} has no image tokenizer, which pixels and some methods need. Give "
            'tokenizer to from_transformers or in vargen.json, or ask for output_type="tokens".'
        )

    def meanings(self) -> object:
        return [self.description.record(), super().meanings()]

    def transformers(self) -> Any:
        """A context in which transformers' own class runs on these weights."""
        backbone, weights = self.backbone, self.backbone.upright(self.checkpoint)
        return stored_network(backbone.architecture, backbone.settings, weights, self.stored_key)

    def reference_logits(self, prompt: str, codes: Tensor) -> Tensor:
        ids = self.prompt_words(prompt) + self.words(codes, torch.arange(len(codes)))[:-1]
        with self.transformers() as network:
            logits = word_logits(network, ids, torch.arange(len(ids)))
        return logits[-len(codes) :, list(self.code_ids)]


class ClassLM(CausalLM, ClassModel):
    """Each of its classes is a word."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.set_classes(len(self.description.class_ids))
        if self.description.class_names:
            self.name_classes(self.description.class_names)

    def class_prefix(self, index: int) -> Prefix:
        return self.prefix(self._ids("prompt", self.description.prompt, index), self.layout())

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        template, index = self.description.prompt, self._class_id(prompt)
        wanted, against = self._ids("prompt", template, index), self._unconditional(index)
        if negative:
            against = self._ids("prompt", template, self._class_id(negative))
        return self.conditioning(wanted, against or wanted, layout)


def our_weights(stored: Checkpoint, backbone: Backbone) -> Checkpoint:
    """Exactly the backbone's tensors and a head. A tied table is there under both of its keys."""
    renamed = stored.renamed(
        lambda key: None if _BUFFERS.search(key) else replace_prefix(key, backbone.prefixes)
    )
    weights = dict(backbone.upright(renamed).weights)
    if backbone.setting("tie_word_embeddings") and (table := weights.get(WORDS, weights.get(HEAD))):
        weights = {WORDS: table, HEAD: table} | weights
    checkpoint = Checkpoint(stored.source, weights, stored.files)
    checkpoint.require(backbone.shapes() | {HEAD: (backbone.words, backbone.width)})
    return checkpoint
