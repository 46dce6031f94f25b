"""Warnings for a text file whose lines may be more than one prompt each."""

from __future__ import annotations

import re
import warnings
from itertools import islice

from vargen.data.prompts.headers import NAMING_COLUMN
from vargen.data.prompts.markup import MARKUP
from vargen.data.prompts.records import PROMPT_COLUMNS, matches
from vargen.data.prompts.rows import DELIMITERS, rows
from vargen.utils.errors import VargenWarning, quoted

_FILE = re.compile(r"\S+\.(?:png|jpe?g|webp)\b", re.IGNORECASE)
_LEADING_FILE = re.compile(rf"\s*(?:{_FILE.pattern}|\d+[,|;]\D)", re.IGNORECASE)
_TRAILING_FILE = re.compile(r"[,|;]\s*[^\s,|;]+\.(?:png|jpe?g|webp)$", re.IGNORECASE)
_COUNTER = re.compile(r"(?:[A-Za-z]+[ _]#?)?([0-9]{1,18})([:.)] |:(?!\d)|[,|;](?!000\b)| - | )")
_MARKUP_SUFFIXES = (".yaml", ".yml", ".toml", ".py", ".xml", ".html", ".rtf")
# A cell in CSV's or JSON's quotes, or the first line of one.
_QUOTED = re.compile(r'"(?:[^"\\]|""|\\.)*+(?:",?)?')


def doubt_list(lines: list[str], suffix: str, name: object) -> None:
    """Mention the likeliest reason why these lines are no plain list."""
    filled = [line.strip() for line in lines if line.strip()]
    if _resembles_table(lines):
        message = f"Read each line of {name} as a prompt, though {quoted(lines[0])} looks like"
        warnings.warn(f"{message} a table's header. If so, pass --column NAME.", VargenWarning, 2)
    elif suffix in _MARKUP_SUFFIXES:
        message = f"Read each line of {name} as a prompt, markup included."
        warnings.warn(f"{message} Save it as plain text, CSV or JSON.", VargenWarning, 2)
    elif _are_named(filled):
        message = f"Read each line of {name} as a prompt, though they hold a file or id."
        warnings.warn(f"{message} To pair by it, add a header: file,caption.", VargenWarning, 2)
    elif odd := _left_by_a_table(lines):
        message = f"Took {quoted(odd)} in {name} for a prompt, though it is written as a table's"
        fix = "If the file is a column, save it as .csv under the header prompt."
        warnings.warn(f"{message} cell or header. {fix}", VargenWarning, 2)
    elif _is_introduced(filled):
        message = f"Took {quoted(lines[0])} in {name} for a prompt."
        warnings.warn(f"{message} If it is a heading, remove it.", VargenWarning, 2)


def _are_named(lines: list[str]) -> bool:
    """Whether each line holds a file or id, or starts with a count such as "Prompt 1:"."""
    if all(map(_LEADING_FILE.match, lines[:20])) or all(map(_TRAILING_FILE.search, lines[:20])):
        return True
    if len(lines) > 2 and all(map(_FILE.match, lines[1:20])):  # under a header set by spaces
        return True
    first_word, *others = lines[0].split()
    if NAMING_COLUMN.fullmatch(first_word) and matches(others, ("prompt", "caption")):
        return True
    found = list(filter(None, map(_COUNTER.match, lines)))
    if not len(found) == len(lines) > 2 or any(map(MARKUP.match, lines)):  # that has its warning
        return False
    if len({len(one[1]) for one in found}) == 1 and min(one[1] for one in found).startswith("00"):
        return True  # ids, padded with zeros
    counts = sorted(int(one[1]) for one in found)
    bare = any(one.groups() == ("1", " ") for one in found)
    first = 0 if bare else min(counts[0], 1)  # "1 apple" and "2 apples" are prompts
    return counts == list(range(first, first + len(lines)))


def _is_introduced(lines: list[str]) -> bool:
    """Whether a line such as "Here are ten prompts:" leads the list."""
    return [line.endswith(":") for line in lines[:2]] == [True, False]


def _left_by_a_table(lines: list[str]) -> str | None:
    """Excel and pandas quote a cell that holds a comma, and pandas calls a nameless column 0."""
    if lines[0] in ("0", ",0") and not all(line.isdigit() for line in lines[1:20] if line):
        return lines[0]
    return next(filter(_QUOTED.fullmatch, map(str.strip, lines)), None)


def _resembles_table(lines: list[str]) -> bool:
    padded = re.split(" {2,}", lines[0].strip())  # as pandas prints a table
    if len(padded) > 1 and matches(padded, ("prompt", "caption")):
        return True
    for delimiter in DELIMITERS:
        typed = [cell.strip(' "') for cell in lines[0].split(delimiter)]
        # "a sign, text, neon" is a prompt.
        names = PROMPT_COLUMNS if all(map(str.isidentifier, typed)) else ("prompt", "caption")
        if len(typed) > 1 and matches(typed, names):
            return True
        top = [row.cells for row in islice(rows(lines, 0, delimiter), 6)]
        even = len(top) > 1 and len({len(cells) for cells in top}) == 1 and len(top[0]) > 1
        if even and all(not cell or cell.isidentifier() for cell in lines[0].split(delimiter)):
            return True
    return False
