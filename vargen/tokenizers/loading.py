"""Loading an image tokenizer. Its keys tell its design."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import Checkpoint, open_checkpoint
from vargen.checkpoints.pickles import EMA
from vargen.checkpoints.places import Place, find_places, plain_place
from vargen.checkpoints.sources import locate
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.lookup_free import LookupFree
from vargen.tokenizers.maskgit import MaskGitVQ
from vargen.tokenizers.multi_scale import SMOOTHERS, MultiScaleVQ
from vargen.tokenizers.taming import TamingVQ
from vargen.tokenizers.vqgan import VQGAN

# The start of a key that only this design has, or only this and those above it.
_DESIGNS: dict[str, Callable[[Checkpoint], ImageTokenizer]] = {
    "decoder.conv_blocks.": VQGAN,
    SMOOTHERS: MultiScaleVQ,
    "decoder.mid_block.0.": LookupFree,
    "decoder.mid.0.": MaskGitVQ,
    "decoder.mid.block_1.": TamingVQ,
}
_VIDEO = "decoder.conv_in.0.conv3d."


def tokenizer_places(file: Checkpoint) -> list[Place]:
    """Where a file holds an image tokenizer."""
    marks = (*_DESIGNS, _VIDEO)
    return list(dict.fromkeys(place for mark in marks for place in find_places(file, [mark])))


def tokenizer_in(file: Checkpoint) -> Checkpoint:
    """A file's image tokenizer, without its trainer's prefix, EMA and loss; or else that file."""
    if not (places := tokenizer_places(file)):
        return file
    inner = plain_place(file, places, "an image tokenizer").read(file)
    modules = {key: key.partition(".")[0] for key in inner}
    return inner.renamed(
        lambda key: None if modules[key] == "loss" or EMA.search(modules[key]) else key
    )


def open_tokenizer(checkpoint: Checkpoint) -> ImageTokenizer:
    """Read a tokenizer's file, or the tokenizer that a trainer saved in a generator's."""
    checkpoint = tokenizer_in(checkpoint)
    for prefix, design in _DESIGNS.items():
        if any(key.startswith(prefix) for key in checkpoint):
            return design(checkpoint)
    raise checkpoint.refusal("an image tokenizer that vargen knows")


def load_tokenizer(source: str | Path, access: Access = DEFAULT_ACCESS) -> ImageTokenizer:
    """Read a tokenizer's file or a diffusers `VQModel`'s folder, from disk or from the hub."""
    folder, file = locate(source, access)
    if file in (None, "config.json"):
        from vargen.tokenizers.diffusers_vq import DiffusersTokenizer

        return DiffusersTokenizer.from_folder(folder)
    return open_tokenizer(open_checkpoint(folder.file(str(file))))
