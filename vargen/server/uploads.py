"""Turns an edit's files into the arguments of a request."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from PIL import Image, ImageOps

from vargen.data.images import decode_image, read_image
from vargen.models.inputs import ASPECT_TOLERANCE, warn_of_crop
from vargen.models.masks import has_holes, read_mask
from vargen.server.sizes import Size
from vargen.serving.requests import ImageRequest, InvalidField, blaming
from vargen.utils.errors import collected_warnings


def with_uploads(
    request: ImageRequest, image: bytes, mask: bytes | None, task: str | None, size: Size, most: int
) -> ImageRequest:
    """The request with its image and mask, which may have `most` pixels.

    They are scaled here just as the pipeline would scale them. A large upload then neither holds up
    the thread that everyone's steps run on, nor stays in memory while it waits.
    """
    options: dict[str, Any] = {"image": image, "mask_image": mask, "image_task": task}
    with collected_warnings(notes := list(request.notes)):
        with blaming("image"):
            whole = decode_image(image, max_pixels=most)
        if task is None:  # or else the model scales it in its own way
            marks = _marks(request.model, whole, mask, most)
            warn_of_crop(whole, size)
            options["image"] = ImageOps.fit(read_image(whole), size, Image.Resampling.BICUBIC)
            marks = ImageOps.fit(marks, size, Image.Resampling.BOX)
            options["mask_image"] = marks.point(lambda level: 255 * (level > 0))
    return replace(request, options=request.options | options, notes=tuple(notes))


def _marks(model: str, image: Image.Image, mask: bytes | None, most: int) -> Image.Image:
    if mask is None and not has_holes(image):
        raise InvalidField(
            "mask",
            f"{model} cannot edit an image by instruction, and nothing says which part of it to "
            "redraw. Ask for a new image, or upload this one with that part erased to "
            "transparency. A program can also send a mask.",
        )
    with blaming("mask"):
        marks = read_mask(image if mask is None else mask, "holes", "mask", max_pixels=most)
    if abs(image.width * marks.height / (image.height * marks.width) - 1) > ASPECT_TOLERANCE:
        sizes = "The mask is {}x{} and the image {}x{}.".format(*marks.size, *image.size)
        raise InvalidField("mask", f"{sizes} Give them the same proportions.")
    return marks
