"""A run's folder. Each image is its own unit of work, so any process can resume any part."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vargen.metrics import ImageSet
from vargen.utils.errors import VargenError
from vargen.utils.files import check_version, write_bytes

FORMAT_VERSION = 3  # before it there is no `arithmetic`, so older releases must not extend a run
Record = dict[str, Any]


def folder_name(method: str) -> str:
    """A short name that every file system takes. The digest tells a method's settings apart."""
    name, _, options = method.replace(" ", ":").partition(":")
    digest = "-" + hashlib.sha256(method.encode()).hexdigest()[:8] if options else ""
    return re.sub(r"[^a-z0-9+_-]", "_", name)[:40] + digest


@dataclass(frozen=True)
class RunStore:
    """The pictures of one method from `seed` on, and a record of what each cost."""

    root: Path
    name: str
    count: int
    seed: int

    def image(self, index: int) -> Path:
        """Where a picture goes."""
        return self.root / "images" / self.name / f"{index:06d}.png"

    def images(self) -> ImageSet:
        """All the pictures."""
        return ImageSet.of_files(self.name, [self.image(index) for index in range(self.count)])

    def read(self, key: int | str) -> Record | None:
        """An image's record, or a named one. None if it is missing, or a crash cut it short."""
        try:
            record = json.loads(self._path(key).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(record, dict):
            return None
        check_version(record, FORMAT_VERSION, self._path(key))
        return record

    def write(self, key: int | str, record: Record) -> None:
        """Store a record. Write an image's after its picture: it marks the image as finished."""
        versioned = {"format_version": FORMAT_VERSION} | record
        write_bytes(self._path(key), json.dumps(versioned, separators=(",", ":")).encode())

    def forget(self, *keys: str) -> None:
        """Delete those named records, if they are there."""
        for key in keys:
            self._path(key).unlink(missing_ok=True)

    def records(self, indices: Iterable[int]) -> Iterator[Record]:
        """The records of finished images, one at a time."""
        for index in indices:
            if (record := self.read(index)) is None:
                raise VargenError(
                    f"{self._path(index)} is missing. Repeat the `vargen bench` command to draw "
                    "what is missing; every rank must see the same output folder."
                )
            yield record

    def unfinished(self) -> list[int]:
        """The images whose record or picture is missing or incomplete."""
        return [index for index in range(self.count) if not self.is_finished(index)]

    def is_finished(self, index: int) -> bool:
        """Whether an image and its record are both whole."""
        record, image = self.read(index), self.image(index)
        return record is not None and image.is_file() and image.stat().st_size == record["bytes"]

    def _path(self, key: int | str) -> Path:
        stem = key if isinstance(key, str) else f"{key:06d}"
        return self.root / "records" / self.name / f"{stem}.json"
