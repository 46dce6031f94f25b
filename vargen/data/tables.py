"""Prompts from delimited tables."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from vargen.data.records import (
    FILE_COLUMNS,
    ID_COLUMNS,
    Caption,
    MissingColumnError,
    column_name,
    locate,
    matches,
)
from vargen.utils.errors import VargenError, quoted

DELIMITERS = "\t,;|"
MAX_TITLE_ROWS = 30
_NONE = "\0"  # the delimiter of a single column, in which people leave commas unquoted
_REMARK = re.compile(r"# |sep=.$|[ |:]*-{3}[ |:-]*$")  # a comment, Excel's hint, Markdown's rule
_NUMBER = re.compile(r"\s*-?[\d.,]+\s*")


class Row(NamedTuple):
    """A row that is not blank, on the lines from `start` up to `end`.

    Attributes:
        fault: Why it is no valid CSV, if its quotes had to be taken as ordinary characters.
    """

    start: int
    end: int
    delimiter: str
    cells: list[str]
    fault: str

    @property
    def width(self) -> int:
        """Its cells up to the last that is filled."""
        return max(at for at, cell in enumerate(self.cells, start=1) if cell.strip())


def table_captions(text: str, wanted: Sequence[str], name: object) -> Iterator[Caption]:
    """The rows under the header of a table, whatever its delimiter."""
    lines = text.split("\n")
    header = _header(lines, wanted, name)
    column, names = locate(header.cells, wanted, name), list(map(column_name, header.cells))
    delimiter = header.delimiter if len(names) > 1 else _NONE
    for row in _rows(lines, header.end, delimiter):
        place = f"{name}, line {row.start + 1}"
        if _heads_again(row, names, column, wanted, place):
            column, names = locate(row.cells, wanted, place), list(map(column_name, row.cells))
            continue
        if len(names) > 1 and _REMARK.match(lines[row.start]) and _is_remark(row):
            continue
        if "end of data" in row.fault and (delimiter != "\t" or row.end == len(lines)):
            raise VargenError(
                f"{place} opens a quote that is never closed. Close it, or copy the file again if "
                "it was cut off."
            )
        if row.width > len(names) or (row.fault and delimiter not in ("\t", _NONE)):
            raise VargenError(
                f"{place} does not fit the header's {len(names)} columns: "
                f"{quoted(lines[row.start])}. Put quotes around a cell that holds {delimiter!r}, "
                "and double the quotes in it."
            )
        cells = {at: cell.strip() for at, cell in enumerate(row.cells[: len(names)])}
        prompt = cells.pop(column, "")
        yield Caption(prompt, {names[at]: cell for at, cell in cells.items()}, place)


def _heads_again(
    row: Row, names: list[str], column: int, wanted: Sequence[str], place: str
) -> bool:
    """Whether a row is the header of another table, in files that were joined end to end."""
    cells, found = list(map(column_name, row.cells)), matches(row.cells, wanted)
    # "text" is a category too.
    shared = {at for at, cell in enumerate(cells) if cell in names and cell not in ("", "text")}
    if not (found and shared):
        return False
    others = {cell for at, cell in enumerate(cells[: row.width]) if at not in found}
    if {*names} <= {*cells} or (others and others <= {*names, *FILE_COLUMNS, *ID_COLUMNS}):
        return True
    if shared == {column}:  # a prompt that is the name of its column
        return False
    raise VargenError(
        f"{place} may be a row or another header: {quoted(row.delimiter.join(row.cells))}. If it "
        "is a header, give both tables the same columns. If it is a row, change the cell that "
        "repeats a column's name."
    )


def _is_remark(row: Row) -> bool:
    return len(row.cells) == 1 or not any(cell.strip(" :-") for cell in row.cells)


def _rows(lines: Sequence[str], start: int, delimiter: str) -> Iterator[Row]:
    while start < len(lines):
        rest = (lines[index].rstrip(" ") + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            cells, fault, end = next(reader), "", start + reader.line_num
            tabs = {line.count("\t") for line in lines[start:end]}
            if delimiter == "\t" and end > start + 1 and len(tabs) == 1 and tabs != {0}:
                fault = "a quote joins whole rows"
        except csv.Error as error:
            fault = str(error)
        if fault:  # PartiPrompts and typed files use quotes as ordinary characters
            cells, end = lines[start].split(delimiter), start + 1
        if any(map(str.strip, cells)):
            yield Row(start, end, delimiter, cells, fault)
        start = end


def _header(lines: Sequence[str], wanted: Sequence[str], name: object) -> Row:
    """The first row that names the column, below any titles."""
    top = [row for one in DELIMITERS for row in islice(_rows(lines, 0, one), MAX_TITLE_ROWS)]
    top.sort(key=lambda row: (row.start, -row.width, -len(row.cells)))
    naming = [row for row in top if matches(row.cells, wanted)]
    heads = [row for row in naming if row.start == top[0].start or _can_head(lines, row, wanted)]
    if not heads:
        shown = next((row for row in top if row.width > 1), top[0]).cells if top else []
        remark = "".join(
            f" If line {row.start + 1} is the header, remove the lines above it."
            for row in naming[:1]
        )
        raise MissingColumnError(name, wanted, shown, remark)
    first = heads[0]
    wider = next(
        (row for row in heads if row.width > first.width and row.start > first.start), None
    )
    if wider is None:
        return first
    # A title such as "Prompts" names the column too: less well, or with no rows of its own.
    ranks = [
        next(at for at, one in enumerate(wanted) if matches(row.cells, [one]))
        for row in (first, wider)
    ]
    bare = not any(first.start < row.start < wider.start for row in top)
    apart = wider.start > first.end
    return wider if ranks[1] < ranks[0] or (bare and (apart or ranks[1] == ranks[0])) else first


def _can_head(lines: Sequence[str], row: Row, wanted: Sequence[str]) -> bool:
    """Below other lines, a cell such as "text" may be data. A header has only titles above it."""
    below = next(_rows(lines, row.end, row.delimiter), row)
    if row.width > 1 and not row.width <= len(below.cells) <= len(row.cells):
        return False
    if any(map(_NUMBER.fullmatch, row.cells)):
        return False
    if matches(row.cells, wanted[:1]) and column_name(wanted[0]) != "text":
        return True
    touching = takewhile(lambda line: line.strip(f'{DELIMITERS} "'), reversed(lines[: row.start]))
    above = [line for line in touching if not _REMARK.match(line)]
    if row.width == 1:
        return not above
    for delimiter in DELIMITERS:
        width = max((one.width for one in _rows([lines[row.start]], 0, delimiter)), default=0)
        for other in _rows(above, 0, delimiter) if width > 1 else ():
            # pandas leaves the name of its first column empty.
            if other.width >= width and all(map(str.strip, other.cells[1:width])):
                return False
    return True
