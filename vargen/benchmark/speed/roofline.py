"""The least time that a step can take, from this machine's measured bandwidth and arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from vargen.benchmark.clock import seconds_in_turns
from vargen.engine.backends.choice import DTYPES
from vargen.engine.loaded_model import LoadedModel
from vargen.kernels.cpu.binding import Kernel, load_kernel
from vargen.kernels.cpu.matrices import Int8Linear
from vargen.models.transformer.config import CoreConfig

STREAM_BYTES = 2**29  # far more than any processor's cache
WEIGHT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1, "int4": 0.5}


@dataclass(frozen=True)
class Roofline:
    """A machine's limits at one precision.

    Attributes:
        bandwidth: Bytes read in a second: from memory, or from a cache that holds the model.
        arithmetic: Operations a second in a large matrix product; a multiply-add counts as two.
    """

    bandwidth: float
    arithmetic: float
    precision: str

    def seconds(
        self, core: CoreConfig, rows: int, inputs: int, context: int, once: int = 0
    ) -> float:
        """The longer of the arithmetic, and of reading the weights and `context` slots a row.

        `once` of the weights are multiplied once for a whole row, not for each input.
        """
        value_bytes = 4 if self.precision == "fp32" else 2
        per_head = 2 * core.layers * core.head_size * context
        read = core.parameters * WEIGHT_BYTES[self.precision]
        read += rows * core.kv_heads * per_head * value_bytes
        operations = 2 * rows * (once + inputs * (core.parameters - once + core.heads * per_head))
        return max(read / self.bandwidth, operations / self.arithmetic)


def measure_roofline(loaded_model: LoadedModel, budget: float) -> Roofline:
    """Each limit is the best single run of torch's code or of our own, so steps stay above it."""
    device, precision = loaded_model.device, loaded_model.precision

    def rate(amount: float, work: Callable[[], object]) -> float:
        return amount / min(seconds_in_turns([work], device, budget)[0])

    size = min(STREAM_BYTES, int(loaded_model.model.core.parameters * WEIGHT_BYTES[precision]))
    size = size if device.type == "cpu" else STREAM_BYTES  # a small launch would measure latency
    bandwidth = rate(size, torch.ones(size // 4, device=device).sum)
    kernel = load_kernel() if device.type == "cpu" and precision not in DTYPES else None
    if kernel is None:
        side = 1024 if device.type == "cpu" else 8192
        # Not ones, which draw less power and so run at a higher clock.
        square = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
        square = square.to(device, DTYPES.get(precision, torch.float16))
        return Roofline(bandwidth, rate(2 * side**3, lambda: square @ square), precision)
    tall = Int8Linear(kernel, torch.ones(1, 1024).expand(max(1, size // 1024), -1))
    row = torch.ones(1, 1024)
    bandwidth = max(bandwidth, rate(size, lambda: tall(row)))
    return Roofline(bandwidth, _integer_rate(kernel, precision, rate), precision)


def _integer_rate(
    kernel: Kernel, precision: str, rate: Callable[[float, Callable[[], object]], float]
) -> float:
    """The best of our product and torch's int8 one, which has no scales to apply."""
    linear = Int8Linear(kernel, torch.ones(4096, 1024), bits=4 if precision == "int4" else 8)
    x = torch.ones(64, 1024)
    ours = rate(2 * 64 * 4096 * 1024, lambda: linear(x))

    def library(side: int) -> float:
        square = torch.ones(side, side, dtype=torch.int8)
        return rate(2 * side**3, lambda: torch._int_mm(square, square))

    # Without VNNI torch falls back on a plain loop, which would take minutes over a large product.
    small = library(256)
    return max(ours, small, library(2048) if small > ours / 8 else 0)
