"""Reading people's image files, whatever their format, mode or orientation."""

from __future__ import annotations

import io
import os
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vargen.data.image_formats import DAMAGE, check_image, open_file
from vargen.utils.errors import VargenError
from vargen.utils.files import user_path

ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image

MAX_PIXELS = 178_000_000  # just under the size that Pillow refuses
DESCRIPTION = "ImageDescription"  # what is kept of EXIF, in the `info` of an image that is read
_APPLIED = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif", "transparency")


def read_image(
    source: ImageSource, name: object = None, *, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """An image as a viewer shows it: upright, 8-bit RGB, with transparency on white.

    Args:
        source: A path, a file's bytes, an open file, or a PIL image, which is left as it is.
        name: What an error calls it; by default its path.
        max_pixels: A larger image is refused before it is decoded.
    """
    return on_white(decode_image(source, name, max_pixels=max_pixels))


def on_white(image: Image.Image) -> Image.Image:
    """An RGB or RGBA image in RGB."""
    if image.mode == "RGBA":
        flat = Image.new("RGBA", image.size, "white")
        flat.alpha_composite(image)
        flat.info = image.info
        return flat.convert("RGB")
    return image


def decode_image(
    source: ImageSource, name: object = None, *, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """As `read_image`, but an image with transparency stays RGBA."""
    if isinstance(source, str | os.PathLike):
        name, source = name or source, user_path(os.fspath(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif not isinstance(source, Image.Image) and not hasattr(source, "read"):
        raise VargenError(
            f"An image must be a PIL image, a path or a file's bytes, not {type(source).__name__}."
        )
    what = f"the image {name}" if name else "the image"
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                check_image(source, what, max_pixels)
                return _as_shown(source, what)
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            return _as_shown(open_file(file, what, max_pixels), what)
    except VargenError:
        raise
    except UnidentifiedImageError as error:
        raise VargenError(
            f"Cannot read {what}: it is damaged, or in no format that vargen reads. "
            "Save it as PNG or JPEG, or remove it."
        ) from error
    except Image.DecompressionBombError as error:
        raise VargenError(
            f"Cannot read {what}: it has more than {max_pixels:,} pixels, the limit. Shrink it."
        ) from error
    except (*DAMAGE, struct.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise VargenError(f"Cannot read {what}: {reason}. Replace or remove the file.") from error


def _as_shown(source: Image.Image, what: str) -> Image.Image:
    source.load()  # a TIFF turns itself upright here, and then no longer asks to be turned
    image = source
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image, what)
    elif image.mode == "La":
        image = image.convert("LA")
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.info = dict(source.info)
    info = {key: value for key, value in source.info.items() if key not in _APPLIED}
    with suppress(*DAMAGE, struct.error):  # viewers ignore damaged EXIF too
        if description := source.getexif().get(ExifTags.Base.ImageDescription):
            info[DESCRIPTION] = description
        ImageOps.exif_transpose(image, in_place=True)
    image.info = info
    return image


def _to_eight_bits(image: Image.Image, what: str) -> Image.Image:
    """Pillow would clip wide samples instead of scaling them, and inverts only narrow ones."""
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    samples = np.asarray(image)
    low, high = float(samples.min()), float(samples.max())
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        white = 65535
    elif low > -0.01 and high < 1.01:
        white = 1
    elif low >= 0 and high <= 255 and (high > 32 or (samples == samples.round()).all()):
        white = 255
    else:
        raise VargenError(
            f"Cannot tell black and white in {what}: its values run from {low:g} to {high:g}. "
            "Scale them to 0..1, or save it with 8 or 16 bits."
        )
    grey = (samples * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    grey = 255 - grey if inverted else grey
    if isinstance(clear := image.info.get("transparency"), int):
        return Image.fromarray(np.dstack([grey, (samples != clear).astype(np.uint8) * 255]))
    return Image.fromarray(grey)
