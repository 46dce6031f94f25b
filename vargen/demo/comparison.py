"""Who won a race. A difference that the timings cannot tell from noise names no winner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

from vargen.demo.racing import Lane

SIDES = ("left", "right")
# The least ratio of medians that counts, by the runs that each method has had.
MARGINS = {1: 1.2, 3: 1.1, 5: 1.05}
# Of all pairs of runs, the share that the winner must take: Mann and Whitney's statistic.
MIN_WINS = 0.9


@dataclass(frozen=True)
class Comparison:
    """A headline, the words beneath it, and the side that won, if one did."""

    headline: str
    detail: str
    winner: str | None = None


def by_steps(lanes: Sequence[Lane]) -> Comparison:
    """Which lane took fewer steps."""
    steps = [lane.result.stats.steps for lane in lanes]
    least, most = sorted(steps)
    if least == most:
        return Comparison("Same steps", f"{least} each")
    best = steps.index(least)
    headline = f"{most / least:.2f}× fewer steps"
    if most / least < 1.01:
        headline = f"{most - least} step{'s' * (most - least > 1)} fewer"
    return Comparison(headline, f"with {_name(lanes, best)}", SIDES[best])


def by_seconds(lanes: Sequence[Lane], device: object) -> Comparison:
    """Which lane was faster, if one was by a margin and in nearly every pair of runs."""
    medians = [median(lane.runs) for lane in lanes]
    best = medians.index(min(medians))
    ratio, count = max(medians) / min(medians), len(lanes[0].runs)
    if lanes[0].result.settings.method == lanes[1].result.settings.method:
        return Comparison("About the same time", "both lanes ran one method")
    if ratio < MARGINS[max(runs for runs in MARGINS if runs <= count)]:
        return Comparison("About the same time", f"on {device}")
    wins = sum(own < other for own, other in product(lanes[best].runs, lanes[1 - best].runs))
    if wins < MIN_WINS * count**2:
        return Comparison("No clear winner", f"the runs on {device} varied too much")
    return Comparison(f"{ratio:.2f}× faster", f"with {_name(lanes, best)} on {device}", SIDES[best])


def _name(lanes: Sequence[Lane], index: int) -> str:
    own, other = (str(lanes[one].method) for one in (index, 1 - index))
    return f"the {SIDES[index]} {own}" if own == other else own
