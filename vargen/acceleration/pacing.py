"""Chooses a window from what a step costs on this machine and how many tokens it gains."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress

from vargen.errors import VargenError
from vargen.files import cache_folder, check_version, read_json, write_json

FORMAT_VERSION = 1
PROBING_SHARE = 0.01  # of the time may be lost to checking that the choice still holds
MEMORY = 80.0  # image steps over which the gain is averaged
FIRST_SLOPE = 0.5
DRIFT = 1.5  # a cost is saved again once it has changed by this factor
MOST_GROWTH = 3.0  # from one window to the next, per doubling, in a sound measurement


class StepCosts:
    """Seconds for a step, by images in flight and window. They are kept between runs."""

    def __init__(self, identity: str) -> None:
        """`identity` names all else that the cost depends on."""
        name = hashlib.sha256(identity.encode()).hexdigest()[:20]
        self.path = cache_folder() / "step-costs" / f"{name}.json"
        self.seconds: dict[str, float] = {}
        with suppress(VargenError, KeyError, AttributeError, TypeError):  # then measure afresh
            record = read_json(self.path)
            check_version(record, FORMAT_VERSION, self.path)
            self.seconds = {key: x for key, x in record["seconds"].items() if 0 < x < math.inf}
        self.saved = dict(self.seconds)

    def get(self, images: int, window: int) -> float | None:
        """None if it has not been measured."""
        return self.seconds.get(f"{images}x{window}")

    def record(self, images: int, window: int, seconds: float) -> None:
        """Blend in a measurement. A disturbance only ever adds time, so a lower one counts more."""
        old = self.get(images, window)
        weight = 1.0 if old is None else 0.7 if seconds < old else 0.3
        key = f"{images}x{window}"
        self.seconds[key] = weight * seconds + (1 - weight) * (old or 0.0)
        if not 1 / DRIFT < self.saved.get(key, 0.0) / self.seconds[key] < DRIFT:
            self.saved = dict(self.seconds)
            with suppress(OSError):  # a read-only cache only costs a few trials next time
                write_json(self.path, {"format_version": FORMAT_VERSION, "seconds": self.saved})


class Pacer:
    """Picks the window with the most tokens a second. The first of `windows` is 1.

    A step is taken to gain `1 + slope * log2(window)` tokens, which fits Jacobi decoding well, so
    what is seen at one window says something about all.
    """

    def __init__(self, windows: Sequence[int], costs: StepCosts) -> None:
        self.windows, self.costs = windows, costs
        self.extra, self.doublings = 4 * FIRST_SLOPE, 4.0  # decaying sums; their ratio is the slope
        self.credit = 0.0
        self.direction = 1

    def observe(self, images: int, window: int, seconds: float, steps: int, tokens: int) -> None:
        """Record a round: one step's `seconds`, and steps and tokens summed over the images."""
        self.costs.record(images, window, seconds)
        self.credit += PROBING_SHARE * seconds * steps / images
        if window > 1:
            kept = math.exp(-steps / MEMORY)
            self.extra = self.extra * kept + tokens - steps
            self.doublings = self.doublings * kept + steps * math.log2(window)

    def gain(self, window: int) -> float:
        """The tokens that a step is expected to commit."""
        return min(window, 1 + self.extra / self.doublings * math.log2(window))

    def choose(self, images: int, round_steps: int) -> int:
        """The window for the next round of steps."""
        costs = self._known_costs(images)
        rates = [
            self.gain(window) / cost for window, cost in zip(self.windows, costs, strict=False)
        ]
        if not rates:
            return 1
        best = rates.index(max(rates))
        # Climb through unmeasured windows while wider is better and could still win. Drafting has
        # a fixed cost, so losing to window 1 is no reason to stop.
        rising = rates[-1] >= 0.95 * max(rates[1:], default=0)
        promising = self.gain(self.windows[-1]) / costs[-1] > 1.25 * rates[best]
        if len(costs) < len(self.windows) and rising and (promising or best == len(costs) - 1):
            return self.windows[len(costs)]
        other = best + self.direction
        if best == 0 and len(rates) > 1:  # the rival of plain sampling need not be its neighbour
            other = rates.index(max(rates[1:]), 1)
        if not 0 <= other < len(costs):
            self.direction = -self.direction
            return self.windows[best]
        loss = round_steps * costs[other] * max(0.1, 1 - rates[other] / rates[best])
        if self.credit < loss:
            return self.windows[best]
        self.credit, self.direction = 0.0, -self.direction
        return self.windows[other]

    def _known_costs(self, images: int) -> list[float]:
        """Of the first windows. One that was disturbed is held down by its neighbours."""
        costs: list[float] = []
        for index, window in enumerate(self.windows):
            if (cost := self.costs.get(images, window)) is None:
                break
            if index:
                cost = min(
                    cost, costs[-1] * MOST_GROWTH ** math.log2(window / self.windows[index - 1])
                )
            costs = [*(min(narrower, cost) for narrower in costs), cost]
        return costs
