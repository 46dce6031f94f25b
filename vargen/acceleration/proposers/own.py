"""What vargen's own two drafters share: the memory of the last pass, and a back end's kernel."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Verified
from vargen.acceleration.proposers.growing import GrowingProposer, LearnedDrafter
from vargen.acceleration.rules.base import Proposal
from vargen.engine.backends.base import FusedDrafter, Round
from vargen.engine.last_pass import LastPass
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.models.drafters.folder import Drafter
from vargen.utils.lazy import lazy

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder


class OwnDrafter(LearnedDrafter):
    """Its weights are made ready for a kernel or for tensor code, whichever is first needed."""

    def __init__(self, weights: Drafter, loaded_model: LoadedModel) -> None:
        super().__init__(loaded_model)
        self.weights = weights

    @lazy
    def fused(self) -> FusedDrafter | None:
        """The back end's own way to run it, if it has one."""
        return self.backend.fused_drafter(self.weights)

    @lazy
    def module(self) -> Any:
        """For tensor code. Its products are the back end's."""
        with torch.device("meta"):
            module = type(self.weights)(self.weights.config)  # type: ignore[arg-type]
        for name, layer in self.weights.named_modules():
            if isinstance(layer, torch.nn.Linear):
                module.set_submodule(name, self.backend.linear(layer.weight.detach()))
        for name, table in self.weights.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(self.placed(table), requires_grad=False))
        return module


class OwnProposer(GrowingProposer):
    """It drafts in a kernel where the back end has one for its tree, and else in tensor code."""

    state = ("memory",)
    sweeps = 0

    def __init__(self, decoder: SpeculativeDecoder, drafter: OwnDrafter) -> None:
        super().__init__(decoder, drafter)
        width = drafter.backend.config.width
        self.memory = LastPass(decoder.tokens, decoder.count, decoder.layout, width)
        fused = drafter.fused
        self.fused = fused if fused and fused.suits(decoder.engine, decoder.tree) else None
        if self.fused is None or decoder.grows_trees:
            self.module, _ = drafter.module, drafter.head  # made now, and not within a step

    def restart(self, row: int, job: Job, first: Scores) -> None:
        super().restart(row, job, first)
        self.memory.restart(self.decoder.engine, row, job.start)

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        if self.fused is None:
            return self.propose_in_torch(ahead, shared)
        decoder = self.decoder
        wanted = (self.sweeps, decoder.acceptance.reads_q)
        task = Round(decoder.engine, decoder.tree, self.memory, shared, self._passes, *wanted)
        return Proposal(*self.fused.draft(task))

    @abstractmethod
    def propose_in_torch(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        """What a kernel is tested against."""

    def update(self, step: Verified) -> None:
        assert step.hidden is not None
        decoder, chosen = self.decoder, step.verdict.target_token
        found = (step.feed, step.hidden, chosen, step.on_path, step.on_spine)
        decoder.operations.keep(self.memory, decoder.engine.sampler, *found)

    def prompt_vectors(self, positions: Tensor) -> Tensor | None:
        """Guided, those that are fed to predict `positions` [images, n]; [images, n, width]."""
        engine = self.decoder.engine
        if (vectors := engine.prompts.vectors) is None:
            return None
        index = (positions - 1)[:, None, :, None].expand(-1, engine.branches, -1, vectors.shape[-1])
        return engine.sampler.guide(vectors.gather(2, index), positions)
