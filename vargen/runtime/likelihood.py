"""The log-probability that a model gives each token of a finished image."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.step import Setup
from vargen.engine.teacher import teacher_engine, teacher_forced
from vargen.models.layout import Layout


@torch.inference_mode()
def token_logprobs(loaded_model: LoadedModel, layout: Layout, job: Job, tokens: Tensor) -> Tensor:
    """After guidance and before temperature and filters; float32, shaped like `tokens`.

    A pass of its own scores them as plain sampling would, so methods can be compared.
    """
    assert job.sampling is not None
    sampling = replace(job.sampling, temperature=1, top_k=0, top_p=1, second_temperature=None)
    engine = teacher_engine(Setup(loaded_model, layout, sampling, 1, job.conditioning.length))
    sequence = layout.to_sequence(loaded_model.model.first_stage(tokens)).to(loaded_model.device)
    logprobs = torch.zeros(layout.length, dtype=torch.float32, device=loaded_model.device)
    for raw, positions in teacher_forced(engine, job.conditioning, sequence):
        for logits, codes in engine.score(raw, positions).parts(sequence[positions]):
            logprobs[positions[0]] += logits.log_softmax(-1).gather(-1, codes[..., None])[0, :, 0]
    return layout.to_grid(logprobs.cpu())
