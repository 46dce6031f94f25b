"""What tables and JSON have in common: rows whose columns are found by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from vargen.utils.errors import VargenError, quoted, warn_sparingly

Wanted = Mapping[str, Sequence[str]]  # a result's key -> the column names it accepts, best first

PROMPT_COLUMNS = ("prompt", "caption", "text", "prompts", "captions")
# Columns that may say which image a row is about, best first. "key" is a row's key in JSON.
FILE_COLUMNS = (
    "file_name",
    "image_path",
    "img_path",
    "file_path",
    "image_file",
    "image_name",
    "file",
    "image",
    "img",
    "path",
)
ID_COLUMNS = (
    "image_id",
    "img_id",
    "photo_id",
    "key",
    "id",
    "item_id",
    "prompt_id",
    "index",
    "idx",
    "name",
)
_LESSER_COLUMNS = ("prompts", "captions", "prompt_text", "text_prompt")
_IMAGE_FILE = re.compile(r"\w\.(?:png|jpe?g|webp|bmp|tiff?|gif|avif)$", re.IGNORECASE)
_ADDRESS = re.compile(r"\w+://[^?#]*")


class Record(NamedTuple):
    """A row: where it stands in its file, its wanted cells, and those that may name an image."""

    place: str
    cells: dict[str, str]
    names: dict[str, str]


class MissingColumnError(VargenError):
    """A file lacks a wanted column. The message lists those that it has."""

    def __init__(
        self, place: object, wanted: Wanted, columns: Sequence[str], remark: str = ""
    ) -> None:
        absent = min(wanted.values(), key=lambda names: len(matches(columns, names)))
        found = ", ".join(quoted(column, 30) for column in columns[:20]) or "none"
        super().__init__(
            f"{place} has no column named {' or '.join(map(quoted, absent))}. "
            f"Its columns are: {found}.{remark}"
        )


@lru_cache(maxsize=256)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def matches(columns: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where the first of `names` that occurs stands among the columns."""
    plain = [_plain(column) for column in columns]
    for name in map(_plain, names):
        if name in plain:
            return [index for index, column in enumerate(plain) if column == name]
    return []


def has_all(columns: Sequence[str], wanted: Wanted) -> bool:
    """Whether every wanted column is among these."""
    return all(matches(columns, names) for names in wanted.values())


def locate(columns: Sequence[str], wanted: Wanted, place: object) -> dict[str, int]:
    """Where each wanted column stands."""
    if not has_all(columns, wanted):
        raise MissingColumnError(place, wanted, columns)
    found = {key: matches(columns, names) for key, names in wanted.items()}
    for first, *others in found.values():
        if others:
            raise VargenError(
                f"{place} has two columns named {quoted(columns[first])}. Rename one of them."
            )
    if len(wanted.get("prompt", ())) > 1:  # no column was chosen
        _mention_rival(columns, found["prompt"][0], _LESSER_COLUMNS, place, "pass --column {}")
    if "text" in wanted:  # training captions, where `text` comes first
        fix = "rename the column text"
        _mention_rival(columns, found["text"][0], wanted["text"][1:], place, fix)
    return {key: indices[0] for key, indices in found.items()}


def _mention_rival(
    columns: Sequence[str], at: int, names: Sequence[str], place: object, fix: str
) -> None:
    """`text` may be a sign's lettering, beside prompts under one of these names."""
    if _plain(columns[at]) == "text" and (rivals := set(matches(columns, names)) - {at}):
        other = columns[min(rivals)]
        message = f"Read {quoted(columns[at])} in {place}, and not {quoted(other)}."
        warn_sparingly("rival columns", other, f"{message} For that, {fix.format(other)}.")


@lru_cache(maxsize=16)
def locate_names(columns: tuple[str, ...], taken: tuple[int, ...]) -> dict[str, int]:
    """Where the file and id columns stand, and all others that are not `taken`."""
    known = {n: at[0] for n in (*FILE_COLUMNS, *ID_COLUMNS) if (at := matches(columns, [n]))}
    used = {*taken, *known.values()}
    return {name: at for at, name in enumerate(columns) if at not in used} | known


def with_file(names: dict[str, str], cells: Iterable[object]) -> dict[str, str]:
    """A row's file and id cells. An id must not hide a file that stands under another name."""
    return names if names.keys() & FILE_COLUMNS else file_among(cells) | names


def as_path(name: str) -> str:
    """A URL as its download would be named: without its query and escapes."""
    return unquote(address[0]) if (address := _ADDRESS.match(name)) else name


def file_among(cells: Iterable[object]) -> dict[str, str]:
    """A row's only image file, under any name, bare or nested."""
    found = set()
    for cell in cells:
        inner = cell.values() if isinstance(cell, dict) else cell if type(cell) is list else [cell]
        texts = (x.strip() for x in inner if isinstance(x, str))
        found |= {text for text in texts if _IMAGE_FILE.search(as_path(text))}
    return {"file": found.pop()} if len(found) == 1 else {}
