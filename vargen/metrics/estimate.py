"""A number with its sampling error."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Estimate:
    """A statistic of a sample, and how much each image pulls on it.

    The error comes from the delta method, not from a bootstrap: resampling repeats images, which
    inflates the Fréchet distance and shrinks nearest-neighbour balls, and it costs far more.

    Attributes:
        influence: float [images]; to first order the statistic moves as the mean of these.
            None if only the sample's summary is known.
    """

    value: float
    influence: np.ndarray | None = None

    @classmethod
    def mean_of(cls, values: np.ndarray) -> Estimate:
        """The mean of one value an image."""
        values = np.asarray(values, np.float64)
        return cls(float(values.mean()), values)

    @property
    def error(self) -> float | None:
        """One standard error over fresh samples. A reference is fixed, unless it is paired."""
        if self.influence is None or len(self.influence) < 2:
            return None
        return float(self.influence.std(ddof=1) / np.sqrt(len(self.influence)))

    def minus(self, other: Estimate) -> Estimate:
        """The difference from a sample with the same prompts and seeds. Shared noise cancels."""
        if self.influence is None or other.influence is None:
            return Estimate(self.value - other.value)
        return Estimate(self.value - other.value, self.influence - other.influence)

    def over(self, other: Estimate) -> Estimate:
        """The ratio to a statistic of the same prompts and seeds."""
        ratio = self.value / other.value
        if self.influence is None or other.influence is None:
            return Estimate(ratio)
        return Estimate(ratio, (self.influence - ratio * other.influence) / other.value)

    def given(self, groups: np.ndarray, *, of_pairs: bool = False) -> Estimate:
        """With its error over fresh seeds alone; `groups` [images] numbers each image's prompt.

        How prompts differ is no noise, since a run fixes them. A prompt with one image cannot
        show its own noise, so its whole deviation counts, which errs on the large side.
        So does that of one with two images, in a statistic `of_pairs`: the noise of their pair
        pulls on both alike, and would pass for the prompt's own level.
        """
        if self.influence is None:
            return self
        sizes = np.bincount(groups)[groups]
        means = np.bincount(groups, self.influence)[groups] / sizes
        within = (self.influence - means) * np.sqrt(sizes / np.maximum(sizes - 1, 1))
        whole = self.influence - self.influence.mean()
        return Estimate(self.value, np.where(sizes > 1 + of_pairs, within, whole))


def flatten(scores: Mapping[str, Estimate]) -> dict[str, float | None]:
    """Each value under its name, and its standard error under NAME_error."""
    return {
        key: number
        for name, score in scores.items()
        for key, number in ((name, score.value), (f"{name}_error", score.error))
    }


def with_error(value: float, error: float | None, sign: str = "") -> str:
    """`12.3 ± 1.4`, to two digits of the error. A `sign` of "+" marks a difference."""
    if not error or error < 1e-7:
        return f"{round(value, 6) + 0:{sign if round(value, 6) else ''}.5g}"
    digits = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:{sign}.{digits}f} ± {error:.{digits}f}"
