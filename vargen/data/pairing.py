"""Pairs captions with images: by recorded prompt, by file name, by id, or else in order."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from vargen.data.image_files import is_image_name
from vargen.data.records import FILE_COLUMNS, ID_COLUMNS, Caption
from vargen.data.text import tidy_prompt
from vargen.utils.errors import VargenError, quoted, some

Parts = tuple[str, ...]  # a path, or an id
Rows = dict[int, list[int]]  # an image -> its captions, both by index
RECORDED = "recorded prompt"
_NUMBER = re.compile(r"[0-9]+(?:\.0)?")  # pandas makes floats of a column with a gap
_ID = re.compile("id$|image")
_ADDRESS = re.compile(r"\w+://[^?#]*")


class Pairing(NamedTuple):
    """The captions of each image that has any, and what they were paired `by`, for messages."""

    rows: Rows
    by: str


class Images(NamedTuple):
    """What pairing needs to know of a set of images.

    Attributes:
        files: Each image's path below `root`, if they have names.
        recorded: Each image's own prompt, if all record one.
    """

    name: str
    total: int
    files: Sequence[str] = ()
    root: str = ""
    recorded: Sequence[str] | None = None


def pair_captions(images: Images, captions: Sequence[Caption], *, required: bool = True) -> Pairing:
    """Follow what images and captions say of each other, and refuse where that has two readings.

    Args:
        required: If false, captions whose names fit no image are left unpaired.
    """
    keys = dict.fromkeys(key for one in captions for key, cell in one.names.items() if cell)
    known = [key for key in (*FILE_COLUMNS, *ID_COLUMNS) if key in keys]
    columns = {key: [_local(one.names.get(key, "")) for one in captions] for key in (*known, *keys)}
    files = {key: cells for key, cells in columns.items() if _holds_files(key, cells)}
    by_file = _by_file(images, files)
    if images.recorded is not None and (own := _by_record(images, captions, by_file)):
        return own
    if found := by_file or _by_id(images, {k: x for k, x in columns.items() if k not in files}):
        return found
    if not required:
        return Pairing({}, "")
    if naming := [*files, *(known if images.files else ())]:
        example = quoted(next(filter(None, columns[naming[0]])))
        own_name = f", such as {quoted(images.files[0])}" if images.files else ", which have none"
        raise VargenError(
            f"The captions' {naming[0]}, such as {example}, does not fit the names of the images "
            f"in {images.name}{own_name}. Give each image's name in a column file_name. To pair "
            "them in order, give a plain list of prompts."
        )
    if len(captions) != images.total:
        raise VargenError(
            f"{images.name} holds {images.total} images, but there are {len(captions)} prompts. "
            "Give one prompt an image, in the order of the file names, or add a file_name column."
        )
    return Pairing({at: [at] for at in range(images.total)}, "order")


def _by_record(
    images: Images, captions: Sequence[Caption], by_file: Pairing | None
) -> Pairing | None:
    """None if the captions hold none of the images' own prompts, and so caption them anew."""
    own = list(map(tidy_prompt, images.recorded or ()))
    listed = [tidy_prompt(one.prompt) for one in captions]
    place = {prompt: at for at, prompt in enumerate(listed)}
    if place.keys().isdisjoint(own):
        return None
    fix = "To use the images' own prompts, pass --clip or --hps without --prompts."
    if by_file:
        rows = {i: [at for at in ats if listed[at] == own[i]] for i, ats in by_file.rows.items()}
        if unlike := [images.files[index] for index, ats in rows.items() if not ats]:
            raise VargenError(
                f"The captions' {by_file.by} gives other prompts to {some(unlike)} than those "
                f"images record. {fix} To use the captions, copy the images without their metadata."
            )
        return Pairing(rows, by_file.by)
    if absent := [prompt for prompt in dict.fromkeys(own) if prompt not in place]:
        raise VargenError(
            f"The captions hold some prompts that the images in {images.name} record, but not "
            f"{some(absent)}. Add those, or move their images away. {fix}"
        )
    return Pairing({index: [place[prompt]] for index, prompt in enumerate(own)}, RECORDED)


def _by_file(images: Images, columns: Mapping[str, Sequence[str]]) -> Pairing | None:
    """Images that were converted, or drawn after real ones, have another suffix than the name."""
    fits = {key: _match(images, cells, _SPELLINGS) for key, cells in columns.items()}
    fitting = [key for key in fits if fits[key]]
    if len(fitting) > 1 and "file_name" not in fitting:
        fitting = [key for key in fitting if _match(images, columns[key], [_folded])] or fitting
        if any(fits[key] != fits[fitting[0]] for key in fitting):
            raise VargenError(
                f"The captions' columns {some(fitting)} pair them with {images.name} in different "
                "ways. Name the right one file_name."
            )
    return Pairing(fits[fitting[0]], fitting[0]) if fitting else None


def _by_id(images: Images, columns: Mapping[str, Sequence[str]]) -> Pairing | None:
    for key, cells in columns.items() if images.files else ():
        known, numbers = key in (*FILE_COLUMNS, *ID_COLUMNS), _are_numbers(cells)
        if not known and (len(set(cells)) < len(cells) or (numbers and not _ID.search(key))):
            continue  # labels, sizes or seeds
        fits = []
        for files in [images.files, *(_numbers(images.files) if numbers else ())]:
            rows = _match(images._replace(files=files), cells, [_id])
            whole = len(rows) == images.total or sum(map(len, rows.values())) == len(cells)
            # Ids that count from 1 would fit all but one of the files that count from 0.
            shifted = any(_id(x)[-1] == "0" for at, x in enumerate(files) if at not in rows)
            if rows and ((known and not numbers) or (whole and not shifted)):
                fits.append(rows)
        if any(rows != fits[0] and len(rows) >= len(fits[0]) for rows in fits):
            raise VargenError(
                f"The captions' {key} fits both the first and the last number in names such as "
                f"{quoted(images.files[-1])}. Give each image's name in a column file_name."
            )
        if fits:
            return Pairing(fits[0], key)
    return None


def _numbers(files: Sequence[str]) -> list[list[str]]:
    """The first number in each path, and the last, where those tell the files apart."""
    found = [re.findall(r"[0-9]{1,100}", "/".join(_stem(file))) for file in files]
    ends = [[numbers[end] for numbers in found] for end in (0, -1) if all(found)]
    return [each for each in ends if len(set(map(int, each))) == len(files)]


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, filter(None, cells)))


def _holds_files(key: str, cells: Sequence[str]) -> bool:
    if key in FILE_COLUMNS:
        return not _are_numbers(cells)  # pandas and Excel save 007 as 7, so those count as ids
    return all(_stem(cell) != _path(cell) for cell in cells if cell)


def _local(name: str) -> str:
    """A URL as its download would be named: without its query and escapes."""
    return unquote(address[0]) if (address := _ADDRESS.match(name)) else name


def _path(name: str) -> Parts:
    return tuple(part for part in re.split(r"[\\/]", name) if part not in ("", ".", ".."))


def _stem(name: str) -> Parts:
    stem, dot, suffix = name.rpartition(".")
    return _path(stem if dot and is_image_name(PurePosixPath(f"x.{suffix}")) else name)


def _fold(name: str) -> str:
    """macOS and Windows spell one file's name in more than one way."""
    return unicodedata.normalize("NFC", name).casefold()


def _folded(name: str) -> Parts:
    return _path(_fold(name))


def _id(name: str) -> Parts:
    return tuple(re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", part) for part in _stem(_fold(name)))


_SPELLINGS = (_path, _folded, _stem, lambda name: _stem(_fold(name)))  # the closest first


def _match(images: Images, names: Sequence[str], splits: Sequence[Callable[[str], Parts]]) -> Rows:
    """Each spelling pairs the images and names that the closer ones have left."""
    rows: Rows = {}
    for split in splits:
        taken = {at for ats in rows.values() for at in ats}
        files = {at: file for at, file in enumerate(images.files) if at not in rows}
        free = {at: name for at, name in enumerate(names) if files and at not in taken}
        rows |= _match_endings(images, files, free, split) if free else {}
    return dict(sorted(rows.items()))


def _match_endings(
    images: Images, files: dict[int, str], names: dict[int, str], split: Callable[[str], Parts]
) -> Rows:
    """A name fits an image if either path ends in the other. The longest fit wins."""
    named: dict[Parts, list[int]] = defaultdict(list)
    for at, name in names.items():
        named[split(name)].append(at)
    longer: dict[Parts, list[Parts]] = defaultdict(list)
    for path in named:
        for start in range(1, len(path)):
            longer[path[start:]].append(path)
    takers: dict[Parts, list[tuple[bool, int]]] = defaultdict(list)
    root = split(images.root)
    for index, file in files.items():
        whole = root + (own := split(file))
        for ending in (whole[start:] for start in range(len(whole))):
            complete = len(ending) >= len(own)
            paths = [ending] if ending in named else longer.get(ending, []) if complete else []
            if len(paths) > 1:
                first, second = (quoted(names[named[path][0]]) for path in paths[:2])
                raise VargenError(
                    f"{quoted(file)} in {images.name} could be {first} or {second}. "
                    "Score the folder that holds both."
                )
            if paths:
                takers[paths[0]].append((complete, index))
                break
    rows = {}
    for path, rivals in takers.items():
        best = [index for complete, index in rivals if complete] or [index for _, index in rivals]
        if len(best) > 1:
            raise VargenError(
                f"The caption of {quoted(names[named[path][0]], 200)} could be that of any of "
                f"{some([files[index] for index in best])}. Name each image in full, with its "
                "folder and suffix, or move masks and originals away."
            )
        rows[best[0]] = named[path]
    return rows
