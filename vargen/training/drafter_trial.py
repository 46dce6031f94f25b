"""Times a new drafter against plain sampling and Jacobi drafts."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from typing import Any

from vargen.acceleration import Method, parse_method
from vargen.pipeline import VargenPipeline
from vargen.runtime.progress import Stats

MARGIN = 1.02  # by which a drafter must win
MAX_IMAGES = 32
FIRST_SEED = 2**62  # training draws lower ones


@dataclass(frozen=True)
class Result:
    """One method, one image at a time. `seconds` is an image's median, without its pixels."""

    label: str
    images: int
    tokens_per_step: float
    draft_passes: float
    seconds: float


@dataclass(frozen=True)
class Trial:
    """Plain sampling, and `exact` at `window` with either kind of drafts."""

    window: int
    plain: Result
    jacobi: Result
    drafter: Result

    @property
    def saves_steps(self) -> bool:
        """Whether the drafter has learnt something. It starts out about level with Jacobi."""
        best = min(MARGIN * self.jacobi.tokens_per_step, self.window / MARGIN)
        return self.drafter.tokens_per_step >= best

    @property
    def saves_time(self) -> bool:
        """Whether it is faster than both others."""
        return MARGIN * self.drafter.seconds < min(self.plain.seconds, self.jacobi.seconds)


def compare_drafts(
    pipe: VargenPipeline,
    folder: Path,
    prompts: Sequence[str | int],
    options: Mapping[str, Any],
    has_time: Callable[[float], bool],
) -> Trial:
    """Draw each image under the three methods in turn, for as long as another round fits."""
    jacobi = parse_method("exact:draft=none").pinned(pipe.device.type)
    # Not through a method string, in which a folder's name could not hold a comma.
    learned = Method(jacobi.kind, {**jacobi.given, "draft": str(folder.absolute())})
    methods = {"ar": parse_method("ar"), "Jacobi": jacobi, "this drafter": learned}
    stats: dict[str, list[Stats]] = {label: [] for label in methods}
    for method in methods.values():
        pipe.warm_up(prompts[0], method=method, output_type="tokens", **options)
    for index, prompt in zip(count(), cycle(prompts)):
        for label, method in methods.items():
            seed = FIRST_SEED + index
            output = pipe(prompt, method=method, seed=seed, output_type="tokens", **options)
            stats[label] += output.stats
        if index + 1 == MAX_IMAGES or not has_time(sum(x[-1].seconds for x in stats.values())):
            break
    length = pipe.model.layout(options.get("height"), options.get("width")).length
    results = [
        Result(
            label,
            len(each),
            length / statistics.mean(one.steps for one in each),
            statistics.mean(one.draft_passes for one in each),
            statistics.median(one.seconds for one in each),
        )
        for label, each in stats.items()
    ]
    return Trial(jacobi.given["window"], *results)
