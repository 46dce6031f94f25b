"""Tensors as the structs of `step.h` take them. C trusts their sizes, so all are checked here."""

from __future__ import annotations

from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vargen.engine.backends.cpu.replay import Argument
from vargen.engine.last_pass import LastPass
from vargen.engine.noise import Noise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.models.base import Embedder

Given = TypeVar("Given", Tensor, None, Tensor | None)
_TABLES: WeakKeyDictionary[Embedder, list[Argument]] = WeakKeyDictionary()


def new(dtype: torch.dtype, *shape: int, fill: float = 0) -> Tensor:
    """An output. A replay does not fill it again, so an operation must not count on `fill`."""
    return torch.full(shape, fill, dtype=dtype, device="cpu")


def _fits(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return x.dtype is dtype and x.shape == shape and x.is_cpu and x.is_contiguous()


def fitted(x: Given, dtype: torch.dtype, *shape: int) -> Given:
    """An input: cast, broadcast and copied if it must be."""
    if x is None or (isinstance(x, Tensor) and _fits(x, dtype, shape)):
        return x
    return torch.as_tensor(x, dtype=dtype, device="cpu").expand(shape).contiguous()


def held(x: Given, dtype: torch.dtype, *shape: int) -> Given:
    """A tensor that is changed in place, and so cannot be copied."""
    if x is None or _fits(x, dtype, shape):
        return x
    raise TypeError(
        f"Expected a contiguous {dtype} {shape} on the CPU, got {x.dtype} {tuple(x.shape)} on "
        f"{x.device}."
    )


def sampler_fields(sampler: Sampler, images: int, lanes: slice = EVERY_LANE) -> list[Argument]:
    """A `Sampler`, of which the `lanes` are so many `images`."""
    settings = [sampler.guidance_scale, sampler.guided_until, sampler.top_k, sampler.temperature]
    settings += [sampler.top_p, sampler.non_finite, sampler.known]
    settings = settings if lanes == EVERY_LANE else [x[lanes] for x in settings]
    if settings[0].shape[0] != images:
        raise IndexError(f"There are settings for {len(settings[0])} images, and not {images}.")
    return [*settings, sampler.layout.length, sampler.vocab, sampler.unit]


def noise_fields(noise: Noise, images: int) -> list[Argument]:
    """A `Noise`."""
    return [held(x, torch.int64, images) for x in (noise.keys, noise.steps)]


def memory_fields(memory: LastPass) -> list[Argument]:
    """A `Memory`."""
    return [memory.tokens, memory.fed, memory.count, memory.last, memory.states]


def embedder_fields(embedder: Embedder) -> list[Argument]:
    """An `Embedder` that `is_table`. Its codes are read as they are in float32 or bfloat16."""
    if (fields := _TABLES.get(embedder)) is None:
        codes, layout, narrow = embedder.codes, embedder.layout, embedder.codes.dtype
        dtype, width = narrow if narrow is torch.bfloat16 else torch.float32, codes.shape[1]
        learned = embedder.learned_positions
        fields = _TABLES[embedder] = [
            fitted(codes, dtype, *codes.shape),
            None
            if learned is None
            else fitted(learned[: layout.length], torch.float32, layout.length, width),
            fitted(embedder.end_of_line, torch.float32, width),
            *(codes.shape[0], width, dtype is torch.bfloat16, layout.stride, layout.columns),
        ]
    return fields
