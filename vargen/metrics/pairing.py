"""Finds each image's prompt: by its own record, by its name, or by its place."""

from __future__ import annotations

import re
import unicodedata
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from vargen.data.prompts import Caption
from vargen.data.prompts.records import FILE_COLUMNS, ID_COLUMNS, as_path, file_among
from vargen.data.prompts.text import tidy_prompt
from vargen.metrics.sources import ImageSet
from vargen.utils.errors import VargenError, VargenWarning, quoted, some

Parts = tuple[str, ...]  # a path, or an id
Claims = dict[int, list[int]]  # an image -> the captions that name it
_KNOWN = (*FILE_COLUMNS, *ID_COLUMNS)
_NUMBER = re.compile(r"[0-9]+(?:\.0)?")  # pandas makes floats of a column with a gap
_CLASS_ID = re.compile(r"\s*n?\d+\s*")


def pair_prompts(images: ImageSet, prompts: Sequence[str] | None) -> list[str]:
    """Each image's prompt: the one that it records, or else the one at its place in the list.

    Recorded prompts win only if the list holds them all, so that a list can also re-caption.
    """
    if (recorded := _recorded(images, prompts)) is not None:
        return recorded
    if prompts is None:
        raise VargenError(
            f"Not every image in {images.name} records a prompt. Pass --prompts FILE."
        )
    return _in_order(images, prompts)


def _in_order(images: ImageSet, prompts: Sequence[str], doubt: str = "") -> list[str]:
    if len(prompts) != images.count:
        raise VargenError(
            f"{images.name} holds {images.count} images, but there are {len(prompts)} prompts. "
            "Give one prompt an image, in the order of the file names, or add a file_name column."
        )
    steps = ({int(b) - int(a) for a, b in pairwise(each)} for each in _numbers(images.files))
    if not doubt and len(images.files) > 1 and {1} not in steps:
        doubt = f"The images in {images.name} are not numbered one by one, nor named by captions."
    if not doubt and _spell_other_prompts(images.files, prompts):
        doubt = f"Some images in {images.name} are named after other prompts than they get."
    if doubt:
        first = f": {quoted(images.files[0])} with {quoted(prompts[0])}" if images.files else ""
        fix = "If that is wrong, add a file_name column."
        _warn(f"{doubt} Captions and images are paired in order{first}. {fix}")
    return list(prompts)


def _spell_other_prompts(files: Sequence[str], prompts: Sequence[str]) -> bool:
    """Whether the names all start a prompt, as AUTOMATIC1111's do, but not all their own."""
    names = [_letters(_stem(file)[-1]) for file in files]
    if len(set(names)) < 2:
        return False
    texts = list(map(_letters, prompts))
    ranked = [*sorted(texts), ""]
    spelt = all(ranked[bisect_left(ranked, x, hi=len(texts))].startswith(x) for x in names)
    return spelt and not all(map(str.startswith, texts, names))


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.casefold()))


def _numbers(files: Sequence[str]) -> list[list[str]]:
    """The first number in each path, and the last, where those tell the files apart."""
    ends = _end_numbers(["/".join(_stem(file)) for file in files])
    return [each for each in ends if len(set(map(int, each))) == len(files)]


def _end_numbers(texts: Sequence[str]) -> list[list[str]]:
    """The first number in each text, and the last; neither if some text has none."""
    found = [re.findall(r"[0-9]{1,100}", text) for text in texts]
    return [[numbers[end] for numbers in found] for end in (0, -1) if all(found)]


def pair_captions(
    images: ImageSet, captions: Sequence[Caption] | None
) -> tuple[ImageSet, list[str]]:
    """The images that have a caption, and their prompts. A warning says what is left out.

    As `pair_prompts`, except that captions which name their images pair with them by name.
    """
    if captions is None:
        return images, pair_prompts(images, None)
    prompts = [caption.prompt for caption in captions]
    if all(map(_CLASS_ID.fullmatch, prompts)):
        _warn(f"The captions look like class ids, which mean nothing to CLIP: {some(prompts)}.")
    if (recorded := _recorded(images, prompts)) is not None:
        return _beside_recorded(images, captions, recorded)
    filled = dict.fromkeys(key for one in captions for key, name in one.names.items() if name)
    known = [column for column in _KNOWN if column in filled]
    columns = {c: [as_path(one.names.get(c, "")) for one in captions] for c in (*known, *filled)}
    if images.files and (claims := _best_claims(images, columns)):
        longest = [max((prompts[at] for at in ats), key=len) for ats in claims.values()]
        return images.select(list(claims)), longest
    doubt = ""
    if known:
        name = quoted(next(filter(None, columns[known[0]])))
        doubt = f"The captions' {known[0]}, such as {name}, does not fit {images.name}."
    elif (column := next((c for c in columns if _is_reordered(c, columns[c])), None)) is not None:
        doubt = f"The captions' {quoted(column)} numbers them in another order than their file's."
    return images, _in_order(images, prompts, doubt)


def spread_prompts(
    images: ImageSet, captioned: ImageSet, prompts: Sequence[str]
) -> Sequence[str | None]:
    """The result of `pair_captions` as a prompt, or None, for every one of the images."""
    if captioned.count == images.count:
        return prompts
    return list(map(dict(zip(captioned.files, prompts, strict=True)).get, images.files))


def _is_reordered(column: str, cells: Sequence[str]) -> bool:
    """Whether cells count the rows, but out of order, as after a table or its keys were sorted."""
    ends = (list(map(int, each)) for each in _end_numbers(cells))
    # A filtered table's index has gaps. Then only the order of text, 10 before 2, gives it away.
    as_text = column == "row" and _are_numbers(cells) and list(cells) == sorted(cells)
    return len(cells) > 2 and any(
        counts != sorted(counts)
        and (as_text or sorted(counts) == list(range(min(counts), min(counts) + len(cells))))
        for counts in ends
    )


def _beside_recorded(
    images: ImageSet, captions: Sequence[Caption], recorded: list[str]
) -> tuple[ImageSet, list[str]]:
    """Recorded prompts win, as a name may fit by chance. Names that agree choose the images."""
    own, listed = list(map(tidy_prompt, recorded)), [tidy_prompt(one.prompt) for one in captions]
    for column in FILE_COLUMNS if images.files else ():
        names, claims = [as_path(one.names.get(column, "")) for one in captions], {}
        with suppress(VargenError):
            claims = _claims(images, names, column) if any(names) else {}
        if not claims:
            continue
        unlike = [at for at, ats in claims.items() if own[at] not in (listed[i] for i in ats)]
        if not unlike:
            _remark(images, names, claims, longest=False)
            return images.select(list(claims)), [recorded[at] for at in claims]
        _warn(
            f"The images' own prompts are used, though the captions' {column} gives others to "
            f"{some([images.files[at] for at in unlike])}. To use those, copy the images without "
            "their metadata."
        )
        break
    drawn = set(own)
    if idle := [prompt for prompt in dict.fromkeys(listed) if prompt not in drawn]:
        _warn(f"Left out {len(idle):,} of the prompts, which no image records: {some(idle)}.")
    return images, recorded


def _best_claims(images: ImageSet, columns: dict[str, list[str]]) -> Claims:
    """By the likeliest column that names the images. Numbers come last: they may fit by chance."""
    counts = {c: c not in FILE_COLUMNS and _are_numbers(names) for c, names in columns.items()}
    fits: dict[str, Claims] = {}
    for column in sorted(columns, key=counts.__getitem__):
        names = columns[column]
        if fits.keys() & FILE_COLUMNS and not file_among(names[:1]):  # only files rival files
            continue
        try:
            if claims := _claims(images, names, column):
                fits[column] = claims
        except VargenError:
            if column in _KNOWN and not fits:
                raise
        if column == "file_name" and column in fits and claims == _match(images, names, _path):
            break
    if not fits:
        return {}
    (column, claims), *others = fits.items()
    by = f"The captions are paired by their column {quoted(column)}"
    if rivals := [other for other, fit in others if fit != claims and len(fit) >= len(claims)]:
        _warn(f"{by}, though {some(rivals)} would fit too. Name the right one file_name.")
    elif counts[column] and column not in _KNOWN and any([at] != x for at, x in claims.items()):
        _warn(f"{by}, not in order. If its numbers do not name the images, remove it.")
    if _are_numbers(columns[column]) and len(ends := _numbers(images.files)) == 2:
        first, last = (_match(replace(images, files=end), columns[column], _id) for end in ends)
        if claims == first != last and len(last) >= len(first):
            _warn(
                f"{by} and the first number in each image's name, though the last would fit too, "
                f"as in {quoted(images.files[-1])}. If that is wrong, add a file_name column."
            )
    _remark(images, columns[column], claims)
    return claims


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, filter(None, names)))


def _recorded(images: ImageSet, prompts: Sequence[str] | None) -> list[str] | None:
    recorded = images.recorded_prompts()
    if recorded is None:
        return None
    if prompts is None and all(map(_CLASS_ID.fullmatch, recorded)):
        raise VargenError(
            f"The images in {images.name} record class ids, which mean nothing to CLIP. "
            "Pass one caption an image with --prompts FILE."
        )
    if prompts is None:
        return recorded
    listed = set(map(tidy_prompt, prompts))
    absent = [prompt for prompt in dict.fromkeys(recorded) if tidy_prompt(prompt) not in listed]
    if 0 < len(absent) < len(set(recorded)):
        _warn(
            f"The images' own prompts are not used, as the list lacks some: {some(absent)}. "
            "To use them, pass --clip or --hps without --prompts."
        )
    return None if absent else recorded


def _path(name: str) -> Parts:
    """macOS and Windows spell one file's name in more than one way."""
    parts = re.split(r"[\\/]", unicodedata.normalize("NFC", name).casefold())
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _stem(name: str) -> Parts:
    return _path(re.sub(r"\.[a-zA-Z]\w{1,3}$", "", name))


def _id(name: str) -> Parts:
    return tuple(re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", part) for part in _stem(name))


def _claims(images: ImageSet, names: Sequence[str], column: str) -> Claims:
    if column in FILE_COLUMNS:
        # Images that were converted, or drawn after real ones, have another suffix.
        fits = [_match(images, names, _path), _match(images, names, _stem)]
        if _are_numbers(names):  # pandas and Excel save 007 as 7
            with suppress(VargenError):
                fits.append(_claims(images, names, ""))
        return max(fits, key=lambda fit: len({ats[0] for ats in fit.values()}))
    counted = _are_numbers(names)
    if counted and column not in _KNOWN and len(set(names)) < len(names):  # labels or sizes
        return {}
    for files in [images.files, *(_numbers(images.files) if counted else ())]:
        claims = _match(replace(images, files=files), names, _id)
        # Ids that count from 1 would fit all but one of the files that count from 0, and wrongly.
        rest = (_id(file)[-1:] for at, file in enumerate(files) if at not in claims)
        whole = len(claims) == images.count or sum(map(len, claims.values())) == len(names)
        if (column in _KNOWN and not counted) or (whole and not (counted and ("0",) in rest)):
            return claims
    return {}


def _match(images: ImageSet, names: Sequence[str], split: Callable[[str], Parts]) -> Claims:
    """A name fits an image if either path ends in the other. The longest fit wins."""
    paths, by_ending = [split(name) for name in names], defaultdict(list)
    for at, path in enumerate(paths):
        for start in range(len(path)):
            by_ending[path[start:]].append(at)
    root, claims, owners = _path(images.root), {}, defaultdict(list)
    for index, file in enumerate(images.files):
        own = split(file)
        for ending in ((root + own)[start:] for start in range(len(root + own))):
            fitting = by_ending.get(ending, [])
            if len(ending) < len(own):
                fitting = [at for at in fitting if paths[at] == ending]
            fitting = [at for at in fitting if paths[at] == ending] or fitting
            if fitting:
                if others := [at for at in fitting if paths[at] != paths[fitting[0]]]:
                    raise VargenError(
                        f"{quoted(file)} in {images.name} could be {quoted(names[fitting[0]])} or "
                        f"{quoted(names[others[0]])}. Score the folder that holds both."
                    )
                claims[index] = fitting
                owners[paths[fitting[0]]].append((len(ending) >= len(own), index))
                break
    for path, rivals in owners.items():
        best = [index for whole, index in rivals if whole == max(rivals)[0]]
        if len({split(images.files[index]) for index in best}) > 1:
            raise VargenError(
                f"A caption names {quoted('/'.join(path))}, which could be any of "
                f"{some([images.files[index] for index in best])}. Give its folder too."
            )
        for index in {index for _, index in rivals} - set(best):
            del claims[index]
    return claims


def _remark(images: ImageSet, names: Sequence[str], claims: Claims, longest: bool = True) -> None:
    used = {at for ats in claims.values() for at in ats}
    if bare := [file for at, file in enumerate(images.files) if at not in claims]:
        _warn(f"Left out {len(bare):,} of the images, which no caption names: {some(bare)}.")
    if idle := [name for at, name in enumerate(names) if at not in used]:
        _warn(f"Left out {len(idle):,} of the captions, whose images are missing: {some(idle)}.")
    if longest and (many := [images.files[at] for at, ats in claims.items() if len(ats) > 1]):
        _warn(f"Of several captions for one image, the longest is used: {some(many)}.")
    takers = Counter(ats[0] for ats in claims.values())
    if twins := [images.files[at] for at, ats in claims.items() if takers[ats[0]] > 1]:
        fix = "If some are masks or originals, move those away."
        _warn(f"Images whose names are alike share a caption: {some(twins)}. {fix}")


def _warn(message: str) -> None:
    warnings.warn(message, VargenWarning, stacklevel=3)
