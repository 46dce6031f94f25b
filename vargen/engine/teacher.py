"""Teacher forcing: what the model would have predicted along a finished image."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from vargen.engine.step import Engine, Feed
from vargen.models.base import Conditioning

BLOCK = 256  # positions to a pass, which bounds the memory of the logits


def teacher_forced(
    engine: Engine, conditioning: Conditioning, sequence: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run one image, int64 [layout.length], through an engine whose batch size is 1.

    Yields:
        In order, raw logits [1, branches, n, vocab] and the positions they predict, [1, n].
    """
    yield engine.prefill(0, conditioning), engine.slots[None, :1]
    sequence = sequence.to(engine.slots.device)
    for start in range(0, len(sequence) - 1, BLOCK):
        positions = engine.slots[None, start : min(start + BLOCK, len(sequence) - 1)]
        feed = Feed(sequence[positions], positions, torch.ones_like(positions, dtype=torch.bool))
        yield engine.forward(feed), positions + 1
