"""Turns a core's weights into the CPU kernel's, one layer at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.backends.base import checked_weights
from vargen.kernels.cpu.binding import PANEL, Kernel
from vargen.kernels.cpu.matrices import PARTS, lengths, padded_vector, quantise
from vargen.models.base import Stack
from vargen.models.transformer.config import CoreConfig

# No input counts as smaller than this share of the mean, lest a poor estimate cost it every bit.
MIN_SIZE = 1 / 8


def quantise_model(kernel: Kernel, model: Stack, bits: int = 8) -> dict[str, Tensor]:
    """The core in the kernel's layout: each matrix becomes its `PARTS`.

    The head and any modulation keep 8 bits, as their errors reach every logit undiluted.
    """
    tensors = {}
    plain = ((name, weight, None) for name, weight in checked_weights(model))
    for name, weight, sizes in _with_input_sizes(model) if bits == 4 else plain:
        if ".gate_up." in name and (gap := -model.core.ffn_width % PANEL):
            padding = (0, 0) * (weight.ndim - 1) + (0, gap)
            weight = F.pad(weight.unflatten(0, (2, -1)), padding).flatten(0, 1)
        if weight.ndim == 1:
            tensors[name] = padded_vector(weight)
            continue
        stem = name.removesuffix(".weight")
        parts = quantise(kernel, weight, stem == "head", 8 if sizes is None else 4, sizes)
        tensors |= {f"{stem}.{part}": x for part, x in zip(PARTS, parts, strict=True)}
    return tensors


def _with_input_sizes(model: Stack) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each weight, and for a layer's four matrices how large their inputs tend to be."""
    core = model.core
    parts = ("attention_norm", "qkv", "out", "ffn_norm", core.up_name, "down")
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in checked_weights(model):
        layer, _, part = name.removesuffix(".weight").rpartition(".")
        if part not in parts:
            yield name, weight, None
            continue
        layers[layer][part] = weight
        if len(layers[layer]) == len(parts):
            sizes = _input_sizes(core, layers[layer])
            for part, held in layers.pop(layer).items():
                yield f"{layer}.{part}.weight", held, sizes.get(part)


def _input_sizes(core: CoreConfig, layer: dict[str, Tensor]) -> dict[str, Tensor]:
    """Estimated from the weights that make each input, so no calibration data is needed."""
    norms = [layer[f"{block}_norm"].double().abs() for block in ("attention", "ffn")]
    if core.post_norm:
        norms = [torch.ones_like(norm) for norm in norms]
    values = lengths(layer["qkv"][-core.kv_heads * core.head_size :], dim=1)
    values = values.view(core.kv_heads, -1).repeat_interleave(core.heads // core.kv_heads, 0)
    hidden = lengths(layer[core.up_name], dim=1).view(-1, core.ffn_width).prod(0)
    sizes = {"qkv": norms[0], "out": values.flatten(), core.up_name: norms[1], "down": hidden}
    return {
        part: (size / size.mean()).nan_to_num(1).clamp(min=MIN_SIZE) for part, size in sizes.items()
    }
