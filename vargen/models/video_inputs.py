"""Reads the images or videos that clips start from, and encodes them."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vargen.data.images import read_image
from vargen.models.edits import warn_of_crop
from vargen.models.inputs import list_images
from vargen.utils.errors import VargenError
from vargen.video import check_length, last_frames

if TYPE_CHECKING:
    from vargen.models.video import VideoLayout, VideoModel


def encode_clips(
    model: VideoModel, device: torch.device, image: Any, video: Any, count: int, layout: VideoLayout
) -> Tensor:
    """Images, or the last `count` frames of videos, as int64 [clips, frames, rows, columns]."""
    size, grids = model.size_of(layout), []
    for source in list_images(image, "image") if video is None else _list_videos(video):
        frames = [read_image(source)] if video is None else _frames(source, count)
        warn_of_crop(frames[-1], (size["width"], size["height"]))
        fitted = np.stack(
            [np.asarray(_cover(frame, size["width"], size["height"])) for frame in frames]
        )
        pixels = torch.from_numpy(fitted).permute(3, 0, 1, 2)[None].to(device).float() / 127.5 - 1
        with torch.no_grad():
            grids.append(model.tokenizer.to(device).encode(pixels)[0].cpu())
        if grids[-1].max() >= model.code_count:
            raise VargenError(
                f"The tokenizer gave codes beyond the {model.code_count} of {model.name}. Use the "
                "tokenizer that the model was trained with."
            )
    return torch.stack(grids)


def _list_videos(given: Any) -> list[Any]:
    """A list of images is one video; a list of anything else is several."""
    if isinstance(given, Tensor | np.ndarray) and given.ndim == 5:
        given = list(given)
    if not isinstance(given, list | tuple):
        return [given]
    if not given:
        raise VargenError("video is empty. Give a file, or a list of frames.")
    frames = all(isinstance(x, Image.Image) or getattr(x, "ndim", 0) == 3 for x in given)
    return [given] if frames else list(given)


def _frames(video: Any, count: int) -> list[Image.Image]:
    if isinstance(video, str | os.PathLike | bytes) or hasattr(video, "read"):
        return last_frames(video, count)
    if not (isinstance(video, list | tuple) or getattr(video, "ndim", 0) == 4):
        raise VargenError(
            "A video must be a path, a file's bytes, a list of PIL frames, [frames, H, W, 3] in "
            f"NumPy or [frames, 3, H, W] in torch, not this {type(video).__name__}."
        )
    check_length(len(video), count, "the video")
    return [read_image(frame) for frame in list_images(video[-count:], "A frame of video")]


def _cover(frame: Image.Image, width: int, height: int) -> Image.Image:
    """As Cosmos does: scale to cover the size, with sides rounded up, and keep the centre."""
    ratio = max(width / frame.width, height / frame.height)
    wide, high = (math.ceil(side * ratio - 1e-9) for side in frame.size)
    left, top = round((wide - width) / 2), round((high - height) / 2)
    box = (
        left * frame.width / wide,
        top * frame.height / high,
        (left + width) * frame.width / wide,
        (top + height) * frame.height / high,
    )
    return frame.resize((width, height), Image.Resampling.BILINEAR, box)
