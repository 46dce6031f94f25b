"""RoPE as transformers' configurations describe it, with the scalings that ignore the length."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import Tensor

from vargen.checkpoints.config_file import Settings
from vargen.models.transformer.rotary import pair_rates, rotations_by
from vargen.utils.errors import VargenError, quoted

_CONTEXT, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_YARN = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate")
# What each kind reads. `dynamic` and `longrope` turn a token anew as the sequence grows.
_KINDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _CONTEXT, *_YARN),
    "proportional": ("factor", _SHARE),
}
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", _CONTEXT, _SHARE)


class Rope:
    """A model's rotations. It keeps no table, as those depend on the arithmetic.

    Attributes:
        settings: The configuration's section for them.
        channels: How many of a head's channels turn. They come first.
    """

    def __init__(
        self, config: Settings, size: int, base: float, context: int, also: Collection[str] = ()
    ) -> None:
        """`base` and `context` are the defaults. The model's class reads the keys in `also` too."""
        # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
        section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = self.settings = config.section(section)
        self.kind = str(rope.get("rope_type", rope.get("type", "default")))
        if self.kind not in _KINDS:
            raise VargenError(
                f"{config.source} sets the rope_type of {section} to {quoted(self.kind)}, which "
                f"vargen lacks. It runs {', '.join(_KINDS)}."
            )
        self.share = rope.number(_SHARE, config.number(_SHARE, 1.0))
        known = {"rope_type", "type", "rope_theta", *_KINDS[self.kind], *also}
        given = [key for key in rope.values if key != _SHARE and rope.get(key) is not None]
        for key in given + [_SHARE] * (self.share != 1):
            if key not in known:
                raise VargenError(
                    f"{config.source} sets {quoted(key)} for RoPE of the kind {self.kind}, and "
                    "vargen lacks that. Remove it if the model was trained without it."
                )
        self.size, self.channels = size, int(size * self.share) if _SHARE in also else size
        self.base = rope.number("rope_theta", config.number("rope_theta", base))
        self.context = config.number(_CONTEXT, rope.number(_CONTEXT, context))
        self.factor = rope.number("factor", context / self.context)

    def rates(self) -> Tensor:
        """The angle that each turning pair gains in a position, float32 [channels / 2]."""
        rates, rope = pair_rates(self.channels, self.base), self.settings
        if self.kind == "default":
            return rates
        pairs, slowed = torch.arange(len(rates)).float(), rates / self.factor
        if self.kind == "linear":
            return slowed
        if self.kind == "proportional":
            return slowed * (pairs < self.share * self.size // 2)
        # A pair that turns often within the trained context keeps its rate, and a slow one is
        # slowed. Between them Llama 3 blends by turns, and YaRN (arXiv 2309.00071) by index.
        if self.kind == "llama3":
            low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
            kept = (rates * (self.context / math.tau) - low) / max(high - low, 1e-9)
        else:
            low = self._pair_with(rope.number("beta_fast", 32.0))
            high = self._pair_with(rope.number("beta_slow", 1.0))
            if rope.get("truncate", True):
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, self.channels - 1)
            kept = 1 - (pairs - low) / (high - low or 0.001)
        kept = kept.clamp(0, 1)
        return rates * kept + slowed * (1 - kept)

    def table(self, places: Tensor) -> Tensor:
        """For each pair's position, [rows, channels / 2 or 1]: float32 [rows, size / 2, 2]."""
        turning = rotations_by(places.float() * self.rates()) * self._gain()
        still = rotations_by(turning.new_zeros(len(places), (self.size - self.channels) // 2))
        return torch.cat((turning, still), dim=1)

    def _pair_with(self, turns: float) -> float:
        """The index of the pair that turns so often within the trained context."""
        return self.channels / 2 * math.log(self.context / (turns * math.tau), self.base)

    def _gain(self) -> float:
        """YaRN sharpens attention by lengthening queries and keys."""
        if self.kind != "yarn":
            return 1.0
        rope, growth = self.settings, 0.1 * math.log(max(self.factor, 1))
        gain = 1 + growth
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            above, below = (1 + growth * rope.number(x, 1.0) for x in ("mscale", "mscale_all_dim"))
            gain = above / below
        return rope.number("attention_factor", gain)
