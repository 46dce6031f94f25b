"""What a call returns, and the conversion of decoded pixels to each output type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vargen.data.images import on_white
from vargen.png import Settings
from vargen.runtime.progress import Stats
from vargen.utils.errors import unknown

OUTPUT_TYPES = ("pil", "np", "pt", "tokens")


@dataclass(frozen=True)
class Generated:
    """One finished image.

    Attributes:
        index: Its place in the call.
        image: A PIL image, float [H, W, 3] (`np`), float [3, H, W] (`pt`), or None (`tokens`).
            A clip is a list of PIL frames, or has a first axis of frames.
        tokens: int64 [rows, columns]; [tokens] for a multi-scale model, and [frames, rows,
            columns] for a clip.
        settled: The step at which each token was settled; shaped like them.
        settings: All that it takes to draw it again.
        settled_map: `settled` as a picture for any model, int64 [rows, columns].
        logprobs: With `output_logprobs`, each token's, after guidance and before temperature and
            filters; float32, shaped like `tokens`.
        score: With `best_of`, what the scorer gave it.
    """

    index: int
    image: Any
    tokens: Tensor
    settled: Tensor
    stats: Stats
    settings: Settings
    settled_map: Tensor
    logprobs: Tensor | None = None
    score: float | None = None


@dataclass(frozen=True)
class Output:
    """A call's images in order; the fields are those of `Generated`, stacked or listed."""

    images: Any
    tokens: Tensor
    settled: Tensor
    stats: list[Stats]
    settings: list[Settings]
    logprobs: Tensor | None = None
    scores: list[float] | None = None

    @property
    def frames(self) -> Any:
        """`images`, by diffusers' name for clips."""
        return self.images

    @property
    def seeds(self) -> list[int]:
        """Each image's seed."""
        return [settings.seed for settings in self.settings]

    @staticmethod
    def collect(results: list[Generated]) -> Output:
        """Put a stream's results in order."""
        results = sorted(results, key=lambda result: result.index)
        return Output(
            stack_images([result.image for result in results]),
            torch.stack([result.tokens for result in results]),
            torch.stack([result.settled for result in results]),
            [result.stats for result in results],
            [result.settings for result in results],
            stack_images([result.logprobs for result in results]),
            [result.score for result in results if result.score is not None] or None,
        )


def check_output_type(output_type: str, choices: tuple[str, ...] = OUTPUT_TYPES) -> None:
    """Refuse an output type that is not among `choices`."""
    if output_type not in choices:
        raise unknown("output_type", output_type, choices)


def convert_pixels(pixels: Tensor, output_type: str, truncate: bool) -> Any:
    """One decoded picture, [3, H, W] or [3, T, H, W] nominally in [-1, 1], as `Generated.image`."""
    if pixels.ndim == 4:
        return stack_images([convert_pixels(x, output_type, truncate) for x in pixels.unbind(1)])
    pixels = pixels.float().cpu()
    unit = (pixels + 1) / 2
    if output_type == "pil":
        levels = unit * 255 if truncate else 127.5 * pixels + 128
        return Image.fromarray(levels.clamp(0, 255).to(torch.uint8).permute(1, 2, 0).numpy())
    unit = unit.clamp(0, 1)
    return unit if output_type == "pt" else unit.permute(1, 2, 0).numpy()


def convert_image(image: Image.Image, output_type: str) -> Any:
    """An image as `Generated.image`. Arrays have three channels, so that they can be stacked."""
    if output_type == "pil":
        return image
    unit = np.asarray(on_white(image), dtype=np.float32) / 255
    return unit if output_type == "np" else torch.from_numpy(unit).permute(2, 0, 1)


def stack_images(images: list[Any]) -> Any:
    """Arrays and tensors gain a first axis; PIL images, and edits of unlike sizes, stay a list."""
    if len({getattr(image, "shape", None) for image in images}) > 1:
        return images
    if isinstance(images[0], Tensor):
        return torch.stack(images)
    if isinstance(images[0], np.ndarray):
        return np.stack(images)
    return None if images[0] is None else images
