"""Opening a LlamaGen file. It holds no configuration, so its tensors, record and name must tell."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from functools import partial

from vargen.checkpoints.checkpoint import Checkpoint
from vargen.checkpoints.sources import locate
from vargen.models.catalog import CATALOG, TOKENIZERS
from vargen.models.conditioning.imagenet import CLASSES
from vargen.models.conditioning.t5 import T5Encoder
from vargen.models.families.llamagen import (
    CLASS_TABLE,
    NULL_CAPTION,
    Canvas,
    ClassLlamaGen,
    LlamaGen,
    TextLlamaGen,
    stored_shapes,
)
from vargen.models.family import Entry, Shape
from vargen.models.origin import Origin, without_counters
from vargen.models.random_models import TEXT_FEATURES, RandomText, random_checkpoint, twin_name
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers.vqgan import VQ16_CODES, VQ16_SCALE, VQGAN, VQShape
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.sampling import check_number

_KIND = "a LlamaGen generator"
TEXT_ENCODER = "google/flan-t5-xl"
_CAPTION_SLOTS = 120


def open_file(origin: Origin, checkpoint: Checkpoint) -> LlamaGen:
    """Either kind, by its keys."""
    codes, width = checkpoint.shape("tok_embeddings.weight", 2, _KIND)
    ffn_width, _ = checkpoint.shape("layers.0.feed_forward.w1.weight", 2, _KIND)
    layers, text = checkpoint.count("layers."), NULL_CAPTION in checkpoint
    core = CoreConfig(width, layers, 1, 1, width, ffn_width, codes)  # no shape tells the heads
    condition = checkpoint.shape(NULL_CAPTION if text else CLASS_TABLE, 2, _KIND)
    checkpoint.require(stored_shapes(core, condition, text), ignore=("freqs_cis",))
    heads = infer_heads(checkpoint.source, "llamagen", width, origin.heads)
    core = CoreConfig(width, layers, heads, heads, width // heads, ffn_width, codes)
    scale = _scale(origin, checkpoint)
    tokenizer = partial(_own_tokenizer, origin, "text" if text else "class", codes, scale)
    canvas = Canvas(_side(origin, checkpoint, scale), scale, tokenizer)
    if text:
        return TextLlamaGen(origin.name, checkpoint, core, canvas, _t5(origin, condition[1]))
    if origin.text_encoder is not None:
        raise VargenError(f"{origin.name} has no text_encoder. Omit it.")
    return ClassLlamaGen(origin.name, checkpoint, core, canvas)


def _t5(origin: Origin, width: int) -> T5Encoder:
    if origin.text_encoder is None:
        return T5Encoder(origin.folder.other(TEXT_ENCODER), width)
    folder, file = locate(origin.text_encoder, replace(origin.folder.access, revision=None))
    return T5Encoder(folder, width, None if file == "config.json" else file)


def _recorded(origin: Origin, checkpoint: Checkpoint, key: str) -> int | None:
    """An argument of the training script. An alias is known better than by that."""
    value = None if origin.entry else checkpoint.recorded.get(key)
    name = f"args.{key} in {checkpoint.source}"
    return None if value is None else check_number(name, value, 1, 4096, whole=True)


def _scale(origin: Origin, checkpoint: Checkpoint) -> int:
    trained = _recorded(origin, checkpoint, "downsample_size")
    if origin.replacement is None:
        return trained or VQ16_SCALE
    if trained not in (None, origin.replacement.scale):
        raise VargenError(
            f"{origin.name} was trained on cells of {trained} px, but the tokenizer's have "
            f"{origin.replacement.scale}. Name the tokenizer that it was trained with."
        )
    return origin.replacement.scale


def _side(origin: Origin, checkpoint: Checkpoint, scale: int) -> int:
    """In cells: the user's word, or else the trainer's record, or else the file's name."""
    trained = _recorded(origin, checkpoint, "image_size")
    if trained and origin.size not in (None, trained):
        message = f"{origin.name} records that it was trained at {trained} px, not {origin.size}."
        warnings.warn(f"{message} Omit size, unless that is wrong.", VargenWarning, stacklevel=2)
    return origin.side(scale) or max((trained or _named_size(origin.file)) // scale, 1)


def _named_size(file: str) -> int:
    """Files of different sizes have equal shapes."""
    named = set(re.findall(r"(?<!\d)(?:256|384|512)(?!\d)", without_counters(file)))
    if len(named) != 1:
        raise VargenError(
            f"The name {file} does not tell the size that it was trained at. Give size in pixels "
            "(--size), such as 256, 384 or 512."
        )
    return int(named.pop())


def infer_heads(source: str, family: str, width: int, heads: int | None) -> int:
    """Check `heads` for LlamaGen's layer. The default is the family's number at that width."""
    if heads is None:
        shapes = [e.shape for e in CATALOG.values() if e.family == family and e.shape]
        heads = next((shape.heads for shape in shapes if shape.width == width), 0)
        if not heads:
            raise VargenError(
                f"{source} has width {width}, which no published model of its family has, and "
                "does not record its number of attention heads. Give heads (--heads)."
            )
    heads = check_number("heads", heads, 1, width, whole=True)
    # 2-D RoPE turns channel pairs, half of them by the row and half by the column.
    if width % (4 * heads):
        fitting = [str(count) for count in range(1, width // 16 + 1) if width % (4 * count) == 0]
        raise VargenError(f"heads={heads} does not fit width {width}. Use {', '.join(fitting)}.")
    return heads


def _own_tokenizer(origin: Origin, prompts: str, codes: int, scale: int) -> VQGAN:
    """The two VQ-16 files have the same shapes and different weights; only the name tells."""
    if scale != VQ16_SCALE and not origin.embedded:
        raise VargenError(
            f"{origin.name} was trained on cells of {scale} px. Name its tokenizer (--tokenizer), "
            f"such as vq_ds{scale}_c2i.pt."
        )
    checkpoint = origin.tokenizer_checkpoint(TOKENIZERS[f"llamagen-{prompts}"], codes)
    tokenizer = VQGAN(checkpoint)
    if tokenizer.scale != scale or len(tokenizer.code_vectors()) != codes:
        raise VargenError(
            f"{checkpoint.source} has {len(tokenizer.code_vectors())} codes of {tokenizer.scale} "
            f"px, not {codes} of {scale} px. Name the model's own tokenizer (--tokenizer)."
        )
    return tokenizer


def twin(entry: Entry, shape: Shape) -> LlamaGen:
    """A published shape with random weights."""
    name, width, heads = twin_name(entry), shape.width, shape.heads
    core = CoreConfig(
        width, shape.layers, heads, heads, width // heads, shape.ffn_width, VQ16_CODES
    )
    text = entry.prompts == "text"
    condition = (_CAPTION_SLOTS, TEXT_FEATURES) if text else (CLASSES + 1, width)
    checkpoint = random_checkpoint(stored_shapes(core, condition, text))
    canvas = Canvas(
        entry.size // VQ16_SCALE, VQ16_SCALE, lambda: VQGAN(random_checkpoint(VQShape().shapes()))
    )
    if text:
        return TextLlamaGen(name, checkpoint, core, canvas, RandomText())
    return ClassLlamaGen(name, checkpoint, core, canvas)
