"""The engine for a model that draws each code in two parts; see `Splitter`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.backends.base import Backend, Inputs
from vargen.engine.loaded_model import PerModel
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores
from vargen.engine.step import Engine, Setup
from vargen.models.kinds import SplitModel
from vargen.utils.sampling import Sampling

SLOTS = 3  # the two inputs of a cell, and padding's
_BACKENDS: PerModel[Backend] = PerModel()


@dataclass(frozen=True)
class SplitScores(Scores):
    """The scores of a code's first part, and the way to those of its second.

    Attributes:
        after: From first parts [images, inputs] to the second part's scores. It runs a pass.
    """

    after: Callable[[Tensor], Scores]

    def choose(self, gumbel: Tensor) -> Tensor:
        """Each part has its own stretch of the noise."""
        size = self.logits.shape[-1]
        first = (self.logits + gumbel[..., :size]).argmax(-1)
        return first + size * self.after(first).choose(gumbel[..., size:])

    def parts(self, codes: Tensor) -> list[tuple[Tensor, Tensor]]:
        size = self.logits.shape[-1]
        return [(self.logits, codes % size), (self.after(codes % size).logits, codes // size)]


class SplitEngine(Engine):
    """Runs the second core too. Each input of each branch is a sequence, with a fresh cache."""

    state = ("second",)

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        super().__init__(setup, spare_slots)
        loaded_model = setup.loaded_model
        assert isinstance(loaded_model.model, SplitModel)
        splitter, device = loaded_model.model.splitter, loaded_model.device
        self.head = _BACKENDS.get(loaded_model, None, lambda: loaded_model.load(splitter))
        self.sizes = splitter.sizes
        self.table, self.rotations = (table.float().to(device) for table in splitter.tables())
        default = setup.sampling.for_second_part()
        self.second = Sampler.of(
            loaded_model.model, setup.layout, setup.batch_size, default, device, 1
        )
        self.second.non_finite = self.sampler.non_finite
        self.part_slots = torch.arange(SLOTS, device=device)

    @property
    def variant(self) -> Hashable:
        return super().variant, self.operations.variant(self.second)

    def configure(self, lane: int, sampling: Sampling | None, known: Tensor | None = None) -> None:
        super().configure(lane, sampling, known)
        self.second.configure(lane, sampling and sampling.for_second_part(), known)

    def release(self, lane: int) -> None:
        super().release(lane)
        self.second.release(lane)

    def score(
        self,
        raw: Tensor,
        predicted: Tensor,
        wanted: Tensor | None = None,
        lanes: slice = EVERY_LANE,
    ) -> SplitScores:
        """`raw` is the first core's output, [images, branches, inputs, width]."""
        shape = raw.shape[:3]
        needed = predicted >= 0 if wanted is None else wanted
        active = (needed[:, None] & self.prompts.in_use[lanes]).reshape(-1, 1)
        cache = self.head.new_cache(len(active), SLOTS)

        def run(slot: int, sampler: Sampler, x: Tensor) -> Scores:
            inputs = Inputs(
                x=x.reshape(len(active), 1, -1),
                rotations=self.rotations[slot].expand(len(active), 1, -1, -1),
                slots=self.part_slots[slot : slot + 1].expand(len(active), 1),
                visible=(self.part_slots <= slot).expand(len(active), 1, -1),
                active=active,
                wanted=active,
            )
            logits = self.head.forward(inputs, cache).view(*shape, -1).split(self.sizes, -1)[slot]
            return self.operations.sample(sampler, logits, predicted, needed, lanes)

        def after(first: Tensor) -> Scores:
            return run(1, self.second, F.embedding(first, self.table)[:, None].expand_as(raw))

        scores = run(0, self.sampler, raw)
        return SplitScores(scores.guided, scores.logits, after)
