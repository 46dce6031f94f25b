"""Scores that a kernel works out, and only those parts of them that are read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vargen.engine.noise import SharedNoise
from vargen.engine.sampler import Sampler
from vargen.engine.scores import Scores


class Source(NamedTuple):
    """The arguments of `Operations.sample`."""

    sampler: Sampler
    raw: Tensor
    predicted: Tensor
    wanted: Tensor | None
    lanes: slice


# Gives the named fields, each [images, inputs, vocab]; and with noise, `tokens` [images, inputs].
SamplingKernel = Callable[[Source, SharedNoise | None, list[str]], dict[str, Tensor]]


class FusedScores(Scores):
    """Valid until the lanes' settings change. An input that was not wanted has arbitrary ones."""

    # A copy with other logits, as `dataclasses.replace` makes, has neither.
    source: Source | None = None
    kernel: SamplingKernel

    @classmethod
    def of(cls, kernel: SamplingKernel, source: Source) -> FusedScores:
        """Scores whose fields are filled in when first read."""
        scores = object.__new__(cls)
        vars(scores).update(kernel=kernel, source=source)
        return scores

    def _run(self, shared: SharedNoise | None, *fields: str) -> dict[str, Tensor]:
        assert self.source is not None
        found, missing = vars(self), [name for name in fields if name not in vars(self)]
        if shared or missing:
            found.update(self.kernel(self.source, shared, missing))
        return found

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("guided", "logits") or self.source is None:
            raise AttributeError(name)
        return self._run(None, "guided", "logits")[name]

    @property
    def p(self) -> Tensor:
        return self._run(None, "p")["p"] if self.source else super().probs()

    def probs(self) -> Tensor:
        return self.p.clone()

    def pick(self, shared: SharedNoise, *fields: str) -> Tensor:
        return self._run(shared, *fields).pop("tokens") if self.source else super().pick(shared)

    def select(self, inputs: slice | Tensor) -> Scores:
        if (source := self.source) is None:
            return super().select(inputs)
        part = source._replace(
            raw=source.raw[:, :, inputs],
            predicted=source.predicted[:, inputs],
            wanted=None if source.wanted is None else source.wanted[:, inputs],
        )
        return FusedScores.of(self.kernel, part)
