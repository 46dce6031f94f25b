"""Named columns from delimited tables."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from vargen.data.prompts.doubts import doubt_header, doubt_rows
from vargen.data.prompts.headers import is_heading, is_plain, is_sequel, require_header
from vargen.data.prompts.records import Record, Wanted, has_all, locate, locate_names, with_file
from vargen.data.prompts.rows import Row, rows
from vargen.utils.errors import VargenError, quoted

_MARKDOWN_RULE = re.compile(r"[\s|:]*-[\s|:-]*")


def table_records(text: str, wanted: Wanted, name: object) -> Iterator[Record]:
    """The rows under the header of a table, whatever its delimiter."""
    lines = text.split("\n")
    top = require_header(lines, wanted, name)
    columns = locate(top.cells, wanted, name)
    doubt_header(lines, top, wanted, min(columns.values()), name)
    for header, body in _joined_tables(lines, top, wanted, name):
        if header is not top:
            columns = locate(header.cells, wanted, f"{name}, line {header.start + 1}")
        naming = locate_names(tuple(header.cells), tuple(columns.values()))
        doubt_rows(lines, header, body, columns.values(), name)
        for row in body:
            cells = row.cells + [""] * (len(header.cells) - len(row.cells))
            yield Record(
                f"{name}, line {row.start + 1}",
                {key: cells[column].strip() for key, column in columns.items()},
                with_file(
                    {key: cells[column].strip() for key, column in naming.items()},
                    (cell for at, cell in enumerate(cells) if at not in columns.values()),
                ),
            )


def _joined_tables(
    lines: Sequence[str], top: Row, wanted: Wanted, name: object
) -> Iterator[tuple[Row, list[Row]]]:
    """Each header with its rows. Files that were joined end to end have several."""
    delimiter = top.delimiter if len(top.cells) > 1 else "\0"  # typed lists leave commas unquoted
    header, above, body = top, top.cells, list[Row]()
    for row in rows(lines, top.end, delimiter):
        cells, width = row.cells, len(header.cells)
        heads, above = is_sequel(header.cells, cells) or is_heading(above, cells, wanted), cells
        if heads and has_all(cells, wanted):
            yield header, body
            header, body = row, []
            continue
        if cells == header.cells and (width > 1 or is_plain(top, wanted)):
            continue
        if width > 1 and len(cells) == 1 and cells[0][0] == "#":  # a comment
            continue
        if delimiter == "|" and _MARKDOWN_RULE.fullmatch(lines[row.start]):
            continue
        if any(map(str.strip, cells[width:])) or not (row.valid or delimiter in "\t\0"):
            raise VargenError(
                f"{name}, line {row.start + 1} does not fit the header's {width} columns: "
                f"{quoted(lines[row.start])}. Put quotes around a cell that holds {delimiter!r}, "
                "and double the quotes in it."
            )
        body.append(row)
    yield header, body
