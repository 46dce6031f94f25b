"""Holds the Triton kernels against torch before they are trusted with a picture."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vargen.engine.backends.base import checked_weights
from vargen.engine.backends.operations import REFERENCE
from vargen.engine.backends.probe import HeldStack, Probe, relative_error
from vargen.engine.backends.rehearsal import rehearse
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.backends.triton.backend import TritonBackend
from vargen.engine.backends.triton.forward import chunk_size
from vargen.engine.backends.triton.operations import TritonOperations
from vargen.engine.backends.triton.weights import centred, matrix_bits
from vargen.kernels.triton.matrices import pack
from vargen.models.base import Stack

LAYERS = 2  # between them they run every kernel that a deeper core does
# The error allowed: so many times what torch makes in the same type, plus a floor.
MARGIN = 3
FLOORS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class KernelFault(Exception):
    """The kernels ran, and gave a wrong result."""


def load_checked(
    stack: Stack, device: torch.device, dtype: torch.dtype, bits: int | None
) -> TritonBackend:
    """Load a core, and check the kernels on its first layers: two whole copies might not fit."""
    short = HeldStack(stack.name, replace(stack.core, layers=min(LAYERS, stack.core.layers)), {})
    names = short.core.shapes()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, weight in checked_weights(stack):
            if name in names:
                short.weights[name] = weight
            yield name, weight

    backend = TritonBackend(stack.core, weights(), device, dtype, bits)
    check_pass(short, device, dtype, bits)
    check_operations(device, stack.core.outputs)
    return backend


def check_pass(stack: Stack, device: torch.device, dtype: torch.dtype, bits: int | None) -> float:
    """Raise `KernelFault` unless a short prompt agrees with torch. Returns the relative error."""
    length = chunk_size(dtype) + 2  # so that attention has chunks to join
    probe = Probe(TritonBackend(stack.core, checked_weights(stack), device, dtype, bits), length)
    found, alone = probe.window(), probe.one_by_one()
    del probe
    if bits:  # the same rounded weights, so that only the kernels can differ
        rounded = {name: _rounded(name, x, bits, device) for name, x in stack.core_weights()}
        stack = HeldStack(stack.name, stack.core, rounded)
    expected, narrow = (
        Probe(TorchBackend(stack, device, kind), length).window() for kind in (torch.float32, dtype)
    )
    error, usual = relative_error(found, expected), relative_error(narrow, expected)
    if not error < MARGIN * (usual if narrow.isfinite().all() else 0) + FLOORS[dtype]:
        raise KernelFault(
            f"its logits are off by {error:.2%} of their spread, and torch's by {usual:.2%}"
        )
    if not found[1].equal(alone):
        raise KernelFault("a token's logits depend on its batch or window")
    return error


def _rounded(name: str, weight: Tensor, bits: int, device: torch.device) -> Tensor:
    if weight.ndim == 1:
        return weight
    stem = name.removesuffix(".weight")
    matrix = pack(centred(stem, weight, bits), matrix_bits(stem, bits), torch.float16, device)
    return matrix.unpacked().cpu()


def check_operations(device: torch.device, vocab: int) -> None:
    """Raise `KernelFault` unless the rest of a step does what torch does on the CPU."""
    ours = rehearse(TritonOperations(), device, vocab)
    theirs = rehearse(REFERENCE, torch.device("cpu"), vocab)
    for (name, found), (_, expected) in zip(ours, theirs, strict=True):
        for one, other in zip(found, expected, strict=True):
            close = (
                partial(torch.allclose, rtol=1e-3, atol=1e-5)
                if one.is_floating_point()
                else torch.equal
            )
            if not close(one.cpu(), other):
                raise KernelFault(f"its operation {name} gives other results than torch does")
