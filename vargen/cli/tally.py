"""The last line of `vargen generate`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vargen.runtime.outputs import Generated


class Tally:
    """Sums over a call's images, which are not kept."""

    def __init__(self) -> None:
        self.count = self.steps = self.draft_passes = self.tokens = 0
        self.seeds: tuple[int, ...] = ()  # the least and the greatest
        self.noun = "image"
        self.windows: Counter[int | None] = Counter()

    def add(self, result: Generated) -> None:
        """Count an image."""
        seeds = (*self.seeds, result.settings.seed)
        self.seeds, self.tokens = (min(seeds), max(seeds)), result.settled.numel()
        self.noun = "clip" if result.settings.num_frames else "image"
        self.count += 1
        self.steps += result.stats.steps
        self.draft_passes += result.stats.draft_passes
        self.windows[result.stats.window] += 1

    def summary(self, method: str, best_of: int) -> str:
        """What was drawn, in how many steps."""
        many, (first, last) = self.count > 1, self.seeds
        seeds = f"seeds {first} to {last}" if many else f"seed {first}"
        seeds += f", best of {best_of}" * (best_of > 1)
        window = self.windows.most_common(1)[0][0]
        details = [f"window {window}"] if window and "window=" not in method else []
        if self.draft_passes:
            passes = f"{self.draft_passes / self.count:.0f} passes"
            details.append(f"{passes} of {'the cached' if method == 'exact' else 'the'} drafter")
        return (
            f"{self.count} {self.noun}{'s' * many}, {seeds}: {self.steps / self.count:.0f} steps"
            f"{' each' * many} for {self.tokens} tokens with {method}"
            + (f" ({', '.join(details)})" if details else "")
        )
