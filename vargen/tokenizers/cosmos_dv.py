"""NVIDIA's video tokenizer DV8x16x16 (arXiv 2501.03575): wavelets, convolutions and FSQ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import Checkpoint, Shapes, open_checkpoint, shapes_of
from vargen.checkpoints.sources import locate
from vargen.tokenizers.base import VideoTokenizer
from vargen.tokenizers.causal_layers import (
    Chain,
    Conv,
    Downsample,
    Middle,
    Norm,
    Residual,
    Upsample,
    each_frame,
    pair,
)
from vargen.tokenizers.loading import tokenizer_in

HALVES = ("encoder", "decoder")  # each is published as NAME.jit
LEVELS = (8, 8, 8, 5, 5, 5)
PUBLISHED_WIDTH = 128
_KIND = "the Cosmos tokenizer DV8x16x16"
_PATCH = 4  # frames, rows and columns that two Haar transforms fold into channels
_BANDS, _LATENT = 3 * _PATCH**3, 16
# Constants, and two convolutions that older code creates and never calls.
_UNUSED = (
    *("encoder.patcher3d.", "decoder.unpatcher3d.", "quantizer.", "inv_quant.quantizer."),
    *("encoder.down.1.downsample.conv2.", "decoder.up.2.upsample.conv1."),
)


def _butterfly(x: Tensor) -> Tensor:
    """Sums and differences along each of the axes 1, 2 and 3, which have size 2."""
    for axis in (1, 2, 3):
        first, second = x.unbind(axis)
        x = torch.stack((first + second, first - second), dim=axis)
    return x


def haar(x: Tensor) -> Tensor:
    """[clips, C, T, H, W] -> [clips, 8C, T/2, H/2, W/2], with the bands outside the channels."""
    blocks = x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return _butterfly(blocks.permute(0, 3, 5, 7, 1, 2, 4, 6)).flatten(1, 4) / 8


def inverse_haar(x: Tensor) -> Tensor:
    """Undoes `haar`."""
    blocks = _butterfly(x.unflatten(1, (2, 2, 2, -1))).permute(0, 4, 5, 1, 6, 2, 7, 3)
    return blocks.flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _radix(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each channel's levels, and what 1 in it adds to a code."""
    units = [math.prod(LEVELS[:index]) for index in range(len(LEVELS))]
    return torch.tensor(LEVELS, device=device), torch.tensor(units, device=device)


def quantise(latents: Tensor) -> Tensor:
    """Finite scalar quantisation: float32 [..., 6] -> int64 [...]."""
    levels, units = _radix(latents.device)
    half, offset = 1.001 * (levels - 1) / 2, (1 - levels % 2) / 2
    steps = (half * torch.tanh(latents + torch.atanh(offset / half)) - offset).round()
    return ((steps.long() + levels // 2) * units).sum(-1)


def dequantise(codes: Tensor) -> Tensor:
    """int64 [...] -> float32 [..., 6]."""
    levels, units = _radix(codes.device)
    return (codes[..., None] // units % levels - levels // 2) / (levels // 2)


class _Level(nn.Module):
    """Residual blocks, and then perhaps a change of size."""

    def __init__(self, inputs: int, outputs: int, blocks: int, **resize: nn.Module) -> None:
        super().__init__()
        self.block = Chain(Residual(outputs if i else inputs, outputs) for i in range(blocks))
        for name, layer in resize.items():
            self.add_module(name, layer)

    def forward(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        blocks, *resize = self.children()
        frames = each_frame(blocks, frames)
        return resize[0](frames) if resize else frames


class _Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 4 * width
        self.conv_in = pair(_BANDS, width)
        self.down = nn.ModuleList(
            [
                _Level(width, 2 * width, 2, downsample=Downsample(2 * width, in_time=True)),
                _Level(2 * width, wide, 2, downsample=Downsample(wide, in_time=False)),
                _Level(wide, wide, 2),
            ]
        )
        self.mid, self.norm_out, self.conv_out = Middle(wide), Norm(wide), pair(wide, _LATENT)

    def forward(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        frames = each_frame(self.conv_in, frames)
        for level in self.down:
            frames = level(frames)
        frames = (F.silu(self.norm_out(x)) for x in each_frame(self.mid, frames))
        return each_frame(self.conv_out, frames)


class _Decoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 4 * width
        self.conv_in, self.mid = pair(_LATENT, wide), Middle(wide)
        self.up = nn.ModuleList(
            [
                _Level(wide, 2 * width, 3),
                _Level(wide, wide, 3, upsample=Upsample(wide, in_time=True)),
                _Level(wide, wide, 3, upsample=Upsample(wide, in_time=False)),
            ]
        )
        self.norm_out, self.conv_out = Norm(2 * width), pair(2 * width, _BANDS)

    def forward(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        frames = each_frame(self.mid, each_frame(self.conv_in, frames))
        for level in reversed(self.up):
            frames = level(frames)
        return each_frame(self.conv_out, (F.silu(self.norm_out(x)) for x in frames))


class CosmosDV(VideoTokenizer):
    """Causal both ways: the first frames of a clip give the same tokens and pixels alone."""

    scale, frame_scale = 16, 8
    design = _KIND

    def __init__(self, width: int = PUBLISHED_WIDTH) -> None:
        """It has no weights yet; see `read`."""
        super().__init__()
        with torch.device("meta"):
            self.encoder, self.quant_conv = _Encoder(width), Conv(_LATENT, len(LEVELS))
            self.decoder, self.post_quant_conv = _Decoder(width), Conv(len(LEVELS), _LATENT)

    @classmethod
    def read(cls, *files: Checkpoint) -> CosmosDV:
        """From checkpoints that hold both halves between them. Of equal keys the first counts."""
        weights = {key: x for file in reversed(files) for key, x in file.weights.items()}
        whole = Checkpoint(" with ".join(dict.fromkeys(file.source for file in files)), weights)
        width = whole.shape("encoder.conv_in.0.conv3d.weight", 5, _KIND)[0]
        return whole.fill(cls(width), ignore=_UNUSED)

    def latents(self, pixels: Tensor) -> Tensor:
        """What `encode` quantises, [clips, frames, rows, columns, 6]."""
        groups = [pixels[:, :, :1].expand(-1, -1, _PATCH, -1, -1)]
        groups += [pixels[:, :, at : at + _PATCH] for at in range(1, pixels.shape[2], _PATCH)]
        frames = (_channels_last(haar(haar(group))[:, :, 0]) for group in groups)
        return torch.stack([*each_frame(self.quant_conv, self.encoder(frames))], 1).movedim(2, -1)

    def encode(self, pixels: Tensor) -> Tensor:
        return quantise(self.latents(pixels))

    def decode(self, codes: Tensor) -> Tensor:
        frames = (_channels_last(x.movedim(-1, 1)) for x in dequantise(codes).unbind(1))
        bands = self.decoder(each_frame(self.post_quant_conv, frames))
        groups = [inverse_haar(inverse_haar(x[:, :, None])) for x in bands]
        return torch.cat(groups, dim=2)[:, :, _PATCH - 1 :]

    def code_vectors(self) -> Tensor:
        return dequantise(torch.arange(math.prod(LEVELS)))


def _channels_last(frame: Tensor) -> Tensor:
    return frame.contiguous(memory_format=torch.channels_last)


def stored_shapes(width: int = PUBLISHED_WIDTH) -> Shapes:
    """The keys and shapes of both halves, without their constants."""
    return shapes_of(CosmosDV(width))


def load_video_tokenizer(source: str | Path, access: Access = DEFAULT_ACCESS) -> CosmosDV:
    """From a folder or hub id with encoder.jit and decoder.jit, or from a file.

    A file may hold both halves. One that it lacks is read from beside it.
    """
    folder, name = locate(source, access)
    files = [tokenizer_in(open_checkpoint(folder.file(name)))] if name else []
    held = [h for h in HALVES for file in files if f"{h}.conv_in.0.conv3d.weight" in file]
    if files and not held:
        raise files[0].refusal(_KIND)
    files += [open_checkpoint(folder.file(f"{half}.jit")) for half in HALVES if half not in held]
    return CosmosDV.read(*files)
