"""The part of a photograph that a model sees in an edit, and pasting what it redrew back in."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageChops, ImageOps

from vargen.data.images import read_image
from vargen.utils.errors import VargenError, warn

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom

ASPECT_TOLERANCE = 0.02
SEAM_STEPS = 4  # a seam is worked out in so many steps of opacity, and then smoothed


class Edit:
    """An image and its mask, for a model that draws `size` in cells of `cell` pixels.

    Attributes:
        original: As `decode_image` gives it.
        mask: As `read_mask` gives it, at the original's size.
        marked: The box around all that the mask marks.
        seen: The box that the model sees. It holds `marked`, so it may have other proportions.
    """

    def __init__(self, original: Image.Image, mask: Image.Image, size: Size, cell: int) -> None:
        self.original, self.size, self._cell = original, size, cell
        self.mask = _marks(mask.resize(original.size, Image.Resampling.BOX))
        if (marked := self.mask.getbbox()) is None:
            raise nothing_marked()
        self.marked: Box = marked
        left, top, right, bottom = self.window(size)
        self.seen: Box = (
            min(left, marked[0]),
            min(top, marked[1]),
            max(right, marked[2]),
            max(bottom, marked[3]),
        )

    def window(self, proportions: Size) -> Box:
        """The largest box of these proportions, as nearly centred on the mask as it can be."""
        width, height = self.original.size
        if same_proportions((width, height), proportions):
            return 0, 0, width, height
        ratio = proportions[0] / proportions[1]
        wide = min(width, max(round(height * ratio), 1))
        high = min(height, max(round(width / ratio), 1))
        left = min(max((self.marked[0] + self.marked[2] - wide) // 2, 0), width - wide)
        top = min(max((self.marked[1] + self.marked[3] - high) // 2, 0), height - high)
        return left, top, left + wide, top + high

    def view(self) -> tuple[Image.Image, Image.Image]:
        """The RGB image and the mask that the model gets."""
        if not same_proportions(seen := size_of(self.seen), self.size):
            warn(
                "The mask spans more than the model's proportions can cover, so the model sees "
                "{}x{} pixels squeezed into {}x{}, and what it draws is stretched. For true "
                "shapes, edit a smaller part at a time.".format(*seen, *self.size)
            )
        image = read_image(self.original).resize(self.size, Image.Resampling.BICUBIC, self.seen)
        return image, _marks(self.mask.resize(self.size, Image.Resampling.BOX, self.seen))

    @property
    def transparent(self) -> bool:
        """Whether the original has any transparency outside the mask."""
        if self.original.mode != "RGBA":
            return False
        return bool((np.asarray(self.original.getchannel("A")) | np.asarray(self.mask)).min() < 255)

    def paste(self, drawn: Image.Image) -> Image.Image:
        """The original, in RGB unless `transparent`, with `drawn` in the mask and nowhere else."""
        zoom = np.divide(drawn.size, size_of(self.seen))
        corners = (np.reshape(self.marked, (2, 2)) - self.seen[:2]) * zoom
        source = tuple(corners.clip(0, drawn.size).flatten().tolist())
        patch = drawn.resize(size_of(self.marked), Image.Resampling.LANCZOS, source)
        result = self.original.convert("RGBA" if self.transparent else "RGB")
        result.paste(patch, self.marked, self._opacity())
        # Without its profile, a phone's photograph would show in other colours.
        profile = result.info.get("icc_profile") or b""
        result.info = {"icc_profile": profile} if profile[16:20] == b"RGB " else {}
        return result

    def _opacity(self) -> Image.Image:
        """Over `marked`. It rises over half a cell from the mask's edge inwards."""
        seam = self._cell * size_of(self.seen)[0] / self.size[0] / 2
        step = max(round(seam / SEAM_STEPS), 1)
        # With a margin, but none at the image's border: there is nothing there to blend into.
        left, top = (max(edge - step, 0) for edge in self.marked[:2])
        right, bottom = np.minimum(np.add(self.marked[2:], 2 * step), self.mask.size).tolist()
        coarse = _ramp(self.mask.crop((left, top, right, bottom)).reduce(step), round(seam / step))
        source = tuple(((np.subtract(self.marked, (left, top) * 2)) / step).tolist())
        opacity = coarse.resize(size_of(self.marked), Image.Resampling.BILINEAR, source)
        if self.original.mode == "RGBA":  # what was erased must not shine through as white
            erased = ImageOps.invert(self.original.getchannel("A").crop(self.marked))
            opacity = ImageChops.lighter(opacity, _marks(erased))
        return ImageChops.darker(opacity, self.mask.crop(self.marked))


def _ramp(mask: Image.Image, steps: int) -> Image.Image:
    """Each pixel's depth in the mask, over the greatest nearby: a thin stroke gets opaque too."""
    inside = torch.from_numpy(np.array(mask) > 0)[None].float()
    depth = inside.clone()
    for _ in range(steps):
        inside = -F.max_pool2d(-inside, 3, 1, 1)
        depth += inside
    deepest = F.max_pool2d(depth, 2 * steps + 1, 1, steps).clamp(min=1)
    return Image.fromarray((255 * depth / deepest)[0].byte().numpy())


def centre_view(
    image: Image.Image, mask: Image.Image, size: Size
) -> tuple[Image.Image, Image.Image]:
    """As `Edit.view`, where the original is not kept: both are cropped around their centres."""
    # A box filter keeps a thin stroke, and blurs no edge that lies between two cells.
    return fitted(read_image(image), size), _marks(ImageOps.fit(mask, size, Image.Resampling.BOX))


def fitted(image: Image.Image, size: Size) -> Image.Image:
    """An image, scaled to cover a size and cropped to it."""
    warn_of_crop(image, size)
    return ImageOps.fit(image, size, Image.Resampling.BICUBIC)


def warn_of_crop(image: Image.Image, size: Size) -> None:
    """Say so if an image must lose a part of itself to fill this width and height."""
    if not same_proportions(image.size, size):
        warn(
            f"An image of {image.width}x{image.height} is cropped around its centre to the "
            f"proportions of {size[0]}x{size[1]}. Crop it yourself to keep another part.",
            stacklevel=3,
        )


def check_proportions(image: Image.Image, mask: Image.Image) -> None:
    """Refuse a mask that cannot be laid over an image."""
    if not same_proportions(image.size, mask.size):
        sizes = "The mask is {}x{} and the image {}x{}.".format(*mask.size, *image.size)
        raise VargenError(f"{sizes} Give them the same proportions.")


def same_proportions(one: Size, other: Size) -> bool:
    """Whether scaling one to the other would not show."""
    return abs(one[0] * other[1] / (one[1] * other[0]) - 1) <= ASPECT_TOLERANCE


def nothing_marked() -> VargenError:
    """The error for a mask that is black wherever the model would see it."""
    return VargenError("The mask marks nothing to redraw. Paint that part white.")


def _marks(mask: Image.Image) -> Image.Image:
    return mask.point(lambda level: 255 * (level > 0))


def size_of(box: Box) -> Size:
    """The width and height of a box."""
    return box[2] - box[0], box[3] - box[1]
