"""The kernel's view of vargen's own drafters; see `drafter.h`."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.kernels.cpu.binding import PANEL, Kernel, Matrix, Network, fields
from vargen.kernels.cpu.matrices import describe, padded_vector, quantise


class Drafter(Structure):
    """The weights. The head's are the model's own."""

    _fields_ = (
        *fields(Matrix, "context mix gate head_hidden head"),
        ("blocks", POINTER(Matrix)),
        *fields(c_void_p, "kinds codes ones"),
        *fields(c_int64, "block_count width vocab rank"),
        ("norm_eps", c_double),
    )


class PackedDrafter:
    """A drafter's weights at int8. The caller keeps the model's `Network` and its tensors alive.

    Attributes:
        view: What the kernel reads.
    """

    def __init__(
        self, kernel: Kernel, weights: Mapping[str, Tensor], norm_eps: float, model: Network
    ) -> None:
        """`weights` are the state dict of either kind of drafter, in float32."""
        self._held: list[Tensor] = []

        def packed(weight: Tensor | None) -> Matrix:
            if weight is None:
                return Matrix()
            self._held += (parts := quantise(kernel, weight))
            return describe(*parts)

        def address(table: Tensor | None) -> int | None:
            if table is None:
                return None
            self._held.append(table.contiguous())
            return self._held[-1].data_ptr()

        blocks = []
        for index in range(sum(key.endswith(".down.weight") for key in weights)):
            halves = weights[f"blocks.{index}.gate_up.weight"].unflatten(0, (2, -1))
            blocks.append(packed(F.pad(halves, (0, 0, 0, -halves.shape[1] % PANEL)).flatten(0, 1)))
            blocks.append(packed(weights[f"blocks.{index}.down.weight"]))
        codes = weights.get("codes")
        self.view = Drafter(
            *(packed(weights.get(f"{name}.weight")) for name in ("context", "mix", "gate")),
            model.head_hidden,
            model.head,
            (Matrix * len(blocks))(*blocks),
            address(weights["edges" if codes is None else "kinds"]),
            address(codes),
            address(padded_vector(torch.ones(model.width))),
            len(blocks) // 2,
            model.width,
            model.outputs,
            0 if codes is None else codes.shape[1],
            norm_eps,
        )
