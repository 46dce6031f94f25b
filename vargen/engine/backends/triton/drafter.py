"""The corrector as Triton launches: two for a step's context, and eight for each sweep."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vargen.engine.backends.base import Round
from vargen.engine.backends.operations import Drafts
from vargen.engine.backends.triton.arguments import run, tile
from vargen.engine.backends.triton.products import Operand, add_product, product
from vargen.engine.backends.triton.weights import PackedWeights, interleaved
from vargen.engine.tree import Tree
from vargen.kernels.triton import corrector
from vargen.kernels.triton.matrices import pack
from vargen.models.drafters.corrector import CorrectorNetwork
from vargen.models.drafters.parts import NORM_EPS

if TYPE_CHECKING:
    from vargen.engine.step import Engine

FLOAT = torch.float32


class TritonCorrector:
    """A `FusedDrafter` for chains. A lane's drafts are the same bits in any batch."""

    def __init__(self, network: CorrectorNetwork, model: PackedWeights, dtype: torch.dtype) -> None:
        """The head is the `model`'s. `dtype` is that of its activations."""
        self.config, self.model, self.dtype = network.config, model.matrices, dtype
        head, weights = self.model["head"], network.state_dict()
        device = head.values.device
        self.codes = weights.pop("codes").to(device, dtype).contiguous()
        self.kinds = weights.pop("kinds").to(device, FLOAT).contiguous()
        self.ones = torch.ones(self.config.width, device=device)
        self.matrices = {
            name.removesuffix(".weight"): pack(interleaved(name, x), head.bits, dtype, device)
            for name, x in weights.items()
        }

    def suits(self, engine: Engine, tree: Tree) -> bool:
        return tree.is_chain

    def draft(self, task: Round) -> Drafts:
        engine, tree, memory, shared, passes, sweeps, with_q = task
        shape, sampler = (len(passes), tree.size), engine.sampler
        offered, wanted = (passes.new_empty(shape, dtype=torch.bool) for _ in range(2))
        cells = {"counts": memory.count, "lasts": memory.last, "rows": offered.numel()}
        cells |= {"count": tree.size, "length": memory.length, "width": self.config.width}
        cells |= tile(self.config.width)
        sweeps = max(1, min(sweeps, tree.size - 1))
        run(
            corrector.read_states,
            states=memory.states,
            states_read=memory.states_read,
            vectors=engine.prompts.vectors,
            guidance_scale=sampler.guidance_scale,
            guided_until=sampler.guided_until,
            x=(x := self._new(cells, self.matrices["context"].inputs)),
            offered=offered,
            wanted=wanted,
            passes=passes,
            branches=engine.branches,
            sweeps=sweeps,
            **cells,
        )
        context, drafts = product(self.matrices["context"], Operand(x), dtype=FLOAT), None
        for left in reversed(range(sweeps)):
            raw = self._logits(task, cells, context, drafts).view(shape[0], 1, tree.size, -1)
            scores = engine.score(raw, shared.positions, wanted)
            drafts = scores.pick(shared, *(["p"] if with_q and not left else []))
        assert drafts is not None
        q = scores.p if with_q else raw[:, 0, :, :0]
        return Drafts(drafts[..., None], offered[..., None], q, offered)

    def _new(self, cells: dict[str, Any], width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.codes.new_empty(cells["rows"], width, dtype=dtype)

    def _logits(
        self, task: Round, cells: dict[str, Any], context: Tensor, drafts: Tensor | None
    ) -> Tensor:
        """One sweep, up to its sampling; float32 [cells, vocab]."""
        config, matrices, memory = self.config, self.matrices, task.memory
        run(
            corrector.read_tokens,
            tokens=memory.tokens,
            fed=memory.fed,
            drafts=drafts,
            tokens_read=memory.tokens_read,
            edges=memory.edge,
            codes=self.codes,
            kinds=self.kinds,
            context=context,
            x=(embeddings := self._new(cells, matrices["mix"].inputs)),
            residual=(x := self._new(cells, config.width, FLOAT)),
            vocab=config.vocab_size,
            rank=config.rank,
            **cells,
        )
        x, read = add_product(matrices["mix"], embeddings, x, self.ones, NORM_EPS)
        for block in range(config.blocks):
            assert read is not None
            inner = product(matrices[f"blocks.{block}.gate_up"], read, "swiglu")
            x, read = add_product(matrices[f"blocks.{block}.down"], inner, x, self.ones, NORM_EPS)
        assert read is not None
        gates, states = product(matrices["gate"], read, dtype=FLOAT), self._new(cells, config.width)
        run(corrector.blend, x=x, gates=gates, states=memory.states, out=states, **cells)
        if "head_hidden" in self.model:
            states = product(self.model["head_hidden"], Operand(states), "gelu")
        return product(self.model["head"], Operand(states), dtype=FLOAT)
