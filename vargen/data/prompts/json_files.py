"""Named keys from JSON and JSON Lines, in the layouts that prompt sets are published in."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from vargen.data.prompts.records import (
    FILE_COLUMNS,
    ID_COLUMNS,
    Record,
    Wanted,
    file_among,
    has_all,
    locate,
    locate_names,
    matches,
    with_file,
)
from vargen.utils.errors import VargenError, VargenWarning, quoted, some, warn_sparingly

Item = tuple[str, Any]  # a value, after its place in the file

_SPACE = re.compile(r"(?:[\s,]|(?:#|//|```).*)*+")  # with comments and Markdown's fences
_ID_OR_FILE = re.compile(r"(?=\D*\d)[\w./\\-]+|.*\.(?i:png|jpe?g|webp)")
_IMAGE_ID = re.compile(r"(?:image|img|photo|picture)[ _-]?(?:id|idx|index)", re.IGNORECASE)
_LISTS = ("prompts", "captions", "annotations")
_MAX_DEPTH = 4
_MAX_LISTED = 4  # a longer list in a row holds tokens or an embedding


def is_json(text: str, suffix: str) -> bool:
    """Whether a file is JSON, by its suffix or its start. "[cat|dog]" and "{a|b}" are prompts."""
    start = "".join(text[:400].split())
    return suffix in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', '[{"', '["'))


def json_records(text: str, wanted: Wanted, name: object) -> Iterator[Record]:
    """The wanted keys of each row. A bare string or number serves if one key is wanted."""
    items = list(_values(text, name))
    if len(items) != 1 or not isinstance(items[0][1], dict):
        return _records(items, wanted)
    place, document = str(name), items[0][1]
    if (key := _list_key(document, wanted, place)) is None:
        _mention_rival_lists(document, wanted, place)
        return _records(_rows_of(document, wanted, place) or items, wanted)
    listed, files = document[key], _files_by_id(document.get("images"))
    rows = [(f"{place}, {key} {n}", item) for n, item in enumerate(listed, start=1)]
    if all(isinstance(item, dict) and item.get("image_id") not in (None, "") for item in listed):
        kept = _coco(_records(rows, wanted), files)
        if key != "annotations" and (lost := len(rows) - len(kept)):
            message = f"Left out {lost:,} of the {key} in {place}: an image_id keeps its longest."
            warnings.warn(f"{message} For all, save the bare list.", VargenWarning, stacklevel=2)
        return iter(kept)
    table = {k: x for k, x in document.items() if type(x) is list and len(x) == len(listed)}
    if len(table) > 1 and has_all(list(table), wanted):
        rows = _rows_of(table, wanted, place)
    elif len(table) > 1:
        beside = ({k: x[n] for k, x in table.items()} for n in range(len(listed)))
        rows = [(at, _with_siblings(item, next(beside), wanted)) for at, item in rows]
    records = _records(rows, wanted)
    return _with_listed_files(records, files) if files else records


def _list_key(document: dict[str, Any], wanted: Wanted, place: str) -> str | None:
    """The key of the list that holds the rows. The order of the keys must not choose it."""
    keys = [key for key, value in document.items() if isinstance(value, list)]
    usual = [keys[at] for name in _LISTS for at in matches(keys, [name])]
    if not usual or len(wanted) != 1:
        return None
    (names,) = wanted.values()
    if len(names) == 1 and (named := matches(keys, names)):
        return keys[named[0]]
    key, *others = [key for key in usual if document[key]] or usual[:1]
    if others:
        message = f"Read {quoted(key)} in {place}, and not {some(others)}."
        warnings.warn(f"{message} To choose, pass --column NAME.", VargenWarning, stacklevel=2)
    return key


def _mention_rival_lists(document: dict[str, Any], wanted: Wanted, place: str) -> None:
    """A key such as "text" or "caption" may be one category of several, or the title of a set."""
    names = next(iter(wanted.values()))
    if len(wanted) != 1 or len(names) == 1 or not (at := matches(list(document), names)):
        return
    key, own = list(document.items())[at[0]]
    sure = bool(matches([key], names[:1]))

    def is_rival(cells: object) -> bool:
        if not isinstance(cells, list) or cells is own:
            return False
        if sure and isinstance(own, list) and len(own) == len(cells):  # a column beside it
            return False
        rows = (cell for cell in cells if isinstance(cell, dict))
        phrases = sum(isinstance(cell, str) and len(cell.split()) > 2 for cell in cells)
        return 2 * phrases > len(cells) or any(has_all(list(row), wanted) for row in rows)

    if rivals := [name for name, cells in document.items() if is_rival(cells)]:
        message = f"Read {quoted(key)} in {place}, and not {some(rivals)}."
        fix = "If those hold prompts, save them all as one bare list."
        warnings.warn(f"{message} {fix}", VargenWarning, stacklevel=2)


def _values(text: str, name: object) -> Iterator[Item]:
    """The items of a JSON array, or the values of JSON Lines."""

    def whole(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):  # JSON would keep only the last
            seen: dict[str, Any] = {}
            for key, item in pairs:
                if seen.setdefault(key, item) != item:
                    raise VargenError(f"{name} has the key {quoted(key)} twice. Rename one.")
        return value

    decoder = json.JSONDecoder(strict=False, object_pairs_hook=whole)
    line, counted, end, lists = 1, 0, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except VargenError:
            raise
        except (ValueError, RecursionError) as error:
            raise VargenError(f"{name} is not valid JSON ({error}). Mend that line.") from error
        if isinstance(value, list):
            if value and not isinstance(value[0], dict) and (lists := lists + 1) == 2:
                message = f"Each item of each list in {name} is taken for a prompt."
                fix = "If the lists are rows, write them as objects."
                warnings.warn(f"{message} {fix}", VargenWarning, stacklevel=2)
            yield from ((f"{name}, item {n}", item) for n, item in enumerate(value, start=1))
        else:
            yield f"{name}, line {line}", value


def _rows_of(document: dict[str, Any], wanted: Wanted, place: str) -> list[Item]:
    """The rows of one object that holds a whole set, by column or by id; else none."""
    values = list(document.values())
    if has_all(list(document), wanted) and not _names_entries(document, wanted):
        if not all(isinstance(value, list | dict) for value in values):
            return []
        by_key: dict[object, dict[str, Any]] = {}  # as pandas and `datasets` write a table
        for column, cells in document.items():
            for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells, 1):
                by_key.setdefault(key, {})[column] = cell
        if by_key.keys() == set(numbers := [str(n) for n in range(len(by_key))]):
            by_key = {key: by_key[key] for key in numbers}  # sorted as text, 10 comes before 2
        for key, row in by_key.items():  # pandas' index, which may hold the images' names
            by_key[key] = file_among([key]) | _unwrapped(row, wanted)
            by_key[key] |= {"row": key} if isinstance(key, str) else {}
        rows = list(by_key.items())
    elif all(isinstance(value, dict) for value in values):  # GenAI-Bench and MJHQ-30K
        rows = [(key, {"key": key} | row) for key, row in document.items()]
    elif len(wanted) == 1 and all(map(_ID_OR_FILE.fullmatch, document)):
        column = next(iter(wanted.values()))[0]
        rows = [(key, {"key": key, column: text}) for key, text in document.items()]
    else:
        return []
    return [(f"{place}, entry {quoted(key)}", row) for key, row in rows]


def _names_entries(document: dict[str, Any], wanted: Wanted) -> bool:
    """Whether a key such as "text" is an entry's name, as each entry has a likelier column."""
    names = next(iter(wanted.values()))
    likelier = list(takewhile(lambda name: not matches(list(document), [name]), names))
    return all(isinstance(row, dict) and matches(list(row), likelier) for row in document.values())


def _unwrapped(row: dict[str, Any], wanted: Wanted) -> dict[str, Any]:
    """In {"prompts": [{"prompt": ...}]} the column's cells are the rows."""
    inner = [list(row.values())[at] for at in matches(list(row), _LISTS)]
    if not (inner and isinstance(cell := inner[0], dict) and len(wanted) == 1):
        return row
    return _with_siblings(cell, row, wanted)


def _with_siblings(cell: Any, row: dict[str, Any], wanted: Wanted) -> Any:
    """An object that names no image, with the items at its place in the lists beside its own."""
    if not isinstance(cell, dict):
        return cell
    if matches(list(cell), (*FILE_COLUMNS, *ID_COLUMNS)) or any(map(_IMAGE_ID.fullmatch, cell)):
        return cell
    ids = {k: x for k, x in row.items() if type(x) in (str, int) and not has_all([k], wanted)}
    return ids | (file_among(cell.values()) or file_among(row.values())) | cell


def _files_by_id(images: object) -> dict[str, str]:
    """The file of each entry in a document's list of images, if it names one."""
    listed = [one for one in images if isinstance(one, dict)] if isinstance(images, list) else []
    return {
        str(one.get("id")): str(one.get("file_name") or file_among(one.values()).get("file", ""))
        for one in listed
    }


def _with_listed_files(records: Iterable[Record], files: dict[str, str]) -> Iterator[Record]:
    """A row with the id of a listed image is about that file, whatever the file is called."""
    for record in records:
        keys = filter(_IMAGE_ID.fullmatch, (*ID_COLUMNS, *record.names))
        key = next(filter(record.names.__contains__, keys), "id")  # beside those, id is its own
        file = files.get(record.names.get(key, ""))
        if file and not record.names.keys() & FILE_COLUMNS:
            yield record._replace(names=record.names | {"file_name": file})
        else:
            yield record


def _coco(records: Iterable[Record], files: dict[str, str]) -> list[Record]:
    """Each image's longest caption, by image id."""
    best: dict[str, Record] = {}
    for place, cells, names in records:
        image = names.get("image_id", "")
        file = files.get(image) or next(filter(None, map(names.get, FILE_COLUMNS)), "")
        record = Record(place, cells, {"file_name": file, "image_id": image})
        rivals = best.get(image, record), record
        best[image] = max(rivals, key=lambda one: sum(map(len, one.cells.values())))
    return [best[image] for image in sorted(best, key=lambda image: image.rjust(20, "0"))]


def _records(items: Iterable[Item], wanted: Wanted) -> Iterator[Record]:
    for place, value in items:
        names = {}
        if isinstance(value, dict):
            cells = list(value.values())
            columns = locate(list(value), wanted, place)
            picked = {key: cells[at] for key, at in columns.items()}
            naming = locate_names(tuple(value), tuple(columns.values())).items()
            names = {k: str(cells[at]) for k, at in naming if type(cells[at]) in (str, int, float)}
            names = with_file(names, (cell for cell in cells if cell not in picked.values()))
            names |= dict(_nested(value))
        elif len(wanted) == 1:
            picked = dict.fromkeys(wanted, value)
            if _is_encoded_row(value, wanted):
                message = f"{place} is taken for one prompt, though it looks encoded twice"
                fix = "If so, write that text without json.dump."
                warn_sparingly("rows encoded twice", place, f"{message}: {quoted(value)}. {fix}")
        else:
            raise VargenError(f"{place} should be a JSON object, not {quoted(value)}.")
        yield Record(place, {key: _text(cell, place) for key, cell in picked.items()}, names)


def _is_encoded_row(value: object, wanted: Wanted) -> bool:
    """Whether a string is itself JSON with the wanted keys. Other JSON may be a prompt."""
    if not (isinstance(value, str) and is_json(value, "")):
        return False
    try:
        inner = json.loads(value)
    except (ValueError, RecursionError):  # such as all of JSON Lines
        return value.count("}\n{") > 0
    row = inner[0] if isinstance(inner, list) else inner
    return isinstance(row, dict) and has_all(list(row), wanted)


def _nested(row: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The cells of a row's inner objects and lists, under keys such as `meta.id` or `images.0`."""
    for key, cell in row.items():
        if isinstance(cell, list) and len(cell) <= _MAX_LISTED:
            cell = {str(at): item for at, item in enumerate(cell)}
        if isinstance(cell, dict) and len(above) < _MAX_DEPTH:
            yield from _nested(cell, (*above, key))
        elif above and type(cell) in (str, int):
            yield ".".join((*above, key)), str(cell)


def _text(cell: object, place: str) -> str:
    if isinstance(cell, list | dict | bool):
        raise VargenError(f"{place} holds {quoted(cell)} where one text is needed. Mend it.")
    text = "" if cell is None or cell != cell else str(cell).strip()  # Python writes NaN for none
    if re.search("[\ud800-\udfff]", text):
        raise VargenError(f"{place} holds half of a surrogate pair: {text[:60]!a}. Remove it.")
    return text
