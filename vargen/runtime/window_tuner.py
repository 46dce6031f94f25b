"""Chooses a window from what steps cost on this machine and how many tokens they gain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

SAMPLES = 7  # timings behind each ratio
FIRST_SLOPE = 0.7  # that of Jacobi drafts on photographs
MEMORY = 200  # image steps over which the gain is averaged
LEAST_STEPS = 8  # between two timings, once a ratio is known
PROBING_SHARE = 0.01  # of the time may go into checking that the choice still holds
BATCH_MARGIN = 1.1  # by which drafting must promise to win, as it leaves a batch with stragglers
# By which a window must promise to beat the present one. Wide steps are the more often disturbed,
# as they last longer and wait for more threads.
WIDENING_MARGIN, NARROWING_MARGIN = 1.03, 1.1


class WindowTuner:
    """Picks the window with the most tokens a second. Threads may share it.

    It knows only the ratio between the costs of neighbouring windows, timed in consecutive steps,
    so a machine that changes its pace misleads it little. Each ratio is a median that starts from a
    guess, which one disturbed timing cannot move.

    A step is taken to gain `1 + slope * (sqrt(window) - 1)` tokens, which fits well enough for what
    is seen at one window to say something about its neighbours.
    """

    def __init__(
        self,
        windows: Sequence[int],
        free_inputs: float,
        slope: float = FIRST_SLOPE,
        least_steps: int = LEAST_STEPS,
    ) -> None:
        """The first guess is that a step's fixed cost equals that of `free_inputs` inputs."""
        self.windows, self.free_inputs, self.least_steps = windows, free_inputs, least_steps
        self._extra, self._reach = 10 * slope, 10.0  # decaying sums; their ratio is the slope
        self._timings: dict[tuple[int, int], list[float]] = {}
        self._ratios: dict[int, list[float]] = {}

    def gain(self, window: int) -> float:
        """The tokens that a step is expected to commit."""
        return min(window, 1 + self._extra / self._reach * (math.sqrt(window) - 1))

    def observe_gain(self, window: int, steps: int, tokens: int) -> None:
        """Record steps at one window, and their tokens; both summed over the images."""
        if window > 1:
            kept = math.exp(-steps / MEMORY)
            self._extra = self._extra * kept + tokens - steps
            self._reach = self._reach * kept + steps * (math.sqrt(window) - 1)

    def observe_costs(self, images: int, seconds: dict[int, float]) -> None:
        """Record the seconds of two consecutive steps, by their neighbouring windows."""
        (narrow, less), (_, more) = sorted(seconds.items())
        edge = self.windows.index(narrow)
        timings = self._timings.get((images, edge)) or [self.ratios(images)[edge]] * 2
        timings = self._timings[images, edge] = [*timings[1 - SAMPLES :], more / less]
        self.ratios(images)[edge] = max(1.0, median(timings))

    def ratios(self, images: int) -> list[float]:
        """The cost of each window but the first, over that of the one before."""
        if images not in self._ratios:
            costs = [self.free_inputs + images * window for window in self.windows]
            self._ratios[images] = [wide / narrow for narrow, wide in pairwise(costs)]
        return self._ratios[images]

    def rates(self, images: int) -> dict[int, float]:
        """Tokens a second at each window, in any unit."""
        rates, cost = {}, 1.0
        for window, ratio in zip(self.windows, (1.0, *self.ratios(images)), strict=True):
            cost *= ratio
            margin = BATCH_MARGIN if window > 1 and images > 1 else 1
            rates[window] = self.gain(window) / cost / margin
        return rates

    def plan(self, images: int, present: int | None, wider: bool) -> tuple[int, int, int]:
        """The window to use, the neighbour to time against it, and the steps to take before that.

        Args:
            wider: Which neighbour, if there are two.
        """
        rates = self.rates(images)
        best = max(rates, key=rates.__getitem__)
        if present is not None and (best, present) != (1, self.windows[1]):
            margin = WIDENING_MARGIN if best > present else NARROWING_MARGIN
            best = best if rates[best] > margin * rates[present] else present
        index = self.windows.index(best)
        other = index + 1 if index == 0 or (wider and index + 1 < len(rates)) else index - 1
        edge, neighbour = min(index, other), self.windows[other]
        if len(self._timings.get((images, edge), ())) < SAMPLES:
            return best, neighbour, 2 if images == 1 else 8
        cost = self.ratios(images)[edge] ** (other - index)
        loss = cost * (1 - rates[neighbour] / rates[best])
        return best, neighbour, max(self.least_steps, round(loss / PROBING_SHARE))
