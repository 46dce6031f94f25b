"""The engine for a model that draws labels, and then all codes in one pass; see `CoarseModel`."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.engine.backends.base import Backend, Inputs
from vargen.engine.loaded_model import PerModel
from vargen.engine.noise import Noise, Purpose
from vargen.engine.scores import MIN_TEMPERATURE, keep_best
from vargen.engine.step import Engine, Setup
from vargen.models.base import Conditioning
from vargen.models.kinds import CoarseConditioning, CoarseModel
from vargen.utils.errors import VargenError
from vargen.utils.sampling import Sampling

_BACKENDS: PerModel[Backend] = PerModel()


class CoarseEngine(Engine):
    """Its steps are a raster model's. The second stage is unguided, and has no top-k or top-p."""

    closing_passes = 1

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        super().__init__(setup, spare_slots)
        loaded_model = setup.loaded_model
        assert isinstance(loaded_model.model, CoarseModel)
        refiner = loaded_model.model.refiner
        self.refiner = _BACKENDS.get(loaded_model, None, lambda: loaded_model.load(refiner))
        self.cell_rotations = refiner.rotations().to(loaded_model.device)

    def configure(self, lane: int, sampling: Sampling | None, known: Tensor | None = None) -> None:
        labels = None if known is None else self.setup.loaded_model.model.first_stage(known)
        super().configure(lane, sampling, labels)

    def close(
        self, tokens: Tensor, conditioning: Conditioning, seed: int, sampling: Sampling
    ) -> Tensor:
        assert isinstance(conditioning, CoarseConditioning)
        model = self.setup.loaded_model.model
        labels, cells = model.core.vocab_size, torch.arange(len(tokens))
        every_code = self._refine(conditioning.refiner_inputs(tokens))
        logits = every_code.unflatten(-1, (-1, labels))[cells, :, tokens]
        if not logits.isfinite().all():
            raise VargenError(
                f"The refiner of {model.name} gave logits that are not finite. Use precision bf16 "
                "or fp32, or restore its files."
            )
        temperature = sampling.for_second_part().temperature
        logits = logits / max(temperature, MIN_TEMPERATURE) if temperature else keep_best(logits)
        # Not at the image's own step count, so that the codes do not depend on the method.
        noise = Noise(torch.zeros(1, dtype=torch.int64), logits.shape[-1])
        noise.seed(0, seed)
        return tokens + labels * (logits + noise.gumbel(Purpose.REFINE, cells[None])[0]).argmax(-1)

    def _refine(self, x: Tensor) -> Tensor:
        """One pass in which every cell sees all: [cells, width] -> [cells, codes], on the CPU."""
        slots = torch.arange(len(x) + 1, device=self.slots.device)
        active = slots[None, :-1] >= 0
        inputs = Inputs(
            x=x[None].to(slots.device),
            rotations=self.cell_rotations[None],
            slots=slots[None, :-1],
            visible=(slots < len(x)).expand(1, len(x), -1),
            active=active,
            wanted=active,
        )
        return self.refiner.forward(inputs, self.refiner.new_cache(1, len(slots)))[0].cpu()
