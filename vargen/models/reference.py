"""Logits from transformers' own code and from the core, in float32 and in little memory.

Neither holds the model: transformers is handed each matrix in blocks as it asks for it, and the
core is built a layer at a time.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vargen.checkpoints.checkpoint import Checkpoint, build_empty
from vargen.checkpoints.config_file import Settings
from vargen.models.base import Stack
from vargen.models.transformer.core import Layer, causal_attention, new_norm

BLOCK = 2**23  # weights in float32 at a time


class _InFloat32(TorchFunctionMode):
    """Runs a network's products in float32 on the `rows` of each matrix, and changes no module."""

    def __init__(self, rows: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
        super().__init__()
        self.rows = rows

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding:
            ids, table = args[:2]
            return self.rows(table, ids.flatten().tolist()).float().view(*ids.shape, -1)
        if func is F.linear and len(args) == 3:
            x, weight, bias = args
            every, step = range(len(weight)), max(BLOCK // weight.shape[1], 1)
            blocks = (self.rows(weight, every[start : start + step]) for start in every[::step])
            y = torch.cat([F.linear(x.float(), block.float()) for block in blocks], dim=-1)
            return y if bias is None else y + bias
        if func is torch.addmm:  # GPT-2's layers
            bias, x, weight = args
            return x @ self.rows(weight, range(len(weight))).float() + bias
        if func is F.layer_norm:
            kwargs = {key: x.float() if isinstance(x, Tensor) else x for key, x in kwargs.items()}
        return func(*args, **kwargs or {})


@contextmanager
def stored_network(
    architecture: str,
    settings: Settings,
    checkpoint: Checkpoint,
    stored_key: Callable[[str], str | None],
) -> Iterator[Any]:
    """One of transformers' classes, which reads its matrices from `checkpoint` as it runs."""
    import transformers

    kind = getattr(transformers, architecture)
    values = copy.deepcopy(dict(settings.values))  # transformers fills in nested settings
    network = build_empty(lambda: kind(kind.config_class(**values)), settings.source)
    for name, module in list(network.named_modules()):
        if name.endswith("rotary_emb"):  # its buffers are in no file
            network.set_submodule(name, type(module)(module.config))
    keys = {name: stored_key(name) or "" for name in network.state_dict()}  # "" is never run
    vectors = {
        name: checkpoint[keys[name]].float() if x.ndim == 1 and keys[name] else torch.empty_like(x)
        for name, x in network.state_dict().items()
    }
    network.load_state_dict(vectors, assign=True)
    matrices = {id(x): keys[name] for name, x in network.named_parameters()}
    with torch.no_grad(), _InFloat32(lambda x, rows: checkpoint.rows(matrices[id(x)], rows)):
        yield network.eval()


@contextmanager
def live_network(network: nn.Module) -> Iterator[Any]:
    """A user's own object, with whatever hooks and methods it has. It is left as it was."""
    training = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad(), _InFloat32(lambda x, rows: x[list(rows)]):
            yield network.eval()
    finally:
        for module, was in training.items():
            module.training = was


def word_logits(network: Any, ids: Sequence[int], positions: Tensor, device: Any = "cpu") -> Tensor:
    """A causal LM's logits after each word, float32 [words, vocabulary]."""
    words = torch.tensor([ids], device=device)
    outputs = network(
        input_ids=words,
        position_ids=positions[None].to(device),
        attention_mask=torch.ones_like(words),  # or a gap in the positions would start a new text
        use_cache=False,
        return_dict=True,
    )
    return outputs.logits[0].float().cpu()


@torch.no_grad()
def core_logits(stack: Stack, x: Tensor, rotations: Tensor) -> Tensor:
    """For embeddings [inputs, width] of a core with a plain head: float32 [inputs, vocab]."""
    core, weights = stack.core, stack.core_weights()
    held: dict[str, Tensor] = {}

    def take(name: str) -> Tensor:
        while name not in held:
            held.update([next(weights)])
        return held.pop(name)

    def built(make: Callable[[Any], nn.Module], prefix: str) -> nn.Module:
        with torch.device("meta"):
            module = make(core)
        state: Mapping[str, Tensor] = {k: take(prefix + k).float() for k in module.state_dict()}
        module.load_state_dict(state, assign=True)
        return module

    x = x[None]
    for index in range(core.layers):
        x = built(Layer, f"layers.{index}.")(x, rotations[None], causal_attention)
    x = built(new_norm, "norm.")(x[0])
    blocks = take("head.weight").split(max(BLOCK // core.width, 1))
    return torch.cat([F.linear(x, block.float()) for block in blocks], dim=-1)
