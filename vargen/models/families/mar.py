"""MAR (Li et al., arXiv 2406.11838): a masked autoencoder with a diffusion head."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.models.base import Prefix, Stack
from vargen.models.catalog import TOKENIZERS
from vargen.models.conditioning.classes import ClassModel
from vargen.models.conditioning.imagenet import CLASSES
from vargen.models.families.keys import Keys
from vargen.models.family import Entry, Shape
from vargen.models.kinds import ContinuousEmbedder, ContinuousModel
from vargen.models.layout import Layout
from vargen.models.origin import Origin
from vargen.models.random_models import random_checkpoint, random_origin
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers import kl
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.errors import VargenError
from vargen.utils.sampling import Sampling, check_number

_KIND = "a MAR generator"
_NAMES = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "out": "attn.proj",
    "ffn_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
    "input_norm": "z_proj_ln",
}
_HEAD = "diffloss.net."
_TIME_FEATURES = 256
# By width: attention heads, the head's blocks and width, and the guidance of the published FID.
_PUBLISHED = {768: (12, 6, 1024, 2.9), 1024: (16, 8, 1280, 3.0), 1280: (16, 12, 1536, 3.2)}


def core_config(width: int, layers: int, heads: int, ffn_width: int) -> CoreConfig:
    """The decoder's layers; the encoder's add a norm on their input."""
    sizes = (width, layers, heads, heads, width // heads, ffn_width, 0)
    return CoreConfig(*sizes, 1e-6, layer_norm=True, activation="gelu", bias=True, rotary=False)


def _linears(**shapes: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return {
        f"{name}.{part}": shape[: 2 if part == "weight" else 1]
        for name, shape in shapes.items()
        for part in ("weight", "bias")
    }


def _embedder_shapes(
    width: int, cells: int, buffer: int, channels: int, inner: int
) -> dict[str, tuple[int, ...]]:
    times = {
        f"{_HEAD}time_embed.mlp.0": (inner, _TIME_FEATURES),
        f"{_HEAD}time_embed.mlp.2": (inner, inner),
        f"{_HEAD}cond_embed": (inner, width),
    }
    norms = {"encoder_norm": (width,), "decoder_norm": (width,)}
    return _linears(z_proj=(width, channels), decoder_embed=(width, width), **norms, **times) | {
        "encoder_pos_embed_learned": (1, buffer + cells, width),
        "decoder_pos_embed_learned": (1, buffer + cells, width),
        "diffusion_pos_embed_learned": (1, cells, width),
        "mask_token": (1, 1, width),
    }


def stored_shapes(
    core: CoreConfig, cells: int, buffer: int, channels: int, classes: int, blocks: int, inner: int
) -> Shapes:
    """A checkpoint's keys and shapes."""
    head: dict[str, tuple[int, ...]] = {
        "input_proj": (inner, channels),
        "final_layer.linear": (2 * channels, inner),
        "final_layer.adaLN_modulation.1": (2 * inner, inner),
    }
    for block in (f"res_blocks.{index}." for index in range(blocks)):
        head |= {f"{block}mlp.{index}": (inner, inner) for index in (0, 2)}
        head |= {f"{block}in_ln": (inner,), f"{block}adaLN_modulation.1": (3 * inner, inner)}
    return (
        Keys(replace(core, input_norm=True), "encoder_blocks", _NAMES).shapes()
        | Keys(core, "decoder_blocks", _NAMES).shapes()
        | _embedder_shapes(core.width, cells, buffer, channels, inner)
        | _linears(**{_HEAD + name: shape for name, shape in head.items()})
        | {"fake_latent": (1, core.width), "class_emb.weight": (classes, core.width)}
    )


class _Embedder(ContinuousEmbedder):
    """On a CPU it works in float64, so that the order of torch's sums cannot reach the result."""

    def __init__(self, layout: Layout, weights: dict[str, Tensor]) -> None:
        super().__init__(layout, weights["mask_token"])
        for key, weight in weights.items():
            self.register_buffer(key.removeprefix(_HEAD).replace(".", "_"), weight.float())

    def _get(self, name: str) -> Tensor:
        weight = self.get_buffer(name)
        return weight.double() if weight.is_cpu else weight

    def _linear(self, name: str, x: Tensor) -> Tensor:
        weight = self._get(f"{name}_weight")
        return F.linear(x.to(weight.dtype), weight, self._get(f"{name}_bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._get(f"{name}_weight"), self._get(f"{name}_bias")
        return F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, 1e-6)

    def encoder_inputs(self, buffers: Tensor, tokens: Tensor, cells: Tensor) -> Tensor:
        places, length = self._get("encoder_pos_embed_learned")[0], buffers.shape[2]
        tokens = tokens.take_along_dim(cells[..., None], dim=1)
        x = (self._linear("z_proj", tokens) + places[length + cells])[:, None]
        return torch.cat(
            (buffers + places[:length], x.expand(-1, buffers.shape[1], -1, -1)), 2
        ).float()

    def decoder_inputs(self, encoded: Tensor, cells: Tensor, known: Tensor) -> Tensor:
        places, mask = self._get("decoder_pos_embed_learned"), self._get("mask_token")
        x = self._linear("decoder_embed", self._norm("encoder_norm", encoded))
        buffers, x = x.split((x.shape[2] - cells.shape[1], cells.shape[1]), dim=2)
        x = torch.where(known[:, None, :, None], x, mask)
        grid = mask.expand(*x.shape[:2], self.layout.length, -1)
        grid = grid.scatter(2, cells[:, None, :, None].expand_as(x), x)
        return (torch.cat((buffers, grid), dim=2) + places).float()

    def contexts(self, decoded: Tensor, asked: Tensor) -> Tensor:
        x = decoded[:, :, -self.layout.length :].take_along_dim(asked[:, None, :, None], dim=2)
        places = self._get("diffusion_pos_embed_learned")[0, asked][:, None]
        return (self._norm("decoder_norm", x) + places).float()

    def head_conditions(self, contexts: Tensor) -> Tensor:
        return self._linear("cond_embed", contexts).float()

    def times(self, timesteps: Tensor) -> Tensor:
        half, like = _TIME_FEATURES // 2, self._get("mask_token")
        angles = timesteps[:, None] * 10_000 ** -(torch.arange(half).to(like) / half)
        x = self._linear("time_embed_mlp_0", torch.cat((angles.cos(), angles.sin()), dim=1))
        return self._linear("time_embed_mlp_2", F.silu(x)).float()


class _Encoder(Stack):
    def __init__(self, name: str, core: CoreConfig, checkpoint: Checkpoint) -> None:
        self.name, self.core = name, replace(core, input_norm=True)
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return Keys(self.core, "encoder_blocks", _NAMES).read(self.checkpoint)


class MAR(ClassModel, ContinuousModel):
    """Guidance rises in a straight line as cells are drawn, or with power 0 is constant."""

    gpu_precision = "fp16"  # as in its published figures
    scale = 16
    tokenizer_design = kl.KLAutoencoder.design

    def __init__(self, origin: Origin, checkpoint: Checkpoint) -> None:
        self.name, self.origin = origin.name, origin
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        width, self.channels = checkpoint.shape("z_proj.weight", 2, _KIND)
        self._check_patches(checkpoint.recorded.get("patch_size", 1))
        heads, *_, guidance = _PUBLISHED.get(width, (None, 3.0))
        if (heads := heads if origin.heads is None else origin.heads) is None:
            raise VargenError(
                f"{self.name} has the unpublished width {width}, and its file does not record its "
                "attention heads. Give their number (--heads)."
            )
        if width % check_number("heads", heads, 1, width, whole=True):
            raise VargenError(f"heads must divide the width of {self.name}, which is {width}.")
        ffn_width, _ = checkpoint.shape("decoder_blocks.0.mlp.fc1.weight", 2, _KIND)
        self.core = core_config(width, checkpoint.count("decoder_blocks."), int(heads), ffn_width)
        self.encoder = _Encoder(self.name, self.core, checkpoint)
        side = math.isqrt(checkpoint.shape("diffusion_pos_embed_learned", 3, _KIND)[1])
        slots = checkpoint.shape("encoder_pos_embed_learned", 3, _KIND)[1]
        self.buffer_length = self.prefix_length = max(1, slots - side * side)
        self.head_blocks = checkpoint.count(f"{_HEAD}res_blocks.")
        self.head_width = checkpoint.shape(f"{_HEAD}input_proj.weight", 2, _KIND)[0]
        self.set_classes(checkpoint.shape("class_emb.weight", 2, _KIND)[0])
        sizes = (side * side, self.buffer_length, self.channels, self.classes, self.head_blocks)
        checkpoint.require(stored_shapes(self.core, *sizes, self.head_width))
        self.grid, self.defaults = (side, side), Sampling(guidance, guidance_power=1.0)
        if origin.entry and origin.entry.alias != "mar-base":
            self.companion = "mar-base"

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return Keys(self.core, "decoder_blocks", _NAMES).read(self.checkpoint)

    def head_weights(self) -> dict[str, Tensor]:
        blocks = [f"res_blocks.{index}." for index in range(self.head_blocks)]
        names = {"input": ["input_proj"], "output": ["final_layer.linear"]}
        names["modulation"] = [f"{block}adaLN_modulation.1" for block in (*blocks, "final_layer.")]
        for index, block in enumerate(blocks):
            for name, stored in (("norm", "in_ln"), ("up", "mlp.0"), ("down", "mlp.2")):
                names[f"{index}.{name}"] = [block + stored]
        return {
            f"{name}.{part}": torch.cat([self.checkpoint[f"{_HEAD}{one}.{part}"] for one in stored])
            for name, stored in names.items()
            for part in ("weight", "bias")
        }

    def embedder(self, layout: Layout) -> ContinuousEmbedder:
        sizes = (layout.length, self.buffer_length, self.channels, self.head_width)
        keys = _embedder_shapes(self.core.width, *sizes)
        return _Embedder(layout, {key: self.checkpoint[key] for key in keys})

    def class_prefix(self, index: int) -> Prefix:
        named = index < self.classes
        vector = self.checkpoint.rows(
            "class_emb.weight" if named else "fake_latent", [index * named]
        )
        length = self.buffer_length
        return Prefix(vector.float().expand(length, -1), torch.arange(length), length)

    def guidance_weights(self, layout: Layout, scale: float, power: float | None = None) -> Tensor:
        progress = torch.arange(layout.length, dtype=torch.float64) / layout.length
        return (1 + (scale - 1) * progress ** (power or 0.0)).float()

    def load_tokenizer(self) -> ImageTokenizer:
        published, origin, name = TOKENIZERS["mar"], self.origin, "kl16.ckpt"
        if not (origin.embedded or origin.beside(name, published.name)):
            self._check_patches(math.sqrt(self.channels / published.codes))
        checkpoint = origin.tokenizer_checkpoint(published, self.channels, name)
        return self.adopt(kl.KLAutoencoder(checkpoint), checkpoint.source)

    def adopt(self, tokenizer: ImageTokenizer, source: str) -> ImageTokenizer:
        if isinstance(tokenizer, kl.KLAutoencoder):
            self._check_patches(math.sqrt(self.channels / tokenizer.channels))
        return super().adopt(tokenizer, source)

    def _check_patches(self, side: object) -> None:
        """A token of a patch holds the channels of several of the autoencoder's cells."""
        if side in range(2, self.channels):
            raise VargenError(
                f"{self.name} has tokens of {self.channels} channels, from a patch size of "
                f"{side:g}. vargen runs MAR only at patch size 1, as in mar-base."
            )


def twin(entry: Entry, shape: Shape) -> MAR:
    """A published shape with random weights."""
    core = core_config(shape.width, shape.layers, shape.heads, shape.ffn_width)
    _, blocks, inner, _ = _PUBLISHED[shape.width]
    shapes = stored_shapes(core, (entry.size // MAR.scale) ** 2, 64, 16, CLASSES, blocks, inner)
    return MAR(random_origin(entry, kl.stored_shapes), random_checkpoint(shapes))
