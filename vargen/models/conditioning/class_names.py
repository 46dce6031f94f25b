"""The names that a user gives to a fine-tune's classes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path, PurePath

from vargen.data.image_files import IMAGE_SUFFIXES
from vargen.data.text import decode_text
from vargen.utils.errors import VargenError, quoted, some
from vargen.utils.files import is_hidden, user_path

MAX_BYTES = 16_000_000


class Lines(list[str]):
    """Names from a text file. Only their number tells whether a heading is among them."""


def read_class_names(source: str | Path | Sequence[str]) -> list[str]:
    """The name of each class, from class 0.

    Args:
        source: A list; a text file with a name on each line; a JSON file with a list, names by id
            or ids by name; or the training folder, whose subfolders torchvision numbers by name.
    """
    label = str(source) if isinstance(source, str | Path) else "classes"
    names = _read(user_path(source)) if isinstance(source, str | Path) else source
    if isinstance(names, dict):
        names = _by_id(names.get("id2label", names.get("class_to_idx", names)), label)
    if not (isinstance(names, Sequence) and names) or isinstance(names, str):
        raise VargenError(f"{label} lists no classes. Give the name of each, in order of id.")
    for index, name in enumerate(names):
        if not (isinstance(name, str) and name.strip()):
            raise VargenError(f"Class {index} in {label} is {quoted(name)}. Give it a name.")
    return (Lines if isinstance(names, Lines) else list)(name.strip() for name in names)


def _read(path: Path) -> object:
    try:
        if path.is_dir():
            return _subfolders(path)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise VargenError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES or path.suffix.lower() in (".csv", ".tsv", ".yaml", ".yml"):
        raise VargenError(f"{path} is no list of classes. Give text with one name on each line.")
    text = decode_text(data, str(path)).rstrip()
    if path.suffix.lower() != ".json" and not text.lstrip().startswith(("{", '["', "[\n")):
        return Lines(text.split("\n"))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise VargenError(f"{path} is not valid JSON ({error}). Mend it there.") from error


def _subfolders(path: Path) -> list[str]:
    """The classes of torchvision's `ImageFolder`, which counts hidden folders too.

    It refuses a folder that holds no picture, so a hidden one of those was not there in training.
    """
    filled = {
        folder.name: any(file.suffix.lower() in IMAGE_SUFFIXES for file in folder.rglob("*"))
        for folder in sorted(path.iterdir(), key=lambda entry: entry.name)
        if folder.is_dir()
    }
    hidden = {name for name in filled if is_hidden(PurePath(name))}
    names = [name for name in filled if filled[name] or name not in hidden]
    if any(filled.values()) and (empty := [name for name in names if not filled[name]]):
        raise VargenError(
            f"Some folders in {path} hold no picture: {some(empty)}. If they were no classes in "
            "training, move them out. If they were, list all the classes in a file, and name that."
        )
    return names


def _by_id(mapping: object, label: str) -> list[object]:
    pairs = list(mapping.items()) if isinstance(mapping, dict) else []
    ids = [str(index) for index in range(len(pairs))]
    by_value, by_key = {str(b): a for a, b in pairs}, dict(pairs)
    # Where both sides are numbers, the side that is text holds the names.
    for names in (
        (by_value, by_key) if any(type(b) is int for _, b in pairs) else (by_key, by_value)
    ):
        if names.keys() == set(ids):
            return [names[index] for index in ids]
    raise VargenError(f"The ids in {label} do not run from 0 without a gap. List each once.")
