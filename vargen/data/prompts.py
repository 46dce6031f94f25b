"""Reads prompts from text, CSV, TSV, JSON, JSON Lines or a folder. The suffix gives the format."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vargen.data.json_files import json_captions
from vargen.data.records import PROMPT_COLUMNS, Caption, MissingColumnError, matches
from vargen.data.tables import DELIMITERS, table_captions
from vargen.data.text import MAX_BYTES, read_text, source_name, tidy_prompt
from vargen.utils.errors import VargenError, few_warnings, warn
from vargen.utils.files import find_files, natural_order, user_path

_FORMATS = dict.fromkeys((".csv", ".tsv", ".tab"), "a table")
_FORMATS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON")
_MARKUP = (".yaml", ".yml", ".toml", ".py", ".xml", ".html", ".htm", ".rtf", ".md")
_FENCED = re.compile(r"\s*```\w* *(\n.*\n)```\s*", re.DOTALL)  # as copied from a README


def read_prompts(source: str | Path, column: str | None = None) -> list[str]:
    """The prompts of a file, of a folder of text files, or of standard input for `-`, in order.

    COCO's annotations give one prompt an image, by image id: its longest caption.
    """
    return [caption.prompt for caption in read_captions(source, column)]


def read_captions(source: str | Path, column: str | None = None) -> list[Caption]:
    """As `read_prompts`, with whatever says which image each prompt belongs to."""
    is_folder = str(source) != "-" and user_path(source).is_dir()
    if is_folder and column is not None:
        raise VargenError(f"{source} is a folder, so it has no columns. Omit --column.")
    wanted = PROMPT_COLUMNS if column is None else (column,)
    try:
        with few_warnings():
            found = _filled(_folder(user_path(source))) if is_folder else read_file(source, wanted)
    except MissingColumnError as error:
        raise VargenError(
            f"{error} Pick one with --column NAME. A plain list belongs in a .txt file."
        ) from error
    if not found:
        fix = "Put each in a .txt file there" if is_folder else "Write one prompt a line"
        raise VargenError(f"{source_name(source)} holds no prompts. {fix}.")
    return [replace(caption, prompt=tidy_prompt(caption.prompt)) for caption in found]


def read_file(source: str | Path, wanted: Sequence[str]) -> list[Caption]:
    """A file's rows. `wanted` has the names of the column of prompts, best first, or one choice."""
    name, suffix = source_name(source), Path(source).suffix.lower()
    if suffix in _MARKUP:
        raise VargenError(f"Cannot read prompts from {name}. Save them as .txt, .csv or .json.")
    text = read_text(source)
    text = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    if not text.strip():
        return []
    kind = _FORMATS.get(suffix) or _declared_format(text, wanted)
    # Excel saves its tables with tabs as .txt.
    from_excel = kind == "a table" and matches(text.lstrip().partition("\n")[0].split("\t"), wanted)
    if kind and suffix and suffix not in _FORMATS and len(wanted) > 1 and not from_excel:
        fix = "end its name in .json" if kind == "JSON" else "pass --column NAME"
        raise VargenError(
            f"{name} is named as a list of one prompt a line, but starts as {kind} does. If it is "
            f"{kind}, {fix}. If it is a list, save it as .csv, under a header named prompt."
        )
    if kind == "JSON":
        return _filled(json_captions(text, wanted, name))
    if kind or len(wanted) == 1:
        return _filled(table_captions(text, wanted, name))
    return [Caption(line) for line in text.split("\n") if tidy_prompt(line)]


def _declared_format(text: str, wanted: Sequence[str]) -> str | None:
    """What the start of a text says, for a pipe has no suffix. "[cat|dog]" is a prompt."""
    if "".join(text[:400].split()).startswith(('{"', '[{"', '["')):
        return "JSON"
    first, second, *_ = [*text.lstrip("\n ").split("\n", 2), ""]
    splits = ([cell.strip('"') for cell in first.split(one)] for one in DELIMITERS)
    header = ", " not in first and any(matches(cells, wanted) for cells in splits)
    return "a table" if header or ("\t" in first.strip() and "\t" in second.strip()) else None


def _folder(folder: Path) -> Iterator[Caption]:
    """One prompt a text file, as DPG-Bench has them and as training sets caption their images."""
    files = sorted(find_files(folder), key=natural_order)
    texts = [path for path in files if path.suffix.lower() == ".txt"]
    if sum(path.stat().st_size for path in texts if path.exists()) > MAX_BYTES:
        raise VargenError(f"{folder} holds more text than the limit of {MAX_BYTES >> 20} MB.")
    lists = [path for path in files if path.suffix.lower() in _FORMATS]
    if lists and not texts:
        raise VargenError(f"{folder} holds no .txt files. Name one file, such as {lists[0]}.")
    for path in texts:
        lines = filter(None, map(str.strip, read_text(path).split("\n")))
        key = path.relative_to(folder).with_suffix("").as_posix()
        yield Caption(" ".join(lines), {"key": key}, str(path))


def _filled(captions: Iterable[Caption]) -> list[Caption]:
    filled, empty = list[Caption](), list[Caption]()
    for caption in captions:
        (filled if tidy_prompt(caption.prompt) else empty).append(caption)
    if empty:
        more = f", and {len(empty) - 1} more" if len(empty) > 1 else ""
        warn(f"Skipped a row without text: {empty[0].place}{more}.")
    return filled
