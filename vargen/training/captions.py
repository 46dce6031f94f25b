"""Pairs the pictures of a folder with their captions."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vargen.data.image_files import find_images
from vargen.data.pairing import Images, pair_captions
from vargen.data.prompts import read_file
from vargen.data.records import Caption, MissingColumnError
from vargen.data.text import read_text
from vargen.models.conditioning.words import Group, Terms, Vocabulary, split_words
from vargen.training.corpus import MAX_CAPTION_WORDS
from vargen.training.preview import PREVIEW_FILE
from vargen.training.state import STATE_FILE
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
    paths = [x for x in paths if x.name != PREVIEW_FILE or not x.with_name(STATE_FILE).exists()]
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
    return _with_strangers(terms, captions, path)


def extend_terms(folder: Path, captions: list[str], known: Terms, parent: str) -> Terms:
    """A parent model's terms, then the words that only the folder has."""
    path = folder / TERMS_FILE
    own = read_terms(path) if path.exists() else Terms()
    if own.groups and own.groups != known.groups:
        raise VargenError(
            f"--from keeps the groups of {parent}, and those of {path} differ. Remove them from "
            "that file, or omit --from."
        )
    if not own.groups:  # captions that come with the parent's groups were written for them
        known = _without_other_names(known, set(captions))
    named = Vocabulary("", known).named
    listed = [word for word in own.words if tuple(split_words(word)) not in named]
    ignored = list(dict.fromkeys(known.ignored + own.ignored))
    terms = replace(known, words=known.words + listed, ignored=ignored)
    # A word that the parent has only as a hint, or inside a phrase, is new too.
    written = set() if own.groups else {word for text in captions for word in split_words(text)}
    terms = replace(terms, groups=_without_hints(known, written))
    vocabulary = Vocabulary("", terms)
    unused = {text for caption in set(captions) for text in vocabulary.read(caption).unused}
    parts = sorted(text for text in unused if tuple(text.split()) not in vocabulary.phrases)
    terms = _with_strangers(replace(terms, words=terms.words + parts), captions, path)
    terms = replace(terms, groups=_without_hints(known, set(terms.words[len(known.words) :])))
    if terms.names == known.names:
        return terms
    # A new word may be the subject, and must then be a prompt by itself.
    groups = {name: replace(group, required=False) for name, group in terms.groups.items()}
    return replace(terms, groups=groups)


def _without_other_names(terms: Terms, captions: set[str]) -> Terms:
    """Less the one-word synonyms and hints that the captions use: "dog" is no hot dog."""
    cut = Vocabulary("", terms).cut
    used = {phrase for text in captions for phrase in cut(text) if len(phrase) == 1}
    used -= {tuple(split_words(term)) for term in terms.names}
    groups = _filtered(terms, lambda _, words: tuple(words) not in used)
    if groups == terms.groups:
        return terms
    # A word may now fall to another one, in the singular or the plural.
    return _without_other_names(replace(terms, groups=groups), captions)


def _without_hints(terms: Terms, words: set[str]) -> dict[str, Group]:
    """The groups, less the hints that hold one of these words."""
    return _filtered(terms, lambda kind, held: kind != "hints" or words.isdisjoint(held))


def _filtered(terms: Terms, keeps: Callable[[str, list[str]], bool]) -> dict[str, Group]:
    """The groups, with the synonyms and hints that `keeps` accepts by their kind and words."""

    def kept(kind: str, texts: list[str]) -> list[str]:
        return [text for text in texts if keeps(kind, split_words(text))]

    groups = {}
    for name, group in terms.groups.items():
        entries = {
            term: {kind: kept(kind, texts) for kind, texts in names.items()}
            for term, names in group.terms.items()
        }
        groups[name] = replace(group, terms=entries)
    return groups


def _with_strangers(terms: Terms, captions: list[str], path: Path) -> Terms:
    room = MAX_TERMS - len(terms.names)
    if room < 0:
        raise VargenError(f"{path} makes more than {MAX_TERMS} terms, the limit. Remove some.")
    vocabulary = Vocabulary("", terms)
    counts = Counter(word for text in captions for word in vocabulary.read(text).strangers)
    return replace(terms, words=terms.words + sorted(word for word, _ in counts.most_common(room)))


def known_captions(captions: list[str], terms: Terms) -> list[str]:
    """The different captions that can be prompts. Warns of words that training will not see."""
    vocabulary = Vocabulary("", terms)
    readings = {text: vocabulary.read(text) for text in sorted(set(captions))}
    counts = Counter(word for text in captions for word in readings[text].strangers)
    if counts:
        words = some([word for word, _ in counts.most_common()])
        blank = sum(not readings[text].terms for text in captions)
        loss = f"; {blank:,} of {len(captions):,} captions have no other word" if blank else ""
        message = (
            f"The model's terms leave out {words}, which are ignored{loss}. A model has at most "
            f"{MAX_TERMS:,} terms, and a resumed run keeps its own."
        )
        warnings.warn(message, VargenWarning, stacklevel=2)
    free = set(terms.words)
    long = (text for text, one in readings.items() if len(free & {*one.terms}) > MAX_CAPTION_WORDS)
    if example := next(long, None):
        message = f"Training sees only the first {MAX_CAPTION_WORDS} different words of a caption."
        warnings.warn(f"{message} Shorten those like {quoted(example)}.", VargenWarning, 2)
    required = [set(group.terms) for group in terms.groups.values() if group.required]
    return [
        text
        for text, reading in readings.items()
        if reading.terms and all(group.intersection(reading.terms) for group in required)
    ]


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
