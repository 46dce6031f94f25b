"""Whose an output folder is. Its lock cannot tell once the folder has been deleted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from vargen.utils.errors import VargenError

# Holds its writer's token. The lock's own file cannot, as every try for the lock may empty it.
WRITER_NAME = ".vargen.writer"
_claim: ContextVar[tuple[Path, bytes] | None] = ContextVar("claim", default=None)


@contextmanager
def claimed(folder: Path, token: bytes) -> Iterator[None]:
    """Write in a folder only while it bears the token of `locked_folder`, from any process."""
    outer = _claim.set((folder.absolute() / WRITER_NAME, token))
    try:
        yield
    finally:
        _claim.reset(outer)


def check_claim(path: Path) -> None:
    """Refuse to write in a locked folder that is now another's. One that is only gone is remade."""
    claim = _claim.get()
    if claim is None or not path.absolute().is_relative_to(folder := claim[0].parent):
        return
    mark, token = claim
    if not mark.exists() and is_unused(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), mark.open("xb") as file:
            file.write(token)
    if not mark.exists() or mark.read_bytes() != token:
        raise VargenError(
            f"{folder} was deleted or replaced while this command was writing in it, and may now "
            "be another run's. This one has stopped. Repeat it with another --output."
        )


def is_unused(folder: Path) -> bool:
    """Whether a folder is missing, or holds only hidden files such as a lock or `.DS_Store`."""
    return not folder.is_file() and all(path.name.startswith(".") for path in folder.glob("*"))
