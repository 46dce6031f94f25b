"""RAR (Yu et al., arXiv 2411.00776), decoded in raster order as its authors do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.models.adapters import Adaptable
from vargen.models.base import Embedder, Prefix
from vargen.models.catalog import TOKENIZERS
from vargen.models.conditioning.classes import ClassModel
from vargen.models.conditioning.imagenet import CLASSES
from vargen.models.families.keys import Keys, bare_norm, reordered
from vargen.models.family import Entry, Shape
from vargen.models.layout import Layout
from vargen.models.origin import Origin
from vargen.models.random_models import random_checkpoint, random_origin
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers import maskgit
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.maskgit import MaskGitVQ
from vargen.utils.arithmetic import wide
from vargen.utils.lazy import lazy
from vargen.utils.sampling import Sampling

_KIND = "a RAR generator"
_NAMES = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "out": "attn.proj",
    "ffn_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
    "modulation": "adaLN_modulation.1",
    "head_modulation": "adaln_before_head.adaLN_modulation.1",
    "head": "lm_head",
}
_MODULATION_ORDER = (1, 0, 2, 4, 3, 5)  # its blocks store shift, scale, gate
# Its tables of positions and of steps have this many more rows than it has cells.
_SPARE_POSITIONS = 1024
_SPARE_STEPS = 100
# The authors' settings for each width, and those of their demo.
_SETTINGS = {
    768: Sampling(16.0, 1.0, guidance_power=2.75),
    1024: Sampling(15.5, 1.02, guidance_power=2.5),
    1280: Sampling(6.9, 1.02, guidance_power=1.5),
    1408: Sampling(8.0, 1.02, guidance_power=1.2),
}
_DEMO = Sampling(4.0, guidance_power=0.0)


def core_config(width: int, layers: int, heads: int, ffn_width: int, codes: int) -> CoreConfig:
    """RAR's layers at these sizes."""
    return CoreConfig(
        *(width, layers, heads, heads, width // heads, ffn_width, codes),
        norm_eps=1e-6,
        head_bias=True,
        layer_norm=True,
        activation="gelu",
        bias=True,
        rotary=False,
        qk_norm="layer",
        qk_eps=1e-6,
        modulation="own",
    )


def stored_shapes(core: CoreConfig, side: int, classes: int) -> Shapes:
    """A checkpoint's keys and shapes."""
    shapes, cells = Keys(core, "blocks", _NAMES).shapes(), side * side
    for index in range(core.layers):
        for key in ("q_norm.weight", "q_norm.bias", "k_norm.weight", "k_norm.bias"):
            shapes[f"blocks.{index}.attn.{key}"] = (core.head_size,)
    return shapes | {
        "embeddings.weight": (core.vocab_size + classes + 2, core.width),
        "cls_token": (1, 1, core.width),
        "pos_embed": (1, cells + _SPARE_POSITIONS, core.width),
        "target_aware_pos_embed": (1, cells + _SPARE_POSITIONS, core.width),
        "timesteps_embeddings": (1, cells + _SPARE_STEPS, core.width),
    }


class RAR(ClassModel, Adaptable):
    """A start token and the class come first. The class, plus a vector for the slot, modulates."""

    gpu_precision = "fp32"  # guidance of up to 16 magnifies any rounding
    prefix_length = 2
    scale = 16
    truncates_pixels = True
    tokenizer_design = MaskGitVQ.design

    def __init__(self, origin: Origin, checkpoint: Checkpoint) -> None:
        self.name, self.origin = origin.name, origin
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        codes, width = checkpoint.shape("lm_head.weight", 2, _KIND)
        heads = max(width // checkpoint.shape("blocks.0.attn.q_norm.weight", 1, _KIND)[0], 1)
        ffn_width, _ = checkpoint.shape("blocks.0.mlp.fc1.weight", 2, _KIND)
        self.core = core_config(width, checkpoint.count("blocks."), heads, ffn_width, codes)
        side = math.isqrt(max(checkpoint.shape("pos_embed", 3, _KIND)[1] - _SPARE_POSITIONS, 1))
        self.set_classes(checkpoint.shape("embeddings.weight", 2, _KIND)[0] - codes - 2)
        checkpoint.require(stored_shapes(self.core, side, self.classes))
        self.grid, self.defaults = (side, side), _SETTINGS.get(width, _DEMO)

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        core = self.core
        for name, weight in Keys(core, "blocks", _NAMES).read(self.checkpoint):
            yield name, reordered(weight, _MODULATION_ORDER) if ".modulation." in name else weight
        for index in range(core.layers):
            for kind in ("weight", "bias"):
                shared = (self.checkpoint[f"blocks.{index}.attn.{x}_norm.{kind}"] for x in "qk")
                each = torch.cat([vector.repeat(core.heads) for vector in shared])
                yield f"layers.{index}.qk_norm.{kind}", each
        yield from bare_norm("norm", core.width)

    @lazy
    def _slots(self) -> Tensor:
        """What is added to each slot: its own position and the one it predicts; [slots, width]."""
        count = math.prod(self.grid) + self.prefix_length
        own = self.checkpoint["pos_embed"][0, :count].float()
        aims = self.checkpoint["target_aware_pos_embed"][0, 2 : count + 1].float()
        return own + torch.cat((self.checkpoint["cls_token"][0].float(), aims))

    def embedder(self, layout: Layout) -> Embedder:
        codes = self.checkpoint.rows("embeddings.weight", range(self.core.vocab_size))
        return Embedder(layout, codes, self._slots[self.prefix_length :])

    def condition_offsets(self) -> Tensor:
        return self.checkpoint["timesteps_embeddings"][0]

    def class_prefix(self, index: int) -> Prefix:
        # One unused row lies between the codes and the classes.
        vector = self.checkpoint.rows("embeddings.weight", [self.core.vocab_size + 1 + index])[0]
        embeddings = torch.stack((self._slots[0], self._slots[1] + vector))
        return Prefix(embeddings, torch.arange(2), self.prefix_length, condition=vector)

    def guidance_weights(self, layout: Layout, scale: float, power: float | None = None) -> Tensor:
        progress = (wide(torch.arange(layout.length)) / layout.length) ** (power or 0.0)
        return (1 + (scale - 1) * (1 - torch.cos(math.pi * progress)) / 2).float()

    def load_tokenizer(self) -> ImageTokenizer:
        return self.origin.tokenizer(TOKENIZERS["rar"], self)


def twin(entry: Entry, shape: Shape) -> RAR:
    """A published shape with random weights."""
    codes = TOKENIZERS["rar"].codes
    core = core_config(shape.width, shape.layers, shape.heads, shape.ffn_width, codes)
    origin = random_origin(entry, partial(maskgit.stored_shapes, maskgit.PUBLISHED_LEVELS))
    return RAR(origin, random_checkpoint(stored_shapes(core, entry.size // RAR.scale, CLASSES)))
