"""What a family's twin is made of: seeded random weights, which run its own loading code."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, Shapes
from vargen.checkpoints.sources import Folder
from vargen.models.base import Model
from vargen.models.family import Entry, Shape, TokenizerFile, call, family_of
from vargen.models.origin import Origin

_POOL_SIZE = 1_048_573  # a prime, so that no two rows of a matrix are equal
TEXT_FEATURES = 2048


@cache
def _pool() -> Tensor:
    return torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class _RandomWeight:
    """Repeats one pool of normal numbers: drawing billions afresh would take minutes."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> Tensor:
        first, count = zlib.crc32(self.key.encode()) + start, stop - start
        values = _pool()[torch.arange(first, first + min(count, _POOL_SIZE)) % _POOL_SIZE]
        # Scaled to keep activations near unit size.
        if len(self.shape) > 1:
            values = values / math.sqrt(math.prod(self.shape[1:]))
        else:
            values = 0.02 * values + self.key.endswith(("weight", "running_var"))
        return values.to(self.dtype).repeat(math.ceil(count / _POOL_SIZE))[:count]


def random_checkpoint(shapes: Shapes, dtype: torch.dtype = torch.float32) -> Checkpoint:
    """A checkpoint that makes each tensor when it is read."""
    weights = {key: _RandomWeight(key, tuple(shape), dtype) for key, shape in shapes.items()}
    return Checkpoint("random weights", weights)


class RandomText:
    """Stands in for a text tokenizer and for T5, with one token a word."""

    def find(self, token: str) -> int:
        return zlib.crc32(token.encode()) % 32_000

    def encode(self, text: str) -> list[int]:
        return [self.find(word) for word in text.split()]

    def tokenize(self, text: str, limit: int) -> tuple[list[int], bool]:
        ids = self.encode(text)
        return [*ids[: limit - 1], 1], len(ids) >= limit

    def features(self, ids: list[int]) -> Tensor:
        return torch.stack([_pool()[index : index + TEXT_FEATURES] for index in ids])


def twin_name(entry: Entry) -> str:
    """What an alias with random weights is called."""
    return f"{entry.alias} (random weights)"


def random_origin(entry: Entry, tokenizer_shapes: Callable[[int], Shapes]) -> Origin:
    """An origin whose image tokenizer is random too, with these shapes for a number of codes."""

    class RandomOrigin(Origin):
        def tokenizer_checkpoint(
            self, published: TokenizerFile, codes: int, *names: str
        ) -> Checkpoint:
            return random_checkpoint(tokenizer_shapes(codes))

    return RandomOrigin(twin_name(entry), Folder(str(entry.repo)))


def build(entry: Entry, shape: Shape) -> Model:
    """An alias's twin at any shape. Nothing large is allocated until the weights are read."""
    model: Model = call(family_of(entry).twin, entry, shape)
    return model
