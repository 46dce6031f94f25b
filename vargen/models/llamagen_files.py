"""Opening a LlamaGen file. It holds no configuration, so its tensors and its name must tell."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path

from vargen.errors import VargenError
from vargen.models.catalog import (
    CATALOG,
    LLAMAGEN_REPOS,
    LLAMAGEN_TEXT_ENCODER,
    LLAMAGEN_TOKENIZERS,
    Entry,
)
from vargen.models.checkpoints import Checkpoint, open_checkpoint
from vargen.models.core import CoreConfig
from vargen.models.llamagen import (
    CLASS_TABLE,
    NULL_CAPTION,
    Canvas,
    ClassLlamaGen,
    LlamaGen,
    TextLlamaGen,
    stored_shapes,
)
from vargen.models.sources import Folder, locate
from vargen.models.t5 import T5Encoder
from vargen.sampling import check_number
from vargen.tokenizers.vqgan import CODEBOOK, VQ16_CODES, VQ16_SCALE, VQGAN

_KIND = "a LlamaGen generator"
_NO_TEXT = "{} draws classes, so it has no text_encoder. Omit it."
_PUBLISHED = [entry for entry in CATALOG.values() if entry.family == "llamagen"]


def open_llamagen(
    folder: Folder,
    file: str,
    name: str,
    size: int | None,
    heads: int | None,
    scale: int,
    text_encoder: str | Path | None,
) -> LlamaGen:
    """See `load_model`. `scale` is the tokenizer's."""
    entry = next((entry for entry in _PUBLISHED if entry.file == file), None)
    if entry and isinstance(folder.place, str):  # before the download
        _check_options(entry, size, heads, text_encoder)
    side = _side(file, size, scale)
    checkpoint = open_checkpoint(folder.file(file))
    if CODEBOOK in checkpoint:
        raise VargenError(
            f"{name} is an image tokenizer, not a generator. Pass it as the tokenizer, and a file "
            "such as c2i_B_256.pt as the model."
        )
    core = _infer_core(checkpoint, heads)
    if entry and entry.shape and entry.shape.width == core.width:
        _check_options(entry, size, heads, text_encoder)
    text = NULL_CAPTION in checkpoint
    condition = checkpoint.shape(NULL_CAPTION if text else CLASS_TABLE, 2, _KIND)
    checkpoint.require(stored_shapes(core, condition, text), ignore=("freqs_cis",))
    if side is None:
        raise VargenError(
            f"The name {file} does not tell the size that it was trained at. Give size in pixels "
            "(--size), such as 256, 384 or 512."
        )

    tokenizer = partial(_own_tokenizer, folder, "text" if text else "class", core.vocab_size)
    canvas = Canvas(side, scale, tokenizer)
    if not text:
        if text_encoder is not None:
            raise VargenError(_NO_TEXT.format(name))
        return ClassLlamaGen(name, checkpoint, core, canvas)
    place = Folder(LLAMAGEN_TEXT_ENCODER) if text_encoder is None else locate(text_encoder)[0]
    return TextLlamaGen(name, checkpoint, core, canvas, T5Encoder(place, condition[1]))


def _check_options(entry: Entry, size: int | None, heads: int | None, text_encoder: object) -> None:
    """Options that contradict a published file would load cleanly and draw noise."""
    file = entry.file
    if size not in (None, entry.size):
        raise VargenError(
            f"{file} draws {entry.size} px pictures, but size={size} was requested. Omit size, or "
            "run `vargen models` to find a model of that size."
        )
    if entry.shape and heads not in (None, entry.shape.heads):
        raise VargenError(
            f"{file} has {entry.shape.heads} attention heads, not {heads}. Omit heads."
        )
    if text_encoder is not None and entry.prompts == "class":
        raise VargenError(_NO_TEXT.format(file))


def _side(file: str, size: int | None, scale: int) -> int | None:
    """Cells along a side, if anything tells. Files of different sizes have equal shapes."""
    if size is None:
        named = set(re.findall(r"(?<!\d)(?:256|384|512)(?!\d)", file))
        return int(named.pop()) // scale if len(named) == 1 else None
    size = check_number("size", size, scale, 4096, whole=True)
    if size % scale:
        raise VargenError(f"size must be a multiple of {scale}, such as {size - size % scale}.")
    return size // scale


def _infer_core(checkpoint: Checkpoint, heads: int | None) -> CoreConfig:
    codes, width = checkpoint.shape("tok_embeddings.weight", 2, _KIND)
    ffn_width, _ = checkpoint.shape("layers.0.feed_forward.w1.weight", 2, _KIND)
    if heads is None:
        heads = next((e.shape.heads for e in _PUBLISHED if e.shape and e.shape.width == width), 0)
        if not heads:
            raise VargenError(
                f"{checkpoint.source} has width {width}, which no published LlamaGen has, and does "
                "not record its number of attention heads. Give heads (--heads)."
            )
    heads = check_number("heads", heads, 1, width, whole=True)
    # 2-D RoPE turns channel pairs, half of them by the row and half by the column.
    if width % (4 * heads):
        fitting = [str(count) for count in range(1, width // 16 + 1) if width % (4 * count) == 0]
        raise VargenError(f"heads={heads} does not fit width {width}. Use {', '.join(fitting)}.")
    layers = checkpoint.count("layers.")
    return CoreConfig(width, layers, heads, heads, width // heads, ffn_width, codes)


def _own_tokenizer(folder: Folder, prompts: str, codes: int) -> VQGAN:
    """The two VQ-16 files have the same shapes and different weights; only the name tells."""
    file = LLAMAGEN_TOKENIZERS[prompts]
    fix = f"Put {file} beside the checkpoint, or name the tokenizer (--tokenizer)."
    if isinstance(folder.place, Path) and (folder.place / file).exists():
        path = folder.place / file
    elif codes != VQ16_CODES:
        raise VargenError(f"No published tokenizer has this model's {codes} codes. {fix}")
    else:
        try:
            path = Folder(LLAMAGEN_REPOS[prompts]).file(file)
        except VargenError as error:
            if isinstance(folder.place, str):
                raise
            raise VargenError(f"The image tokenizer is missing. {fix} {error}") from error
    tokenizer = VQGAN(open_checkpoint(path))
    if tokenizer.scale != VQ16_SCALE or len(tokenizer.code_vectors()) < codes:
        raise VargenError(
            f"{path} has {len(tokenizer.code_vectors())} codes of {tokenizer.scale} px, not "
            f"{codes} of {VQ16_SCALE} px. Name the model's own tokenizer (--tokenizer)."
        )
    return tokenizer
