"""Lumina-mGPT 2.0's image-to-image prompts: it continues the top half of a tall picture."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vargen.data.images import ImageSource, read_image
from vargen.models.layout import Layout
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.errors import VargenError, quoted, unknown

MAPS = {
    "depth": "depth map",
    "canny": "canny edge map",
    "hed": "hed edge map",
    "openpose": "pose estimation map",
}
_READABLE = (MAPS["depth"], MAPS["canny"])  # the others it only draws
_OPENING = (
    "Generate a dual-panel image of {size} where the <{half} half> displays a <{kind}>, while the "
    "<{other} half> retains the original image for direct visual comparison:"
)


def opening(task: str, given: bool, width: int, height: int) -> str:
    """The line before the prompt, in the words that the model was trained on.

    Args:
        task: One of `MAPS`; or, if an image is `given`, a description of the subject in it.
    """
    kind = MAPS.get(task.strip().lower(), task.strip())
    if not given and kind not in MAPS.values():
        raise unknown("map", task, MAPS)
    # One word is more likely a mistyped map than a description.
    if given and kind not in _READABLE and (kind in MAPS.values() or " " not in kind):
        raise VargenError(
            f"An input image cannot be read as {quoted(task)}. Give depth or canny for such a map, "
            "or several words that describe the subject of a photograph."
        )
    half, other = ("upper", "lower") if given else ("lower", "upper")
    return _OPENING.format(size=f"{width}x{height}", half=half, kind=kind, other=other)


def upper_half(image: ImageSource, tokenizer: ImageTokenizer, layout: Layout) -> Tensor:
    """The image's codes above, and -1 below: int64 [rows, columns]. It is cropped to fit."""
    size = (layout.columns * tokenizer.scale, layout.rows // 2 * tokenizer.scale)
    fitted = ImageOps.fit(read_image(image), size, Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(fitted)).permute(2, 0, 1)[None].float() / 127.5 - 1
    with torch.no_grad():
        codes = tokenizer.encode(pixels.to(tokenizer.code_vectors()))[0].cpu()
    return torch.cat((codes, torch.full_like(codes, -1)))
