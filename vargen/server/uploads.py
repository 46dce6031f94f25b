"""An edit's files: what the model gets of them, and pasting its result back in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from PIL import Image

from vargen.data.images import decode_image, on_white
from vargen.kernels.cpu.binding import release_threads
from vargen.models.edits import (
    Edit,
    Size,
    centre_view,
    check_proportions,
    same_proportions,
    size_of,
)
from vargen.models.masks import box_mask, has_holes, read_box, read_mask
from vargen.png import Settings
from vargen.server.schemas import Edit as Fields
from vargen.serving.limits import SIZE_PIXELS, UPLOAD_PIXELS, Limits
from vargen.serving.requests import ImageRequest, InvalidField, blaming
from vargen.utils.errors import collected_warnings

MAX_SIDE = 16_383  # WebP's limit


class Uploaded:
    """The files stay compressed while the request waits, and are decoded again for the reply.

    The worker gets only what the model sees, so a large one holds up nobody's steps.
    """

    def __init__(self, limits: Limits, given: Fields, image: bytes, mask: bytes | None) -> None:
        self.given, self.image, self.mask, self.limits = given, image, mask, limits
        self._max_pixels = limits.max_pixels or UPLOAD_PIXELS
        self.transparent = False  # whether the reply is

    def prepare(self, request: ImageRequest, size: Size) -> tuple[ImageRequest, Size]:
        """The request with its image and mask, and the size that is sent."""
        given, image = self.given, self._image()
        self._request, self.pixels = request, image.width * image.height
        options: dict[str, Any] = {"keep_original": False}
        with collected_warnings(notes := list(request.notes)):
            if given.image_task is not None:  # the model scales it in its own way
                options |= {"image": self.image, "image_task": given.image_task}
                options |= {"mask_image": self.mask, "mask_box": given.mask_box}
            else:
                if given.pastes:
                    size = image.size if given.size == "auto" else size
                    self._check_size(size, image)
                    _check_crop(edit := self._edit(image), size)
                    seen = edit.view()
                    opaque = given.background == "opaque" or given.output_format == "jpeg"
                    self.transparent = edit.transparent and not opaque
                else:
                    seen = centre_view(image, self._marks(image), request.size)
                options |= {"image": seen[0], "mask_image": seen[1], "mask_mode": "holes"}
        if given.pastes and size != image.size:
            crop = "" if same_proportions(image.size, size) else "cropped around the mask and "
            notes.append("The image of {}x{} is {}sent at {}x{}.".format(*image.size, crop, *size))
        return replace(request, options=request.options | options, notes=tuple(notes)), size

    def recorded(self, settings: Settings) -> Settings:
        """The settings that draw it again from these files, which the model did not get whole."""
        box = None if self.given.mask_box is None else read_box(self.given.mask_box)
        return replace(settings, keep_original=self.given.pastes or None, mask_box=box)

    def pasted(self, drawn: Image.Image, size: Size) -> Image.Image:
        """The image with the redrawn part."""
        edit = self._edit(self._image())
        pasted = edit.paste(drawn).crop(edit.window(size))
        pasted = pasted if self.transparent else on_white(pasted)
        release_threads()  # those that softened the seam
        return pasted.resize(size, Image.Resampling.LANCZOS)

    def _check_size(self, size: Size, image: Image.Image) -> None:
        """A reply has no more pixels than the largest one of a generation."""
        most = self.limits.max_n * (self.limits.max_pixels or SIZE_PIXELS)
        if (total := self.given.n * size[0] * size[1]) > most:
            raise InvalidField(
                "size",
                f"At the image's own size the reply would have {total:,} pixels, and the limit is "
                f"{most:,}. Ask for fewer images, or for a smaller size.",
            )
        for field, sides in (("image", image.size), ("size", size)):
            if max(sides) > MAX_SIDE:
                message = f"A side of the {field} is over the limit of {MAX_SIDE:,} pixels."
                raise InvalidField(field, f"{message} Make it smaller.")

    def _image(self) -> Image.Image:
        with blaming("image"):
            return decode_image(self.image, max_pixels=self._max_pixels)

    def _edit(self, image: Image.Image) -> Edit:
        marks = self._marks(image)
        with blaming("mask"):
            return Edit(image, marks, self._request.size, self._request.pipe.model.scale)

    def _marks(self, image: Image.Image) -> Image.Image:
        if self.given.mask_box is not None:
            if self.mask is not None:
                raise InvalidField("mask_box", "Send either mask or mask_box, but not both.")
            with blaming("mask_box"):
                return box_mask(self.given.mask_box, image)
        if self.mask is None and not has_holes(image):
            raise InvalidField(
                "mask",
                f"{self._request.model} cannot edit an image by instruction, and nothing says "
                "which part of it to redraw. Ask for a new image, or upload this one with that "
                "part erased to transparency. A program can also send a mask or a mask_box.",
            )
        with blaming("mask"):
            source = image if self.mask is None else self.mask
            marks = read_mask(source, "holes", "mask", max_pixels=self._max_pixels)
            check_proportions(image, marks)
        return marks


def _check_crop(edit: Edit, size: Size) -> None:
    """Refuse a size whose proportions would cut off some of what is redrawn."""
    kept, marked = size_of(edit.window(size)), size_of(edit.marked)
    if marked[0] > kept[0] or marked[1] > kept[1]:
        raise InvalidField(
            "size",
            "The size {}x{} crops the image to {}x{} pixels, which cuts off part of the {}x{} that "
            "the mask marks. Use auto, a size with the proportions of {}x{}, or a smaller "
            "mask.".format(*size, *kept, *marked, *edit.original.size),
        )
