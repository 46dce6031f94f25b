"""Quantises weights into the kernel's layout."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.kernel.binding import GROUP, PANEL, Kernel, Matrix, check_status

PARTS = ("values", "scales", "gains")
BLOCK_WEIGHTS = 2**18  # quantised at a time, so that the temporaries stay in the cache


def round_up(size: int, unit: int) -> int:
    """The least multiple of `unit` that holds `size`."""
    return -(-size // unit) * unit


def padded_vector(vector: Tensor) -> Tensor:
    """A float32 copy of a norm's weight or a bias, padded with zeros like the matrices."""
    return F.pad(vector.float().cpu(), (0, -len(vector) % PANEL)).contiguous()


def quantise(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round [outputs, inputs] to int8, with a scale for each output and group of inputs.

    Each column is first stretched to the same range. Trained models pair their outlying
    activations with tiny weights, which would otherwise be rounded most coarsely.

    Returns:
        The `PARTS`: int8 [panels, padded inputs / 2, PANEL, 2], [panels, groups, PANEL], and
        [padded inputs].
    """
    gains = torch.maximum(weight.amax(0), -weight.amin(0)).float().clamp_(min=1e-20)
    outputs, inputs = (round_up(size, PANEL) for size in weight.shape)
    groups = round_up(inputs, GROUP) // GROUP
    values = torch.empty(outputs // PANEL, inputs // 2, PANEL, 2, dtype=torch.int8, device="cpu")
    scales = torch.empty(outputs // PANEL, groups, PANEL, dtype=torch.float32, device="cpu")
    # Seen as int16, a pair of weights moves as one element, which makes the transpose fast.
    pairs = values.view(torch.int16).squeeze(-1)
    panels = max(1, BLOCK_WEIGHTS // (inputs * PANEL))
    for index, block in enumerate(weight.split(panels * PANEL)):
        padding = (0, groups * GROUP - block.shape[1], 0, -len(block) % PANEL)
        block = F.pad(block / gains, padding).view(-1, PANEL, groups, GROUP)
        scale = block.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
        rounded = (block / scale).round_().to(torch.int8).flatten(2)[..., :inputs]
        where = slice(index * panels, (index + 1) * panels)
        pairs[where] = rounded.view(torch.int16).transpose(1, 2)
        scales[where] = scale.squeeze(-1).transpose(1, 2)
    return values, scales, padded_vector(gains)


def describe(values: Tensor, scales: Tensor, gains: Tensor, bias: Tensor | None = None) -> Matrix:
    """The kernel's view of a quantised matrix. The caller keeps the tensors alive."""
    return Matrix(
        values.data_ptr(),
        scales.data_ptr(),
        gains.data_ptr(),
        None if bias is None else bias.data_ptr(),
        2 * values.shape[1],
        PANEL * values.shape[0],
    )


class Int8Linear(torch.nn.Module):
    """One linear layer on the kernel, with the same arithmetic as the engine's."""

    def __init__(self, kernel: Kernel, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.kernel = kernel
        self.outputs, self.inputs = weight.shape
        self.tensors = (*quantise(weight), None if bias is None else padded_vector(bias))

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs] -> float32 [..., outputs]."""
        matrix = describe(*self.tensors)
        rows = x.float().cpu().flatten(0, -2).view(-1, self.inputs)
        rows = F.pad(rows, (0, matrix.inputs - self.inputs)).contiguous()
        out = rows.new_empty(len(rows), matrix.outputs)
        call = self.kernel.library.vargen_linear
        check_status(
            call(self.kernel.machine(), matrix, rows.data_ptr(), len(rows), out.data_ptr())
        )
        return out[:, : self.outputs].reshape(*x.shape[:-1], self.outputs)
