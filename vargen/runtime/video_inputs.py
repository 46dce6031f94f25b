"""Turns the image, video or known tokens that a clip starts from into the tokens to keep."""

from __future__ import annotations

import math
import os
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vargen.engine.sampler import UNKNOWN
from vargen.models.base import Model, Prompt
from vargen.models.video import NO_PROMPT, VideoLayout, VideoModel
from vargen.runtime.image_inputs import list_images, stacked_tokens, warn_of_crop
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.images import read_image
from vargen.video import check_length, last_frames

if TYPE_CHECKING:
    from vargen.runtime.call import Arguments


def refuse_for_images(model: Model, **given: Any) -> None:
    """Refuse any of these arguments, unless the model draws clips."""
    for key, value in given.items():
        if value is not None and not isinstance(model, VideoModel):
            raise VargenError(
                f"{model.name} draws images, so it takes no {key}. Omit it, or use cosmos-4b."
            )


def no_prompts(model: VideoModel, given: Arguments) -> list[Prompt]:
    """What stands for the prompts of a call. Refuses any real one before an input is encoded."""
    for prompt in (given.prompt, given.prompt_embeds, given.negative_prompt, given.image_task):
        model.condition(NO_PROMPT if prompt is None else prompt, None, model.layout())
    return [NO_PROMPT]


def clip_grids(
    model: VideoModel, device: torch.device, given: Arguments
) -> tuple[list[Tensor], VideoLayout]:
    """Each clip's tokens [frames, rows, columns], with `UNKNOWN` where they are to be drawn."""
    if sum(x is not None for x in (given.image, given.video, given.known_tokens)) != 1:
        raise VargenError(
            f"{model.name} continues a clip. Give one of image (--image), video (--video) and "
            "known_tokens."
        )
    if given.mask_image is not None:
        raise VargenError(f"{model.name} takes no mask. Omit it, or put -1 in known_tokens.")
    count = input_frames(model, given.video, given.num_input_frames)
    if given.known_tokens is not None:
        grids, layout = _known_clips(model, given)
        model.check_size(layout)
        return list(grids), layout
    layout = model.layout(given.height, given.width, given.num_frames)
    missing = layout.frames - model.token_frames("num_input_frames", count)
    if missing < 1:
        raise VargenError(
            f"The clip has {model.size_of(layout)['num_frames']} frames, and {count} are given, so "
            "none is left to draw. Raise num_frames, which counts the given ones too."
        )
    model.check_size(layout)
    starts = encode_clips(model, device, given.image, given.video, count, layout)
    return list(F.pad(starts, (0, 0, 0, 0, 0, missing), value=UNKNOWN)), layout


def input_frames(model: VideoModel, video: Any, asked: int | None) -> int:
    """How many frames of pixels a clip starts from."""
    if video is None and asked is not None:
        raise VargenError("num_input_frames says how much of a video is used. Omit it.")
    count = 1 if video is None else model.input_frames if asked is None else asked
    model.token_frames("num_input_frames", count)
    return int(count)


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
    frames = [read_image(frame) for frame in list_images(video[-count:], "A frame of video")]
    if len({frame.size for frame in frames}) > 1:
        warnings.warn("The frames of a video differ in size.", VargenWarning, stacklevel=2)
    return frames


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


def _known_clips(model: VideoModel, given: Arguments) -> tuple[Tensor, VideoLayout]:
    grids = stacked_tokens(model, given.known_tokens)
    layout = VideoLayout.of(*grids.shape[1:])
    for key, own in model.size_of(layout).items():
        if getattr(given, key) not in (None, own):
            raise VargenError(
                f"known_tokens of {list(layout.shape)} make a clip with {key}={own}, not "
                f"{getattr(given, key)}. Give the whole grid, with -1 where tokens are to be drawn."
            )
    if (grids[:, 0, 0, 0] == UNKNOWN).any():
        raise VargenError(
            f"{model.name} has no start token, so it cannot draw a clip's first token. Give at "
            "least the first frame in known_tokens."
        )
    return grids, layout
