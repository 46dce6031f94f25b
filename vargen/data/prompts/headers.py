"""Finds the row of a table that names its columns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from itertools import islice, zip_longest

from vargen.data.prompts.records import MissingColumnError, Wanted, has_all, matches
from vargen.data.prompts.rows import DELIMITERS, NUMBER, Row, rows, widths_below
from vargen.utils.errors import VargenWarning

MAX_TITLE_ROWS = 30
NAMING_COLUMN = re.compile(r"(\w+_)?(id|idx|index)|file_?name|\w+_path", re.IGNORECASE)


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
    if wider is None or _row_above(lines, wider, full=True) or is_sequel(first.cells, wider.cells):
        return first
    adjacent = first.width == 1 and wider.start == first.end and is_plain(first, wanted)
    return first if adjacent and not is_plain(wider, wanted) else wider


def is_sequel(header: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether cells repeat two of a header's names, as the header of a second, joined file does."""
    first, second = ({cell.strip().casefold() for cell in row} - {""} for row in (header, cells))
    return len(first & second) > 1


def is_heading(above: Sequence[str], cells: Sequence[str], wanted: Wanted) -> bool:
    """Whether cells are all names: one that of an id, or one "prompt" and one below a number."""
    pairs = [(x, cell.strip()) for x, cell in zip_longest(above, cells, fillvalue="")]
    names = [(x, cell) for x, cell in pairs if cell]
    if len(names) < 2 or not all(cell.isidentifier() for _, cell in names):
        return False
    plain = all(matches(cells, accepted[:1]) for accepted in wanted.values())
    return any(NAMING_COLUMN.fullmatch(c) or (plain and NUMBER.fullmatch(x)) for x, c in names)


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


def is_plain(row: Row, wanted: Wanted) -> bool:
    """Whether it holds more than a word such as "text", which a cell of data may hold too."""
    named = len(wanted) > 1 or all(matches(row.cells, names[:1]) for names in wanted.values())
    return named and not any(map(NUMBER.fullmatch, row.cells))


def require_header(lines: Sequence[str], wanted: Wanted, name: object) -> Row:
    """As `find_header`, but a table without a clear one is refused."""
    header = find_header(lines, wanted)
    if header is None:
        tops = (row for delimiter in DELIMITERS for row in islice(rows(lines, 0, delimiter), 10))
        first = min(tops, key=lambda row: (row.width == 1, row.start, -row.width), default=None)
        raise MissingColumnError(name, wanted, first.cells if first else [])
    above = _row_above(lines, header, full=True)
    touching = header.start > 0 and lines[header.start - 1].strip(DELIMITERS + ' "')
    numbered = any(map(NUMBER.fullmatch, header.cells))
    if above and (touching or numbered) and not is_plain(header, wanted):
        remark = f" If line {header.start + 1} is the header, remove the lines above it."
        raise MissingColumnError(name, wanted, above.cells, remark)
    earlier = rows(lines[: max(header.start - 1, 0)], 0, header.delimiter)
    headed = any(is_plain(row, wanted) and has_all(row.cells, wanted) for row in earlier)
    if touching and (above or headed or not is_plain(header, wanted)):
        message = (
            f"Took line {header.start + 1} of {name} for the header, and left out those above."
        )
        warnings.warn(message, VargenWarning, stacklevel=2)
    return header
