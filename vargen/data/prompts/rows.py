"""Splits the lines of a delimited table into cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

DELIMITERS = "\t,;|"
NUMBER = re.compile(r"\s*-?[\d.,]+\s*")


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
