"""Emu3-Gen (BAAI, arXiv 2409.18869), in transformers' layout."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes, shapes_of
from vargen.checkpoints.config_file import Settings
from vargen.models.base import Conditioning, Prompt
from vargen.models.conditioning.text import TextTokenizer, Vocabulary, checked_text
from vargen.models.families.backbones import HEAD, Backbone, language_config
from vargen.models.families.llama import ImageWords, replace_prefix
from vargen.models.family import Entry, Shape
from vargen.models.layout import Layout
from vargen.models.origin import Origin
from vargen.models.random_models import RandomText, random_checkpoint, twin_name
from vargen.models.reference import stored_network, word_logits
from vargen.tokenizers.movq import MoVQ, empty_network
from vargen.utils.errors import VargenError
from vargen.utils.sampling import Sampling, check_number

EMU3_DEFAULTS = {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 184622,
    "max_position_embeddings": 9216,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
CODES = 32768
_FIRST_CODE = 151854  # in the published vocabulary
END_OF_LINE = "<|extra_200|>"
# What the authors' example guides against.
NEGATIVE_PROMPT = (
    "lowres, bad anatomy, bad hands, text, error, missing fingers, extra digit, fewer digits, "
    "cropped, worst quality, low quality, normal quality, jpeg artifacts, signature, watermark, "
    "username, blurry."
)
_SIDE = 90  # Emu3-Gen was tuned on pictures of this many cells squared, in varied proportions
_RATIOS = ((1, 1), (4, 3), (3, 4), (3, 2), (2, 3), (16, 9), (9, 16))
# As transformers saves them, and as it holds them in memory.
_PREFIXES = {
    "text_model.model.": "",
    "model.text_model.": "",
    "text_model.lm_head.": "lm_head.",
    "vqmodel.": "vq.",
    "model.vqmodel.": "vq.",
}


def generator_shapes(backbone: Backbone) -> Shapes:
    """Every tensor but the tokenizer's, under our keys."""
    return backbone.shapes() | {HEAD: (backbone.words, backbone.width)}


class Emu3(ImageWords):
    """The words that close the picture are never computed: no pixel depends on them."""

    prefixes = _PREFIXES
    defaults = Sampling(guidance_scale=3.0, top_k=2048)
    several_sizes = True

    def __init__(
        self, name: str, config: Settings, checkpoint: Checkpoint, text: Vocabulary
    ) -> None:
        language, self._vq = config.section("text_config"), config.section("vq_config")
        checkpoint = checkpoint.renamed(lambda key: replace_prefix(key, _PREFIXES))
        super().__init__(name, Backbone(language, EMU3_DEFAULTS), checkpoint)
        self.text = text
        checkpoint.require(generator_shapes(self.backbone), ignore=("vq.",))

        codes, words = self._vq.number("codebook_size", CODES), config.section("vocabulary_map")
        self.code_ids = _visual_ids(words, codes)
        self.end_of_line = self.special_id(END_OF_LINE, words.get(END_OF_LINE))
        self._start = self.special_id("<|extra_203|>", language.get("bos_token_id"))
        self._header = [self.special_id(word) for word in ("<|image start|>", "<|image token|>")]
        self.core = self.backbone.core(codes)

        levels = self._vq.get("channel_multiplier", [1, 2, 2, 4])
        if not (isinstance(levels, list) and levels):
            raise self._vq.invalid("channel_multiplier", "a list")
        self.scale = 2 ** (len(levels) - 1)
        # No file records the trained area. Another context or codebook means another training.
        context = self.backbone.context
        self._fixed_area = (codes, context) == (CODES, EMU3_DEFAULTS["max_position_embeddings"])
        side = _SIDE if context > _SIDE * (_SIDE + 1) else max(math.isqrt(context * 4 // 5), 1)
        self.grid = (side, side)

    def layout(self, height: int | None = None, width: int | None = None) -> Layout:
        """With one side given, the other keeps the default area."""
        area = math.prod(self.grid)
        rows, columns = (
            0 if pixels is None else check_number(name, pixels, 1, 2**20, whole=True) / self.scale
            for name, pixels in (("height", height), ("width", width))
        )
        rows = rows or (round(area / columns) if columns else self.grid[0])
        columns = columns or round(area / max(rows, 1))
        layout = Layout(int(rows), int(columns), end_of_line=True)
        whole = min(rows, columns) >= 1 and not (rows % 1 or columns % 1)
        strip = max(rows, columns) > 4 * min(rows, columns)
        trained = not self._fixed_area or (abs(rows * columns / area - 1) <= 0.05 and not strip)
        if not (whole and trained and layout.length < self.backbone.context):
            sizes = ", ".join(f"{self._pixels(w, h)}x{self._pixels(h, w)}" for w, h in _RATIOS)
            raise VargenError(
                f"{self.name} cannot draw width={width}, height={height}. Sides are multiples of "
                f"{self.scale}, and the area {'near' if self._fixed_area else 'up to about'} "
                f"{area * self.scale**2} pixels. Use, for example (width x height): {sizes}."
            )
        return layout

    def _pixels(self, side: int, other: int) -> int:
        return round(self.grid[0] * math.sqrt(side / other)) * self.scale

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        negative = NEGATIVE_PROMPT if negative is None else negative
        wanted = self._template(checked_text(prompt, self.name), layout)
        against = self._template(checked_text(negative, self.name, blank=True), layout)
        return self.conditioning(wanted, against, layout)

    def _template(self, prompt: str, layout: Layout) -> list[int]:
        size = self.text.encode(f"{layout.rows}*{layout.columns}")
        return [self._start, *self.text.encode(prompt), self._header[0], *size, self._header[1]]

    def reference_logits(self, prompt: str, codes: Tensor) -> Tensor:
        ids = self.prompt_words(prompt) + self.words(codes, torch.arange(len(codes)))[:-1]
        stored = (self.backbone.settings, self.checkpoint, self.stored_key)
        with stored_network("Emu3ForCausalLM", *stored) as network:
            return word_logits(network, ids, torch.arange(len(ids)))[-len(codes) :, self.code_ids]

    def load_tokenizer(self) -> MoVQ:
        return MoVQ(self.checkpoint.under("vq.").fill(empty_network(self._vq.values)))


def _visual_ids(words: Settings, codes: int) -> list[int]:
    """The word id of each image code."""
    ids = {
        int(found[1]): index
        for word, index in words.values.items()
        if (found := re.fullmatch(r"<\|visual token (\d+)\|>", word)) and isinstance(index, int)
    }
    if sorted(ids) != list(range(codes)):
        raise VargenError(
            f"The vocabulary_map of {words.source} lists {len(ids)} visual tokens, not codes 0 to "
            f"{codes - 1}. Use the config.json that came with these weights."
        )
    return [ids[code] for code in range(codes)]


def open_folder(origin: Origin, config: Settings) -> Emu3:
    """Read what is small first, and only then fetch the weights."""
    text = TextTokenizer(origin.folder.file("tokenizer.json"))
    core = Backbone(config.section("text_config"), EMU3_DEFAULTS).core(1)
    return Emu3(origin.name, config, origin.weights(core), text)


class _RandomEmu3(Emu3):
    def load_tokenizer(self) -> MoVQ:
        network = empty_network({})  # only transformers knows its shapes, so they come late
        return MoVQ(random_checkpoint(shapes_of(network)).fill(network))


def twin(entry: Entry, shape: Shape) -> Emu3:
    """A published shape with random weights."""
    name, language = twin_name(entry), language_config(shape)
    words = {f"<|visual token {code:06}|>": _FIRST_CODE + code for code in range(CODES)}
    shapes = generator_shapes(Backbone(Settings(language, name), EMU3_DEFAULTS))
    config = Settings({"text_config": language, "vocabulary_map": words}, name)
    return _RandomEmu3(name, config, random_checkpoint(shapes, torch.bfloat16), RandomText())
