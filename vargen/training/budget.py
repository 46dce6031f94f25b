"""Fits a training run to a time: its sizes from the machine's speed, its steps from the clock."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch

from vargen.training.recipe import Recipe
from vargen.training.stages import Stage

SHARES = {"transformer": 0.8, "refiner": 0.25, "decoder": 0.2}  # of the time, before scaling to 1
CLOSING_SECONDS = 3.0  # for the last save and preview
LEAST_SHARE = 0.25  # of the time that is left for steps, however long reading took
PROBE_SECONDS = 0.15
FEW_IMAGES = 1000
# From this much arithmetic on, in floating-point operations at the speed of a plain product:
_SIZES = ("size", "codes", "width", "layers", "batch_size", "decoder_width", "decoder_blocks")
_LADDER = {
    0: (32, 256, 96, 2, 8, 32, 2),
    8e12: (64, 512, 96, 2, 8, 48, 2),
    2e14: (64, 1024, 144, 3, 16, 64, 3),
    1e15: (64, 2048, 192, 4, 16, 96, 4),
    2e16: (64, 2048, 384, 6, 32, 96, 4),
}
_TUNED = (*_SIZES, "precision", "softness", "corruption", "map_channels")


@dataclasses.dataclass(frozen=True)
class Budget:
    """The time for a whole run, over all the commands that resume it.

    Attributes:
        fixed: The settings that the user chose, which it leaves alone.
        began: When this command did, by `time.monotonic`.
    """

    minutes: float
    fixed: Collection[str] = ()
    began: float = dataclasses.field(default_factory=time.monotonic)

    def fit(
        self, recipe: Recipe, images: int, device: torch.device, saved: dict[str, Any] | None
    ) -> Recipe:
        """The recipe at the largest sizes that learn in the time, or at a `saved` run's."""
        precision = recipe.precision if "precision" in self.fixed else None
        chosen = saved or _choose(60 * self.minutes, images, device, precision)
        free = {key: chosen[key] for key in _TUNED if key not in self.fixed}
        return dataclasses.replace(recipe, **free)

    def share_out(self, stages: Sequence[Stage], saved: dict[str, Any] | None) -> dict[str, float]:
        """Give each stage its part of what reading has left. Returns the settings to record."""
        whole = 60 * self.minutes
        left = whole - (time.monotonic() - self.began) - CLOSING_SECONDS
        same = saved is not None and saved.get("minutes") == self.minutes
        seconds = saved["seconds"] if saved and same else max(left, LEAST_SHARE * whole)
        trained = [stage for stage in stages if stage.steps]
        for stage in trained:
            stage.allow(seconds * SHARES[stage.name] / sum(SHARES[one.name] for one in trained))
        return {"minutes": self.minutes, "seconds": seconds}


def _choose(
    seconds: float, images: int, device: torch.device, precision: str | None
) -> dict[str, Any]:
    plain, half = (_speed(device, dtype) for dtype in (torch.float32, torch.bfloat16))
    precision = precision or ("bf16" if half > 1.5 * plain else "fp32")
    speed = half if precision == "bf16" else plain
    sizes = _LADDER[max(work for work in _LADDER if work <= seconds * speed)]
    # A few images are learnt by heart, which takes large maps and practice with wrong tokens.
    few = images < FEW_IMAGES
    return dict(zip(_SIZES, sizes, strict=True)) | {
        "precision": precision,
        "softness": 0.0,
        "corruption": Recipe.corruption if few else 0.0,
        "map_channels": Recipe.map_channels if few else 4,
    }


def _speed(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second in a product like a layer's, under today's load."""
    x, weight = (torch.ones(rows, 192, dtype=dtype, device=device) for rows in (2048, 512))
    (x @ weight.T)[0, 0].item()
    began, count = time.monotonic(), 0
    while (spent := time.monotonic() - began) < PROBE_SECONDS or not count:
        (x @ weight.T)[0, 0].item()  # which waits for a GPU
        count += 1
    return 2 * x.numel() * len(weight) * count / spent
