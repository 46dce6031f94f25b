"""What every part shares: atomic writes, locks, the cache folder, versioned JSON."""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from vargen.utils.claims import WRITER_NAME, check_claim, claimed
from vargen.utils.errors import VargenError

if TYPE_CHECKING:
    from filelock import BaseFileLock

MAX_NAME_BYTES = 80
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
LOCK_NAME = ".vargen.lock"
# macOS's metadata, Synology's thumbnails, and the recycle bins of Synology, QNAP and Windows.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "#recycle", "@Recycle", "$RECYCLE.BIN"}


def cache_folder() -> Path:
    """Where vargen keeps what it can make again: `$VARGEN_CACHE`, or the user's cache."""
    if chosen := os.environ.get("VARGEN_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vargen"


def user_path(path: str | Path) -> Path:
    """A typed path with `~` expanded. A name like `~notes`, which is nobody's home, stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_hidden(relative: PurePath) -> bool:
    """Whether a path inside a folder or archive is one that file managers do not show."""
    return any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in relative.parts)


def find_files(folder: Path) -> list[Path]:
    """Every file below a folder that is not hidden, through links too, sorted by path."""

    def refuse(error: OSError) -> None:
        raise VargenError(f"Cannot read {error.filename}: {error.strerror}. Check the path.")

    found, visited = [], set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(root).resolve()) in visited:  # a link back up, or a second way in
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(PurePath(name)))
        found += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(found)


def natural_order(path: PurePath) -> tuple[list[str | int], str]:
    """A sort key that puts `2.png` before `10.png`."""
    parts = re.split(r"([0-9]{1,100})", path.as_posix().casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def check_writable(folder: Path) -> None:
    """Refuse an output folder now, not after the work. It need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise VargenError(
            f"Cannot write in {existing}: {error.strerror}. Choose another --output."
        ) from error


@contextmanager
def locked_folder(folder: Path) -> Iterator[bytes]:
    """Make a folder and be its only writer, known by a token. A second one is refused at once.

    The system frees the lock of a killed process. Its hidden files then stay until the next use,
    so test for an empty folder with `is_unused`. A new folder that stays empty is removed again.
    Deleting the folder defeats the lock, so `atomic_path` checks that nobody has taken it since.
    """
    if folder.exists() and not folder.is_dir():
        raise VargenError(f"{folder} is a file, not a folder. Choose another --output.")
    check_writable(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = _take_lock(folder / LOCK_NAME)
    mark, token = folder.absolute() / WRITER_NAME, secrets.token_bytes(8)
    try:
        mark.unlink(missing_ok=True)
        mark.write_bytes(token)
        with claimed(folder, token):
            yield token
    finally:
        with suppress(OSError):  # while it is held, or the next writer's file might go instead
            if mark.read_bytes() in (token, b""):  # a full disk leaves it empty
                mark.unlink()
                (folder / LOCK_NAME).unlink()
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _take_lock(path: Path) -> BaseFileLock:
    import filelock

    soft = os.environ.get("VARGEN_LOCKS") == "soft"
    lock = (filelock.SoftFileLock if soft else filelock.FileLock)(path, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise VargenError(
            f"Another vargen command is writing in {path.parent}. Wait for it to end, or choose "
            f"another --output. If none is running, delete {path}."
        ) from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        path.unlink(missing_ok=True)  # or a soft lock would take it for another command's
        raise VargenError(
            f"Cannot lock {path}: its file system has no locks, as on some NFS and Lustre mounts. "
            "Set VARGEN_LOCKS=soft to use the file's existence as the lock, or choose an --output "
            "on another disk."
        ) from error
    return lock


@contextmanager
def atomic_path(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, whole, if the block succeeds.

    Raises:
        FileExistsError: If `path` exists and `overwrite` is false.
    """
    check_claim(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        yield scratch
        if overwrite:
            scratch.replace(path)
        else:
            _publish(scratch, path)
    except OSError as error:
        if error.errno is None or str(error.filename or scratch) != str(scratch):
            raise
        # A failed write names no file, and the scratch file's name means nothing to the user.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch_files(folder: Path) -> None:
    """Delete what `atomic_path` left in a folder when its process was killed. Hold its lock."""
    for path in folder.glob(f".{'[0-9a-f]' * 12}.part"):
        path.unlink(missing_ok=True)


def _publish(scratch: Path, path: Path) -> None:
    try:
        os.link(scratch, path)  # unlike a rename, this fails if another process got there first
    except FileExistsError:
        raise
    except OSError:  # FAT and some network drives have no hard links
        path.touch(exist_ok=False)
        scratch.replace(path)


def write_bytes(path: Path, data: bytes, *, overwrite: bool = True) -> None:
    """Write a file atomically."""
    with atomic_path(path, overwrite=overwrite) as scratch:
        scratch.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    """Write indented UTF-8 JSON atomically."""
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))  # a path need not be UTF-8


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in any Unicode encoding, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise VargenError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise VargenError(f"{path} is not valid JSON ({error}). Correct or restore it.") from error
    if not isinstance(value, dict):
        raise VargenError(f"{path} should hold a JSON object. Correct or restore it.")
    return value


def check_version(record: dict[str, Any], newest: int, source: object) -> None:
    """Refuse a stored record whose `format_version` this release cannot read."""
    version = record.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise VargenError(f"{source} has no valid format_version, so vargen did not write it.")
    if version > newest:
        raise VargenError(
            f"{source} has format version {version}, and this release reads up to {newest}. "
            "Upgrade vargen."
        )


def format_bytes(count: float) -> str:
    """A size in decimal megabytes or gigabytes."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def slug(text: str) -> str:
    """A prompt as part of a file name: letters and digits of any script, joined by hyphens."""
    words = "-".join(re.findall(r"[^\W_]+", text.lower()))
    return words.encode()[:MAX_NAME_BYTES].decode(errors="ignore").rstrip("-") or "image"
