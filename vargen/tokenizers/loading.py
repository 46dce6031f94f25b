"""Loading an image tokenizer that the user names."""

from __future__ import annotations

from pathlib import Path

from vargen.models.checkpoints import open_checkpoint
from vargen.models.sources import locate
from vargen.tokenizers.base import ImageTokenizer


def load_tokenizer(source: str | Path) -> ImageTokenizer:
    """Read a LlamaGen VQ file or a diffusers `VQModel`'s folder, from disk or from the hub."""
    folder, file = locate(source)
    if file is None:
        from vargen.tokenizers.diffusers_vq import DiffusersTokenizer

        return DiffusersTokenizer.from_folder(folder)
    from vargen.tokenizers.vqgan import VQGAN

    return VQGAN(open_checkpoint(folder.file(file)))
