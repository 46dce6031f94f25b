"""Pairs the pictures of a folder with their captions."""

from __future__ import annotations

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vargen.data.image_files import find_images
from vargen.data.prompts import decode_text, read_columns
from vargen.data.prompts.markup import mention_markup
from vargen.models.conditioning.words import Terms, Vocabulary, split_words
from vargen.training.corpus import MAX_CAPTION_WORDS
from vargen.training.terms_file import TERMS_FILE, read_terms
from vargen.utils.errors import VargenError, VargenWarning, quoted, some
from vargen.utils.files import find_files

MAX_TERMS = 4096
TABLES = {
    f"{stem}{suffix}" for stem in ("metadata", "captions") for suffix in (".jsonl", ".csv", ".tsv")
}
_SHEETS = (".xlsx", ".xls", ".ods")
CAPTION_SUFFIXES = {".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".caption", *_SHEETS}
_NO_CAPTIONS = re.compile("terms|config|readme|licen[cs]e|notice", re.IGNORECASE)
_ID = re.compile(r"\d{5}|[^\W\d]\d{3}|\d[a-f]+\d")  # but not a year, nor "3d"
_COUNT = re.compile(r"[a-zA-Z]?[\d ]+")
_DEFAULT = re.compile(r"download|images|photo|picture|unnamed|untitled|screenshot", re.IGNORECASE)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
COLUMNS = {
    "file": ("file_name", "filename", "file", "image", "path"),
    "text": ("text", "caption", "prompt"),
}


def captioned_images(folder: Path) -> list[tuple[Path, str]]:
    """Every picture below `folder` with its caption.

    A caption comes from a `metadata` or `captions` table, else from a `.txt` file of the same
    name, else from the file's name without a trailing number, else from its folder's name.
    """
    paths = find_images(folder) if folder.is_dir() else []
    if not paths:
        raise VargenError(f"Found no pictures in {folder}. Name a folder of PNG or JPEG files.")
    files, named = find_files(folder), _finder(paths)
    written = _tabled_captions([path for path in files if path.name.lower() in TABLES], named)
    notes = (path for path in files if path.suffix.lower() == ".txt")
    for note in sorted(notes, key=lambda path: -len(path.name)):  # a.png.txt before a.txt
        for path in named(note.with_suffix("")):
            if path not in written:
                written[path] = decode_text(note.read_bytes(), note)
    mention_markup(map(str.strip, written.values()), folder)
    if not written:
        texts = (path for path in files if path.suffix.lower() in CAPTION_SUFFIXES)
        if unread := [path.name for path in texts if not _NO_CAPTIONS.fullmatch(path.stem)]:
            message = (
                f"The images' names serve as captions, as {some(unread)} is not read. Instead "
                "give a metadata.csv or metadata.jsonl, or a .txt file beside each image."
            )
            warnings.warn(message, VargenWarning, stacklevel=2)
    if written and (bare := [path for path in paths if path not in written]):
        message = f"{len(bare)} pictures, such as {bare[0]}, have no caption: their names serve."
        warnings.warn(message, VargenWarning, stacklevel=2)
    pairs = [(path, written.get(path, _name_caption(path))) for path in paths]
    folders = {path.parent for path in paths}
    ids = [] if written else [text for path, text in pairs if _is_id(text, path, len(folders) > 1)]
    if not written and len(folders) > 1 and len({caption for _, caption in pairs}) == 1:
        message = (
            f"The names give all images the same caption, {quoted(pairs[0][1])}, though they lie "
            f"in {len(folders):,} folders. If those are classes, give a metadata.csv."
        )
        warnings.warn(message, VargenWarning, stacklevel=2)
    elif 2 * len(ids) >= len(pairs):
        message = (
            f"The images' names serve as captions, and {len(ids):,} of {len(pairs):,} look like "
            f"ids or defaults, such as {quoted(ids[0])}. Give a metadata.csv, or name them by a "
            "number alone to have their folders' names serve."
        )
        warnings.warn(message, VargenWarning, stacklevel=2)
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


def mention_unused_terms(folder: Path, kept: Terms, parent: str) -> None:
    """Warn of a `terms.json` that says what the terms of a parent model do not."""
    if (path := folder / TERMS_FILE).exists():
        own = read_terms(path)
        same = (own.groups, {*own.ignored}) == (kept.groups, {*kept.ignored})
        if not (same and {*own.words} <= {*kept.words}):
            message = f"{path} is not used, as --from keeps the terms of {parent}, which differ."
            warnings.warn(f"{message} Omit --from to learn these.", VargenWarning, stacklevel=2)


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


def _key(path: Path) -> str:
    """macOS and Windows spell one file's name in more than one way."""
    return unicodedata.normalize("NFC", path.absolute().as_posix()).casefold()


def _finder(pictures: list[Path]) -> Callable[[Path], list[Path]]:
    """Finds the pictures of a name, with or without their suffix. The exact spelling wins."""
    index: dict[Path | str, list[Path]] = {}
    for path in pictures:
        for name in (path, path.with_suffix("")):
            for key in (name.absolute(), _key(name)):
                index.setdefault(key, []).append(path)
    return lambda name: index.get(name.absolute()) or index.get(_key(name), [])


def _tabled_captions(tables: list[Path], named: Callable[[Path], list[Path]]) -> dict[Path, str]:
    captions: dict[Path, str] = {}
    sources: dict[Path, Path] = {}
    overlaps: set[str] = set()
    for table in tables:
        for row in read_columns(table, COLUMNS):
            name = table.parent / row["file"].replace("\\", "/")
            found = [path for path in named(name) if _key(path) == _key(name)]
            if len(found) != 1:
                raise VargenError(
                    f"{table} lists {quoted(row['file'])}, which is not a picture there. "
                    "Correct the row or remove it."
                )
            [path] = found
            if sources.setdefault(path, table) != table:
                overlaps.add(f"{sources[path]} and {table}")
            captions[path] = f"{captions.get(path, '')} {row['text']}"
    for pair in sorted(overlaps):
        message = f"{pair} list the same images, so their captions are joined. Keep one table."
        warnings.warn(message, VargenWarning, stacklevel=3)
    return captions


def _is_id(caption: str, path: Path, sorted_into_folders: bool) -> bool:
    """In folders of classes, `apple/r_12_100.jpg` counts a frame, and `3/3_001.png` shows a 3."""
    counted = sorted_into_folders and caption != path.parent.name and _COUNT.fullmatch(caption)
    default = caption != path.parent.name and _DEFAULT.fullmatch(caption)
    split = sorted_into_folders and caption.lower() in _SPLITS
    return bool(counted or default or split or _ID.search(caption))


def _name_caption(path: Path) -> str:
    name = re.sub(r"[\s_-]*\(?\d+\)?$", "", path.stem)
    if name.lower() in ("", "img", "image", "dsc"):
        name = Path(os.path.abspath(path)).parent.name  # noqa: PTH100 (resolve follows links)
    return re.sub(r"[_-]", " ", name)
