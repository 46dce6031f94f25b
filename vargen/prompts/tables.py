"""Named columns from delimited tables."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple

from vargen.prompts.records import (
    MissingColumnError,
    Record,
    Wanted,
    file_among,
    has_all,
    locate,
    locate_names,
    matches,
    with_file,
)
from vargen.utils.errors import VargenError, VargenWarning, quoted, warn_sparingly

DELIMITERS = "\t,;|"
MAX_TITLE_ROWS = 30
_NUMBER = re.compile(r"\s*-?[\d.,]+\s*")
_NAMING_COLUMN = re.compile(r"(\w+_)?(id|idx|index)|file_?name|\w+_path", re.IGNORECASE)
_ROW_NAME = re.compile(r'(?:\d+|\S+\.(?i:png|jpe?g|webp))[,;|\t](?! |\d{3}\b).|"[^"]*"[,;|]"')
_MARKDOWN_RULE = re.compile(r"[\s|:]*-[\s|:-]*")


class Row(NamedTuple):
    """A row that is not blank, on the lines from `start` up to `end`."""

    start: int
    end: int
    delimiter: str
    cells: list[str]
    valid: bool  # as CSV

    @property
    def width(self) -> int:
        """Its cells up to the last that is filled."""
        return max(at for at, cell in enumerate(self.cells, start=1) if cell.strip())


def rows(lines: Sequence[str], start: int, delimiter: str) -> Iterator[Row]:
    """The rows from a line on."""
    while start < len(lines):
        rest = (lines[index].rstrip(" ") + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            cells, valid, end = next(reader), True, start + reader.line_num
            # A quote that is never closed swallows whole rows, up to the next quote.
            if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                valid = len({line.count("\t") for line in lines[start:end]}) > 1
        except csv.Error:
            valid = False
        if not valid:  # PartiPrompts and typed files use quotes as ordinary characters
            cells, end = lines[start].split(delimiter), start + 1
        if any(cell.strip() for cell in cells):
            yield Row(start, end, delimiter, cells, valid)
        start = end


def widths_below(lines: Sequence[str], row: Row) -> list[int]:
    """How many cells each of the next few rows has."""
    return [len(below.cells) for below in islice(rows(lines, row.end, row.delimiter), 5)]


def find_header(lines: Sequence[str], wanted: Wanted, delimiters: str = DELIMITERS) -> Row | None:
    """The first row that names the wanted columns, unless it is a title such as "Prompts".

    A title is narrower than a later such row, which has rows of its own width below it.
    """
    found = [
        row
        for delimiter in delimiters
        for at, row in enumerate(islice(rows(lines, 0, delimiter), MAX_TITLE_ROWS))
        if has_all(row.cells, wanted) and (not at or _could_head(lines, row))
    ]
    found.sort(key=lambda row: (row.start, -row.width))
    if not found:
        return None
    first = found[0]
    if first.width > 1 and first.width >= max(widths_below(lines, first), default=0):
        return first
    # A title's own rows are titles too, so the table would begin with the next full row.
    wider = next((row for row in found if row.width > first.width), None)
    if wider is None or _row_above(lines, wider, full=True) or _is_sequel(first.cells, wider.cells):
        return first
    adjacent = first.width == 1 and wider.start == first.end and _is_plain(first, wanted)
    return first if adjacent and not _is_plain(wider, wanted) else wider


def _is_sequel(header: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether cells repeat two of a header's names, as the header of a second, joined file does."""
    first, second = ({cell.strip().casefold() for cell in row} - {""} for row in (header, cells))
    return len(first & second) > 1


def _is_heading(above: Sequence[str], cells: Sequence[str], wanted: Wanted) -> bool:
    """Whether cells are all names: one that of an id, or one "prompt" and one below a number."""
    pairs = [(x, cell.strip()) for x, cell in zip_longest(above, cells, fillvalue="")]
    names = [(x, cell) for x, cell in pairs if cell]
    if len(names) < 2 or not all(cell.isidentifier() for _, cell in names):
        return False
    plain = all(matches(cells, accepted[:1]) for accepted in wanted.values())
    return any(_NAMING_COLUMN.fullmatch(c) or (plain and _NUMBER.fullmatch(x)) for x, c in names)


def _is_prompts_row(lines: Sequence[str], header: Row, column: int) -> bool:
    """Whether the "header" and the next rows have phrases in another column, and labels in this."""
    top = [header, *islice(rows(lines, header.end, header.delimiter), 5)]
    words = list(zip(*([len(cell.split()) for cell in row.cells] for row in top), strict=False))
    if len(words) <= column or max(words[column]) > 2:
        return False
    return any(first > 2 and sum(rest) > sum(words[column][1:]) for first, *rest in words)


def _could_head(lines: Sequence[str], row: Row) -> bool:
    """Below other rows, "a sign, text, neon" and "2,a sign,text" are not headers."""
    below = widths_below(lines, row)
    for other in DELIMITERS.replace(row.delimiter, ""):  # is it a row of a table begun above?
        if (count := lines[row.start].count(other)) and lines[row.start - 1].count(other) == count:
            return False
    if row.delimiter == "," and ", " in lines[row.start]:
        return set(below) == {len(row.cells)}
    if not _row_above(lines, row, full=False):
        return True
    return row.width == 1 or any(row.width <= width <= len(row.cells) for width in below)


def _row_above(lines: Sequence[str], row: Row, full: bool) -> Row | None:
    """The first row above this one; with `full`, one that fills the same columns."""
    for above in rows(lines[: row.start], 0, row.delimiter):
        # pandas leaves the name of its first column empty.
        filled = above.width >= row.width and all(map(str.strip, above.cells[1 : row.width]))
        if filled or not full:
            return above
    return None


def _is_plain(row: Row, wanted: Wanted) -> bool:
    """Whether it holds more than a word such as "text", which a cell of data may hold too."""
    named = len(wanted) > 1 or all(matches(row.cells, names[:1]) for names in wanted.values())
    return named and not any(map(_NUMBER.fullmatch, row.cells))


def _header(lines: Sequence[str], wanted: Wanted, name: object) -> Row:
    header = find_header(lines, wanted)
    if header is None:
        tops = (row for delimiter in DELIMITERS for row in islice(rows(lines, 0, delimiter), 10))
        first = min(tops, key=lambda row: (row.width == 1, row.start, -row.width), default=None)
        raise MissingColumnError(name, wanted, first.cells if first else [])
    above = _row_above(lines, header, full=True)
    touching = header.start > 0 and lines[header.start - 1].strip(DELIMITERS + ' "')
    numbered = any(map(_NUMBER.fullmatch, header.cells))
    if above and (touching or numbered) and not _is_plain(header, wanted):
        remark = f" If line {header.start + 1} is the header, remove the lines above it."
        raise MissingColumnError(name, wanted, above.cells, remark)
    earlier = rows(lines[: max(header.start - 1, 0)], 0, header.delimiter)
    headed = any(_is_plain(row, wanted) and has_all(row.cells, wanted) for row in earlier)
    if touching and (above or headed or not _is_plain(header, wanted)):
        message = (
            f"Took line {header.start + 1} of {name} for the header, and left out those above."
        )
        warnings.warn(message, VargenWarning, stacklevel=2)
    return header


def _mention_odd_header(
    lines: Sequence[str], top: Row, wanted: Wanted, column: int, name: object
) -> None:
    if not _is_plain(top, wanted) and _is_prompts_row(lines, top, column):
        message = f"Took {quoted(lines[top.start])} in {name} for the header"
        fix = "If so, add a header above it."
        warnings.warn(f"{message}, though it looks like a row. {fix}", VargenWarning, stacklevel=2)
    below = [line for line in lines[top.end : top.end + 20] if line.strip()]
    if (
        len(top.cells) == 1 and below and all(map(_ROW_NAME.match, below))
    ):  # as R and pandas can write
        message = f"The header of {name} names one column, so all of {quoted(below[0])} is read."
        fix = "If the rows start with a name or number, add its column to the header."
        warnings.warn(f"{message} {fix}", VargenWarning, stacklevel=2)


def table_records(text: str, wanted: Wanted, name: object) -> Iterator[Record]:
    """The rows under the header of a table, whatever its delimiter."""
    lines = text.split("\n")
    top = _header(lines, wanted, name)
    header, columns = top.cells, locate(top.cells, wanted, name)
    naming = locate_names(tuple(header), tuple(columns.values()))
    delimiter = top.delimiter if len(header) > 1 else "\0"  # typed lists leave commas unquoted
    _mention_odd_header(lines, top, wanted, min(columns.values()), name)
    above = header
    for start, end, _, cells, valid in rows(lines, top.end, delimiter):
        place = f"{name}, line {start + 1}"
        heads = _is_sequel(header, cells) or _is_heading(above, cells, wanted)
        stray, above = 0 not in columns.values() and _is_stray(header, above, cells), cells
        if heads and has_all(cells, wanted):
            header, columns = cells, locate(cells, wanted, place)
            naming = locate_names(tuple(header), tuple(columns.values()))
            continue
        if cells == header and (len(header) > 1 or _is_plain(top, wanted)):
            continue
        if len(header) > 1 and len(cells) == 1 and cells[0][0] == "#":  # a comment
            continue
        if delimiter == "|" and _MARKDOWN_RULE.fullmatch(lines[start]):
            continue
        if any(map(str.strip, cells[len(header) :])) or not (valid or delimiter in "\t\0"):
            raise VargenError(
                f"{place} does not fit the header's {len(header)} columns: {quoted(lines[start])}. "
                f"Put quotes around a cell that holds {delimiter!r}, and double the quotes in it."
            )
        if end > start + 1 and _could_be_rows(lines[start:end], cells, delimiter):
            message = f"{place}: a quote joins lines {start + 1} to {end} into one row."
            fix = "If they are several, remove it."
            warn_sparingly("rows of several lines", place, f"{message} {fix}")
        if delimiter == "," and ", " not in lines[top.start]:
            _warn_if_cut(lines[start], cells, columns.values(), place)
        cells += [""] * (len(header) - len(cells))
        if stray and (text := cells[min(columns.values())].strip()):
            message = f"Took {quoted(text)} from {place}, though that line looks"
            fix = "If so, remove it, or put quotes around the cell that it continues."
            message = f"{message} like a comment or the rest of the row above. {fix}"
            warn_sparingly("lines that may be no rows", place, message)
        yield Record(
            place,
            {key: cells[column].strip() for key, column in columns.items()},
            with_file(
                {key: cells[column].strip() for key, column in naming.items()},
                (cell for at, cell in enumerate(cells) if at not in columns.values()),
            ),
        )


def _is_stray(header: Sequence[str], above: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a line has a comment or a phrase where the row above has its id or file."""
    first = cells[0].strip()
    numbered = _NUMBER.fullmatch(above[0]) and _NAMING_COLUMN.fullmatch(header[0].strip() or "id")
    if not (numbered or file_among(above[:1])):
        return bool(re.match(r"# \D", first))
    return first.startswith("#") or (" " in first and not re.search(r"\d|\.\w+$", first))


def _warn_if_cut(line: str, cells: Sequence[str], columns: Iterable[int], place: str) -> None:
    """In a typed row that leaves out its last cells, an unquoted comma still fits the header."""
    for cell, following in (cells[at : at + 2] for at in columns if at + 1 < len(cells)):
        if following and not _NUMBER.fullmatch(following) and f"{cell}, {following}" in line:
            message = f"{place}: a comma may have cut {quoted(cell)} short."
            warn_sparingly("rows cut at a comma", place, f"{message} If so, put quotes around it.")


def _could_be_rows(lines: Sequence[str], cells: Sequence[str], delimiter: str) -> bool:
    if delimiter == "\t":
        return any("\n" in cell and "\t" in cell for cell in cells)
    return all(line.replace(", ", "").count(delimiter) == len(cells) - 1 for line in lines)
