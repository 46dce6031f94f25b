"""Quantises weights into the kernel's layout."""

from __future__ import annotations

import functools
import math
import mmap
import sys
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.kernels.cpu.binding import GROUP, OFFSET, PANEL, QUAD, Kernel, Matrix, check_status
from vargen.utils.arithmetic import rounded, wide

HUGE_PAGE = 2**21
PARTS = ("values", "scales", "gains")
BLOCK_WEIGHTS = 2**18  # quantised at a time, so that the temporaries stay in the cache


def round_up(size: int, unit: int) -> int:
    """The least multiple of `unit` that holds `size`."""
    return -(-size // unit) * unit


def padded_vector(vector: Tensor) -> Tensor:
    """A float32 copy of a norm's weight or a bias, padded with zeros like the matrices."""
    return F.pad(vector.float().cpu(), (0, -len(vector) % PANEL)).contiguous()


def empty_values(*shape: int) -> Tensor:
    """uint8, in huge pages where Linux offers them: a step then misses the TLB far less."""
    if sys.platform != "linux" or math.prod(shape) < HUGE_PAGE:
        return torch.empty(shape, dtype=torch.uint8, device="cpu")
    # Linux aligns a mapping to huge pages only if its length is a multiple of them.
    pages = mmap.mmap(-1, round_up(math.prod(shape), HUGE_PAGE), mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel that was built without them
        pages.madvise(mmap.MADV_HUGEPAGE, 0, math.prod(shape) // HUGE_PAGE * HUGE_PAGE)
    return torch.frombuffer(pages, dtype=torch.uint8, count=math.prod(shape)).view(shape)


def lengths(weight: Tensor, dim: int) -> Tensor:
    """Of the columns (0) or rows (1); in float64, so that torch's order of sums cannot show."""
    blocks = weight.split(max(1, BLOCK_WEIGHTS // weight.shape[1]))
    squares = (block.double().square().sum(dim) for block in blocks)
    return (torch.cat(list(squares)) if dim else functools.reduce(torch.add, squares)).sqrt()


def _mean_row(weight: Tensor) -> Tensor:
    sums = (wide(part).sum(0) for part in weight.split(1024))
    return (functools.reduce(torch.add, sums) / len(weight)).float()


def quantise(
    kernel: Kernel, weight: Tensor, head: bool = False, bits: int = 8, sizes: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Round [outputs, inputs] to 8 or 4 bits, with a scale for each output and group of inputs.

    Trained models pair their outlying activations with tiny weights. So each column is first
    stretched, and its activation shrunk, until the two share the unevenness; see also `hadamard`.
    A `head` also loses its mean row, which moves all logits alike but would take most of the bits.

    Args:
        sizes: At 4 bits, how large each input tends to be, [inputs]. The larger get finer weights.

    Returns:
        The `PARTS`: uint8 [panels, padded inputs / QUAD, PANEL, QUAD] or half as many quads,
        [panels, groups, PANEL], and [padded inputs].
    """
    centre = _mean_row(weight) if head else 0.0
    if bits == 8:
        reach = torch.maximum(weight.amax(0).float() - centre, centre - weight.amin(0).float())
    else:  # all the error is now the weights', and these gains make its variance least
        reach = (lengths(weight, dim=0) / (1 if sizes is None else sizes)).float()
    gains = rounded(torch.sqrt, reach.clamp_(min=1e-20))
    outputs, inputs = (round_up(size, PANEL) for size in weight.shape)
    groups = round_up(inputs, GROUP) // GROUP
    values = empty_values(outputs // PANEL, inputs * bits // 8 // QUAD, PANEL, QUAD)
    scales = torch.empty(outputs // PANEL, groups, PANEL, dtype=torch.float32, device="cpu")
    # Seen as int32, a quad of weights moves as one element, which makes the transpose fast.
    quads = values.view(torch.int32).squeeze(-1)
    panels = max(1, BLOCK_WEIGHTS // (inputs * PANEL))
    for index, block in enumerate(weight.split(panels * PANEL)):
        padding = (0, inputs - block.shape[1], 0, -len(block) % PANEL)
        block = F.pad((block.float() - centre) / gains, padding).contiguous()
        kernel.library.vargen_hadamard(kernel.machine(), block.data_ptr(), *block.shape)
        where = slice(index * panels, (index + 1) * panels)
        if bits == 4:
            targets = (values[where].data_ptr(), scales[where].data_ptr())
            count = len(block) // PANEL
            kernel.library.vargen_pack(kernel.machine(), block.data_ptr(), count, inputs, *targets)
            continue
        block = F.pad(block, (0, groups * GROUP - inputs)).view(-1, PANEL, groups, GROUP)
        scale = block.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
        codes = (block / scale).round_().add_(OFFSET).to(torch.uint8).flatten(2)[..., :inputs]
        quads[where] = codes.view(torch.int32).transpose(1, 2)
        scales[where] = scale.squeeze(-1).transpose(1, 2)
    return values, scales, padded_vector(gains)


def describe(values: Tensor, scales: Tensor, gains: Tensor, bias: Tensor | None = None) -> Matrix:
    """The kernel's view of a quantised matrix. The caller keeps the tensors alive."""
    return Matrix(
        values.data_ptr(),
        scales.data_ptr(),
        gains.data_ptr(),
        None if bias is None else bias.data_ptr(),
        len(gains),
        PANEL * values.shape[0],
        QUAD * values.shape[1] < len(gains),
    )


def multiply(kernel: Kernel, matrix: Matrix, x: Tensor) -> Tensor:
    """[..., inputs] -> float32 [..., padded outputs]."""
    rows = x.float().cpu().flatten(0, -2).view(-1, x.shape[-1])
    rows = F.pad(rows, (0, matrix.inputs - x.shape[-1])).contiguous()
    out = rows.new_empty(len(rows), matrix.outputs)
    call = kernel.library.vargen_linear
    check_status(call(kernel.machine(), matrix, rows.data_ptr(), len(rows), out.data_ptr()))
    return out.view(*x.shape[:-1], matrix.outputs)


class Int8Linear(torch.nn.Module):
    """One linear layer on the kernel, with the same arithmetic as the engine's."""

    def __init__(
        self,
        kernel: Kernel,
        weight: Tensor,
        bias: Tensor | None = None,
        head: bool = False,
        bits: int = 8,
    ) -> None:
        super().__init__()
        self.kernel = kernel
        self.outputs, self.inputs = weight.shape
        self.tensors = (
            *quantise(kernel, weight, head, bits),
            None if bias is None else padded_vector(bias),
        )

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs] -> float32 [..., outputs]."""
        return multiply(self.kernel, describe(*self.tensors), x)[..., : self.outputs]
