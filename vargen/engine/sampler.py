"""Guidance and filters, with settings of its own for each lane of a batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vargen.engine.scores import MIN_TEMPERATURE, keep_best, keep_top_p
from vargen.engine.state import Stateful
from vargen.models.base import Model
from vargen.models.layout import UNKNOWN, Layout
from vargen.utils.devices import upload
from vargen.utils.sampling import Sampling

EVERY_LANE = slice(None)
ALWAYS = 2**31


@dataclass(frozen=True)
class Stages:
    """The work that the batch's settings call for. Each value has a graph of its own.

    Attributes:
        partly_guided: Whether some lane or position has no guidance.
        top_k: The greatest k, or 0.
        same_k: Whether every lane has that k.
        known: Whether some token is given.
    """

    partly_guided: bool = False
    temperature: bool = False
    greedy: bool = False
    top_k: int = 0
    same_k: bool = True
    top_p: bool = False
    known: bool = False


class Sampler(Stateful):
    """Turns raw logits into each lane's sampling distribution. A lane never affects another.

    Attributes:
        guidance_scale: For each predicted position, float32 [lanes, length].
        guided_until: The last position with guidance, or -1; int64 [lanes].
        temperature, top_p: float32 [lanes]. A temperature of 0 is greedy.
        top_k: int64 [lanes]; the vocabulary's size keeps every code.
        known: The token that each position must take, or `UNKNOWN`; int64 [lanes, length + 1].
            An end of line must take code 0.
        non_finite: Which lanes have met a NaN or an infinity, bool [lanes].
    """

    state = ("non_finite",)

    def __init__(
        self,
        vocab: int,
        layout: Layout,
        lanes: int,
        default: Sampling,
        device: torch.device,
        unit: int = 1,
        guidance_weights: Callable[[float, float | None], Tensor | None] = lambda *_: None,
    ) -> None:
        """It draws one part of a code, to which each of its `vocab` values adds `unit`."""
        self.vocab, self.layout, self.default = vocab, layout, default
        self.unit, self.guidance_weights = unit, guidance_weights

        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(lanes, *shape, dtype=dtype, device=device)

        self.guidance_scale = new(torch.float32, layout.length)
        self.guided_until, self.top_k = new(torch.int64), new(torch.int64)
        self.temperature, self.top_p = new(torch.float32), new(torch.float32)
        ends = layout.is_forced(torch.arange(layout.length + 1, device=device))
        self._blank = torch.where(ends & layout.end_of_line, 0, UNKNOWN)
        self.known = self._blank.repeat(lanes, 1)
        self.non_finite, self._greedy = new(torch.bool), new(torch.bool, 1, 1)
        self.codes = torch.arange(self.vocab, device=device)
        self._in_use: dict[int, tuple[Sampling, bool]] = {}
        self._write(EVERY_LANE, default)
        self.stages = self._needed_stages()

    @classmethod
    def of(
        cls,
        model: Model,
        layout: Layout,
        lanes: int,
        default: Sampling,
        device: torch.device,
        part: int = 0,
    ) -> Sampler:
        """For one of a model's `code_parts`."""
        unit, weights = math.prod(model.code_parts[:part]), partial(model.guidance_weights, layout)
        return cls(model.code_parts[part], layout, lanes, default, device, unit, weights)

    def configure(self, lane: int, sampling: Sampling | None, known: Tensor | None = None) -> None:
        """Give a lane to a new image. `known` is int64 [length], with `UNKNOWN` where it is."""
        sampling = sampling or self.default
        self._write(slice(lane, lane + 1), sampling)
        self.non_finite[lane].zero_()
        self.known[lane] = self._blank
        if known is not None:
            given = upload(known, self.known.device)
            self.known[lane, :-1] = given.masked_fill(self._blank[:-1] == 0, 0)
        self._in_use[lane] = (sampling, known is not None)
        self.stages = self._needed_stages()

    def is_guided(self, lane: int) -> bool:
        """Whether a lane needs its unconditional branch."""
        return self._in_use.get(lane, (self.default,))[0].guided

    def release(self, lane: int) -> None:
        """Stop doing what only this lane's image needed."""
        if self._in_use.pop(lane, None) and self._in_use:
            self.stages = self._needed_stages()

    def _write(self, lanes: slice, sampling: Sampling) -> None:
        scale, power = sampling.guidance_scale, sampling.guidance_power
        if (weights := self.guidance_weights(scale, power)) is None:
            self.guidance_scale[lanes] = scale
        else:
            places = torch.arange(self.layout.length).clamp(max=len(weights) - 1)
            self.guidance_scale[lanes] = upload(weights[places], self.guidance_scale.device)
        last = ALWAYS if sampling.guidance_interval < 0 else sampling.guidance_interval + 1
        self.guided_until[lanes] = last if sampling.guided else -1
        self.temperature[lanes] = sampling.temperature and max(
            sampling.temperature, MIN_TEMPERATURE
        )
        self._greedy[lanes] = sampling.temperature == 0
        self.top_k[lanes] = self._k(sampling)
        self.top_p[lanes] = sampling.top_p

    def _k(self, sampling: Sampling) -> int:
        return min(sampling.top_k or self.vocab, self.vocab)

    def _needed_stages(self) -> Stages:
        each = [sampling for sampling, _ in self._in_use.values()] or [self.default]
        ks = {*map(self._k, each)}
        top_k = max(ks - {self.vocab}, default=0)
        same_k = not top_k or ks == {self._k(self.default)}
        if not same_k:  # in buckets, so that any mixture of requests needs few graphs
            top_k = min(1 << (top_k - 1).bit_length(), self.vocab)
        return Stages(
            partly_guided=any(not one.guided or one.guidance_interval >= 0 for one in each),
            temperature=any(one.temperature not in (0, 1) for one in each),
            greedy=any(one.temperature == 0 for one in each),
            top_k=top_k,
            same_k=same_k,
            top_p=any(one.top_p < 1 for one in each),
            known=any(known for _, known in self._in_use.values()),
        )

    def forced(self, positions: Tensor, lanes: slice = EVERY_LANE) -> Tensor | None:
        """The tokens that `positions` [lanes, n] must take, or `UNKNOWN`. None if none can."""
        if not (self.stages.known or self.layout.end_of_line):
            return None
        return self.known[lanes].gather(1, positions.clamp(0, self.layout.length))

    def greedy(self) -> Tensor | None:
        """Which lanes have a temperature of 0, bool [lanes, 1, 1]; None if none has."""
        return self._greedy if self.stages.greedy else None

    def guide(self, raw: Tensor, predicted: Tensor, lanes: slice = EVERY_LANE) -> Tensor:
        """Mix the branches of logits or of other vectors, [lanes, branches, inputs, channels]."""
        if raw.shape[1] == 1:
            return raw[:, 0]
        conditional, unconditional = raw.unbind(1)
        scale = self.guidance_scale[lanes].gather(1, predicted.clamp(0, self.layout.length - 1))
        # Separate operations: a fused multiply-add would round by the tensor's shape.
        guided = (conditional - unconditional).mul_(scale[..., None]).add_(unconditional)
        if not self.stages.partly_guided:
            return guided
        applies = predicted <= self.guided_until[lanes, None]
        return torch.where(applies[..., None], guided, conditional)

    def filter(self, guided: Tensor, lanes: slice = EVERY_LANE) -> Tensor:
        """Temperature, top-k and top-p in torch, on [lanes, inputs, vocab]."""
        stages, logits = self.stages, guided
        if stages.temperature:
            temperature = self.temperature[lanes, None, None]
            logits = logits / temperature.clamp(min=MIN_TEMPERATURE)
        if stages.top_k and stages.same_k:
            least = logits.topk(stages.top_k, sorted=False).values.amin(-1, keepdim=True)
            logits = logits.masked_fill(logits < least, -torch.inf)
        elif stages.top_k:
            k = self.top_k[lanes, None, None].expand(*logits.shape[:2], 1)
            least = logits.topk(stages.top_k).values.gather(-1, k.clamp(max=stages.top_k) - 1)
            logits = logits.masked_fill((logits < least) & (k < self.vocab), -torch.inf)
        if stages.top_p:
            top_p = self.top_p[lanes, None, None]
            # A running sum can round to above 1, which must not cut a lane that keeps all.
            logits = keep_top_p(logits, torch.where(top_p < 1, top_p, 2.0))
        if stages.greedy:
            logits = torch.where(self._greedy[lanes], keep_best(guided), logits)
        return logits
