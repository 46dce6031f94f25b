"""Decodes an image file with Pillow, and mends or names what Pillow misreads."""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from vargen.utils.errors import VargenError, warn

# Pillow hands EPS to Ghostscript, which runs it as a program, and only recognises the others.
_UNREAD_FORMATS = frozenset({"EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"})
# What Pillow's decoders raise on a damaged file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError)
# libtiff returns samples in the machine's byte order, and Pillow would swap these once more.
_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
_PNG = b"\x89PNG\r\n\x1a\n"


@cache
def readable_formats() -> list[str]:
    """The names of Pillow's formats that are opened."""
    Image.init()
    return [name for name in Image.ID if name not in _UNREAD_FORMATS]


def check_size(image: Image.Image, what: str, max_pixels: int) -> None:
    """Refuse an image that is empty or too large. Its pixels need not be loaded."""
    if not 0 < image.width * image.height <= max_pixels:
        raise VargenError(
            f"Cannot read {what}: it is {image.width}x{image.height}, and the limit is "
            f"1 to {max_pixels:,} pixels. Resize it."
        )


def load_file(file: IO[bytes], what: str, max_pixels: int, again: bool = False) -> Image.Image:
    """The image in a file, loaded. A PNG that fails is tried `again`, without its metadata."""
    try:
        image = Image.open(file, formats=readable_formats())
        check_size(image, what, max_pixels)
        _refuse_misread(image, file, what)
        # Unlike a pipe, Pillow's own stream can seek. Decoding closes it.
        chunks = _chunks(image.fp) if image.format == "PNG" and image.fp else ()
        damaged = any(kind == b"IDAT" and not sound for kind, _, sound in chunks)
        load_pixels(image, what)
        if image.format == "JPEG2000" and _has_wrapped_highlights(image, file):
            message = f"The highlights of {what} may have turned black or clear, as Pillow misreads"
            warn(f"{message} its deep colour. Save it as PNG.")
        if damaged:
            message = f"The pixels of {what} fail their checksum, so some may be wrong."
            warn(f"{message} Copy the file again.")
        if image.format == "TIFF" and _has_more_planes(image):
            message = f"Only the first page or band of {what} is read."
            warn(f"{message} Save each as a file of its own.")
        return image
    except VargenError:
        raise
    except DAMAGE:
        file.seek(0)
        if again or file.read(len(_PNG)) != _PNG:
            raise
    return load_file(_without_bad_metadata(file), what, max_pixels, again=True)


def _refuse_misread(image: ImageFile.ImageFile, file: IO[bytes], what: str) -> None:
    """Pillow decodes these to other pixels, and raises no error."""
    if image.format == "FITS" and image.mode == "I;16" and np.asarray(image).max() >= 2**15:
        raise VargenError(f"Cannot read {what}: its 16 bits are signed. Save it as PNG.")
    signed = 2 in getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ())
    if signed and image.mode == "L" and np.asarray(image).max() >= 2**7:
        raise VargenError(f"Cannot read {what}: its 8 bits are signed. Save it as PNG.")
    if image.format == "PSD" and image.tile and image.tile[0][0] == "packbits":
        file.seek(12)  # the count of channels: each that Pillow passes over shifts the others
        if int.from_bytes(file.read(2)) > len(image.getbands()):
            raise VargenError(f"Cannot read {what}: it has extra channels. Save it as PNG.")


def _has_more_planes(tiff: Image.Image) -> bool:
    """Whether it has further pages, a grey image's other bands, or the rest of ImageJ's stack."""
    tags = getattr(tiff, "tag_v2", {})
    bands = len(tiff.getbands()) == 1 < tags.get(ExifTags.Base.SamplesPerPixel, 1)
    stack = re.match(r"ImageJ=.*\nimages=(?!1\b)", str(tags.get(ExifTags.Base.ImageDescription)))
    return bool(getattr(tiff, "is_animated", False) or bands or stack)


def _has_wrapped_highlights(image: Image.Image, file: IO[bytes]) -> bool:
    """Pillow rounds the top of a JPEG 2000's deep colour up to 256, which it stores as 0."""
    file.seek(0)
    depth = re.search(rb"(?:ihdr.{10}|\A\xffO\xffQ.{38})(.)", file.read(1024), re.DOTALL)
    if not depth or ord(depth[1]) & 0x7F < 8 or len(image.getbands()) == 1:  # bits, less one
        return False
    samples = np.asarray(image)
    zero, bright = samples == 0, samples >= 224
    borders = (zero[:, 1:] & bright[:, :-1]) | (zero[:, :-1] & bright[:, 1:])
    return bool(borders.any() or (image.mode.endswith("A") and zero[..., -1].all()))


def load_pixels(image: Image.Image, what: str) -> None:
    """Load its pixels. Pillow cuts 16-bit colour to 8 bits, which shows only until then."""
    tiles, tags = getattr(image, "tile", None) or [], getattr(image, "tag_v2", {})
    wide = Image.getmodebands(image.mode) > 1 and (
        16 in tags.get(ExifTags.Base.BitsPerSample, ())
        or any(re.search(r";16[BLN]|, 65535\)", str(tile[3])) for tile in tiles[:1])
    )
    # Without compression, Pillow takes each byte of a plane for a sample.
    if wide and tags.get(ExifTags.Base.PlanarConfiguration) == 2 and tiles and tiles[0][0] == "raw":
        raise VargenError(
            f"Cannot read {what}: it holds 16-bit colour in separate planes. Save it as PNG."
        )
    libtiff = bool(tiles) and tiles[0][0] == "libtiff"
    if libtiff and (native := _NATIVE_ORDER.get(tiles[0][3][0])):
        make = getattr(tiles[0], "_make", tuple)  # Pillow 10 has plain tuples
        tiles[0] = make([*tiles[0][:3], (native, *tiles[0][3][1:])])
    image.load()  # a TIFF turns itself upright here, and then no longer asks to be turned
    planar = libtiff and tags.get(ExifTags.Base.PlanarConfiguration) == 2
    if planar and image.mode in ("LA", "PA") and not image.getchannel("A").getbbox():
        image.putalpha(255)
        message = f"The transparency of {what} is ignored, as Pillow misreads its separate plane."
        warn(f"{message} Save it as PNG.")
    if wide and np.asarray(image.convert("RGB")).max() <= 4096 // 256:
        message = f"{what} has 16 bits a channel, but uses at most 12 of them"
        warn(f"Nearly black: {message}. Rescale it.")


def _chunks(png: IO[bytes]) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Each chunk's kind and bytes, and whether its checksum fits. Pillow skips that of pixels."""
    png.seek(len(_PNG))
    data, at = memoryview(png.read()), 0
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk, at = data[at : at + length + 12], at + length + 12
        yield kind, chunk, zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]


def _without_bad_metadata(png: IO[bytes]) -> IO[bytes]:
    """A PNG less the metadata that Pillow gives up on: chunks that are damaged or compressed."""
    kept = (
        chunk
        for kind, chunk, sound in _chunks(png)
        if kind[:1].isupper() or kind == b"tRNS" or (sound and kind in (b"eXIf", b"tEXt"))
    )
    return io.BytesIO(_PNG + b"".join(kept))
