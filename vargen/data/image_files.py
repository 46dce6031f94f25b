"""Tells the images in a folder or an archive from its other files."""

from __future__ import annotations

import io
import mimetypes
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePath
from typing import IO

from PIL import Image

from vargen.data.image_formats import DAMAGE, readable_formats
from vargen.utils.errors import VargenWarning, some
from vargen.utils.files import find_files, is_hidden

IMAGE_SUFFIXES = frozenset(  # the common ones; `is_image_name` knows all that Pillow reads
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".avif"}
)
_RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
_OTHER_IMAGE_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".exr", ".hdr", ".eps", ".psd", ".fits"}
_OTHER_IMAGE_SUFFIXES |= _RAW_SUFFIXES


@cache
def _suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    return IMAGE_SUFFIXES | {
        suffix for suffix, name in known if name in (*readable_formats(), "MPO")
    }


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
        with suppress(*DAMAGE, Image.DecompressionBombError), opener() as file:
            return bool(Image.open(file, formats=("PNG", "JPEG", "WEBP", "GIF", "TIFF")))
    return False
