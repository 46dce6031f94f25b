"""Turns an edit's files into the arguments of a request."""

from __future__ import annotations

from typing import Any

from PIL import Image, ImageOps

from vargen.data.images import decode_image, read_image
from vargen.models.inputs import ASPECT_TOLERANCE
from vargen.models.masks import read_mask
from vargen.server.errors import blaming, invalid
from vargen.server.served_model import Size


def edit_arguments(
    image: bytes, mask: bytes | None, task: str | None, size: Size, max_pixels: int
) -> tuple[dict[str, Any], list[str]]:
    """The arguments, and warnings for the reply.

    They are scaled here just as the pipeline would scale them. A large upload then neither holds up
    the thread that everyone's steps run on, nor stays in memory while it waits.
    """
    with blaming("image"):
        whole = decode_image(image, max_pixels=max_pixels)
    if task is not None:  # the model scales it in its own way
        return {"image": image, "mask_image": mask, "image_task": task}, []
    if mask is not None:
        with blaming("mask"):
            marks = read_mask(mask, "holes", "mask", max_pixels=max_pixels)
    elif whole.mode == "RGBA" and whole.getchannel("A").getextrema()[0] < 128:  # type: ignore[operator]
        marks = read_mask(whole, "holes")
    else:
        raise invalid(
            "mask",
            "Nothing says which part of the image to redraw. Send a mask that is transparent or "
            "white there, or make that part of the image transparent.",
        )
    if not _alike(whole.size, marks.size):
        sizes = "The mask is {}x{} and the image {}x{}.".format(*marks.size, *whole.size)
        raise invalid("mask", f"{sizes} Give them the same proportions.")
    marks = ImageOps.fit(marks.point(lambda x: 255 * (x >= 128)), size, Image.Resampling.BOX)
    arguments = {
        "image": ImageOps.fit(read_image(whole), size, Image.Resampling.BICUBIC),
        "mask_image": marks.point(lambda x: 255 * (x > 0)),
        "mask_mode": "holes",
    }
    cropped = "The image is cropped around its centre to the proportions of {}x{}.".format(*size)
    return arguments, [] if _alike(whole.size, size) else [cropped]


def _alike(one: Size, other: Size) -> bool:
    return abs(one[0] * other[1] / (one[1] * other[0]) - 1) <= ASPECT_TOLERANCE
