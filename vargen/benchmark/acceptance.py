"""Acceptance statistics, read off the step at which each token was settled.

A step settles a run of tokens: the drafts that it accepted, then one of the model's own. That last
one replaces a rejected draft, unless the drafts had run out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from vargen.metrics import Estimate, flatten

Grids = Sequence[Sequence[int]]  # the rows and columns of each
FIELDS = (
    "acceptance_rate",
    "acceptance_rate_error",
    "accepted_length",
    "accepted_length_error",
    "accepted_lengths",
    "acceptance_by_depth",
    "tested_by_depth",
    "acceptance_map",
)


@dataclass(frozen=True)
class Trials:
    """What became of one image's drafts. Each is [rows, columns], or [tokens] for several grids.

    Attributes:
        depth: Each token's place in its run, from 1; 0 for what the prefill settled.
        tested: Whether a draft for the cell was verified after all before it had been accepted.
    """

    depth: np.ndarray
    tested: np.ndarray
    accepted: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each run, int64 [runs]."""
        return self.depth[(self.depth > 0) & ~self.accepted]


def trials(settled: np.ndarray, max_depth: int, by_row: bool = False, grids: Grids = ()) -> Trials:
    """From the step that settled each cell, int [rows, columns].

    Args:
        max_depth: The most drafts in a row that a step could accept.
        by_row: Whether each row has drafts of its own, which never pass the row above.
        grids: Those that `settled` [tokens] runs through, if there are several.
    """
    if by_row and grids:
        parts = np.split(settled, np.cumsum(np.prod(grids, axis=1))[:-1])
        each = [astuple(trials(x, max_depth, by_row)) for x in map(np.reshape, parts, grids)]
        return Trials(*(np.concatenate(field, axis=None) for field in zip(*each, strict=True)))
    lines = settled if by_row else settled.reshape(1, -1)
    place, apart = np.arange(lines.shape[1]), np.diff(lines) != 0
    starts = np.pad(apart, ((0, 0), (1, 0)), constant_values=True)
    ends = np.pad(apart, ((0, 0), (0, 1)), constant_values=True)
    depth = (place + 1 - np.maximum.accumulate(place * starts, axis=1)) * (lines > 1)
    # A draft is fed only if the cell after it may be predicted in the same step.
    has_room = np.ones_like(ends)
    has_room[:, -1] = False
    has_room[1:, :-1] = lines[:-1, 1:] < lines[1:, :-1]
    accepted = ~ends & (depth > 0)
    tested = accepted | (has_room & (depth > 0) & (depth <= max_depth))
    return Trials(*(part.reshape(settled.shape) for part in (depth, tested, accepted)))


def summarise(images: Iterable[Trials], groups: np.ndarray, grids: Grids = ()) -> dict[str, Any]:
    """`FIELDS` for images, whose prompts `groups` [images] numbers. The map is the last grid's."""
    totals = []
    maps: Any = 0
    by_depth: Any = 0
    for one in images:
        lengths = one.lengths
        totals.append((one.accepted.sum(), one.tested.sum(), lengths.sum(), len(lengths)))
        maps = maps + np.stack((one.accepted, one.tested)).astype(np.int64)
        counted = (one.depth[one.accepted], one.depth[one.tested], lengths)
        by_depth = by_depth + np.stack(
            [np.bincount(part, minlength=one.depth.size + 1)[1:] for part in counted]
        )
    accepted, tested, tokens, runs = map(Estimate.mean_of, np.array(totals).T)
    if not tested.value:
        return dict.fromkeys(FIELDS)
    if grids:
        maps = maps[:, -math.prod(grids[-1]) :].reshape(2, *grids[-1])
    passed, tried, histogram = (np.trim_zeros(counts, "b") for counts in by_depth)
    passed = np.pad(passed, (0, len(tried) - len(passed)))
    rates = {"acceptance_rate": accepted.over(tested), "accepted_length": tokens.over(runs)}
    return flatten({key: rate.given(groups) for key, rate in rates.items()}) | {
        "accepted_lengths": histogram.tolist(),
        "acceptance_by_depth": _shares(passed, tried),
        "tested_by_depth": tried.tolist(),
        "acceptance_map": [_shares(*line) for line in zip(*maps, strict=True)],
    }


def _shares(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [round(part / whole, 4) if whole else None for part, whole in pairs]
