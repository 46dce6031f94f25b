"""What a finished image must satisfy, whichever method drew it."""

from __future__ import annotations

import math

import torch

from vargen.acceleration.decoder import Decoder, Job
from vargen.acceleration.registry import Method
from vargen.models.layout import Layout
from vargen.utils.errors import VargenError


def step_limit(layout: Layout) -> int:
    """Steps after which a method is taken to be stuck. Plain sampling needs a sixteenth."""
    return 16 * layout.length + 256


def check_finished(method: Method, decoder: Decoder, lane: int, settled: torch.Tensor) -> None:
    """Refuse an image that is overdue, was drawn from broken logits, or has holes in `settled`."""
    layout, faulty = decoder.layout, f"The method {method.name} is faulty"
    if decoder.running[lane]:
        raise VargenError(
            f"{faulty}: an image of {layout.length} tokens is still running after "
            f"{step_limit(layout):,} steps. Its step must clear `running` for a finished image."
        )
    for engine in decoder.engines:
        if engine.non_finite()[lane]:
            loaded_model = engine.setup.loaded_model
            if engine.backend.dtype == torch.float16:
                raise VargenError(
                    f"{loaded_model.model.name} overflowed fp16, whose largest value is 65,504. "
                    "Use precision bf16 or fp32."
                )
            raise VargenError(
                f"{loaded_model.model.name} gave a logit that is NaN or infinite, at "
                f"{loaded_model.precision}. Check its weights for damage, and any prompt_embeds."
            )
    if settled.min() <= 0:
        raise VargenError(
            f"{faulty}: it stopped with {int((settled > 0).sum())} of {settled.numel()} cells "
            "settled. It must commit them all before it clears `running`."
        )
    low, high = layout.to_grid(decoder.tokens[lane]).aminmax()
    codes = math.prod(decoder.setup.loaded_model.model.code_parts)
    if int(low) < 0 or int(high) >= codes:
        raise VargenError(f"{faulty}: it committed a code outside 0 to {codes - 1}.")


def check_known(method: Method, job: Job, layout: Layout, tokens: torch.Tensor) -> None:
    """Refuse an image that has lost a token which it was given."""
    if job.known is not None:
        known = layout.to_grid(job.known)
        if ((known >= 0) & (tokens != known)).any():
            raise VargenError(
                f"The method {method.name} cannot keep given tokens. Choose another, such as exact."
            )
