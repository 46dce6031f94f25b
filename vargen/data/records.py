"""What tables and JSON have in common: rows whose columns are found by name."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from vargen.utils.errors import VargenError, quoted

PROMPT_COLUMNS = ("prompt", "caption", "text", "prompts", "captions")
# Columns that say which image a row is about, best first. "key" is a row's key in JSON.
FILE_COLUMNS = (
    *("file_name", "image_path", "img_path", "file_path", "image_file", "image_name"),
    *("file", "image", "img", "path"),
)
IMAGE_ID_COLUMNS = ("image_id", "img_id", "photo_id", "picture_id", "image_index", "image_idx")
ID_COLUMNS = (*IMAGE_ID_COLUMNS, "key", "id", "item_id", "prompt_id", "index", "idx", "name")


@dataclass(frozen=True)
class Caption:
    """A prompt, with the other cells of its row by `column_name`, and its place in its file."""

    prompt: str
    names: Mapping[str, str] = field(default_factory=dict)
    place: str = ""


class MissingColumnError(VargenError):
    """A file lacks the column of prompts. The message lists those that it has."""

    def __init__(
        self, place: object, wanted: Sequence[str], columns: Sequence[str], remark: str = ""
    ) -> None:
        found = ", ".join(quoted(column, 30) for column in columns[:20]) or "none"
        super().__init__(
            f"{place} has no column named {' or '.join(map(quoted, wanted))}. "
            f"Its columns are: {found}.{remark}"
        )


_KNOWN = {name.replace("_", ""): name for name in (*FILE_COLUMNS, *ID_COLUMNS)}


@lru_cache(maxsize=256)
def column_name(name: str) -> str:
    """One spelling for `File Name`, `filename` and `file_name`."""
    plain = re.sub(r"[\s_-]+", "", name).casefold()
    return _KNOWN.get(plain, plain)


def matches(columns: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where the first of the wanted names that occurs stands among the columns."""
    plain = list(map(column_name, columns))
    name = next((name for name in map(column_name, wanted) if name in plain), None)
    return [at for at, column in enumerate(plain) if column == name]


def locate(columns: Sequence[str], wanted: Sequence[str], place: object) -> int:
    """Where the column of prompts stands."""
    if not (found := matches(columns, wanted)):
        raise MissingColumnError(place, wanted, columns)
    if len(found) > 1:
        raise VargenError(
            f"{place} has two columns named {quoted(columns[found[0]])}. Rename one of them."
        )
    return found[0]
