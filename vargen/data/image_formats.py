"""Opens an image file with Pillow, and refuses the kinds that Pillow misreads."""

from __future__ import annotations

import io
from functools import cache
from typing import IO

from PIL import Image
from PIL.ExifTags import Base as Tag

from vargen.utils.errors import VargenError

# Pillow hands EPS to Ghostscript, which runs it as a program. It garbles FITS's signed samples and
# PSD's extra channels, and only recognises the others.
_UNREAD_FORMATS = frozenset({"EPS", "FITS", "PSD", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"})
# What Pillow's decoders raise on a damaged file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError)


@cache
def readable_formats() -> list[str]:
    """The names of Pillow's formats that are opened."""
    Image.init()
    return [name for name in Image.ID if name not in _UNREAD_FORMATS]


def open_file(file: IO[bytes], what: str, max_pixels: int) -> Image.Image:
    """The image in a file, checked but not yet decoded."""
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    image = Image.open(file, formats=readable_formats())
    check_image(image, what, max_pixels)
    image.verify()  # decoding skips a PNG's checksums, and this uses the image up
    return Image.open(file, formats=readable_formats())


def check_image(image: Image.Image, what: str, max_pixels: int) -> None:
    """Refuse an image that is empty, too large or misread. Its pixels need not be loaded."""
    if not 0 < image.width * image.height <= max_pixels:
        raise VargenError(
            f"Cannot read {what}: it is {image.width}x{image.height}, and the limit is "
            f"1 to {max_pixels:,} pixels. Resize it."
        )
    if (tags := getattr(image, "tag_v2", None)) is None:
        return
    planar, packed = tags.get(Tag.PlanarConfiguration) == 2, tags.get(Tag.Compression, 1) != 1
    deep_colour = len(image.getbands()) > 1 and 16 in tags.get(Tag.BitsPerSample, ())
    misread = {
        "16-bit colour in separate planes": planar and deep_colour and not packed,
        "grey and alpha in separate planes": planar and image.mode in ("LA", "PA"),
        "signed bytes": image.mode == "L" and 2 in tags.get(Tag.SampleFormat, ()),
        "compressed big-endian numbers": packed and tags.prefix == b"MM" and image.mode in "FI",
        "a colour map of 8 bits": 0 < max(tags.get(Tag.ColorMap, [0])) < 256,
    }
    if kind := next(filter(misread.get, misread), None):
        raise VargenError(f"Cannot read {what}: Pillow misreads a TIFF of {kind}. Save it as PNG.")
