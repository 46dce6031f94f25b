"""GLM-Image (Z.ai): a raster model draws two grids of codes, and a diffusion model paints one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen import png
from vargen.checkpoints.checkpoint import Checkpoint, Shapes, open_checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import Folder
from vargen.models.base import Conditioning, Prefix, Prompt
from vargen.models.catalog import GLM_COMPONENT
from vargen.models.conditioning.text import TextTokenizer, Vocabulary, checked_text
from vargen.models.families.backbones import HEAD, LLAMA_DEFAULTS, Backbone, language_config
from vargen.models.families.llama import ImageWords, replace_prefix
from vargen.models.family import Entry, Shape
from vargen.models.inputs import ModelInputs
from vargen.models.layout import Layout, TwoGridLayout
from vargen.models.origin import Origin
from vargen.models.random_models import RandomText, random_checkpoint, twin_name
from vargen.models.reference import stored_network
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.glm_decoder import DiffusionDecoder
from vargen.utils.errors import VargenError
from vargen.utils.files import read_json
from vargen.utils.sampling import DecoderSampling, check_number

CODES, CODE_SIZE, HEAD_ROWS = 16384, 2048, 16512
COARSE_SIDE, MIN_SIDE, MAX_SIDE = 16, 64, 4096
CODEBOOK = "codebook.weight"
_MARKS = {"grid_bos_token": "<sop>", "grid_eos_token": "<eop>"}
# What is dropped only encodes the pictures that an edit starts from.
_PREFIXES = {
    "model.language_model.": "",
    "model.vqmodel.quantize.embedding.": "codebook.",
    **dict.fromkeys(("model.visual.", "model.vqmodel.")),
}


class GlmBackbone(Backbone):
    """Its turning pairs are shared out among time, row and column."""

    parts: Mapping[str, tuple[str, ...]] = {
        **Backbone.parts,
        "gate_up": ("mlp.gate_up_proj",),
        "attention_post_norm": ("post_self_attn_layernorm",),
        "ffn_post_norm": ("post_mlp_layernorm",),
    }
    defaults = LLAMA_DEFAULTS | {
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "intermediate_size": 13696,
        "vocab_size": 168064,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
    }
    rope_keys = ("partial_rotary_factor", "mrope_section")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        rope, pairs = self.rope.settings, self.rope.channels // 2
        sections = rope.get("mrope_section", [8, 12, 12])
        counts = isinstance(sections, list) and all(type(x) is int and x >= 0 for x in sections)
        if not (counts and len(sections) == 3 and sum(sections) == pairs):
            raise rope.invalid("mrope_section", f"three counts that add up to {pairs}")
        self.axes = [axis for axis, count in enumerate(sections) for _ in range(count)]

    def biased(self) -> set[str]:
        return super().biased() & {"qkv"}

    def core(self, codes: int, head_width: int = 0) -> CoreConfig:
        return replace(super().core(codes, head_width), sandwich_norm=True)


def generator_shapes(config: Settings) -> Shapes:
    """Every tensor that drawing reads, under our keys."""
    language, vq = config.section("text_config"), config.section("vq_config")
    backbone = GlmBackbone(language)
    return backbone.shapes() | {
        HEAD: (language.number("vision_vocab_size", HEAD_ROWS), backbone.width),
        CODEBOOK: (vq.number("num_embeddings", CODES), vq.number("embed_dim", CODE_SIZE)),
    }


class Codebook(ImageTokenizer):
    """It only tells which codes look alike."""

    def __init__(self, vectors: Tensor, scale: int) -> None:
        super().__init__()
        self.vectors, self.scale = F.normalize(vectors.float(), dim=-1), scale

    def decode(self, codes: Tensor) -> Tensor:
        raise VargenError("These codes have no decoder of their own. Use VargenPipeline.decode.")

    def code_vectors(self) -> Tensor:
        return self.vectors


class GlmImage(ImageWords):
    """The head's rows beyond the codes are left out, as the decoder could not take them."""

    backbone: GlmBackbone
    prefixes = _PREFIXES
    defaults = DecoderSampling(temperature=0.9, top_p=0.75)
    unused_settings = ("guidance_scale", "guidance_interval")
    grid, scale = (32, 32), 32
    several_sizes = True
    keeps_tokens = decodes_tokens_alone = truncates_pixels = False

    def __init__(
        self,
        name: str,
        config: Settings,
        checkpoint: Checkpoint,
        text: Vocabulary,
        marks: Mapping[str, str],
        folder: Folder,
    ) -> None:
        """`marks` stand around a grid's size in the prompt, and `folder` holds the decoder."""
        checkpoint = checkpoint.renamed(lambda key: replace_prefix(key, _PREFIXES))
        super().__init__(name, GlmBackbone(config.section("text_config")), checkpoint)
        self.config, self.text, self.decoder = config, text, DiffusionDecoder(folder)
        checkpoint.require(shapes := generator_shapes(config))
        self.code_ids = range(shapes[CODEBOOK][0])
        self.core = self.backbone.core(len(self.code_ids))
        self._start = config.number("image_start_token_id", CODES)
        self._opening, self._closing = (self.special_id(marks[key]) for key in _MARKS)

    def layout(self, height: int | None = None, width: int | None = None) -> TwoGridLayout:
        sides = []
        for name, pixels, own in zip(("height", "width"), (height, width), self.grid, strict=True):
            pixels = own * self.scale if pixels is None else pixels
            pixels = check_number(name, pixels, MIN_SIDE, MAX_SIDE, whole=True)
            if spare := pixels % self.scale:
                raise VargenError(
                    f"{name} must be a multiple of {self.scale}, not {pixels}. "
                    f"Use {pixels - spare}."
                )
            sides.append(pixels // self.scale)
        ratio = sides[0] / sides[1]  # the authors' own floats decide the rounding
        rows, columns = (int(math.sqrt(x) * COARSE_SIDE) for x in (ratio, 1 / ratio))
        return TwoGridLayout(sides[0], sides[1], coarse=Layout(rows, columns))

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        """The image's rows, and then the prompt's from its end backwards.

        Only differences matter, so positions count from the image, whatever the prompt's length.
        """
        places, origin = [], 0
        for _, grid in layout.grids:
            sides = (torch.arange(side) for side in (1, grid.rows, grid.columns))
            places.append(origin + torch.cartesian_prod(*sides))
            origin += max(grid.shape)
        places.append(-torch.arange(1, prefix_length + 1)[:, None].expand(-1, 3))
        return self.backbone.rope.table(torch.cat(places)[:, self.backbone.axes])

    def prefix(self, ids: Sequence[int], layout: Layout) -> Prefix:
        rotations = layout.length + torch.arange(len(ids)).flip(0)
        return replace(super().prefix(ids, layout), rotations=rotations, image_rotation=0)

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        if negative:
            raise VargenError(f"{self.name} draws without guidance. Omit negative_prompt.")
        ids = self.text.encode(checked_text(prompt, self.name))
        for _, grid in reversed(layout.grids):  # the fine one is named first, and drawn last
            ids += [self._opening, *self.text.encode(f"{grid.rows} {grid.columns}"), self._closing]
        ids.append(self._start)
        return self.conditioning(ids, ids, layout)

    def check_inputs(self, given: ModelInputs) -> None:
        super().check_inputs(given)
        for key in ("image", "mask_image", "mask_box", "known_tokens"):
            if getattr(given, key) is not None:
                raise VargenError(f"vargen runs {self.name} from text alone. Omit {key}.")

    def load_tokenizer(self) -> Codebook:
        return Codebook(self.checkpoint[CODEBOOK], self.scale)

    def adopt(self, tokenizer: ImageTokenizer, source: str) -> ImageTokenizer:
        raise VargenError(f"{self.name} is decoded by its own diffusion model. Omit tokenizer.")

    def fetch_decoder(self) -> None:
        _ = self.decoder.parts

    def check_tokens(self, tokens: Tensor) -> Tensor:
        return self._check_codes(tokens, tokens.ndim == 2, "tokens", 0)

    def decode(self, tokens: Tensor, device: torch.device, settings: png.Settings | None) -> Tensor:
        if settings is None:
            raise VargenError(
                f"The decoder of {self.name} reads the prompt, the size and the seed too. Pass "
                "them as in pipe.decode(out.tokens, settings=out.settings)."
            )
        layout = self.layout(settings.height, settings.width)
        if tokens.shape != layout.shape:
            raise VargenError(
                f"A picture of {settings.width}x{settings.height} has {layout.length} tokens, not "
                f"{len(tokens)}. Give the settings that these were drawn with."
            )
        return self.decoder.decode(layout.to_map(tokens), settings, device)

    def reference_logits(self, prompt: str, codes: Tensor) -> Tensor:
        """For codes of the coarse grid. transformers places them itself, as a given picture's."""
        ids, columns = self.prompt_words(prompt), self.layout().coarse.columns
        cells = F.pad(codes, (0, -len(codes) % columns)).tolist()
        words = [*ids, *cells, self.config.number("image_end_token_id", CODES + 1)]
        stored = (self.config, self.checkpoint, self.stored_key)
        with stored_network("GlmImageForConditionalGeneration", *stored) as network:
            grid = torch.tensor([[1, len(cells) // columns, columns]])
            outputs = network(input_ids=torch.tensor([words]), image_grid_thw=grid, use_cache=False)
        return outputs.logits[0, len(ids) - 1 :][: len(codes), : self.code_count]


def open_folder(origin: Origin, config: Settings) -> GlmImage:
    """Read what is small first, and only then fetch the raster model. The decoder comes later."""
    folder = origin.folder
    if origin.file or not folder.optional(f"{GLM_COMPONENT}/config.json"):
        raise VargenError(
            f"{origin.name} is only the raster model of GLM-Image. Name the whole repository, in "
            f"which that is {GLM_COMPONENT}."
        )
    text, marks = TextTokenizer(folder.file("processor/tokenizer.json")), _MARKS
    if path := folder.optional("processor/tokenizer_config.json"):
        marks = marks | {key: x for key, x in read_json(path).items() if isinstance(x, str)}
    core = GlmBackbone(config.section("text_config")).core(1)
    if origin.check and not origin.entry:
        origin.check(core)
    _, checkpoint = origin.unpack(open_checkpoint(folder.component(GLM_COMPONENT, "model")))
    return GlmImage(origin.name, config, checkpoint, text, marks, folder)


class _RandomGlmImage(GlmImage):
    """Its decoder is diffusers' work and not vargen's, so a flat colour stands for each code."""

    def fetch_decoder(self) -> None:
        pass

    def decode(self, tokens: Tensor, device: torch.device, settings: png.Settings | None) -> Tensor:
        layout = self.layout(*(settings.height, settings.width) if settings else ())
        colours = self.tokenizer.code_vectors()[:, :3].sign()[layout.to_map(tokens)]
        return F.interpolate(colours.permute(2, 0, 1)[None], scale_factor=self.scale)[0]


def twin(entry: Entry, shape: Shape) -> GlmImage:
    """A published shape with random weights."""
    pairs = shape.width // shape.heads // 4
    sections = [pairs - 2 * (side := 3 * pairs // 8), side, side]
    rope = {"rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": sections}}
    config = Settings({"text_config": language_config(shape) | rope}, name := twin_name(entry))
    checkpoint = random_checkpoint(generator_shapes(config), torch.bfloat16)
    return _RandomGlmImage(name, config, checkpoint, RandomText(), _MARKS, Folder(str(entry.repo)))
