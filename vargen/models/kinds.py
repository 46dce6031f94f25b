"""The kinds of model beside the raster one, each with what it alone needs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vargen.models.base import Conditioning, Embedder, Model, Stack
from vargen.models.layout import UNKNOWN, Layout
from vargen.utils.errors import VargenError


class QueryModel(Model):
    """An input of code `vocab_size` predicts its own cell, so cells can be drawn in any order.

    Attributes:
        grouping: The steps and the repulsion that its authors recommend.
    """

    kind = "queries"
    keeps_tokens = False
    grouping: tuple[int, int] = (20, 2)

    def guidance_weights(self, layout: Layout, scale: float, power: float | None = None) -> Tensor:
        return 1 + (scale - 1) * torch.arange(layout.length).float() / layout.length


class Splitter(Stack):
    """A second, small core that turns the first one's output into a code, in two parts.

    It reads that output and predicts the first part, then reads that part and predicts the second.
    Its head scores the values of both, in that order. The code is `first + sizes[0] * second`.

    Attributes:
        sizes: How many values each part has.
    """

    sizes: tuple[int, int]

    @abstractmethod
    def tables(self) -> tuple[Tensor, Tensor]:
        """The first part's embeddings, [sizes[0], width], and the rotations of the two slots."""


class SplitModel(Model):
    """Like a raster model, but its `splitter` draws each code in two parts."""

    kind = "split"
    second_settings = ("second_guidance_scale", "second_temperature")
    splitter: Splitter

    @property
    def code_parts(self) -> tuple[int, ...]:
        return self.splitter.sizes


class ScaleModel(Model):
    """One pass predicts a whole map from the coarser ones; see `ScaleLayout`.

    Attributes:
        companion: A smaller model of its family, for a method that needs two.
        handover: The scales that it draws before that one goes on.
    """

    kind = "scales"
    keeps_tokens = False
    companion: str | None = None
    handover: int = 8

    def check_tokens(self, tokens: Tensor) -> Tensor:
        length = self.layout().length  # a scale that is not yet drawn is `UNKNOWN`
        return self._check_codes(tokens, tokens.shape[1:] == (length,), length, UNKNOWN)


class Refiner(Stack):
    """A second core that reads all of an image's labels at once. Its head scores every code."""

    @abstractmethod
    def rotations(self) -> Tensor:
        """Each cell's rotation, [cells, head_size / 2, 2]."""


@dataclass(frozen=True)
class CoarseConditioning(Conditioning):
    """The prompt of a `CoarseModel`.

    Attributes:
        refiner_inputs: From labels, int64 [cells], to float32 [cells, width]; both on the CPU.
    """

    refiner_inputs: Callable[[Tensor], Tensor]


class CoarseModel(Model):
    """A raster model of labels, each a cluster of like codes. Its `refiner` then draws the codes.

    Methods see only the labels, of which there are `core.vocab_size`. A code is
    `label + labels * member`, and member 0 is a cluster's most central one. So a label is itself a
    code, which stands for its cluster in previews and among neighbours.
    """

    second_settings = ("second_temperature",)
    refiner: Refiner

    @property
    def code_count(self) -> int:
        return self.refiner.core.vocab_size

    def first_stage(self, tokens: Tensor) -> Tensor:
        return tokens.where(tokens < 0, tokens % self.core.vocab_size)


class ContinuousEmbedder(Embedder):
    """The small layers around a `ContinuousModel`'s stacks. Every result is float32."""

    @abstractmethod
    def encoder_inputs(self, buffers: Tensor, tokens: Tensor, cells: Tensor) -> Tensor:
        """The prompt [images, branches, slots, width], then the `tokens` of `cells` [images, n]."""

    @abstractmethod
    def decoder_inputs(self, encoded: Tensor, cells: Tensor, known: Tensor) -> Tensor:
        """The prompt and then every cell, with a mask in place of those that are not `known`."""

    @abstractmethod
    def contexts(self, decoded: Tensor, asked: Tensor) -> Tensor:
        """The decoder's word on the cells `asked` [images, n]: [images, branches, n, width]."""

    @abstractmethod
    def head_conditions(self, contexts: Tensor) -> Tensor:
        """[..., width] -> [..., the head's width]."""

    @abstractmethod
    def times(self, timesteps: Tensor) -> Tensor:
        """What is added to those at each timestep: int64 [steps] -> [steps, the head's width]."""


class ContinuousModel(Model):
    """Its tokens are vectors, which a diffusion head draws.

    An encoder reads the known cells, and `core` tells the head about the others. Both stacks have
    the same sizes, and attend both ways.

    Attributes:
        buffer_length: Slots that hold the prompt.
        companion: A smaller model of its family, for a method that needs two.
    """

    kind = "continuous"
    keeps_tokens = has_probabilities = False
    unused_settings = ("top_k", "top_p", "guidance_interval")
    encoder: Stack
    channels: int
    buffer_length: int
    head_blocks: int
    companion: str | None = None

    @property
    def code_parts(self) -> tuple[int, ...]:
        return (self.channels,)

    def check_tokens(self, tokens: Tensor) -> Tensor:
        shaped = tokens.ndim == 4 and tokens.numel() and tokens.shape[-1] == self.channels
        if not (shaped and tokens.is_floating_point() and tokens.isfinite().all()):
            raise VargenError(
                f"tokens must be finite floats shaped [images, rows, columns, {self.channels}], "
                f"not {tokens.dtype} {list(tokens.shape)}."
            )
        return tokens.float()

    @abstractmethod
    def head_weights(self) -> dict[str, Tensor]:
        """The weight and bias of `input`, `output`, `modulation`, and `N.norm`, `N.up`, `N.down`.

        `modulation` stacks each block's shift, scale and gate, and the output's shift and scale.
        """
