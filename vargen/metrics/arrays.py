"""What `.npz` and `.npy` files hold, learnt from their headers alone."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from vargen.utils.errors import VargenError, quoted

ADM_KEY = "arr_0"
PROMPTS_KEY = "vargen_prompts"


class Header(NamedTuple):
    """An array's shape, order and type."""

    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}{' in Fortran order' * self.by_column}"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Damage found while a file is read becomes a message."""
    try:
        yield
    except VargenError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise VargenError(f"Cannot read {path}: {error}. Make the file again.") from error


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a zip or `.npz`."""
    with reading(path), zipfile.ZipFile(path) as archive:
        yield archive


def is_npy(path: Path) -> bool:
    """Whether a path is one bare array."""
    with path.open("rb") as file:
        return file.read(6) == b"\x93NUMPY"


@contextmanager
def open_array(path: Path, key: str) -> Iterator[IO[bytes]]:
    """One array's bytes, from its header on. A `.npy` file's array has the key `arr_0`."""
    with reading(path), ExitStack() as stack:
        if is_npy(path):
            yield stack.enter_context(path.open("rb"))
        else:
            yield stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open(f"{key}.npy"))


def read_header(file: IO[bytes]) -> Header:
    """Read up to an array's first value."""
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    return Header(*(formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file))


def read_array(path: Path, key: str) -> np.ndarray:
    """A whole array. Pickled objects are refused."""
    with open_array(path, key) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def pack_texts(texts: Sequence[str | None]) -> np.ndarray | None:
    """Each image's prompt or seed, to store. An array of strings would pad all to the longest."""
    return np.array(json.dumps(list(texts)).encode()) if any(texts) else None


def read_texts(path: Path, key: str) -> list[str | None]:
    """What `pack_texts` stored under `key`, if anything."""
    if key not in array_headers(path):
        return []
    with reading(path):
        return list(json.loads(read_array(path, key).item()))


def array_headers(path: Path) -> dict[str, Header]:
    """Each array's header by key; none for a path that is no `.npz` or `.npy`."""
    if path.is_file() and is_npy(path):
        with open_array(path, ADM_KEY) as file:
            return {ADM_KEY: read_header(file)}
    if not path.is_file() or not zipfile.is_zipfile(path):
        return {}
    with open_archive(path) as archive:
        names = archive.namelist()
        if not all(name.endswith(".npy") for name in names):  # images, perhaps with their labels
            return {}
        return {name.removesuffix(".npy"): read_header(archive.open(name)) for name in names}


def image_key(headers: dict[str, Header]) -> str | None:
    """The key of the images: ADM's, or else that of the only array with their four axes."""
    keys = [key for key, header in headers.items() if len(header.shape) == 4]
    return ADM_KEY if ADM_KEY in keys else keys[0] if len(keys) == 1 else None


def refuse_batches(path: Path, headers: dict[str, Header], key: str) -> None:
    """Refuse an array that is the first of several that were saved in turn."""
    shape, _, dtype = headers[key]
    if is_npy(path):
        with open_array(path, key) as file:
            read_header(file)
            more = path.stat().st_size > file.tell() + math.prod(shape) * dtype.itemsize
    else:
        more = key == ADM_KEY and "arr_1" in headers and headers["arr_1"].shape[1:] == shape[1:]
    if more:
        raise VargenError(
            f"{path} holds several arrays that were saved in turn, the first of {shape[0]:,} "
            "images. Join them with np.concatenate and save that, or save the right one alone."
        )


def contents(headers: dict[str, Header]) -> str:
    """A file's arrays, for a message."""
    return ", ".join(f"{quoted(key)} ({header})" for key, header in list(headers.items())[:10])
