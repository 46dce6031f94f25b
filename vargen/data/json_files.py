"""Prompts from JSON and JSON Lines, in the layouts that prompt sets are published in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from vargen.data.records import (
    FILE_COLUMNS,
    IMAGE_ID_COLUMNS,
    PROMPT_COLUMNS,
    Caption,
    column_name,
    locate,
    matches,
)
from vargen.utils.errors import VargenError, quoted, some

_SPACE = re.compile(r"(?:[\s,]|(?:#|//).*)*+")
_ID_OR_FILE = re.compile(r"(?=\D*\d)[\w./\\-]+|.*\.(?i:png|jpe?g|webp)")
_LISTS = ("prompts", "captions", "annotations")
_MAX_DEPTH = 4
_MAX_LISTED = 4  # a longer list in a row holds tokens or an embedding


def json_captions(text: str, wanted: Sequence[str], name: str) -> list[Caption]:
    """The prompts of JSON Lines, of an array, or of an object that holds a whole set."""
    values = list(_values(text, name))
    if len(values) != 1:
        return [_caption(value, wanted, f"{name}, line {line}") for line, value in values]
    line, document = values[0]
    if isinstance(document, list):
        return [_caption(x, wanted, f"{name}, item {n}") for n, x in enumerate(document, start=1)]
    if isinstance(document, dict):
        if (key := _list_key(document, wanted, name)) is not None:
            return _listed(document, key, wanted, name)
        if rows := _entries(document, wanted):
            return [_caption(x, wanted, f"{name}, entry {quoted(key)}") for key, x in rows.items()]
    return [_caption(document, wanted, f"{name}, line {line}")]


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each value of the file, after the number of its first line."""

    def whole(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, item in pairs:
            if key in seen and seen[key] != item:  # JSON would keep only the last
                raise VargenError(f"{name} has the key {quoted(key)} twice. Rename one.")
            seen[key] = item
        return seen

    decoder = json.JSONDecoder(strict=False, object_pairs_hook=whole)
    line, counted, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except VargenError:
            raise
        except (ValueError, RecursionError) as error:
            raise VargenError(f"{name} is not valid JSON ({error}). Mend that line.") from error
        yield line, value


def _list_key(document: dict[str, Any], wanted: Sequence[str], name: str) -> str | None:
    """The key of the list that holds the rows."""
    keys = [key for key, value in document.items() if isinstance(value, list) and value]
    if len(wanted) == 1 and (chosen := matches(keys, wanted)):
        return keys[chosen[0]]
    usual = [key for key in keys if column_name(key) in _LISTS]
    if len(usual) > 1:
        raise VargenError(f"{name} has the lists {some(usual)}. Choose one with --column NAME.")
    return usual[0] if usual else None


def _listed(document: dict[str, Any], key: str, wanted: Sequence[str], name: str) -> list[Caption]:
    """A list's rows. Lists of the same length are further columns, and `images` gives files."""
    listed, images = document[key], document.get("images")
    if len(wanted) == 1 and matches([key], wanted):  # --column chose the list
        wanted = (*wanted, *PROMPT_COLUMNS)
    entries = [x for x in images if isinstance(x, dict)] if isinstance(images, list) else []
    files = {str(x["id"]): _file(dict(_cells(x))) for x in entries if "id" in x}
    beside = {
        other: cells
        for other, cells in document.items()
        if isinstance(cells, list) and len(cells) == len(listed) and other != key
    }
    captions = []
    for at, item in enumerate(listed):
        caption = _caption(item, wanted, f"{name}, {key} {at + 1}")
        names = dict(caption.names)
        image = next((names[one] for one in (*IMAGE_ID_COLUMNS, "id") if one in names), None)
        if image is None and not _file(names):
            names = dict(_cells({other: cells[at] for other, cells in beside.items()})) | names
        elif files.get(str(image)) and not _file(names):
            names["file_name"] = files[str(image)]
        captions.append(replace(caption, names=names))
    if key == "annotations" and all(one.names.get("image_id") for one in captions):
        return _longest_by_image(captions)
    return captions


def _longest_by_image(captions: list[Caption]) -> list[Caption]:
    """COCO's protocol: each image's longest caption, by image id."""
    best: dict[str, Caption] = {}
    for caption in captions:
        image = caption.names["image_id"]
        if image not in best or len(caption.prompt) > len(best[image].prompt):
            names = {"file_name": _file(dict(caption.names)), "image_id": image}
            best[image] = replace(caption, names=names)
    return [best[image] for image in sorted(best, key=lambda image: image.rjust(20, "0"))]


def _file(names: dict[str, str]) -> str:
    return next(filter(None, map(names.get, FILE_COLUMNS)), "")


def _entries(document: dict[str, Any], wanted: Sequence[str]) -> dict[Any, Any]:
    """The rows of an object that holds them by column or by id; none if it is itself a row."""
    keys, values = list(document), document.values()
    better = list(takewhile(lambda name: not matches(keys, [name]), wanted))
    keyed = all(isinstance(row, dict) for row in values)
    # An entry may be called "text", like a column. Then every entry has a better one.
    if matches(keys, wanted) and not (keyed and all(matches(list(x), better) for x in values)):
        return _by_column(document) if all(isinstance(x, list | dict) for x in values) else {}
    if keyed:  # GenAI-Bench and MJHQ-30K
        return {key: {"key": key} | row for key, row in document.items()}
    if all(map(_ID_OR_FILE.fullmatch, keys)):
        return {key: {"key": key, wanted[0]: text} for key, text in document.items()}
    return {}


def _by_column(columns: dict[str, Any]) -> dict[Any, Any]:
    """As pandas and `datasets` write a table. An index other than 0, 1, ... names the rows."""
    rows: dict[Any, dict[str, Any]] = {}
    for column, cells in columns.items():
        for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells, start=1):
            rows.setdefault(key, {})[column] = cell
    if rows.keys() == set(numbers := [str(n) for n in range(len(rows))]):
        return {key: rows[key] for key in numbers}  # sorted as text, 10 comes before 2
    return {key: {"key": key} | row if isinstance(key, str) else row for key, row in rows.items()}


def _caption(value: Any, wanted: Sequence[str], place: str) -> Caption:
    names = {}
    if isinstance(value, dict):
        key = list(value)[locate(list(value), wanted, place)]
        names = dict(_cells({other: cell for other, cell in value.items() if other != key}))
        value = value[key]
    if isinstance(value, list | dict | bool):
        raise VargenError(f"{place} holds {quoted(value)} where one text is needed. Mend it.")
    text = "" if value is None or value != value else str(value)  # Python writes NaN for none
    if re.search("[\ud800-\udfff]", text):
        raise VargenError(f"{place} holds half of a surrogate pair: {text[:60]!a}. Remove it.")
    return Caption(text.strip(), names, place)


def _cells(row: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """A row's cells. Those of inner objects and lists get names such as `meta.id`."""
    for key, cell in row.items():
        if isinstance(cell, list) and len(cell) <= _MAX_LISTED:
            cell = {str(at): item for at, item in enumerate(cell)}
        if isinstance(cell, dict) and len(above) < _MAX_DEPTH:
            yield from _cells(cell, (*above, key))
        elif type(cell) in (str, int, float):
            yield column_name(".".join((*above, key))), str(cell).strip()
