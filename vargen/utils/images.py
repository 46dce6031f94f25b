"""Finding and reading people's image files, whatever their format, mode or orientation."""

from __future__ import annotations

import io
import mimetypes
import os
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path, PurePath
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from vargen.utils.errors import VargenError, VargenWarning, some
from vargen.utils.files import find_files, is_hidden, user_path

ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image

MAX_PIXELS = 178_000_000  # just under the size that Pillow refuses
DESCRIPTION = "ImageDescription"  # what is kept of EXIF, in the `info` of an image that is read
IMAGE_SUFFIXES = frozenset(  # the common ones; `is_image_name` knows all that Pillow reads
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".avif"}
)
# Pillow hands EPS to Ghostscript, which runs it as a program, and only recognises the others.
_UNREAD_FORMATS = frozenset({"EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"})
_RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
_OTHER_IMAGE_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".exr", ".hdr", ".eps", *_RAW_SUFFIXES}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_APPLIED = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif", "transparency")
# What Pillow's decoders raise on a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError)
# libtiff returns samples in the machine's byte order, and Pillow would swap these once more.
_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
_PNG = b"\x89PNG\r\n\x1a\n"


def read_image(
    source: ImageSource, name: object = None, *, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """An image as a viewer shows it: upright, 8-bit RGB, with transparency on white.

    Args:
        source: A path, a file's bytes, an open file, or a PIL image, which is left as it is.
        name: What an error calls it; by default its path.
        max_pixels: A larger image is refused before it is decoded.
    """
    image = decode_image(source, name, max_pixels=max_pixels)
    if image.mode == "RGBA":
        flat = Image.new("RGBA", image.size, "white")
        flat.alpha_composite(image)
        flat.info = image.info
        return flat.convert("RGB")
    return image


def read_mask(
    source: ImageSource, name: object = None, *, max_pixels: int = MAX_PIXELS, holes: bool = False
) -> Image.Image:
    """A mask in mode `L`, white where the image is to be redrawn.

    In a mask with transparent holes, as OpenAI's are, the holes are redrawn. White strokes on a
    transparent layer are themselves redrawn, unless `holes` says that it is of OpenAI's kind.
    """
    image = decode_image(source, name, max_pixels=max_pixels)
    grey = np.asarray(image.convert("L"))
    if image.mode == "RGBA" and (clear := np.asarray(image.getchannel("A")) < 128).any():
        strokes = not holes and not clear.all() and (grey[~clear] >= 240).all()
        grey = (~clear if strokes else clear).astype(np.uint8) * 255
    elif grey.max() == 1:  # saved from an array of zeros and ones
        grey = grey * 255
    return Image.fromarray(grey)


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
                _check_size(source, what, max_pixels)
                _decode(source, what)
                return _as_shown(source, what)
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            return _as_shown(_load(file, what, max_pixels), what)
    except VargenError:
        raise
    except UnidentifiedImageError as error:
        raise VargenError(
            f"Cannot read {what}: it is damaged, or in no format that Pillow reads. "
            "Save it as PNG or JPEG, or remove it."
        ) from error
    except Image.DecompressionBombError as error:
        raise VargenError(
            f"Cannot read {what}: it has more than {max_pixels:,} pixels, the limit. Shrink it."
        ) from error
    except (*_DAMAGE, struct.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise VargenError(f"Cannot read {what}: {reason}. Replace or remove the file.") from error


def _check_size(image: Image.Image, what: str, max_pixels: int) -> None:
    if not 0 < image.width * image.height <= max_pixels:
        raise VargenError(
            f"Cannot read {what}: it is {image.width}x{image.height}, and the limit is "
            f"1 to {max_pixels:,} pixels. Resize it."
        )


def _load(file: IO[bytes], what: str, max_pixels: int, again: bool = False) -> Image.Image:
    try:
        image = Image.open(file, formats=_formats())
        _check_size(image, what, max_pixels)
        _refuse_misread(image, file, what)
        # Unlike a pipe, Pillow's own stream can seek. Decoding closes it.
        chunks = _chunks(image.fp) if image.format == "PNG" and image.fp else ()
        damaged = any(kind == b"IDAT" and not sound for kind, _, sound in chunks)
        _decode(image, what)
        if image.format == "JPEG2000" and _has_wrapped_highlights(image, file):
            message = f"The highlights of {what} may have turned black or clear, as Pillow misreads"
            warnings.warn(f"{message} its deep colour. Save it as PNG.", VargenWarning, 2)
        if damaged:
            message = f"The pixels of {what} fail their checksum, so some may be wrong."
            warnings.warn(f"{message} Copy the file again.", VargenWarning, 2)
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            message = f"Only the first page of {what} is read. Save each as a file of its own."
            warnings.warn(message, VargenWarning, 2)
        return image
    except VargenError:
        raise
    except _DAMAGE:
        file.seek(0)
        if again or file.read(len(_PNG)) != _PNG:
            raise
    return _load(_without_bad_metadata(file), what, max_pixels, again=True)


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


def _decode(image: Image.Image, what: str) -> None:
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
        warnings.warn(f"{message} Save it as PNG.", VargenWarning, 2)
    if wide and np.asarray(image.convert("RGB")).max() <= 4096 // 256:
        message = f"{what} has 16 bits a channel, but uses at most 12 of them"
        warnings.warn(f"Nearly black: {message}. Rescale it.", VargenWarning, 2)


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


def _as_shown(image: Image.Image, what: str) -> Image.Image:
    turn, info = None, {key: value for key, value in image.info.items() if key not in _APPLIED}
    with suppress(*_DAMAGE, struct.error):  # viewers ignore damaged EXIF too
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if description := image.getexif().get(ExifTags.Base.ImageDescription):
            info[DESCRIPTION] = description
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image, what)
    elif image.mode == "La":
        image = image.convert("LA")
    elif image.mode in ("P", "PA"):
        image = _with_narrow_palette(image)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image = image if turn is None else image.transpose(turn)
    image.info = info
    return image


def _with_narrow_palette(image: Image.Image) -> Image.Image:
    """Some TIFFs have 8-bit values in their 16-bit colour map, which Pillow turns black."""
    colours = getattr(image, "tag_v2", {}).get(ExifTags.Base.ColorMap)
    if colours and max(colours) < 256:
        image = image.copy()
        image.putpalette(bytes(colours), "RGB;L")
    return image


def _to_eight_bits(image: Image.Image, what: str) -> Image.Image:
    """Pillow would clip wide samples instead of scaling them, and inverts only narrow ones."""
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    samples = np.asarray(image)
    low, high = float(samples.min()), float(samples.max())
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        white = 65535
        if 0 < high < 4096:
            shade = "white" if inverted else "black"
            message = f"{what} has 16 bits, but its highest value is {high:.0f}"
            warnings.warn(f"Nearly {shade}: {message} of 65535. Rescale it.", VargenWarning, 2)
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


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNREAD_FORMATS]


@cache
def _suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    return IMAGE_SUFFIXES | {suffix for suffix, name in known if name in (*_formats(), "MPO")}


def is_image_name(relative: PurePath) -> bool:
    """Whether a path inside a folder or archive names an image, not a hidden or stray file."""
    return not is_hidden(relative) and relative.suffix.lower() in _suffixes()


def find_images(folder: Path) -> list[Path]:
    """Every image below a folder, sorted by path. A warning names those that cannot be read."""
    files = find_files(folder)
    others = [path for path in files if path.suffix.lower() not in _suffixes() and path.is_file()]
    warn_of_left_out(folder, ((p.relative_to(folder), partial(io.FileIO, p)) for p in others))
    return [path for path in files if path.suffix.lower() in _suffixes()]


def warn_of_left_out(
    place: Path, files: Iterable[tuple[PurePath, Callable[[], IO[bytes]]]]
) -> None:
    """Name the images among the files, each with its opener, that a reader passes over."""
    if names := [str(name) for name, opener in files if _is_other_image(name, opener)]:
        warnings.warn(
            f"Left out {len(names):,} of the images in {place}, for their format or suffix: "
            f"{some(names)}. Save them as .png or .jpg files.",
            VargenWarning,
            stacklevel=2,
        )


def _is_other_image(name: PurePath, opener: Callable[[], IO[bytes]]) -> bool:
    kind = mimetypes.guess_type(f"x{name.suffix.lower()}")[0] or ""
    if kind.startswith("image/") or name.suffix.lower() in _OTHER_IMAGE_SUFFIXES:
        return True
    if not kind:  # such as `download` or `cat.jpg_large`
        with suppress(*_DAMAGE, Image.DecompressionBombError), opener() as file:
            return bool(Image.open(file, formats=("PNG", "JPEG", "WEBP", "GIF", "TIFF")))
    return False
