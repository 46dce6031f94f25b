"""Janus-Pro (DeepSeek, arXiv 2501.17811), in its original layout or in transformers'."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.checkpoints.config_file import Settings
from vargen.models.base import Conditioning, Embedder, Prompt
from vargen.models.conditioning.text import TextTokenizer, Vocabulary, checked_text
from vargen.models.families.backbones import Backbone, language_config
from vargen.models.families.llama import LlamaFamily, replace_prefix
from vargen.models.family import Entry, Shape
from vargen.models.layout import Layout
from vargen.models.origin import Origin
from vargen.models.random_models import RandomText, random_checkpoint, twin_name
from vargen.models.reference import stored_network
from vargen.tokenizers.vqgan import VQGAN, VQShape
from vargen.utils.arithmetic import wide
from vargen.utils.errors import VargenError
from vargen.utils.sampling import Sampling

# Both layouts' prefixes and ours. What is dropped serves only image understanding.
_PREFIXES = {
    "language_model.model.": "",
    "model.language_model.": "",
    "gen_embed.": "codes.",
    "model.generation_embeddings.": "codes.",
    "gen_aligner.layers.0.": "aligner.0.",
    "model.generation_aligner.fc1.": "aligner.0.",
    "gen_aligner.layers.2.": "aligner.1.",
    "model.generation_aligner.hidden_layers.0.": "aligner.1.",
    "gen_head.output_mlp_projector.": "head_hidden.",
    "model.generation_head.proj_out.": "head_hidden.",
    "gen_head.vision_head.": "head.",
    "model.generation_head.vision_head.": "head.",
    "gen_vision_model.": "vq.",
    "model.vqmodel.": "vq.",
    **dict.fromkeys(("vision_model.", "aligner.", "language_model.lm_head.")),
    **dict.fromkeys(("model.vision_model.", "model.aligner.", "lm_head.")),
}
_VQ_NAMES = (
    (r"\.(?:up|down)\.(\d+)\.", r".conv_blocks.\1."),
    (r"\.block\.", ".res."),
    (r"\.mid\.block_1\.", ".mid.0."),
    (r"\.mid\.attn_1\.", ".mid.1."),
    (r"\.mid\.block_2\.", ".mid.2."),
)
_KIND = "a Janus-Pro checkpoint"
_ROLES_FILE = "special_tokens_map.json"


def _our_key(key: str) -> str | None:
    renamed = replace_prefix(key, _PREFIXES)
    if renamed and renamed.startswith("vq."):
        for pattern, replacement in _VQ_NAMES:
            renamed = re.sub(pattern, replacement, renamed)
    return renamed


def generator_shapes(backbone: Backbone, codes: int, code_size: int, head_width: int) -> Shapes:
    """Every tensor but the tokenizer's, under our keys."""
    head = backbone.core(codes, head_width).shapes()
    return {
        **backbone.shapes(),
        **{key: shape for key, shape in head.items() if key.startswith("head")},
        "codes.weight": (codes, code_size),
        "aligner.0.weight": (backbone.width, code_size),
        "aligner.0.bias": (backbone.width,),
        "aligner.1.weight": (backbone.width, backbone.width),
        "aligner.1.bias": (backbone.width,),
    }


def open_folder(origin: Origin, config: Settings) -> Janus:
    """Bring either layout into one form."""
    converted, text = config.get("model_type") == "janus", _text_tokenizer(origin)
    language = config.section("text_config" if converted else "language_config")
    checkpoint = origin.weights(Backbone(language).core(1)).renamed(_our_key)
    vision = config.section("vision_config")
    if converted:
        side = math.isqrt(cells := vision.number("num_image_tokens", 576))
        if side * side != cells:
            raise vision.invalid("num_image_tokens", "a square number")
        if config.section("vq_config").get("hidden_act", "gelu") != "gelu":
            raise config.section("vq_config").invalid("hidden_act", "gelu")
    else:
        pixels = vision.section("params").number("image_size", 384)
        side = max(pixels // VQShape.infer(checkpoint.under("vq.")).scale, 1)
    return Janus(origin.name, language, checkpoint, text, side)


def _text_tokenizer(origin: Origin) -> TextTokenizer:
    """The roles are single tokens, which some repositories list in a second file only."""
    text = TextTokenizer(origin.folder.file("tokenizer.json"))
    if text.find("<|User|>") is None and (listed := origin.folder.optional(_ROLES_FILE)):
        text.add_listed(listed)
    if text.find("<|User|>") is None:
        raise VargenError(
            f"The text tokenizer of {origin.name} has no token <|User|>, which starts Janus-Pro's "
            f"prompt. Copy {_ROLES_FILE} from the base model's repository. The older Janus-1.3B "
            "has another prompt, and vargen does not run it."
        )
    return text


class Janus(LlamaFamily):
    """Image codes have their own embedding and head, and no structure tokens."""

    prefixes = _PREFIXES
    defaults = Sampling(guidance_scale=5.0)

    def __init__(
        self, name: str, language: Settings, checkpoint: Checkpoint, text: Vocabulary, side: int
    ) -> None:
        super().__init__(name, Backbone(language), checkpoint)
        self.text = text
        codes, code_size = checkpoint.shape("codes.weight", 2, _KIND)
        head_width, _ = checkpoint.shape("head_hidden.weight", 2, _KIND)
        shapes = generator_shapes(self.backbone, codes, code_size, head_width)
        checkpoint.require(shapes, ignore=("vq.",))
        self.core = self.backbone.core(codes, head_width)
        self.grid, self.scale = (side, side), VQShape.infer(checkpoint.under("vq.")).scale
        self._start = self.special_id("<｜begin▁of▁sentence｜>", language.get("bos_token_id"))
        self._pad = self.special_id("<｜▁pad▁｜>", language.get("pad_token_id"))
        self._image_start = self.special_id("<begin_of_image>")

    def stored_key(self, name: str) -> str | None:
        return (key := _our_key(name)) and key.removeprefix("model.")

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().core_weights()
        for key in ("head_hidden.weight", "head_hidden.bias", "head.weight", "head.bias"):
            yield key, self.checkpoint[key]

    def embedder(self, layout: Layout) -> Embedder:
        # Aligned once: a look-up is cheaper in a step, and cannot round differently by batch.
        first, second = (
            [wide(self.checkpoint[f"aligner.{index}.{part}"]) for part in ("weight", "bias")]
            for index in range(2)
        )
        codes = wide(self.checkpoint["codes.weight"])
        table = torch.empty(len(codes), self.core.width, dtype=torch.float32)
        for block, rows in zip(codes.split(1024), table.split(1024), strict=True):
            rows.copy_(F.linear(F.gelu(F.linear(block, *first)), *second))
        return Embedder(layout, table)

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        wanted = self._template(checked_text(prompt, self.name))
        if negative and negative.strip():
            against = self._template(checked_text(negative, self.name))
        else:  # these pads are attended to, as in training
            against = [self._start, *[self._pad] * (len(wanted) - 2), self._image_start]
        return self.conditioning(wanted, against, layout)

    def _template(self, prompt: str) -> list[int]:
        turn = self.text.encode(f"<|User|>: {prompt.strip()}\n\n<|Assistant|>:")
        return [self._start, *turn, self._image_start]

    def reference_logits(self, prompt: str, codes: Tensor) -> Tensor:
        """Only the language model is transformers', whose Janus cannot open the original layout."""
        weights = self.checkpoint

        def two_layers(x: Tensor, *names: str) -> Tensor:
            first, second = (
                [weights[f"{n}.{k}"].float() for k in ("weight", "bias")] for n in names
            )
            return F.linear(F.gelu(F.linear(x, *first)), *second)

        prefix = self.condition(prompt, None, self.layout()).encode()[0].embeddings
        image = two_layers(weights["codes.weight"][codes[:-1]].float(), "aligner.0", "aligner.1")
        with stored_network("LlamaModel", self.backbone.settings, weights, str) as network:
            outputs = network(inputs_embeds=torch.cat((prefix, image))[None], use_cache=False)
        return two_layers(outputs.last_hidden_state[0, -len(codes) :], "head_hidden", "head")

    def load_tokenizer(self) -> VQGAN:
        return VQGAN(self.checkpoint.under("vq."))


def twin(entry: Entry, shape: Shape) -> Janus:
    """A published shape with random weights."""
    settings = Settings(language_config(shape) | {"vocab_size": 102400}, name := twin_name(entry))
    backbone, vq = Backbone(settings), VQShape()
    shapes = {f"vq.{key}": size for key, size in vq.shapes().items()}
    shapes |= generator_shapes(backbone, vq.codes, vq.code_size, shape.width)
    checkpoint = random_checkpoint(shapes, torch.bfloat16)
    return Janus(name, settings, checkpoint, RandomText(), entry.size // vq.scale)
