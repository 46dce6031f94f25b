"""The bundled model's tokenizer: a codebook of pixel patches, and a decoder that smooths them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.arithmetic import wide


def to_patches(pixels: Tensor, scale: int) -> Tensor:
    """[images, 3, H, W] -> [images, H / scale, W / scale, 3 * scale * scale]."""
    return F.pixel_unshuffle(pixels, scale).permute(0, 2, 3, 1)


def nearest_codes(patches: Tensor, codebook: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Squared distances to each patch's nearest codes, and those codes; both [..., count]."""
    found = [
        torch.cdist(block, codebook).topk(count, largest=False)
        for block in patches.flatten(0, -2).split(16_384)
    ]
    shape = (*patches.shape[:-1], count)
    distances, codes = (torch.cat(parts).view(shape) for parts in zip(*found, strict=True))
    return distances.square(), codes


class PatchTokenizer(ImageTokenizer):
    """Each code is a patch. A small residual network corrects it from its neighbours."""

    codebook: Tensor

    def __init__(self, codes: int, scale: int, width: int, blocks: int) -> None:
        super().__init__()
        self.scale = scale
        size = 3 * scale * scale
        self.register_buffer("codebook", torch.zeros(codes, size))
        self.first = nn.Conv2d(size, width, 3, padding=1, padding_mode="replicate")
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, width, 1)
            )
            for _ in range(blocks)
        )
        self.last = nn.Conv2d(width, size, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)  # training starts from the plain patches

    def decode(self, codes: Tensor) -> Tensor:
        patches = F.embedding(codes, self.codebook).permute(0, 3, 1, 2)
        x = self.first(patches)
        for block in self.blocks:
            x = x + block(x)
        return F.pixel_shuffle(patches + self.last(x), self.scale)

    def encode(self, pixels: Tensor) -> Tensor:
        patches = wide(to_patches(pixels, self.scale))
        return nearest_codes(patches, wide(self.codebook), 1)[1].squeeze(-1)

    def code_vectors(self) -> Tensor:
        return self.codebook
