"""LlamaGen's VQ-16 and VQ-8 tokenizers; Janus-Pro uses the first. Names follow their files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.engine.kernel.binding import PANEL, Kernel
from vargen.engine.kernel.convolution import convolution_kernel, convolve
from vargen.errors import VargenError
from vargen.models.checkpoints import Checkpoint, Shapes, shapes_of
from vargen.tokenizers.base import ImageTokenizer

CODEBOOK = "quantize.embedding.weight"
VQ16_CODES = 16384
VQ16_SCALE = 16
_GROUPS = 32


def _conv(inputs: int, outputs: int, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


def _pointwise(conv: nn.Module, x: Tensor) -> Tensor:
    """A 1x1 convolution as a matrix product: torch picks its convolution by the thread count."""
    if not isinstance(conv, nn.Conv2d):
        return conv(x)
    return F.linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


class _Norm(nn.GroupNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(_GROUPS, channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        # Activations lie channels last, which suits the convolutions. There torch's CPU kernel
        # takes the variance from raw squares, and loses digits unless the groups are centred.
        means = x.mean((2, 3)).unflatten(1, (_GROUPS, -1))
        means = means.mean(2, keepdim=True).expand_as(means).flatten(1)
        return super().forward(x - means[..., None, None])


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _Norm(inputs), _conv(inputs, outputs)
        self.norm2, self.conv2 = _Norm(outputs), _conv(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else _conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        change = x
        for norm, conv in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            change = F.silu(norm(change), inplace=True)
            change = conv(change)  # a step of its own, so that the norm's input is freed first
        return change.add_(self.nin_shortcut(x))

    def fused(self, kernel: Kernel, x: Tensor) -> Tensor:
        """`forward` for one image on the kernel. It overwrites `x`."""
        change = convolve(kernel, x, self.conv1, self.norm1)
        shortcut = _pointwise(self.nin_shortcut, x)
        return convolve(kernel, change, self.conv2, self.norm2, onto=shortcut)


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _Norm(channels)
        self.q, self.k, self.v, self.proj_out = (_conv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (part(normed).flatten(2).mT[:, None] for part in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))

    def fused(self, kernel: Kernel, x: Tensor) -> Tensor:
        """`forward` for one image. Channels last, the norm would vary with the thread count."""
        norm = self.norm
        normed = F.group_norm(x.contiguous(), _GROUPS, norm.weight, norm.bias, norm.eps)
        normed = normed.contiguous(memory_format=torch.channels_last)
        q, k, v = (_pointwise(f, normed).flatten(2).mT[:, None] for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape)
        return x + _pointwise(self.proj_out, mixed)


class _Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = _conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))

    def fused(self, kernel: Kernel, x: Tensor) -> Tensor:
        """`forward` for one image on the kernel."""
        return convolve(kernel, x, self.conv, upsample=True)


class _Downsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


_Fusable = _Residual | _Attention | _Upsample


class _Coder(nn.Module):
    """The encoder, or its mirror image, the decoder. Only the coarsest level attends."""

    def __init__(self, widths: Sequence[int], blocks: int, latent: int, decodes: bool) -> None:
        """`widths` has each level's channels, finest first."""
        super().__init__()
        widths = widths[::-1] if decodes else widths
        coarsest, last = (0 if decodes else len(widths) - 1), len(widths) - 1
        wide = widths[coarsest]
        self.conv_in = _conv(latent if decodes else 3, widths[0])
        self.mid = nn.Sequential(_Residual(wide, wide), _Attention(wide), _Residual(wide, wide))
        self.conv_blocks = nn.ModuleList()
        steps: list[nn.Module] = []
        for index, width in enumerate(widths):
            res, attn = nn.ModuleList(), nn.ModuleList()
            level = nn.ModuleDict({"res": res, "attn": attn})
            for block in range(blocks):
                res.append(_Residual(width if block else widths[max(index - 1, 0)], width))
                steps.append(res[-1])
                if index == coarsest:
                    steps.append(attn.append(_Attention(width))[-1])
            if index != last:
                steps.append(_Upsample(width) if decodes else _Downsample(width))
                level["upsample" if decodes else "downsample"] = steps[-1]
            self.conv_blocks.append(level)
        self.norm_out = _Norm(widths[-1])
        self.conv_out = _conv(widths[-1], 3 if decodes else latent)
        body = [*self.mid, *steps] if decodes else [*steps, *self.mid]
        # One flat list, so that each activation is freed as soon as the next exists.
        self._steps = [self.conv_in, *body]

    def forward(self, x: Tensor) -> Tensor:
        for step in self._steps:
            x = step(x)
        x = F.silu(self.norm_out(x), inplace=True)
        return self.conv_out(x)

    def fused(self, kernel: Kernel, x: Tensor) -> Tensor:
        """`forward` for one image, with the costly steps on the kernel."""
        x = self.conv_in(x) if x.shape[1] % PANEL else convolve(kernel, x, self.conv_in)
        for step in self._steps[1:]:
            x = step.fused(kernel, x) if isinstance(step, _Fusable) else step(x)
        return convolve(kernel, x, self.conv_out, self.norm_out)


@dataclass(frozen=True)
class VQShape:
    """The sizes of a tokenizer; the defaults are VQ-16's. `widths` run from the finest level."""

    widths: tuple[int, ...] = (128, 128, 256, 256, 512)
    blocks: int = 2
    latent: int = 256
    codes: int = VQ16_CODES
    code_size: int = 8

    @classmethod
    def infer(cls, checkpoint: Checkpoint) -> VQShape:
        """Read the sizes off a checkpoint's decoder."""
        kind, levels = "a LlamaGen image tokenizer", "decoder.conv_blocks."
        codes, code_size = checkpoint.shape(CODEBOOK, 2, kind)
        widths = tuple(
            checkpoint.shape(f"{levels}{index}.res.0.conv1.weight", 4, kind)[0]
            for index in reversed(range(checkpoint.count(levels) or 1))
        )
        if any(width % _GROUPS for width in widths):
            raise VargenError(f"{checkpoint.source} is not {kind}: it has {widths} channels.")
        latent = checkpoint.shape("post_quant_conv.weight", 4, kind)[0]
        return cls(widths, checkpoint.count(f"{levels}0.res.") - 1, latent, codes, code_size)

    @property
    def scale(self) -> int:
        """Pixels along the side of a cell."""
        return 2 ** (len(self.widths) - 1)

    def half(self, decodes: bool) -> nn.Sequential:
        """The network from code vectors to pixels, or the reverse, with no weights yet."""
        half = nn.Sequential()
        with torch.device("meta"):
            coder = _Coder(self.widths, self.blocks + decodes, self.latent, decodes)
            if decodes:
                half.add_module("post_quant_conv", _conv(self.code_size, self.latent, 1))
                half.add_module("decoder", coder)
            else:
                half.add_module("encoder", coder)
                half.add_module("quant_conv", _conv(self.latent, self.code_size, 1))
        return half

    def shapes(self) -> Shapes:
        """The keys and shapes of a whole checkpoint."""
        halves = shapes_of(self.half(decodes=True)) | shapes_of(self.half(decodes=False))
        return halves | {CODEBOOK: (self.codes, self.code_size)}


class VQGAN(ImageTokenizer):
    """Reads the decoder at once, and the encoder when it is first needed."""

    codebook: Tensor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._shape = VQShape.infer(checkpoint)
        checkpoint.require(self._shape.shapes(), ignore=("quantize.codebook_used",))
        self._checkpoint = checkpoint
        self.scale = self._shape.scale
        self.register_buffer("codebook", F.normalize(checkpoint[CODEBOOK].float(), dim=-1))
        self.decoder = self._read_half(decodes=True)
        self.encoder: nn.Module | None = None

    def _read_half(self, decodes: bool) -> nn.Sequential:
        half = self._checkpoint.fill(self._shape.half(decodes), ignore=("",))
        return half.to(self.codebook.device, self.codebook.dtype)

    def kernel(self) -> Kernel | None:
        """The CPU kernel, if `decode` would run on it now. It computes no gradients."""
        learns = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        suits = self.codebook.is_cpu and self.codebook.dtype == torch.float32
        return convolution_kernel() if suits and not learns else None

    def decode(self, codes: Tensor) -> Tensor:
        kernel = self.kernel()
        if kernel is None or not len(codes):
            return self.decode_plainly(codes)
        widen, coder = self.decoder
        assert isinstance(coder, _Coder)
        images = self.code_map(codes).split(1)
        return torch.cat([coder.fused(kernel, _pointwise(widen, image)) for image in images])

    def decode_plainly(self, codes: Tensor) -> Tensor:
        """`decode` with torch's own convolutions and norms."""
        return self.decoder(self.code_map(codes))

    def code_map(self, codes: Tensor) -> Tensor:
        """[images, rows, columns] -> the decoder's input, [images, code size, rows, columns]."""
        return F.embedding(codes, self.codebook).permute(0, 3, 1, 2)

    def latents(self, pixels: Tensor) -> Tensor:
        """[images, 3, H, W] -> [images, code size, rows, columns], before quantising."""
        if self.encoder is None:
            self.encoder = self._read_half(decodes=False)
        return self.encoder(pixels)

    def encode(self, pixels: Tensor) -> Tensor:
        # The codes have unit length, so the nearest is the one with the largest product.
        cells = self.latents(pixels).permute(0, 2, 3, 1)
        return torch.stack([F.linear(image, self.codebook).argmax(-1) for image in cells])

    def code_vectors(self) -> Tensor:
        return self.codebook
