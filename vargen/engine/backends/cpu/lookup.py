"""A lookup drafter in the kernel, a whole round to a call; see `drafter.c`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vargen.engine.backends.cpu.arguments import (
    embedder_fields,
    fitted,
    held,
    new,
    noise_fields,
    sampler_fields,
)
from vargen.engine.backends.cpu.replay import run
from vargen.engine.noise import Noise
from vargen.engine.tree import Tree
from vargen.kernels.cpu.binding import Kernel, Network
from vargen.kernels.cpu.drafter import PackedDrafter
from vargen.models.drafters.lookup import NORM_EPS
from vargen.utils.arithmetic import is_portable

if TYPE_CHECKING:
    from vargen.engine.step import Engine


class KernelLookup:
    """A `FusedLookup`. A lane's drafts are the same bits whatever the batch or the thread count."""

    def __init__(self, kernel: Kernel, weights: Mapping[str, Tensor], model: Network) -> None:
        self.kernel, self.packed = kernel, PackedDrafter(kernel, weights, NORM_EPS, model)

    def draft(
        self,
        engine: Engine,
        tree: Tree,
        noise: Noise,
        sequence: tuple[Tensor, Tensor],
        states: Tensor,
        surroundings: tuple[Tensor, Tensor],
        passes: Tensor,
        with_q: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        images, vocab = passes.shape[0], noise.vocab_size
        shape = (images, tree.size, tree.siblings)
        candidates, offered = new(torch.int64, *shape), new(torch.bool, *shape)
        q = new(torch.float32, images, tree.size, vocab if with_q else 0, fill=1 / vocab)
        normalises = is_portable()  # the first arithmetic left that to torch
        run(
            self.kernel,
            "draft",
            self.packed.view,
            *sampler_fields(engine.sampler, images),
            *embedder_fields(engine.embedder),
            *noise_fields(noise, images),
            *(engine.prompts.vectors, *surroundings, *sequence, passes, states),
            *(tree.parent, tree.depth, tree.rank, tree.children, candidates, offered),
            q if with_q and not normalises else None,
            q if with_q and normalises else None,
            *(images, engine.branches, tree.size, tree.spine, tree.siblings),
        )
        return candidates, offered, q if normalises else q.softmax(-1)

    def keep(
        self, engine: Engine, states: Tensor, hidden: Tensor, positions: Tensor, wanted: Tensor
    ) -> None:
        (images, count), width = positions.shape, states.shape[-1]
        run(
            self.kernel,
            "draft_keep",
            *sampler_fields(engine.sampler, images),
            held(hidden, torch.float32, images, engine.branches, count, width),
            fitted(positions, torch.int64, images, count),
            fitted(wanted, torch.bool, images, count),
            *(states, images, engine.branches, count, width),
        )
