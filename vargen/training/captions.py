"""Pairs the pictures of a folder with their captions."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

from vargen.data.image_files import find_images
from vargen.data.pairing import Images, pair_captions
from vargen.data.prompts import read_file
from vargen.data.records import Caption, MissingColumnError
from vargen.data.text import read_text
from vargen.models.conditioning.words import Terms, Vocabulary, split_words
from vargen.training.corpus import MAX_CAPTION_WORDS
from vargen.training.terms_file import TERMS_FILE, read_terms
from vargen.utils.errors import VargenError, VargenWarning, quoted, some
from vargen.utils.files import find_files

MAX_TERMS = 4096
TABLES = {
    f"{stem}{suffix}" for stem in ("metadata", "captions") for suffix in (".jsonl", ".csv", ".tsv")
}
COLUMNS = ("text", "caption", "prompt")
_SHEETS = (".xlsx", ".xls", ".ods")
CAPTION_SUFFIXES = {".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".caption", *_SHEETS}
_NO_CAPTIONS = re.compile("terms|config|readme|licen[cs]e|notice", re.IGNORECASE)


def captioned_images(folder: Path) -> list[tuple[Path, str]]:
    """Every picture below `folder` with its caption.

    A caption comes from a `metadata` or `captions` table, else from a `.txt` file of the same name.
    If no picture has either, it is the file's name without a trailing number, or else its folder's.
    """
    paths = find_images(folder) if folder.is_dir() else []
    if not paths:
        raise VargenError(f"Found no pictures in {folder}. Name a folder of PNG or JPEG files.")
    files = find_files(folder)
    written = _tabled_captions(paths, [path for path in files if path.name.lower() in TABLES])
    written |= _noted_captions(folder, [path for path in paths if path not in written], files)
    if written and (bare := [path.relative_to(folder) for path in paths if path not in written]):
        raise VargenError(
            f"{len(written):,} pictures in {folder} have a caption, but not {some(bare)}. Give "
            "each a row or a .txt file of its name, or move those away."
        )
    texts = [path for path in files if path.suffix.lower() in CAPTION_SUFFIXES and not written]
    if unread := [path.name for path in texts if not _NO_CAPTIONS.fullmatch(path.stem)]:
        raise VargenError(
            f"{folder} holds {some(unread)}, which is not read as captions. Give a metadata.csv or "
            "metadata.jsonl, or a .txt file beside each image. To use the images' names as their "
            "captions, move it away."
        )
    pairs = [(path, written.get(path, _name_caption(path))) for path in paths]
    for path, caption in pairs:
        if not split_words(caption):
            raise VargenError(
                f"The caption of {path} has no word. Write one, or remove the picture."
            )
    return [(path, " ".join(caption.split())) for path, caption in pairs]


def list_terms(folder: Path, captions: list[str], whole_words: bool = True) -> Terms:
    """The groups in the folder's `terms.json`, if it has one, and the commonest other words."""
    path = folder / TERMS_FILE
    terms = replace(read_terms(path) if path.exists() else Terms(), whole_words=whole_words)
    room = MAX_TERMS - len(terms.names)
    if room < 0:
        raise VargenError(f"{path} has more than {MAX_TERMS} terms, the limit. Remove some.")
    vocabulary = Vocabulary("", terms)
    counts = Counter(word for text in captions for word in vocabulary.read(text).strangers)
    return replace(terms, words=terms.words + sorted(word for word, _ in counts.most_common(room)))


def refuse_other_terms(folder: Path, kept: Terms, parent: str) -> None:
    """Refuse a `terms.json` that says what the terms of a parent model do not."""
    if (path := folder / TERMS_FILE).exists():
        own = read_terms(path)
        same = (own.groups, {*own.ignored}) == (kept.groups, {*kept.ignored})
        if not (same and {*own.words} <= {*kept.words}):
            raise VargenError(
                f"--from keeps the terms of {parent}, and those of {path} differ. Move that file "
                "away, or omit --from."
            )


def known_captions(captions: list[str], terms: Terms, parent: str | None) -> list[str]:
    """The different captions that have a term. Warns of the words that training will not see."""
    vocabulary = Vocabulary("", terms)
    readings = {text: vocabulary.read(text) for text in sorted(set(captions))}
    counts = Counter(word for text in captions for word in readings[text].strangers)
    if counts:
        words = some([word for word, _ in counts.most_common()])
        cause = (
            f"--from keeps the words of {parent}, which does not know {words}. Omit --from to learn"
            if parent
            else f"A model has at most {MAX_TERMS:,} terms, which leaves out {words}. Remove "
            "other words from the captions to learn"
        )
        blank = sum(not readings[text].terms for text in captions)
        loss = f"; {blank:,} of {len(captions):,} captions have no other word" if blank else ""
        message = f"{cause} them. They are ignored{loss}."
        warnings.warn(message, VargenWarning, stacklevel=2)
    free = set(terms.words)
    long = (text for text, one in readings.items() if len(free & {*one.terms}) > MAX_CAPTION_WORDS)
    if example := next(long, None):
        message = f"Training sees only the first {MAX_CAPTION_WORDS} different words of a caption."
        warnings.warn(f"{message} Shorten those like {quoted(example)}.", VargenWarning, 2)
    return [text for text, reading in readings.items() if reading.terms]


def _tabled_captions(pictures: list[Path], tables: list[Path]) -> dict[Path, str]:
    captions: dict[Path, str] = {}
    sources: dict[Path, Path] = {}
    for table in tables:
        try:
            rows = read_file(table, COLUMNS)
        except MissingColumnError as error:
            raise VargenError(f"{error} Rename the column.") from error
        below = [path for path in pictures if path.is_relative_to(table.parent)]
        names = [path.relative_to(table.parent).as_posix() for path in below]
        images = Images(str(table.parent), len(below), names, str(table.parent.absolute()))
        paired = pair_captions(images, rows).rows if rows else {}
        if idle := set(range(len(rows))).difference(*paired.values()):
            row = rows[min(idle)]
            raise VargenError(
                f"{row.place} names no picture there: {some(list(row.names.values()))}. "
                "Correct the row or remove it."
            )
        for index, ats in paired.items():
            if (other := sources.setdefault(below[index], table)) != table:
                raise VargenError(f"{other} and {table} both list {below[index]}. Keep one table.")
            captions[below[index]] = " ".join(rows[at].prompt for at in ats)
    return captions


def _noted_captions(folder: Path, pictures: list[Path], files: list[Path]) -> dict[Path, str]:
    notes = [path for path in files if path.suffix.lower() == ".txt"]
    # Whole paths, so that a note fits only a picture beside it.
    images = Images(str(folder), len(pictures), [str(path.absolute()) for path in pictures])
    named = [Caption("", {"file_name": str(note.absolute().with_suffix(""))}) for note in notes]
    paired = pair_captions(images, named, required=False).rows
    return {pictures[index]: read_text(notes[ats[0]]) for index, ats in paired.items()}


def _name_caption(path: Path) -> str:
    name = re.sub(r"[\s_-]*\(?\d+\)?$", "", path.stem)
    if name.lower() in ("", "img", "image", "dsc"):
        name = Path(os.path.abspath(path)).parent.name  # noqa: PTH100 (resolve follows links)
    return re.sub(r"[_-]", " ", name)
