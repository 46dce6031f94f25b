"""Launches of the matrix products, for the model's pass and for a drafter's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vargen.kernels.triton import products
from vargen.kernels.triton.launch import launch
from vargen.kernels.triton.matrices import Matrix


@dataclass(frozen=True)
class Operand:
    """What a product reads.

    Attributes:
        x: [tokens, inputs], in the cache's type.
        squares: If the product must finish an RMSNorm with this `eps`, float32 [tokens, parts].
    """

    x: Tensor
    squares: Tensor | None = None
    eps: float = 0.0

    def arguments(self) -> dict[str, Any]:
        """As a kernel takes it."""
        parts = 0 if self.squares is None else self.squares.shape[1]
        return {**vars(self), "tokens": len(self.x), "parts": parts}


def product(
    matrix: Matrix,
    read: Operand,
    activation: str = "none",
    wanted: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """[tokens, outputs], or half as many under SwiGLU; by default in the type that it reads."""
    width = matrix.outputs // 2 if activation == "swiglu" else matrix.outputs
    out = read.x.new_empty(len(read.x), width, dtype=dtype)
    launch(
        products.project,
        matrix.grid(len(out)),
        **read.arguments(),
        **matrix.arguments(),
        wanted=wanted,
        out=out,
        ACTIVATION=activation,
    )
    return out


def add_product(
    matrix: Matrix,
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    gates: tuple[Tensor | None, Tensor | None] = (None, None),
    share: int = 1,
) -> tuple[Tensor, Operand | None]:
    """The new residual stream; and with an RMSNorm's weight, what the next product reads.

    Args:
        gates: Factors of the product, a row for each `share` tokens; and their bias.
    """
    out, read = torch.empty_like(residual), None
    if norm_weight is not None:
        read = Operand(x.new_empty(out.shape), out.new_empty(len(out), matrix.programs), eps)
    launch(
        products.project_residual,
        matrix.grid(len(out)),
        x=x,
        **matrix.arguments(),
        residual=residual,
        gates=gates[0],
        gate_bias=gates[1],
        norm_weight=norm_weight,
        out=out,
        scaled=read.x if read else None,
        squares=read.squares if read else None,
        tokens=len(out),
        share=share,
        gate_stride=0 if gates[0] is None else gates[0].stride(0),
    )
    return out, read
