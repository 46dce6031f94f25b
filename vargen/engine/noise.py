"""Counter-based randomness: every draw is a hash of the image's seed and of what it is for.

So an image does not depend on its batch, its rank or a restart. The hash is SplitMix64's, without
its last shift, which changes only bits that a float drops. Its 64-bit counter packs, from the top:
purpose (4 bits), tree branch (8), the image's step (16), position (16) and code (20).
"""

from __future__ import annotations

from enum import IntEnum

import torch
from torch import Tensor

from vargen.kernels.cpu.binding import load_kernel

MAX_POSITIONS = 2**16 - 1
MAX_SEED = 2**63 - 1
GOLDEN = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Purpose(IntEnum):
    """Why a number is drawn. Stored seeds depend on these values."""

    SHARED = 0
    ACCEPT = 1
    RESIDUAL = 2
    REDRAW = 3
    SIBLING = 4
    DRAFT = 5
    AUDIT = 6
    ORDER = 7
    REFINE = 15


def _wrap(value: int) -> int:
    """An integer modulo 2^64, as the int64 with the same bits."""
    return (value + 2**63) % 2**64 - 2**63


def _shift(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & (2 ** (64 - bits) - 1)


def _mix(z: Tensor) -> Tensor:
    for bits, factor in ROUNDS:
        z = (z ^ _shift(z, bits)) * _wrap(factor)
    return z


def streams_in_torch(starts: Tensor, offsets: Tensor, gumbel: bool) -> Tensor:
    """int64 [...] and [length] -> float32 [..., length], uniform in (0, 1) or standard Gumbel."""
    states = starts[..., None] + offsets
    # All 63 bits count, so the Gumbel tail that picks rare codes is not cut off.
    uniform = ((_shift(_mix(states), 1) | 1).float() * 2.0**-63).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform)) if gumbel else uniform


class Noise:
    """The generators of a batch. `positions` are always int64 [images, ...]."""

    def __init__(self, steps: Tensor, vocab_size: int) -> None:
        """`steps` is each image's own step count, int64 [images]; its owner keeps it current."""
        self.steps, self.vocab_size = steps, vocab_size
        self.keys = torch.zeros_like(steps)
        # Made here: in a step, torch.compile takes it for index arithmetic, which may not wrap.
        self.offsets = torch.arange(vocab_size, device=steps.device) * _wrap(GOLDEN)
        self.kernel = load_kernel() if steps.device.type == "cpu" else None

    def seed(self, row: int, seed: int, position: int = 0) -> Tensor:
        """Give a row to a new image. Returns the shared noise of one position, [vocab]."""
        self.keys[row].fill_(_mix(torch.tensor(_wrap((seed + 1) * GOLDEN))).item())
        start = self.keys[row] + _wrap(position * GOLDEN << 20)
        return self._streams(start, self.vocab_size, gumbel=True)

    def shared(self, positions: Tensor) -> Tensor:
        """The Gumbel noise that each position owns for good, [images, ..., vocab]."""
        return self._streams(self._starts(self.keys, positions), self.vocab_size, gumbel=True)

    def gumbel(self, purpose: Purpose, positions: Tensor, branch: Tensor | int = 0) -> Tensor:
        """Gumbel noise that is new at every step, [images, ..., vocab]."""
        return self._streams(self._fresh(purpose, positions, branch), self.vocab_size, gumbel=True)

    def uniform(self, purpose: Purpose, positions: Tensor, branch: Tensor | int = 0) -> Tensor:
        """Numbers in (0, 1) that are new at every step, [images, ...]."""
        return self._streams(self._fresh(purpose, positions, branch), 1, gumbel=False)[..., 0]

    def own_uniform(self, positions: Tensor, length: int, purpose: Purpose) -> Tensor:
        """Numbers in (0, 1) that each position owns for good, [images, ..., length]."""
        keys = self.keys + _wrap(GOLDEN * int(purpose) << 60)
        return self._streams(self._starts(keys, positions), length, gumbel=False)

    def normal(self, positions: Tensor, length: int, purpose: Purpose = Purpose.SHARED) -> Tensor:
        """`own_uniform`, made standard normal."""
        uniform = self.own_uniform(positions, length, purpose).clamp(min=2.0**-24)
        wide = uniform.double() if uniform.is_cpu else uniform  # so no library's rounding shows
        return (2**0.5 * torch.erfinv(2 * wide - 1)).float()

    def permutation(self, length: int) -> Tensor:
        """Each image's own random order, int64 [images, length]."""
        first = self.keys.new_zeros(len(self.keys))
        return self.own_uniform(first, length, Purpose.ORDER).argsort(stable=True)

    def reserve(self, length: int) -> None:
        """Allow for streams of that length, where it exceeds the vocabulary."""
        if length > len(self.offsets):
            self.offsets = torch.arange(length, device=self.offsets.device) * _wrap(GOLDEN)

    def _fresh(self, purpose: Purpose, positions: Tensor, branch: Tensor | int) -> Tensor:
        keys = self.keys + self.steps * _wrap(GOLDEN << 36) + _wrap(GOLDEN * int(purpose) << 60)
        turn = branch * _wrap(GOLDEN << 52)
        return self._starts(keys, positions) + (_wrap(turn) if isinstance(turn, int) else turn)

    def _starts(self, keys: Tensor, positions: Tensor) -> Tensor:
        return keys.view(-1, *[1] * (positions.ndim - 1)) + positions * _wrap(GOLDEN << 20)

    def _streams(self, starts: Tensor, length: int, gumbel: bool) -> Tensor:
        if self.kernel is None or torch.compiler.is_compiling():
            return streams_in_torch(starts, self.offsets[:length], gumbel)
        starts = starts.contiguous()
        out = starts.new_empty(*starts.shape, length, dtype=torch.float32)
        self.kernel.library.vargen_noise(
            self.kernel.machine(), starts.data_ptr(), starts.numel(), length, gumbel, out.data_ptr()
        )
        return out


class SharedNoise:
    """The shared noise of some positions. It is made when first read: a fused sampler never does.

    Attributes:
        positions: int64 [images, n].
    """

    def __init__(self, noise: Noise, positions: Tensor) -> None:
        self.noise, self.positions = noise, positions
        self._gumbel: Tensor | None = None

    def gumbel(self) -> Tensor:
        """float32 [images, n, vocab]."""
        if self._gumbel is None:
            self._gumbel = self.noise.shared(self.positions)
        return self._gumbel

    def select(self, index: slice | Tensor) -> SharedNoise:
        """The noise of `positions[:, index]`, or of a row of `index` [images, n] for each image."""
        if isinstance(index, Tensor) and index.ndim == 2:
            return SharedNoise(self.noise, self.positions.gather(1, index))
        part = SharedNoise(self.noise, self.positions[:, index])
        part._gumbel = None if self._gumbel is None else self._gumbel[:, index]
        return part
