"""NVIDIA's Cosmos autoregressive models (arXiv 2501.03575): a Llama over the tokens of a clip."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.models.adapters import Adaptable
from vargen.models.base import Embedder
from vargen.models.catalog import TOKENIZERS
from vargen.models.families.keys import Keys, Names, paired
from vargen.models.family import Entry, Shape
from vargen.models.layout import Layout
from vargen.models.origin import Origin
from vargen.models.random_models import random_checkpoint, random_origin
from vargen.models.transformer.config import CoreConfig
from vargen.models.transformer.rotary import pair_rates, rotations_by
from vargen.models.video import VideoModel
from vargen.tokenizers import cosmos_dv
from vargen.tokenizers.cosmos_dv import HALVES, CosmosDV
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.sampling import Sampling

_KIND = "a Cosmos generator"
_CODES = "tok_embeddings.weight"
_NAMES: Names = {
    "attention_norm": "attention_norm",
    "out": "attention.wo",
    "ffn_norm": "ffn_norm",
    "gate_up": ("feed_forward.w1", "feed_forward.w3"),
    "down": "feed_forward.w2",
    "norm": "norm",
    "head": "output",
}
_HEAD_SIZE = 128
_PUBLISHED_WIDTHS = (4096, 5120)
_ROPE_BASE = 500_000.0
_YARN_LENGTHS = (3, 40, 40)  # the official code takes the rows' length for the columns too


def clip_rotations(shape: tuple[int, ...], head_size: int, yarn: bool) -> Tensor:
    """3-D RoPE for (frames, rows, columns), float32 [positions, head_size / 2, 2]."""
    spatial = head_size // 6
    counts = (head_size // 2 - 2 * spatial, spatial, spatial)
    places = torch.meshgrid(*(torch.arange(side).float() for side in shape), indexing="ij")
    angles = []
    for place, count, length in zip(places, counts, _YARN_LENGTHS, strict=True):
        rates = pair_rates(2 * count, _ROPE_BASE)
        if yarn:  # slow pairs turn at half their rate, and fast ones at their own
            rates = rates * (1 + ((rates * length / (2 * math.pi) - 1) / 3).clamp(0, 1)) / 2
        angles.append(torch.outer(place.flatten(), rates))
    return rotations_by(torch.cat(angles, dim=-1))


def stored_shapes(core: CoreConfig) -> Shapes:
    """A checkpoint's keys and shapes."""
    shapes = Keys(core, "layers", _NAMES).shapes() | {_CODES: (core.vocab_size, core.width)}
    for layer in (f"layers.{index}.attention" for index in range(core.layers)):
        for part, heads in (("q", core.heads), ("k", core.kv_heads), ("v", core.kv_heads)):
            shapes[f"{layer}.w{part}.weight"] = (heads * core.head_size, core.width)
        shapes |= {f"{layer}.{part}_norm.weight": (core.head_size,) for part in "qk"}
    return shapes


class Cosmos(VideoModel, Adaptable):
    """Its sizes come from its tensors.

    Attributes:
        yarn: No file records it. Of the published models the 12B has it, and that one alone has
            heads which do not add up to its width.
    """

    frames, grid = 5, (40, 64)
    scale, frame_scale, input_frames = CosmosDV.scale, CosmosDV.frame_scale, 9
    defaults = Sampling(top_p=0.8)
    truncates_pixels = True

    def __init__(self, origin: Origin, checkpoint: Checkpoint) -> None:
        if any(".cross_attention" in key for key in checkpoint):
            raise VargenError(
                f"{checkpoint.source} is a Video2World model, which reads text, and vargen does "
                "not run those. Use cosmos-4b or cosmos-12b."
            )
        checkpoint = checkpoint.renamed(lambda key: None if "_extra_state" in key else key)
        self.name, self.origin = origin.name, origin
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        codes, width = checkpoint.shape(_CODES, 2, _KIND)
        (size,) = checkpoint.shape("layers.0.attention.q_norm.weight", 1, _KIND)
        heads, kv_heads = (
            max(checkpoint.shape(f"layers.0.attention.w{x}.weight", 2, _KIND)[0] // size, 1)
            for x in "qk"
        )
        if heads % kv_heads:
            raise checkpoint.refusal(f"{_KIND}: {heads} heads cannot share {kv_heads} key heads")
        if 2 * heads * size <= width:  # tensor parallelism divides the heads, and not the width
            raise VargenError(
                f"{checkpoint.source} is one rank's part of a checkpoint: its heads span only "
                f"{heads * size} of its width of {width}. Join the ranks' files with the trainer's "
                "own tool, and name the result."
            )
        ffn_width, _ = checkpoint.shape("layers.0.feed_forward.w1.weight", 2, _KIND)
        sizes = (width, checkpoint.count("layers."), heads, kv_heads, size, ffn_width, codes)
        self.core, self.yarn = CoreConfig(*sizes, qk_norm="rms"), heads * size != width
        checkpoint.require(stored_shapes(self.core))

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        core, file, size = self.core, self.checkpoint, self.core.head_size
        yield from Keys(core, "layers", _NAMES).read(file)
        for layer in (f"layers.{index}" for index in range(core.layers)):
            q, k, v = (file[f"{layer}.attention.w{x}.weight"] for x in "qkv")
            yield f"{layer}.qkv.weight", torch.cat((paired(q, size), paired(k, size), v))
            q, k = (file[f"{layer}.attention.{x}_norm.weight"] for x in "qk")
            norms = torch.cat((q.repeat(core.heads), k.repeat(core.kv_heads)))
            yield f"{layer}.qk_norm.weight", paired(norms, size)

    def embedder(self, layout: Layout) -> Embedder:
        return Embedder(layout, self.checkpoint[_CODES])

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        return clip_rotations(layout.shape, self.core.head_size, self.yarn)

    def check_size(self, layout: Layout) -> None:
        frames, *grid = layout.shape
        if self.core.width in _PUBLISHED_WIDTHS and (
            frames > self.frames or tuple(grid) != self.grid
        ):
            message = "was published for clips of up to 33 frames of 1024x640, and may distort this"
            warnings.warn(f"{self.name} {message} one.", VargenWarning, stacklevel=2)

    def load_tokenizer(self) -> CosmosDV:
        halves = (TOKENIZERS[f"cosmos-{half}"] for half in HALVES)
        return CosmosDV.read(
            *(self.origin.tokenizer_checkpoint(x, self.code_count) for x in halves)
        )


def twin(entry: Entry, shape: Shape) -> Cosmos:
    """A published shape with random weights."""
    sizes = (shape.width, shape.layers, shape.heads, shape.kv_heads, _HEAD_SIZE, shape.ffn_width)
    core = CoreConfig(*sizes, TOKENIZERS["cosmos-decoder"].codes)
    origin = random_origin(entry, lambda _: cosmos_dv.stored_shapes())
    return Cosmos(origin, random_checkpoint(stored_shapes(core), torch.bfloat16))
