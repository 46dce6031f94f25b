"""Translating a checkpoint's keys into the core's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint
from vargen.models.transformer.core import CoreConfig

# For each part of the core, such as `qkv` or `head`: what a checkpoint calls it, or several
# tensors that are stacked to make it.
Names = Mapping[str, str | tuple[str, ...]]


class Keys:
    """Where a checkpoint keeps those of a core's weights whose part is in `names`."""

    def __init__(self, core: CoreConfig, blocks: str, names: Names) -> None:
        """`blocks` is what stands before a layer's number."""
        self._shapes, self._stored = core.shapes(), {}
        for name in self._shapes:
            *layer, part, kind = name.split(".")
            if stored := names.get(part):
                before = f"{blocks}.{layer[1]}." if layer else ""
                parts = (stored,) if isinstance(stored, str) else stored
                self._stored[name] = [f"{before}{one}.{kind}" for one in parts]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Their keys and shapes in the checkpoint."""
        return {
            key: (self._shapes[name][0] // len(keys), *self._shapes[name][1:])
            for name, keys in self._stored.items()
            for key in keys
        }

    def read(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        """Each of them in turn, under the core's name."""
        for name, keys in self._stored.items():
            stacked = len(keys) > 1
            yield name, torch.cat([checkpoint[k] for k in keys]) if stacked else checkpoint[keys[0]]


def reordered(weight: Tensor, order: Sequence[int]) -> Tensor:
    """Cut the first axis into equal parts, and put them in this order."""
    return weight.unflatten(0, (len(order), -1))[list(order)].flatten(0, 1)


def bare_norm(name: str, width: int) -> Iterator[tuple[str, Tensor]]:
    """The core's weights for a LayerNorm that has none."""
    yield f"{name}.weight", torch.ones(width)
    yield f"{name}.bias", torch.zeros(width)


def paired(weight: Tensor, head_size: int, turned: int = 0) -> Tensor:
    """Put side by side the channels that transformers turns together, as the core wants them.

    Of a head's first `turned` channels, by default all, it pairs i with i + `turned` / 2.
    """
    turned = turned or head_size
    order = torch.arange(head_size, device=weight.device)
    order[:turned] = order[:turned].view(2, -1).T.flatten()
    return weight.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)
