"""The settings that define the distribution which a model is sampled from."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from vargen.utils.errors import VargenError, quoted

MAX_GUIDANCE = 1000
MAX_TEMPERATURE = 1000
MAX_DECODER_STEPS = 200


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> Any:
    """Return `value` as a plain int or float, or refuse it, naming the nearest valid value."""
    kind = "a whole number" if whole else "a number"
    wanted = f"{name} must be {kind} from {low} to {high}"
    typed = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not typed or (isinstance(value, float) and math.isnan(value)):
        raise VargenError(f"{wanted}, not {quoted(value)}.")
    if not low <= value <= high:
        nearest = low if value < low else high
        raise VargenError(f"{wanted}, not {value}. The nearest valid value is {nearest}.")
    return int(value) if whole else float(value)


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: guidance, temperature, top-k, top-p.

    Attributes:
        guidance_scale: Classifier-free guidance; 1 or less turns it off.
        temperature: 0 is greedy.
        top_k: 0 keeps every code. Ties with the k-th stay.
        top_p: A code stays if the mass ranked strictly above it is at most this.
        guidance_interval: LlamaGen's `cfg_interval`: m guides tokens 0 to m + 1; -1 guides all.
        guidance_power: For a model whose guidance rises along a cosine, as RAR's does: the higher
            this is, the later it rises. 0 keeps it constant.
        second_guidance_scale, second_temperature: For the second part of a code that is drawn in
            two, as Open-MAGVIT2's are. By default it is sampled like the first. The temperature
            also serves the second stage of a coarse-to-fine model.
    """

    guidance_scale: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    guidance_interval: int = -1
    guidance_power: float | None = None
    second_guidance_scale: float | None = None
    second_temperature: float | None = None

    def __post_init__(self) -> None:
        for name, low, high, whole in (
            ("guidance_scale", 0, MAX_GUIDANCE, False),
            ("temperature", 0, MAX_TEMPERATURE, False),
            ("top_k", 0, 2**31 - 1, True),
            ("top_p", 0, 1, False),
            ("guidance_interval", -1, 2**31 - 1, True),
        ):
            object.__setattr__(
                self, name, check_number(name, getattr(self, name), low, high, whole)
            )
        for name, high in (
            ("guidance_power", 100),
            ("second_guidance_scale", MAX_GUIDANCE),
            ("second_temperature", MAX_TEMPERATURE),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_number(name, value, 0, high))
        if (self.second_guidance_scale or 0) > 1 and not self.guided:
            raise VargenError("second_guidance_scale needs a guidance_scale above 1. Raise that.")
        if self.top_p == 0:
            raise VargenError("top_p must be above 0. Use 1 to keep every code.")

    @property
    def guided(self) -> bool:
        """Whether an unconditional row runs beside each image."""
        return self.guidance_scale > 1

    def for_second_part(self) -> Sampling:
        """The settings of a code's second part."""
        return self.updated(
            guidance_scale=self.second_guidance_scale, temperature=self.second_temperature
        )

    def updated(self, **changes: Any) -> Sampling:
        """A copy with the changes that are not None."""
        return replace(self, **{key: value for key, value in changes.items() if value is not None})


@dataclass(frozen=True)
class DecoderSampling(Sampling):
    """For a model whose codes a diffusion model paints. These two change the pixels alone."""

    decoder_steps: int = 50
    decoder_guidance_scale: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        steps = check_number("decoder_steps", self.decoder_steps, 1, MAX_DECODER_STEPS, whole=True)
        scale = check_number("decoder_guidance_scale", self.decoder_guidance_scale, 0, MAX_GUIDANCE)
        object.__setattr__(self, "decoder_steps", steps)
        object.__setattr__(self, "decoder_guidance_scale", scale)


SAMPLING_KEYS = tuple(field.name for field in fields(DecoderSampling))


def check_setting(key: str, value: Any) -> Any:
    """One of `SAMPLING_KEYS` as a plain number, if any model could take it."""
    return getattr(DecoderSampling(guidance_scale=2).updated(**{key: value}), key)
