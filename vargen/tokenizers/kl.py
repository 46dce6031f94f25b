"""MAR's KL-16 autoencoder, whose tokens are vectors and not codes."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import Checkpoint, Shapes, open_checkpoint, shapes_of
from vargen.checkpoints.sources import locate
from vargen.tokenizers.convolutional import ConvolutionalTokenizer, Levels, read_decoder
from vargen.tokenizers.layers import Chain, Layers, conv
from vargen.tokenizers.loading import tokenizer_in
from vargen.tokenizers.taming import decoder_layers
from vargen.utils.errors import VargenError

LATENT_SCALE = 0.2325
PUBLISHED_LEVELS = Levels((128, 128, 256, 256, 512), 3, 16)


def _layers(levels: Levels, channels: int) -> Layers:
    yield "post_quant_conv", conv(channels, levels.latent, 1)
    yield from decoder_layers(levels)


def stored_shapes(channels: int, levels: Levels = PUBLISHED_LEVELS) -> Shapes:
    """The keys and shapes that are read."""
    return shapes_of(Chain(_layers(levels, channels)))


class KLAutoencoder(ConvolutionalTokenizer):
    """Decodes float [images, rows, columns, channels], as the generator draws them."""

    design = "a KL autoencoder"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        checkpoint = tokenizer_in(checkpoint)
        if any(key.startswith("quantize.") for key in checkpoint):
            raise checkpoint.refusal(self.design)
        levels = Levels.infer(checkpoint, self.design)
        self.channels = checkpoint.shape("post_quant_conv.weight", 4, self.design)[1]
        self.decoder = read_decoder(checkpoint, Chain(_layers(levels, self.channels)))
        self.scale = levels.scale

    def code_map(self, codes: Tensor) -> Tensor:
        return (codes / LATENT_SCALE).permute(0, 3, 1, 2)

    def code_vectors(self) -> Tensor:
        """One for each channel, as it has no codebook."""
        return torch.eye(self.channels)

    def random_tokens(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(*shape, self.channels, generator=generator)


def load_autoencoder(source: str | Path, access: Access = DEFAULT_ACCESS) -> KLAutoencoder:
    """Read its file, from disk or from the hub."""
    folder, file = locate(source, access)
    if file is None:
        raise VargenError(f"{source} is a folder. Name the autoencoder's file, such as kl16.ckpt.")
    return KLAutoencoder(open_checkpoint(folder.file(str(file))))
