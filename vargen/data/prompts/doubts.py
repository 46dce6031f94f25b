"""Warnings for a table that can be read in another way than it was."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence
from itertools import islice

from vargen.data.prompts.headers import NAMING_COLUMN, is_plain
from vargen.data.prompts.records import Wanted, file_among
from vargen.data.prompts.rows import NUMBER, Row, rows
from vargen.utils.errors import VargenWarning, quoted, warn_sparingly

_ROW_NAME = re.compile(r'(?:\d+|\S+\.(?i:png|jpe?g|webp))[,;|\t](?! |\d{3}\b).|"[^"]*"[,;|]"')
_TYPE = re.compile(r"(?i:str|string|text|n?varchar|object|utf8)|[A-Za-z]+\((?:String|\d+|max)\)")
_OPEN_QUOTE = re.compile(r' *"(?:[^"]|"")*')


def doubt_header(lines: Sequence[str], top: Row, wanted: Wanted, column: int, name: object) -> None:
    """Mention a header that looks like a row, or that lacks a column."""
    taken = f"Took {quoted(lines[top.start])} in {name} for the header"
    table = [top.cells, *(row.cells for row in islice(rows(lines, top.end, top.delimiter), 5))]
    if not is_plain(top, wanted) and _has_phrases_elsewhere(table, column):
        _warn(f"{taken}, though it looks like a row. If so, add a header above it.")
    elif column == 0 and _is_transposed(table):
        _warn(f"{taken}, though its other cells look like prompts. If so, transpose the table.")
    below = [line for line in lines[top.end : top.end + 20] if line.strip()]
    if len(top.cells) == 1 and below and all(map(_ROW_NAME.match, below)):  # as R and pandas write
        _warn(
            f"The header of {name} names one column, so all of {quoted(below[0])} is read. "
            "If the rows start with a name or number, add its column to the header."
        )


def _has_phrases_elsewhere(table: Sequence[Sequence[str]], column: int) -> bool:
    """Whether the "header" and the next rows have phrases in another column, and labels in this."""
    words = list(zip(*([len(cell.split()) for cell in cells] for cells in table), strict=False))
    if len(words) <= column or max(words[column]) > 2:
        return False
    return any(first > 2 and sum(rest) > sum(words[column][1:]) for first, *rest in words)


def _is_transposed(table: Sequence[Sequence[str]]) -> bool:
    """Whether names run down the first column, and phrases along the first row."""
    phrases = sum(len(cell.split()) > 1 for cell in table[0][1:])
    return 2 * phrases >= len(table[0]) > 2 and all(cells[0].isidentifier() for cells in table)


def doubt_rows(
    lines: Sequence[str], header: Row, body: Sequence[Row], columns: Collection[int], name: object
) -> None:
    """Mention the rows under one header whose cells in `columns` may be no whole prompts."""
    width, column = len(header.cells), min(columns)
    mostly_full = 2 * sum(len(row.cells) == width for row in body) > len(body)
    for at, row in enumerate(body):
        place, above = f"{name}, line {row.start + 1}", body[at - 1] if at else header
        if row.end > row.start + 1 and _could_be_rows(lines, row):
            message = f"{place}: a quote joins lines {row.start + 1} to {row.end} into one row."
            fix = "If they are several, remove it."
            warn_sparingly("rows of several lines", place, f"{message} {fix}")
        if row.delimiter == "," and ", " not in lines[header.start]:
            _warn_if_cut(lines[row.start], row.cells, columns, place)
        if not (text := "".join(row.cells[column : column + 1]).strip()):
            continue
        if column and _is_stray(header.cells, above.cells, row.cells):
            like = "a comment or the rest of the row above"
            fix = "remove it, or put quotes around the cell that it continues"
        elif len(row.cells) == 1 < width and mostly_full and at + 1 < len(body):
            like, fix = "the start of the row below", "put quotes around the cell"
        elif _is_other_header(body, at, column):
            like, fix = "a header", "keep one table under one header"
        else:
            continue
        message = f"Took {quoted(text)} from {place}, though that line looks like {like}."
        warn_sparingly("lines that may be no rows", place, f"{message} If so, {fix}.")
    last = next((row for row in reversed(body) if '"' in lines[row.start]), None)
    if last and not last.valid and lines[-1] and any(map(_OPEN_QUOTE.fullmatch, last.cells)):
        _warn(
            f"{name} ends within the quote that line {last.start + 1} opens, as if it were cut "
            "off. If so, copy the file again."
        )


def _is_other_header(body: Sequence[Row], at: int, column: int) -> bool:
    """Whether a row among phrases holds only names, as types or another table's header do."""
    cells = [cell.strip() for cell in body[at].cells]
    if " " in cells[column]:
        return False
    beside = [row.cells for row in (body[max(at - 3, 0) : at] if at else body[1:4])]
    if len(beside) < 2 or not all(" " in "".join(row[column : column + 1]) for row in beside):
        return False
    if not at and _TYPE.fullmatch(cells[column]):
        return True
    names = [cell for cell in cells if cell]
    if len(names) < 2 or not all(map(str.isidentifier, names)):
        return False
    if at and body[at - 2].end == body[at - 1].start and body[at - 1].end < body[at].start:
        return True  # after a blank line
    # pandas leaves the first cell of a header empty. In other columns, that is a missing value.
    return any(
        (cell or not (at or index)) and all(NUMBER.fullmatch(x) or file_among([x]) for x in others)
        for index, (cell, *others) in enumerate(zip(cells, *beside, strict=False))
    )


def _is_stray(header: Sequence[str], above: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a line has a comment or a phrase where the row above has its id or file."""
    first = cells[0].strip()
    numbered = NUMBER.fullmatch(above[0]) and NAMING_COLUMN.fullmatch(header[0].strip() or "id")
    if not (numbered or file_among(above[:1])):
        return bool(re.match(r"# \D", first))
    return first.startswith("#") or (" " in first and not re.search(r"\d|\.\w+$", first))


def _warn_if_cut(line: str, cells: Sequence[str], columns: Collection[int], place: str) -> None:
    """In a typed row that leaves out its last cells, an unquoted comma still fits the header."""
    for cell, following in (cells[at : at + 2] for at in columns if at + 1 < len(cells)):
        if following and not NUMBER.fullmatch(following) and f"{cell}, {following}" in line:
            message = f"{place}: a comma may have cut {quoted(cell)} short."
            warn_sparingly("rows cut at a comma", place, f"{message} If so, put quotes around it.")


def _could_be_rows(lines: Sequence[str], row: Row) -> bool:
    if row.delimiter == "\t":
        return any("\n" in cell and "\t" in cell for cell in row.cells)
    own = (line.replace(", ", "") for line in lines[row.start : row.end])
    return all(line.count(row.delimiter) == len(row.cells) - 1 for line in own)


def _warn(message: str) -> None:
    warnings.warn(message, VargenWarning, stacklevel=3)
