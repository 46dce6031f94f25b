"""VAR (Tian et al., arXiv 2404.02905), which draws a picture as maps from coarse to fine."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.models.adapters import Adaptable
from vargen.models.base import Embedder, Prefix
from vargen.models.catalog import CATALOG, TOKENIZERS
from vargen.models.conditioning.classes import ClassModel
from vargen.models.conditioning.imagenet import CLASSES
from vargen.models.families.keys import Keys, bare_norm, reordered
from vargen.models.family import Entry, Shape
from vargen.models.kinds import ScaleModel
from vargen.models.layout import Layout, ScaleLayout
from vargen.models.origin import Origin
from vargen.models.random_models import random_checkpoint, random_origin
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers import multi_scale
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.multi_scale import SIDES_256, SIDES_512, MultiScaleVQ, Pyramid
from vargen.utils.arithmetic import rounded, working_dtype
from vargen.utils.errors import VargenError
from vargen.utils.lazy import lazy
from vargen.utils.sampling import Sampling

_KIND = "a VAR generator"
_NAMES = {
    "out": "attn.proj",
    "up": "ffn.fc1",
    "down": "ffn.fc2",
    "head_modulation": "head_nm.ada_lin.1",
    "head": "head",
}
_SHARED = "shared_ada_lin.1"
_MODULATION_ORDER = (2, 4, 0, 3, 5, 1)  # it stores both gates, both scales, then both shifts
_MAX_SHARPNESS = 100.0
_SMALLEST = CATALOG["var-d16"]


def core_config(
    width: int, layers: int, heads: int, ffn_width: int, codes: int, shared: bool
) -> CoreConfig:
    """VAR's layers at these sizes. With `shared`, one matrix modulates them all."""
    return CoreConfig(
        *(width, layers, heads, heads, width // heads, ffn_width, codes),
        norm_eps=1e-6,
        head_bias=True,
        layer_norm=True,
        activation="gelu_tanh",
        bias=True,
        rotary=False,
        qk_norm="unit",
        modulation="shared" if shared else "own",
    )


def stored_shapes(core: CoreConfig, sides: tuple[int, ...], classes: int, latent: int) -> Shapes:
    """The keys and shapes of a checkpoint's parameters."""
    shapes, width = Keys(core, "blocks", _NAMES).shapes(), core.width
    for block in (f"blocks.{index}" for index in range(core.layers)):
        shapes |= {
            f"{block}.attn.mat_qkv.weight": (3 * width, width),
            f"{block}.attn.q_bias": (width,),
            f"{block}.attn.v_bias": (width,),
            f"{block}.attn.scale_mul_1H11": (1, core.heads, 1, 1),
        }
        linear = _SHARED if core.modulation == "shared" else f"{block}.ada_lin.1"
        shapes |= {f"{linear}.weight": (6 * width, width), f"{linear}.bias": (6 * width,)}
        if core.modulation == "shared":
            shapes[f"{block}.ada_gss"] = (1, 1, 6, width)
    return shapes | {
        "class_emb.weight": (classes + 1, width),
        "pos_start": (1, 1, width),
        "pos_1LC": (1, sum(side * side for side in sides), width),
        "lvl_embed.weight": (len(sides), width),
        "word_embed.weight": (width, latent),
        "word_embed.bias": (width,),
    }


def _sides(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The side of each scale. An unpublished list is read from the buffer of each one's scale."""
    length = checkpoint.shape("pos_1LC", 3, _KIND)[1]
    known: list[tuple[int, ...]] = [SIDES_256, SIDES_512]
    if checkpoint.shapes.get("lvl_1L") == (1, length):
        counts = checkpoint["lvl_1L"].unique_consecutive(return_counts=True)[1].tolist()
        known.append(tuple(map(math.isqrt, counts)))
    for sides in known:
        if sum(side * side for side in sides) == length and sides[0] == 1 < max(sides) == sides[-1]:
            return sides
    raise VargenError(
        f"{checkpoint.source} has {length} positions, and no lvl_1L that divides them into square "
        "scales that grow from 1x1. Save the model's whole state dict, with its buffers."
    )


class ScaleEmbedder(Embedder):
    """A scale's input is the sum of all coarser scales, shrunk to its size. No code is embedded."""

    bias: Tensor

    def __init__(self, layout: ScaleLayout, model: VAR, pyramid: Pyramid) -> None:
        """`codes` holds the matrix that widens the latent, [width, channels]."""
        weight, bias = (
            model.checkpoint[f"word_embed.{part}"].to(pyramid.codebook.dtype)
            for part in ("weight", "bias")
        )
        super().__init__(layout, weight, model.positions())
        self.register_buffer("bias", bias)
        self.starts, self.pyramid = layout.starts, pyramid

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """`positions` are whole scales, and `tokens` all that precede the last of those."""
        # One image at a time, as its bits must not depend on the batch.
        x = torch.cat([self._inputs(one, positions.shape[1]) for one in tokens.split(1)])
        assert self.learned_positions is not None
        return x + F.embedding(positions, self.learned_positions)

    def _inputs(self, tokens: Tensor, count: int) -> Tensor:
        end = self.starts[self.starts.index(tokens.shape[1]) + 1]
        inputs = [
            F.linear(self.pyramid.shrink(latent, scale), self.codes, self.bias)
            for scale, latent in enumerate(self.pyramid.latents(tokens), start=1)
            if self.starts[scale] >= end - count
        ]
        return torch.cat(inputs, dim=1).float()


class VAR(ScaleModel, ClassModel, Adaptable):
    """The class is the input of scale 0, and modulates every layer.

    Guidance rises from 1 at the first scale to `guidance_scale` at the last, so that is the
    authors' `cfg` plus 1.
    """

    gpu_precision = "fp16"
    scale = 16
    truncates_pixels = True
    tokenizer_design = MultiScaleVQ.design
    defaults = Sampling(guidance_scale=5.0, top_k=900, top_p=0.95)

    def __init__(self, origin: Origin, checkpoint: Checkpoint) -> None:
        self.name, self.origin = origin.name, origin
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        codes, width = checkpoint.shape("head.weight", 2, _KIND)
        heads = checkpoint.shape("blocks.0.attn.scale_mul_1H11", 4, _KIND)[1]
        ffn_width, _ = checkpoint.shape("blocks.0.ffn.fc1.weight", 2, _KIND)
        layers, shared = checkpoint.count("blocks."), f"{_SHARED}.weight" in checkpoint
        self.core = core_config(width, layers, heads, ffn_width, codes, shared)
        self.sides, self.latent = (
            _sides(checkpoint),
            checkpoint.shape("word_embed.weight", 2, _KIND)[1],
        )
        self.grid = (self.sides[-1],) * 2
        self.set_classes(checkpoint.shape("class_emb.weight", 2, _KIND)[0] - 1)
        buffers = [f"blocks.{index}.attn.zero_k_bias" for index in range(layers)]
        checkpoint.require(
            stored_shapes(self.core, self.sides, self.classes, self.latent),
            ignore=("lvl_1L", "attn_bias_for_masking", *buffers),
        )
        tuned = re.fullmatch(r"drafter_(\d)\.pth", origin.file)
        self.handover = int(tuned[1]) if tuned else self.handover
        self.companion = self._find_companion(tuned is not None)

    def _find_companion(self, tuned: bool) -> str | None:
        """The refiner that was tuned with this drafter, or else the smallest published model."""
        if self.sides == SIDES_512:  # the smaller files beside it draw other scales
            return None
        origin = self.origin
        file = f"refiner_{self.handover}.pth" if tuned else str(_SMALLEST.file)
        if file != origin.file and (path := origin.beside(file)):
            return str(path)
        if tuned:
            on_hub = isinstance(origin.folder.place, str)
            return f"{origin.folder.place}/{file}" if on_hub else None
        assert _SMALLEST.shape is not None
        alike = (self.sides, self.code_count) == (SIDES_256, TOKENIZERS["var"].codes)
        larger = self.core.width > _SMALLEST.shape.width
        return _SMALLEST.alias if origin.file and alike and larger and self._named else None

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        core, checkpoint = self.core, self.checkpoint
        yield from Keys(core, "blocks", _NAMES).read(checkpoint)
        yield from bare_norm("norm", core.width)
        if core.modulation == "shared":
            yield "modulation.weight", reordered(checkpoint[f"{_SHARED}.weight"], _MODULATION_ORDER)
        for index in range(core.layers):
            for name, weight in self._layer_weights(checkpoint.under(f"blocks.{index}.")):
                yield f"layers.{index}.{name}", weight

    def _layer_weights(self, block: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        width, size = self.core.width, self.core.head_size
        yield from bare_norm("attention_norm", width)
        yield from bare_norm("ffn_norm", width)
        yield "qkv.weight", block["attn.mat_qkv.weight"]
        yield (
            "qkv.bias",
            torch.cat((block["attn.q_bias"], torch.zeros(width), block["attn.v_bias"])),
        )
        # The queries carry each head's sharpness, and undo the core's division of the scores.
        sharpness = rounded(torch.exp, block["attn.scale_mul_1H11"]).clamp(max=_MAX_SHARPNESS)
        queries = (sharpness * math.sqrt(size)).repeat_interleave(size)
        yield "qk_norm.weight", torch.cat((queries, torch.ones(width)))
        if self.core.modulation == "shared":
            bias = self.checkpoint[f"{_SHARED}.bias"].float() + block["ada_gss"].flatten()
        else:
            bias = block["ada_lin.1.bias"]
            yield "modulation.weight", reordered(block["ada_lin.1.weight"], _MODULATION_ORDER)
        yield "modulation.bias", reordered(bias, _MODULATION_ORDER)

    def layout(self, height: int | None = None, width: int | None = None) -> ScaleLayout:
        super().layout(height, width)
        return ScaleLayout(*self.grid, sides=self.sides)

    def positions(self) -> Tensor:
        """What each position adds to its input, its scale's vector included; [length, width]."""
        scales = self.checkpoint["lvl_embed.weight"].float()[self.layout().levels()]
        return self.checkpoint["pos_1LC"][0] + scales

    def embedder(self, layout: Layout) -> Embedder:
        assert isinstance(self.tokenizer, MultiScaleVQ)
        return ScaleEmbedder(self.layout(), self, self.tokenizer.pyramid.copy(working_dtype()))

    @lazy
    def _start(self) -> Tensor:
        return self.checkpoint["pos_start"][0] + self.positions()[:1]

    def class_prefix(self, index: int) -> Prefix:
        vector = self.checkpoint.rows("class_emb.weight", [index]).float()
        first = torch.zeros(1, dtype=torch.int64)
        return Prefix(vector + self._start, first, 0, condition=vector[0])

    def guidance_weights(self, layout: Layout, scale: float, power: float | None = None) -> Tensor:
        return 1 + (scale - 1) * self.layout().levels().float() / (len(self.sides) - 1)

    def adopt(self, tokenizer: ImageTokenizer, source: str) -> ImageTokenizer:
        super().adopt(tokenizer, source)
        assert isinstance(tokenizer, MultiScaleVQ)
        if (size := tokenizer.code_vectors().shape[1]) != self.latent:
            raise VargenError(
                f"{source} has codes of {size} channels, but {self.name} reads {self.latent}. "
                "Name the tokenizer that it was trained with (--tokenizer)."
            )
        tokenizer.use_sides(self.sides)
        return tokenizer

    def load_tokenizer(self) -> ImageTokenizer:
        return self.origin.tokenizer(TOKENIZERS["var"], self)


def twin(entry: Entry, shape: Shape) -> VAR:
    """A published shape with random weights."""
    large, levels = entry.size == 512, multi_scale.PUBLISHED_LEVELS
    sizes = (shape.width, shape.layers, shape.heads, shape.ffn_width, TOKENIZERS["var"].codes)
    sides = SIDES_512 if large else SIDES_256
    shapes = stored_shapes(core_config(*sizes, large), sides, CLASSES, levels.latent)
    origin = random_origin(entry, partial(multi_scale.stored_shapes, levels))
    return VAR(origin, random_checkpoint(shapes))
