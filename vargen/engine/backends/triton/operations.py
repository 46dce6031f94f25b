"""A step's operations as Triton kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.engine.backends.operations import Operations
from vargen.engine.fused import FusedScores, Source
from vargen.engine.noise import SharedNoise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores
from vargen.kernels.triton import sampling
from vargen.kernels.triton.launch import dense, launch


class TritonOperations(Operations):
    """What it does not override runs in torch."""

    def sample(
        self,
        sampler: Sampler,
        raw: Tensor,
        predicted: Tensor,
        wanted: Tensor | None = None,
        lanes: slice = EVERY_LANE,
    ) -> Scores:
        return FusedScores.of(self._sample, Source(sampler, raw, predicted, wanted, lanes))

    def _sample(
        self, source: Source, shared: SharedNoise | None, fields: list[str]
    ) -> dict[str, Tensor]:
        scores = super().sample(*source) if fields else None
        found = {name: getattr(scores, name) for name in fields}
        if shared is None:
            return found
        sampler, raw, predicted, wanted, lanes = source
        images, branches, count, vocab = raw.shape

        def each(tensor: Tensor) -> Tensor:
            return dense(tensor.expand(images, count))

        codes = predicted.new_empty(images, count)
        launch(
            sampling.choose,
            (images * count,),
            raw=dense(raw),
            positions=each(predicted),
            noise_positions=each(shared.positions),
            wanted=each(torch.ones_like(codes, dtype=torch.bool) if wanted is None else wanted),
            codes=codes,
            keys=shared.noise.keys,
            guidance_scale=sampler.guidance_scale,
            guided_until=sampler.guided_until,
            temperatures=sampler.temperature,
            top_ks=sampler.top_k,
            top_ps=sampler.top_p,
            non_finite=sampler.non_finite,
            first_lane=lanes.start or 0,
            branches=branches,
            count=count,
            length=sampler.layout.length,
            vocab=vocab,
            num_warps=16,
        )
        forced = sampler.forced(predicted, lanes)
        return found | {
            "tokens": codes if forced is None else torch.where(forced < 0, codes, forced)
        }
