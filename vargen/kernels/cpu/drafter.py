"""The kernel's view of a lookup drafter; see `drafter.c`."""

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
        *fields(Matrix, "mix head_hidden head"),
        ("blocks", POINTER(Matrix)),
        *fields(c_void_p, "edges ones"),
        *fields(c_int64, "block_count width vocab"),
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
        """`weights` are a `LookupNetwork`'s state dict, in float32."""
        matrices = [weights["mix.weight"]]
        for index in range(sum(key.endswith(".down.weight") for key in weights)):
            halves = weights[f"blocks.{index}.gate_up.weight"].unflatten(0, (2, -1))
            matrices.append(F.pad(halves, (0, 0, 0, -halves.shape[1] % PANEL)).flatten(0, 1))
            matrices.append(weights[f"blocks.{index}.down.weight"])
        self._parts = [quantise(kernel, matrix) for matrix in matrices]
        self._vectors = weights["edges"].contiguous(), padded_vector(torch.ones(model.width))
        mix, *blocks = (describe(*parts) for parts in self._parts)
        self.view = Drafter(
            mix,
            model.head_hidden,
            model.head,
            (Matrix * len(blocks))(*blocks),
            *(vector.data_ptr() for vector in self._vectors),
            len(blocks) // 2,
            model.width,
            model.outputs,
            norm_eps,
        )
