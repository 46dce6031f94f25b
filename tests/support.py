"""Helpers that several test files share."""

import torch

from vargen.engine.step import Setup
from vargen.engine.teacher import teacher_engine, teacher_forced


def _forced(pipe, prompt, tokens, negative_prompt, height, width, sampling):
    layout = pipe.model.layout(height, width)
    conditioning = pipe.model.condition(prompt, negative_prompt, layout)
    engine = teacher_engine(Setup(pipe.loaded_model, layout, sampling, 1, conditioning.length))
    blocks = teacher_forced(
        engine, conditioning, layout.to_sequence(torch.as_tensor(tokens).long())
    )
    raw = torch.cat([logits for logits, _ in blocks], dim=2)
    cells = layout.cell_positions().flatten()
    return engine, raw[:, :, cells], cells[None]


def branch_logits(pipe, prompt, tokens, negative_prompt=None, height=None, width=None):
    """Teacher-forced raw logits of both branches, each [cells, vocab]."""
    sampling = pipe.model.defaults.updated(guidance_scale=2)
    _, raw, _ = _forced(pipe, prompt, tokens, negative_prompt, height, width, sampling)
    return raw[0, 0], raw[0, 1]


def filtered_probs(pipe, prompt, tokens, **sampling):
    """The teacher-forced sampling distribution, [cells, vocab]."""
    sampling = pipe.model.defaults.updated(**sampling)
    engine, raw, cells = _forced(pipe, prompt, tokens, None, None, None, sampling)
    return engine.score(raw, cells).probs()[0]
