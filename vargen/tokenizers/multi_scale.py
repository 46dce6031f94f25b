"""VAR's tokenizer: each scale's codes add a correction to one latent map."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.checkpoints.checkpoint import Checkpoint, Shapes, shapes_of
from vargen.tokenizers.convolutional import CODEBOOK, ConvolutionalTokenizer, Levels, read_decoder
from vargen.tokenizers.layers import Chain, Layers, conv
from vargen.tokenizers.taming import decoder_layers

SMOOTHERS = "quantize.quant_resi.qresi_ls."
PUBLISHED_LEVELS = Levels((160, 160, 320, 320, 640), 3, 32, attending=(4,))
SIDES_256 = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)
SIDES_512 = (1, 2, 3, 4, 6, 9, 13, 18, 24, 32)


def _layers(levels: Levels) -> Layers:
    yield "post_quant_conv", conv(levels.latent, levels.latent)
    yield from decoder_layers(levels, stacked=True)


def _quantiser_shapes(codes: int, size: int, smoothers: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {CODEBOOK: (codes, size)}
    for name in (f"{SMOOTHERS}{index}" for index in range(smoothers)):
        shapes |= {f"{name}.weight": (size, size, 3, 3), f"{name}.bias": (size,)}
    return shapes


def stored_shapes(levels: Levels, codes: int, smoothers: int = 4) -> Shapes:
    """The keys and shapes that are read."""
    return shapes_of(Chain(_layers(levels))) | _quantiser_shapes(codes, levels.latent, smoothers)


def choose_smoothers(scales: int, count: int) -> list[int]:
    """For each scale, the nearest of `count` evenly spaced convolutions.

    Ties fall as the authors' float64 arithmetic settles them, so its order of operations matters.
    """
    margin = 1 / 3 / count if count == 4 else 1 / 2 / count
    step = (1 - margin - margin) / max(count - 1, 1)
    marks = [index * step + margin for index in range(count - 1)] + [1 - margin]
    places = (scale / max(scales - 1, 1) for scale in range(scales))
    return [min(range(count), key=lambda index: abs(marks[index] - place)) for place in places]


def _resizers(sides: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Row or column weights that enlarge, and that shrink; each padded to [scales, full, full]."""
    eye = torch.eye(full := sides[-1], dtype=dtype)
    enlargers, shrinkers = eye.new_zeros(2, len(sides), full, full)
    for scale, side in enumerate(sides):
        identity = eye[None, None, :side, :side]
        enlargers[scale, :, :side] = F.interpolate(identity, (full, side), mode="bicubic")[0, 0]
        shrinkers[scale, :side] = F.adaptive_avg_pool1d(eye, side).T
    return enlargers, shrinkers


class Pyramid(nn.Module):
    """The quantiser, for one list of sides.

    Resizing and convolving are matrix products here: every device has those, and their rounding
    does not follow torch's choice of algorithm.
    """

    codebook: Tensor
    weights: Tensor
    biases: Tensor
    enlargers: Tensor
    shrinkers: Tensor

    def __init__(self, checkpoint: Checkpoint, sides: Sequence[int]) -> None:
        super().__init__()
        self.sides = tuple(sides)
        chosen = choose_smoothers(len(sides), checkpoint.count(SMOOTHERS))
        enlargers, shrinkers = _resizers(sides, torch.float32)
        tables = {
            "codebook": checkpoint[CODEBOOK],
            "weights": torch.stack([checkpoint[f"{SMOOTHERS}{i}.weight"] for i in chosen]),
            "biases": torch.stack([checkpoint[f"{SMOOTHERS}{i}.bias"] for i in chosen]),
            "enlargers": enlargers,
            "shrinkers": shrinkers,
        }
        for name, table in tables.items():
            self.register_buffer(name, table.float())

    def copy(self, dtype: torch.dtype) -> Pyramid:
        """One on the CPU that works in `dtype`."""
        other = copy.deepcopy(self).cpu().to(dtype)
        other.enlargers, other.shrinkers = _resizers(self.sides, dtype)
        return other

    def latents(self, codes: Tensor) -> Iterator[Tensor]:
        """The map after each scale, [images, channels, side, side] at the finest side.

        Args:
            codes: Whole scales from the first, int64 [images, tokens]. One with -1 adds nothing.
        """
        latent, start = self.codebook.new_zeros(()), 0
        for scale, side in enumerate(self.sides):
            if start >= codes.shape[1]:
                return
            grid = codes[:, start : start + side * side].unflatten(1, (side, side))
            vectors = F.embedding(grid.clamp(min=0), self.codebook).permute(0, 3, 1, 2)
            enlarger = self.enlargers[scale, :, :side]
            plain = enlarger @ vectors @ enlarger.T
            smooth = self.weights[scale].flatten(1) @ F.unfold(plain, 3, padding=1)
            change = (plain + (smooth + self.biases[scale, :, None]).view_as(plain)) / 2
            latent, start = latent + change * (grid >= 0)[:, :1, :1, None], start + side * side
            yield latent

    def shrink(self, latent: Tensor, scale: int) -> Tensor:
        """Average a map down to a scale's cells, [images, cells, channels]."""
        shrinker = self.shrinkers[scale, : self.sides[scale]]
        return (shrinker @ latent @ shrinker.T).flatten(2).mT


class MultiScaleVQ(ConvolutionalTokenizer):
    """One file serves every list of sides, so a model gives it its own with `use_sides`."""

    design = "VAR's multi-scale VQ"
    multi_scale = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        levels = Levels.infer(checkpoint, self.design)
        codes, _ = checkpoint.shape(CODEBOOK, 2, self.design)
        expected = _quantiser_shapes(codes, levels.latent, checkpoint.count(SMOOTHERS) or 1)
        checkpoint.require(expected, ignore=("",))
        self.decoder, self.scale = read_decoder(checkpoint, Chain(_layers(levels))), levels.scale
        self._checkpoint = checkpoint
        self.pyramid = Pyramid(checkpoint, SIDES_256)

    def use_sides(self, sides: Sequence[int]) -> None:
        """From now on, take codes for maps of these sides."""
        self.pyramid = Pyramid(self._checkpoint, sides).to(self.pyramid.codebook)

    def code_map(self, codes: Tensor) -> Tensor:
        *_, latent = self.pyramid.latents(codes)
        return latent

    def code_vectors(self) -> Tensor:
        return self.pyramid.codebook
