"""The baseline: one guided step of transformers' Llama at the same shape, with random weights."""

from __future__ import annotations

import inspect

import torch

from vargen.benchmark.clock import median_seconds
from vargen.engine.backends.choice import DTYPES
from vargen.engine.loaded_model import device_memory
from vargen.engine.sampler import Sampler
from vargen.models.layout import Layout
from vargen.models.transformer.core import CoreConfig
from vargen.utils.sampling import Sampling


@torch.inference_mode()
def time_peer(
    core: CoreConfig,
    sampling: Sampling,
    context: int,
    device: torch.device,
    precision: str,
    budget: float,
) -> float | None:
    """Seconds for a step of one image with `context` slots cached; None if it would not fit."""
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    dtype = DTYPES[precision]
    if 1.2 * core.parameters * dtype.itemsize > device_memory(device)[0]:
        return None
    config = LlamaConfig(
        hidden_size=core.width,
        num_hidden_layers=core.layers,
        num_attention_heads=core.heads,
        num_key_value_heads=core.kv_heads,
        head_dim=core.head_size,
        intermediate_size=core.ffn_width,
        vocab_size=core.vocab_size,
    )
    with torch.device("meta"):
        llama = LlamaForCausalLM(config).to(dtype).eval()
    llama.to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    for tensor in (*llama.parameters(), *llama.buffers()):  # one row repeated fills it fastest
        tensor.copy_(noise(tensor.shape[-1]) * (0.02 if tensor.ndim > 1 else 1))
    rows = 2 if sampling.guided else 1
    cache = DynamicCache()
    for layer in range(core.layers):
        cache.update(*noise(2, rows, core.kv_heads, context, core.head_size), layer)
    token = torch.zeros(1, 1, dtype=torch.int64, device=device)
    sampler = Sampler(core.vocab_size, Layout(1, 1), 1, sampling, device)
    # transformers 5 renamed this argument, and would ignore an unknown one.
    name = "cache" if "cache" in inspect.signature(llama.forward).parameters else "past_key_values"

    def step() -> None:
        logits = llama(token.expand(rows, 1), use_cache=True, **{name: cache}).logits
        filtered = sampler.filter(sampler.guide(logits.float()[None], token))
        torch.multinomial(filtered[0].softmax(-1), 1, generator=generator)
        cache.crop(-1)

    return median_seconds(step, device, budget)
