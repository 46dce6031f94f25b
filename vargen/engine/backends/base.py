"""What runs the transformer core."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from vargen.models.base import Stack
from vargen.models.drafters.head import Head
from vargen.models.transformer.core import CoreConfig
from vargen.utils.errors import VargenError

if TYPE_CHECKING:
    from vargen.engine.backends.operations import Drafts, Operations
    from vargen.engine.last_pass import LastPass
    from vargen.engine.noise import SharedNoise
    from vargen.engine.step import Engine
    from vargen.engine.tree import Tree
    from vargen.models.drafters.folder import Drafter


@dataclass(frozen=True)
class Inputs:
    """One forward pass over some rows of the cache.

    Attributes:
        x: Embeddings, float32 [rows, inputs, width].
        rotations: float32 [rows, inputs, head_size / 2, 2].
        slots: Where each input's keys and values go, int64 [rows, inputs].
        visible: The slots that each input attends to, bool [rows, inputs, slots].
        active: False for padding, which leaves the cache as it is; bool [rows, inputs].
        wanted: Whose logits are needed, bool [rows, inputs]. The others' are arbitrary but finite.
        conditions: For a modulated core, float32 [rows, inputs or 1, width].
        hidden: If given, it receives what the head reads (the state after the final norm) of each
            active input, wanted or not; contiguous float32 [rows, inputs, width].
            The other inputs' entries stay finite.
        last_only: Promises that no input but each row's last is wanted.
    """

    x: Tensor
    rotations: Tensor
    slots: Tensor
    visible: Tensor
    active: Tensor
    wanted: Tensor
    conditions: Tensor | None = None
    hidden: Tensor | None = None
    last_only: bool = False


Denoiser = Callable[..., tuple[Tensor, Tensor, Tensor]]  # see `diffusion.TorchHead`


class Round(NamedTuple):
    """One step's drafting, by one of vargen's own drafters.

    Attributes:
        shared: The noise of the position after each depth of the tree.
        passes: Gains the passes that are made for each image, int64 [images].
        sweeps: The most passes over a chain, for a corrector.
        with_q: If false, `q` may be left empty.
    """

    engine: Engine
    tree: Tree
    memory: LastPass
    shared: SharedNoise
    passes: Tensor
    sweeps: int
    with_q: bool


class FusedDrafter(Protocol):
    """A back end's own way to run one of vargen's drafters."""

    def suits(self, engine: Engine, tree: Tree) -> bool:
        """Whether it can draft that tree for that engine, and the trees of narrower windows."""

    def draft(self, task: Round) -> Drafts:
        """The children of every node."""


class Backend(ABC):
    """A core's weights, ready to run. It keeps no state between calls, so threads can share it.

    Attributes:
        name: A key of `choice.BACKENDS`. It is for people to read: code asks the flags below.
        operations: The rest of a step.
        batch_invariant: Whether a token's logits are the same bits in any batch or window.
        skips_padding: Whether an input that is not active costs nothing.
        reads_hidden_slots: If so, a NaN in a masked slot of the cache would spread.
        compiles: Whether `torch.compile` can trace its pass.
    """

    name: str
    config: CoreConfig
    device: torch.device
    cache_dtype: torch.dtype
    operations: Operations
    batch_invariant = False
    skips_padding = False
    reads_hidden_slots = True
    compiles = False

    @property
    def dtype(self) -> torch.dtype:
        """Of its activations, and so of a drafter's weights beside it."""
        return self.cache_dtype

    @abstractmethod
    def new_cache(self, rows: int, slots: int) -> Tensor:
        """[rows, layers, 2, kv_heads, slots, head_size or more]. The last slot is never seen."""

    @abstractmethod
    def forward(self, inputs: Inputs, cache: Tensor) -> Tensor:
        """Write the inputs to the cache and return logits, float32 [rows, inputs, outputs]."""

    @abstractmethod
    def beside(self, stack: Stack) -> Backend:
        """A drafter's own small core, made ready to run in this one's steps."""

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> nn.Module:
        """A drafter's linear layer, likewise."""
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        parts = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        parts = {name: part.to(self.dtype).to(self.device) for name, part in parts.items()}
        layer.requires_grad_(False).load_state_dict(parts, assign=True)
        return layer

    def head(self, model: Stack) -> Callable[[Tensor], Tensor]:
        """The head of its `model` by itself: [..., width] -> float32 [..., vocab]."""
        return Head(model.core_weights()).to(self.dtype).to(self.device)

    def fused_denoiser(self, weights: Mapping[str, Tensor], blocks: int) -> Denoiser | None:
        """If it has one that suits these weights of a diffusion head."""
        return None

    def fused_drafter(self, weights: Drafter) -> FusedDrafter | None:
        """If it has one for this kind of drafter."""
        return None


def checked_weights(model: Stack) -> Iterator[tuple[str, Tensor]]:
    """The model's core weights, refusing any that is missing, repeated or misshapen."""
    missing = model.core.shapes()
    for name, weight in model.core_weights():
        if missing.pop(name, None) != tuple(weight.shape):
            raise VargenError(
                f"{model.name} has a weight {name} of shape {tuple(weight.shape)} that does not "
                "fit its configuration. Check that the files belong together."
            )
        yield name, weight
    if missing:
        raise VargenError(
            f"{model.name} lacks the weight {next(iter(missing))}. Restore its files."
        )
