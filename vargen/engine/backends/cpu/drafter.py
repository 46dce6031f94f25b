"""vargen's own drafters in the kernel, a whole round to a call; see `drafter.h`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from vargen.engine.backends.base import Round
from vargen.engine.backends.cpu.arguments import (
    embedder_fields,
    memory_fields,
    new,
    noise_fields,
    sampler_fields,
)
from vargen.engine.backends.cpu.replay import run
from vargen.engine.backends.operations import Drafts
from vargen.engine.tree import Tree
from vargen.kernels.cpu.binding import Kernel, Network
from vargen.kernels.cpu.drafter import PackedDrafter
from vargen.models.drafters.corrector import CorrectorNetwork
from vargen.models.drafters.folder import Drafter
from vargen.models.drafters.parts import NORM_EPS
from vargen.utils.arithmetic import is_portable

if TYPE_CHECKING:
    from vargen.engine.step import Engine


class KernelDrafter:
    """A `FusedDrafter`. A lane's drafts are the same bits for any batch or thread count."""

    def __init__(self, kernel: Kernel, weights: Drafter, model: Network) -> None:
        self.kernel, self.corrects = kernel, isinstance(weights, CorrectorNetwork)
        self.packed = PackedDrafter(kernel, weights.state_dict(), NORM_EPS, model)

    def suits(self, engine: Engine, tree: Tree) -> bool:
        return self.corrects or engine.embedder.is_table

    def draft(self, task: Round) -> Drafts:
        engine, tree, memory, shared, passes, sweeps, with_q = task
        images, vocab = passes.shape[0], shared.noise.vocab_size
        shape = (images, tree.size, tree.siblings)
        candidates, offered = new(torch.int64, *shape), new(torch.bool, *shape)
        q = new(torch.float32, images, tree.size, vocab if with_q else 0, fill=1 / vocab)
        normalises = is_portable()  # the first arithmetic left that to torch
        run(
            self.kernel,
            "correct" if self.corrects else "look_up",
            self.packed.view,
            *sampler_fields(engine.sampler, images),
            *noise_fields(shared.noise, images),
            *memory_fields(memory),
            *(engine.prompts.vectors, memory.edge, passes),
            *(tree.parent, tree.depth, tree.rank, tree.children, candidates, offered),
            q if with_q and not normalises else None,
            q if with_q and normalises else None,
            *(images, engine.branches, tree.size, tree.spine, tree.siblings),
            *(
                (memory.states_read, memory.tokens_read, sweeps)
                if self.corrects
                else (memory.above, *embedder_fields(engine.embedder))
            ),
        )
        return Drafts(candidates, offered, q if normalises else q.softmax(-1), offered[..., 0])
