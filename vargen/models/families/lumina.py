"""Lumina-mGPT (Liu et al., arXiv 2408.02657) and its version 2.0 (arXiv 2507.17801)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import Folder
from vargen.data.images import ImageSource
from vargen.models.base import Conditioning, ImagePrompt, Prompt
from vargen.models.catalog import CATALOG, TOKENIZERS
from vargen.models.conditioning.text import TextTokenizer, Vocabulary, checked_text
from vargen.models.families import lumina_panels
from vargen.models.families.backbones import HEAD, Backbone, language_config
from vargen.models.families.keys import paired
from vargen.models.families.llama import ImageWords, replace_prefix
from vargen.models.family import Entry, Shape, TokenizerFile
from vargen.models.layout import Layout
from vargen.models.origin import Origin, without_counters
from vargen.models.random_models import RandomText, random_checkpoint, random_origin
from vargen.models.recognition import chameleon
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers import taming
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.taming import MOVQGAN_DESIGN, VQGAN_DESIGN
from vargen.utils.errors import VargenError, warn
from vargen.utils.files import read_json
from vargen.utils.sampling import Sampling, check_number

CHAMELEON_DEFAULTS = {
    "vocab_size": 65536,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
IMAGE_START = "<racm3:break>"
END_OF_LINE = "<reserved08799>"
PATCH = 32  # pixels in a unit of the size that heads a picture
_OPENING = "Generate an image of {}x{} according to the following prompt:"
_END_OF_TURN = "<reserved08706>"
_FIRST_SIZE_WORD = 8800
_PROMPT_ROOM = 512
_PREFIXES = {"model.vqmodel.": None, "model.": ""}  # that tokenizer has no decoder
_SIZE_IN_NAME = re.compile(r"(?<![^\W_])(?:512|768|1024)(?![^\W_])")
_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


@dataclass(frozen=True)
class Version:
    """What the two versions do differently. `first_code` is the word id of image code 0."""

    first_code: int
    scale: int
    tokenizer: TokenizerFile
    design: str
    top_k: int


FIRST = Version(4, 16, TOKENIZERS["lumina"], VQGAN_DESIGN, 2000)
SECOND = Version(155000, 8, TOKENIZERS["lumina-2"], MOVQGAN_DESIGN, 4096)


def version_of(config: Settings) -> Version:
    """Both call themselves Chameleon. Only the second has a vocabulary that reaches its codes."""
    return SECOND if config.number("vocab_size", 65536) > SECOND.first_code else FIRST


def stored_shapes(backbone: Backbone, shards: int) -> Shapes:
    """Every tensor, under our keys. The heads of each of `shards` share their norms."""
    shapes = backbone.shapes() | {HEAD: (backbone.words, backbone.width)}
    for index in range(backbone.layers):
        for key in ("q_norm.weight", "q_norm.bias", "k_norm.weight", "k_norm.bias"):
            shapes[f"layers.{index}.self_attn.{key}"] = (shards, backbone.head_size)
    return shapes


def open_lumina(origin: Origin, config: Settings) -> Lumina:
    """Settle the size and the text tokenizer, and only then download the weights."""
    folder, second = origin.folder, version_of(config) is SECOND
    core, place = Backbone(config, CHAMELEON_DEFAULTS).core(1), Path(folder.place)
    # Only the weights tell Anole from Lumina-mGPT, and no size would help that.
    opened = _open_weights(origin, config, core) if isinstance(folder.place, Path) else None
    named = _SIZE_IN_NAME.findall(without_counters(place.name))
    if not named and isinstance(folder.place, Path):  # a link, or `..`
        place = place.resolve()
        named = _SIZE_IN_NAME.findall(without_counters(place.name))
    if origin.size is None and len(named) != 1 and not second:
        raise VargenError(
            f"The name {place.name} does not tell the size that it was trained at. Give size in "
            "pixels (--size), such as 512, 768 or 1024."
            + " If it is Chameleon or Anole, vargen does not run it."
            * (opened is None)
        )
    side = origin.side(PATCH) or (int(named[0]) if len(named) == 1 else 768) // PATCH
    if second:
        text, start = TextTokenizer(folder.file("tokenizer.json")), _start_word(folder)
    else:  # the authors use one repository's tokenizer for all sizes
        repo, file = str(CATALOG["lumina-mgpt-7b-768"].repo), "tokenizer.json"
        path = origin.beside(file, "text_tokenizer.json") or origin.beside_on_the_hub(repo, file)
        text, start = TextTokenizer(path or folder.published(repo, file)), "<s>"
    origin, checkpoint = opened or _open_weights(origin, config, core)
    return Lumina(origin, config, checkpoint, text, start, side * PATCH)


def _open_weights(origin: Origin, config: Settings, core: CoreConfig) -> tuple[Origin, Checkpoint]:
    origin, checkpoint = origin.unpack(origin.fetch(core))
    norms = checkpoint.shapes.get("model.layers.0.self_attn.q_norm.weight")
    shared = (config.number("model_parallel_size", 1), core.head_size)
    if version_of(config) is FIRST and norms not in (None, shared):  # each head has its own
        raise chameleon(origin.name)
    return origin, checkpoint


def _start_word(folder: Folder) -> str:
    """A tokenizer with no start token, as Qwen's is, starts with its end token."""
    path = folder.file("tokenizer_config.json")
    settings = Settings(read_json(path), str(path))
    word = settings.get("bos_token", settings.get("eos_token"))
    if not isinstance(word := word.get("content") if isinstance(word, dict) else word, str):
        raise VargenError(f"{path} names no bos_token or eos_token. Download it again.")
    return word


class Lumina(ImageWords):
    """Image codes are words, and an end-of-line word closes each row.

    The authors let the model sample the words that open a picture and give its size. Here they
    are part of the prompt, so a picture always has the size that was asked for.
    """

    prefixes = _PREFIXES
    several_sizes = True

    def __init__(
        self,
        origin: Origin,
        config: Settings,
        checkpoint: Checkpoint,
        text: Vocabulary,
        start: str,
        size: int,
    ) -> None:
        """`start` is the word that opens a prompt, and `size` the side that it was trained at."""
        checkpoint = checkpoint.renamed(lambda key: replace_prefix(key, _PREFIXES))
        super().__init__(origin.name, Backbone(config, CHAMELEON_DEFAULTS), checkpoint)
        self.text = text
        self.origin, self.version, backbone = origin, version_of(config), self.backbone
        version = self.version
        shards, _ = checkpoint.shape("layers.0.self_attn.q_norm.weight", 2, "a Lumina-mGPT model")
        if backbone.kv_heads % shards:
            raise config.invalid("num_key_value_heads", f"a multiple of {shards}")
        checkpoint.require(stored_shapes(backbone, shards))
        codes = range(version.first_code, version.first_code + version.tokenizer.codes)
        self.code_ids = codes
        if codes.stop > backbone.words:
            raise config.invalid("vocab_size", f"at least {codes.stop}, for the image codes")
        self._start, self._image_start, self.end_of_line = (
            self.special_id(word) for word in (start, IMAGE_START, END_OF_LINE)
        )
        post_norm = bool(config.get("swin_norm", False))
        self.core = replace(backbone.core(len(codes)), qk_norm="layer", post_norm=post_norm)
        self.scale, self.grid = version.scale, (size // version.scale,) * 2
        self.tokenizer_design, self.truncates_pixels = version.design, version is FIRST
        self.defaults = Sampling(guidance_scale=4.0, top_k=version.top_k)
        # The authors' sampler never enforces the configured context, so it may be too short.
        own = Layout(*self.grid, end_of_line=True)
        backbone.context = max(backbone.context, own.length + _PROMPT_ROOM)

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().core_weights()
        for index in range(self.core.layers):
            for kind in ("weight", "bias"):
                parts = []
                for name, heads in (("q", self.core.heads), ("k", self.core.kv_heads)):
                    shards = self.checkpoint[f"layers.{index}.self_attn.{name}_norm.{kind}"]
                    parts.append(shards.repeat_interleave(heads // len(shards), dim=0).flatten())
                yield (
                    f"layers.{index}.qk_norm.{kind}",
                    paired(torch.cat(parts), self.core.head_size),
                )

    def layout(self, height: int | None = None, width: int | None = None) -> Layout:
        """With one side given, the other keeps the trained area."""
        cells, side = PATCH // self.scale, self.grid[0] * self.scale // PATCH
        high, wide = (
            0 if pixels is None else check_number(name, pixels, 1, 2**20, whole=True) / PATCH
            for name, pixels in (("height", height), ("width", width))
        )
        high = high or (side * side // wide if wide else side)
        wide = wide or side * side // max(high, 1)
        layout = Layout(int(high) * cells, int(wide) * cells, end_of_line=True)
        units = [[max(int(side * (a / b) ** 0.5), 1) for a, b in (r, r[::-1])] for r in _RATIOS]
        sizes = ", ".join(dict.fromkeys(f"{w * PATCH}x{h * PATCH}" for w, h in units))
        whole = min(high, wide) >= 1 and not (high % 1 or wide % 1)
        narrow = max(high, wide) > 4 * min(high, wide)
        if not whole or narrow or layout.length >= self.backbone.context:
            raise VargenError(
                f"{self.name} cannot draw width={width}, height={height}. Sides are multiples of "
                f"{PATCH}, no longer than 4:1, with an area up to about {(side * PATCH) ** 2} "
                f"pixels. Use, for example (width x height): {sizes}."
            )
        if not 0.85 <= high * wide / side**2 <= 1:
            message = f"{self.name} was tuned on another area. It draws best at: {sizes}."
            warn(message)
        return layout

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        opening = _OPENING.format(layout.columns * self.scale, layout.rows * self.scale)
        return self._condition(opening, prompt, negative, layout)

    def image_prompt(
        self,
        prompt: Prompt,
        negative: str | None,
        image: ImageSource | None,
        task: str,
        height: int | None = None,
        width: int | None = None,
    ) -> ImagePrompt:
        """Both guidance branches read the given half. Without one it draws above its own map."""
        if self.version is FIRST:
            return super().image_prompt(prompt, negative, image, task, height, width)
        side = (
            max(self.grid[0] * self.scale * 2 // 3 // PATCH, 1) * PATCH
        )  # 512 at the published 768
        height, width = (
            side if pixels is None else check_number(name, pixels, 1, 2**20, whole=True)
            for name, pixels in (("height", height), ("width", width))
        )
        try:
            layout = self.layout(2 * height, width)
        except VargenError as error:
            raise VargenError(f"With two panels the height is doubled. {error}") from error
        given, task = image is not None, checked_text(task, self.name, blank=True)
        opening = lumina_panels.opening(task, given, width, 2 * height)
        conditioning = self._condition(opening, prompt, negative, layout)
        known = None if image is None else lumina_panels.upper_half(image, self.tokenizer, layout)
        return ImagePrompt(layout, conditioning, known, height * given)

    def _condition(
        self, opening: str, prompt: Prompt, negative: str | None, layout: Layout
    ) -> Conditioning:
        height, width = layout.rows * self.scale, layout.columns * self.scale
        sizes = (f"<reserved{_FIRST_SIZE_WORD + side // PATCH:05}>" for side in (height, width))
        header = [self._image_start, *map(self.special_id, sizes)]

        def template(text: Prompt) -> list[int]:
            request = f"{opening}\n{checked_text(text, self.name)}{_END_OF_TURN}"
            return [self._start, *self.text.encode(request), *header]

        against = template(negative) if negative and negative.strip() else header
        return self.conditioning(template(prompt), against, layout)

    def load_tokenizer(self) -> ImageTokenizer:
        return self.origin.tokenizer(self.version.tokenizer, self)


def twin(entry: Entry, shape: Shape) -> Lumina:
    """A published shape with random weights."""
    second, language = entry.family == "lumina-2", language_config(shape)
    if second:
        language["vocab_size"] = SECOND.first_code + SECOND.tokenizer.codes
    if "34b" in entry.alias:
        language |= {"swin_norm": True, "model_parallel_size": 4}
    levels = taming.MOVQGAN_LEVELS if second else taming.CHAMELEON_LEVELS
    origin = random_origin(entry, partial(taming.stored_shapes, levels, spatial=second))
    config, shards = Settings(language, origin.name), language.get("model_parallel_size", 1)
    shapes = stored_shapes(Backbone(config, CHAMELEON_DEFAULTS), shards)
    checkpoint = random_checkpoint(shapes, torch.bfloat16)
    return Lumina(origin, config, checkpoint, RandomText(), "<s>", entry.size)
