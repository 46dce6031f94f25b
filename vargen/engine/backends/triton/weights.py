"""A core's weights, packed for the Triton kernels."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from vargen.kernels.triton.matrices import GROUPS, Matrix, pack
from vargen.models.transformer.config import CoreConfig


def matrix_bits(stem: str, bits: int) -> int:
    """Errors in the head and the modulation reach every logit, so they keep 8 bits."""
    return max(bits, 8) if "modulation" in stem or stem.startswith("head") else bits


def centred(stem: str, weight: Tensor, bits: int) -> Tensor:
    """A quantised head loses its mean row, which moves all logits alike but would take the bits."""
    return weight.float() - weight.float().mean(0) if stem == "head" and bits in GROUPS else weight


def interleaved(name: str, weight: Tensor) -> Tensor:
    """In a SwiGLU's weight, each gate beside its value, so that a tile has both."""
    swiglu = ".gate_up." in name
    return weight.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1) if swiglu else weight


class PackedWeights:
    """Keyed by the core's names, without `.weight` for a matrix.

    Attributes:
        matrices: `modulation` holds the rows of every layer's, or the shared one; so one product
            serves a pass. Its biases stay among the vectors.
        vectors: float32.
    """

    def __init__(
        self,
        config: CoreConfig,
        weights: Iterable[tuple[str, Tensor]],
        bits: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, Tensor] = {}
        modulations = {}
        for name, weight in weights:
            stem = name.removesuffix(".weight")
            weight = interleaved(name, weight)
            if weight.ndim == 1:
                self.vectors[name] = weight.to(device, torch.float32, copy=True).contiguous()
            elif stem.endswith(".modulation"):
                modulations[int(stem.split(".")[1])] = weight
            else:
                size = config.head_size if config.qk_norm and stem.endswith(".qkv") else 0
                weight = centred(stem, weight, bits)
                self.matrices[stem] = pack(weight, matrix_bits(stem, bits), dtype, device, size)
        if modulations:
            weight = torch.cat([modulations.pop(layer) for layer in range(config.layers)])
            own_bits = matrix_bits("modulation", bits)
            self.matrices["modulation"] = pack(weight, own_bits, dtype, device)
        for stem, matrix in self.matrices.items():
            if "modulation" not in stem and f"{stem}.bias" in self.vectors:
                matrix.bias.copy_(self.vectors.pop(f"{stem}.bias"))

    @property
    def nbytes(self) -> int:
        """What they take on the device."""
        parts = [x for m in self.matrices.values() for x in (m.values, m.scales, m.gains, m.bias)]
        return sum(x.nbytes for x in (*parts, *self.vectors.values()) if x is not None)
