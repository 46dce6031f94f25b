"""Janus-Pro's and Emu3's logits as transformers computes them, from the same files."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.doctor.check import Skipped
from vargen.engine.loaded_model import device_memory
from vargen.models.base import Model
from vargen.models.families.emu3 import Emu3
from vargen.models.families.janus import Janus
from vargen.models.families.llama import WORDS

CPU = torch.device("cpu")


@torch.inference_mode()
def transformers_logits(model: Model, prompt: str, codes: Tensor) -> tuple[Tensor, str]:
    """The conditional branch's logits along the start of an image, on the CPU.

    Only the language model is built: transformers' Janus class cannot open the original layout.

    Args:
        codes: The first codes of the first row, int64 [n].

    Returns:
        float32 [n, vocab], and the precision that fitted in memory.
    """
    if not isinstance(model, Janus | Emu3):
        raise Skipped("transformers has classes only for Janus-Pro and Emu3")
    if not find_spec("transformers"):
        raise Skipped("transformers is not installed")
    room = 0.8 * device_memory(CPU)[0] / model.core.parameters
    if room < 2:
        raise Skipped("transformers' copy does not fit in memory")
    dtype, precision = (torch.float32, "fp32") if room > 4 else (torch.bfloat16, "bf16")
    layout, weights = model.layout(), model.checkpoint
    prefix = model.condition(prompt, None, layout).encode()[0].embeddings

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float())

    if isinstance(model, Janus):
        image = weights["codes.weight"][codes[:-1]].float()
        image = linear(F.gelu(linear(image, "aligner.0")), "aligner.1")
    else:
        image = weights.rows(WORDS, [model.code_ids[code] for code in codes[:-1].tolist()])
    x = torch.cat((prefix, image.float()))[None].to(dtype)
    states = _language_model(model, dtype)(inputs_embeds=x, use_cache=False).last_hidden_state
    hidden = states[0, len(prefix) - 1 :].float()
    if isinstance(model, Janus):
        return linear(F.gelu(linear(hidden, "head_hidden")), "head"), precision
    return F.linear(hidden, weights.rows("lm_head.weight", model.code_ids).float()), precision


def _language_model(model: Janus | Emu3, dtype: torch.dtype) -> Any:
    import transformers

    if isinstance(model, Janus):
        kinds = transformers.LlamaConfig, transformers.LlamaModel
    else:
        kinds = transformers.Emu3TextConfig, transformers.Emu3TextModel
    config = kinds[0](**model.backbone.settings.values)
    with torch.device("meta"):
        network = kinds[1](config)
    del network.embed_tokens  # it is given embeddings, and this table is large
    weights = {key: model.checkpoint[key].to(dtype) for key in network.state_dict()}
    network.load_state_dict(weights, assign=True)
    network.rotary_emb = type(network.rotary_emb)(config)  # its buffers are in no file
    return network.eval()
