"""LlamaGen's VQ-16 and VQ-8 tokenizers; Janus-Pro and LPD use the first."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes, shapes_of
from vargen.tokenizers.convolutional import CODEBOOK, CodebookTokenizer
from vargen.tokenizers.layers import (
    GROUPS,
    Attention,
    Chain,
    Downsample,
    Enlarging,
    Layers,
    Norm,
    Residual,
    conv,
)
from vargen.utils.arithmetic import rounded
from vargen.utils.errors import VargenError

VQ16_CODES = 16384
VQ16_SCALE = 16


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
        if any(width % GROUPS for width in widths):
            raise VargenError(f"{checkpoint.source} is not {kind}: it has {widths} channels.")
        latent = checkpoint.shape("post_quant_conv.weight", 4, kind)[0]
        return cls(widths, checkpoint.count(f"{levels}0.res.") - 1, latent, codes, code_size)

    @property
    def scale(self) -> int:
        """Pixels along the side of a cell."""
        return 2 ** (len(self.widths) - 1)

    def half(self, decodes: bool) -> Chain:
        """The network from code vectors to pixels, or the reverse, with no weights yet."""
        return Chain(self._decoder() if decodes else self._encoder())

    def shapes(self) -> Shapes:
        """The keys and shapes of a whole checkpoint."""
        halves = shapes_of(self.half(decodes=True)) | shapes_of(self.half(decodes=False))
        return halves | {CODEBOOK: (self.codes, self.code_size)}

    def _decoder(self) -> Layers:
        yield "post_quant_conv", conv(self.code_size, self.latent, 1)
        yield "decoder.conv_in", conv(self.latent, self.widths[-1])
        yield from self._middle("decoder")
        yield from self._levels(decodes=True)
        yield "decoder.norm_out", Norm(self.widths[0])
        yield "decoder.conv_out", conv(self.widths[0], 3)

    def _encoder(self) -> Layers:
        yield "encoder.conv_in", conv(3, self.widths[0])
        yield from self._levels(decodes=False)
        yield from self._middle("encoder")
        yield "encoder.norm_out", Norm(self.widths[-1])
        yield "encoder.conv_out", conv(self.widths[-1], self.latent)
        yield "quant_conv", conv(self.latent, self.code_size, 1)

    def _middle(self, half: str) -> Layers:
        wide = self.widths[-1]
        yield f"{half}.mid.0", Residual(wide, wide)
        yield f"{half}.mid.1", Attention(wide)
        yield f"{half}.mid.2", Residual(wide, wide)

    def _levels(self, decodes: bool) -> Layers:
        """They are numbered in the order in which they run. Only the coarsest attends."""
        widths, last = self.widths[::-1] if decodes else self.widths, len(self.widths) - 1
        for index, width in enumerate(widths):
            level = f"{'decoder' if decodes else 'encoder'}.conv_blocks.{index}"
            for block in range(self.blocks + decodes):
                inputs = width if block else widths[max(index - 1, 0)]
                yield f"{level}.res.{block}", Residual(inputs, width)
                if index == (0 if decodes else last):
                    yield f"{level}.attn.{block}", Attention(width)
            if index != last and decodes:
                yield f"{level}.upsample.conv", Enlarging(width)
            elif index != last:
                yield f"{level}.downsample", Downsample(width)


class VQGAN(CodebookTokenizer):
    """Its codes have unit length."""

    design = "LlamaGen's VQ"

    def __init__(self, checkpoint: Checkpoint) -> None:
        shape = VQShape.infer(checkpoint)
        checkpoint.require(shape.shapes(), ignore=("quantize.codebook_used",))
        decoder = checkpoint.fill(shape.half(decodes=True), ignore=("",))
        super().__init__(F.normalize(checkpoint[CODEBOOK].float(), dim=-1), decoder, shape.scale)
        self._shape, self._checkpoint = shape, checkpoint
        self._stored_codes = checkpoint[CODEBOOK].clone()

    def code_vectors(self) -> Tensor:
        # A method may choose tokens by these, so they are rounded by its arithmetic.
        return rounded(F.normalize, self._stored_codes).to(self.codebook)

    def load_encoder(self) -> Chain:
        return self._checkpoint.fill(self._shape.half(decodes=False), ignore=("",))

    def quantise(self, cells: Tensor) -> Tensor:
        return F.linear(cells, self.codebook).argmax(-1)
