"""Chooses the reader for a source of prompts."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vargen.data.prompts.headers import find_header
from vargen.data.prompts.json_files import is_json, json_records
from vargen.data.prompts.lists import doubt_list
from vargen.data.prompts.markup import mention_markup
from vargen.data.prompts.records import PROMPT_COLUMNS, MissingColumnError, Record, Wanted, matches
from vargen.data.prompts.rows import DELIMITERS, widths_below
from vargen.data.prompts.tables import table_records
from vargen.data.prompts.text import MAX_BYTES, read_text, source_name, tidy_prompt, unfenced
from vargen.utils.errors import VargenError, VargenWarning, few_warnings, quoted, some
from vargen.utils.files import find_files, natural_order, user_path

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


@dataclass(frozen=True)
class Caption:
    """A prompt, with the other cells of its row, as any of them may name an image."""

    prompt: str
    names: Mapping[str, str] = field(default_factory=dict)


def read_prompts(source: str | Path, column: str | None = None) -> list[str]:
    """The prompts of a file, of a folder of text files, or of standard input for `-`, in order.

    COCO's annotations give one prompt an image, by image id: its longest caption.
    """
    return [caption.prompt for caption in read_captions(source, column)]


def read_captions(source: str | Path, column: str | None = None) -> list[Caption]:
    """As `read_prompts`, with whatever says which image each prompt belongs to."""
    wanted = {"prompt": PROMPT_COLUMNS if column is None else (column,)}
    is_folder = str(source) != "-" and user_path(source).is_dir()
    if is_folder and column is not None:
        raise VargenError(f"{source} is a folder, so it has no columns. Omit --column.")
    try:
        with few_warnings():
            found = _folder(user_path(source)) if is_folder else _file(source, wanted, column)
            filled = _filled(r._replace(cells={"": tidy_prompt(r.cells["prompt"])}) for r in found)
    except MissingColumnError as error:
        raise VargenError(
            f"{error} Pick one with --column NAME. A plain list belongs in a .txt file."
        ) from error
    if not filled:
        fix = "Put each in a .txt file there" if is_folder else "Write one prompt a line"
        raise VargenError(f"{source_name(source)} holds no prompts. {fix}.")
    mention_markup((record.cells[""] for record in filled), source_name(source))
    if column is None:
        _mention_instruction(filled, source_name(source))
    return [Caption(record.cells[""], record.names) for record in filled]


def read_columns(path: Path, wanted: Wanted) -> list[dict[str, str]]:
    """Rows of a CSV, TSV or JSON Lines file. `wanted` maps each key to the names it accepts."""
    text = unfenced(read_text(path), path)
    read = json_records if is_json(text, path.suffix.lower()) else table_records
    try:
        with few_warnings():
            return [record.cells for record in _filled(read(text, wanted, path))]
    except MissingColumnError as error:
        raise VargenError(f"{error} Rename the column.") from error


def _mention_instruction(records: list[Record], name: str) -> None:
    """A captioner such as LLaVA saves its instruction as `prompt`, beside each answer."""
    if len({record.cells[""] for record in records}) > 1:
        return
    for other in (key for key in records[0].names if matches([key], PROMPT_COLUMNS)):
        if len({record.names.get(other) for record in records}) > 1:
            message = f"All rows of {name} have the same prompt, {quoted(records[0].cells[''])}."
            fix = f"If that is a captioner's instruction, pass --column {other}."
            warnings.warn(f"{message} {fix}", VargenWarning, stacklevel=3)
            return


def _file(source: str | Path, wanted: Wanted, column: str | None) -> Iterable[Record]:
    name, suffix = source_name(source), Path(source).suffix.lower()
    text = unfenced(read_text(source), name)
    if not text.strip():
        return []
    if is_json(text, suffix):
        return json_records(text, wanted, name)
    lines = text.lstrip("\n ").split("\n")
    if column is not None or suffix in _TABLE_SUFFIXES or _is_table(lines, suffix, wanted):
        return table_records(text, wanted, name)
    doubt_list(lines, suffix, name)
    return (Record("", {"prompt": line}, {}) for line in lines if tidy_prompt(line))


def _is_table(lines: list[str], suffix: str, wanted: Wanted) -> bool:
    """Whether text that could be a plain list is a table, as Excel's "Unicode Text" is."""
    filled = [line.strip() for line in lines[:20] if line.strip()]
    if len(filled) > 1 and all("\t" in line for line in filled):
        return True
    header = find_header(lines, wanted, "\t" if suffix == ".txt" else DELIMITERS)
    if header is None:
        return False
    if len(header.cells) == 1:
        return header.start == 0
    backed = len(header.cells) in widths_below(lines, header)
    return ", " not in lines[header.start] and (backed or header.start == 0)


def _folder(folder: Path) -> Iterator[Record]:
    """One prompt a text file, as DPG-Bench has them and as training sets caption their images."""
    files = sorted(find_files(folder), key=natural_order)
    texts = [path for path in files if path.suffix.lower() == ".txt"]
    if sum(path.stat().st_size for path in texts if path.exists()) > MAX_BYTES:
        raise VargenError(f"{folder} holds more text than the limit of {MAX_BYTES >> 20} MB.")
    lists = [p for p in files if p.suffix.lower() in (*_TABLE_SUFFIXES, ".json", ".jsonl")]
    if lists and not texts:
        raise VargenError(f"{folder} holds no .txt files. Name one file, such as {lists[0]}.")
    long = []
    for path in texts:
        lines = [line.strip() for line in unfenced(read_text(path), path).split("\n")]
        lines = list(filter(None, lines))
        long += [path.name] * (len(lines) > 1)
        key = path.relative_to(folder).with_suffix("").as_posix()
        yield Record(str(path), {"prompt": " ".join(lines)}, {"key": key})
    if long:
        message = f"Each file in {folder} is one prompt, though some have several lines"
        warnings.warn(f"{message}: {some(long)}.", VargenWarning, stacklevel=2)


def _filled(records: Iterable[Record]) -> list[Record]:
    records = list(records)
    if empty := [record.place for record in records if not all(record.cells.values())]:
        more = f", and {len(empty) - 1} more" if len(empty) > 1 else ""
        warnings.warn(f"Skipped a row without text: {empty[0]}{more}.", VargenWarning, 3)
    return [record for record in records if all(record.cells.values())]
