"""Reads a hand-written `terms.json`."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from vargen.data.text import read_text
from vargen.models.conditioning.words import Terms, split_words
from vargen.utils.errors import VargenError, quoted, some
from vargen.utils.files import check_version

TERMS_FILE = "terms.json"
TERMS_VERSION = 1
KEYS = ("format_version", "groups", "words", "ignored")


def read_terms(path: Path) -> Terms:
    """The file's terms. What has no effect, or not the one that it seems to have, is refused."""

    def refuse(problem: str) -> NoReturn:
        raise VargenError(f"{path} {problem}.")

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            refuse(f"repeats {some(twice)}. Merge the entries")
        return dict(pairs)

    text = read_text(path)
    try:
        record = json.loads(text, object_pairs_hook=mapping)
    except VargenError:
        raise
    except (RecursionError, ValueError) as error:
        raise VargenError(
            f"{path} is not valid JSON ({error}). Correct it: JSON needs double quotes, and has "
            "no comments and no comma after a last entry."
        ) from error
    if not isinstance(record, dict):
        raise VargenError(f'{path} must be an object, such as {{"words": ["red apple"]}}.')
    version = record.setdefault("format_version", TERMS_VERSION)
    if not isinstance(version, int) or version < 1:
        raise VargenError(f"{path} has a wrong format_version. Write {TERMS_VERSION}, unquoted.")
    check_version(record, TERMS_VERSION, path)
    if odd := [key for key in record if key not in KEYS]:
        refuse(f"has {some(odd)}, which means nothing. Its entries can be {', '.join(KEYS)}")
    try:
        terms = Terms.parse(record)
    except TypeError as error:
        raise VargenError(f"{path} has a wrong entry ({error}). Correct it.") from error
    for name, group in terms.groups.items():
        if isinstance(group.required, str):
            refuse(f"has text as required of {quoted(name)}. Write true or false, unquoted")
        if group.required and not group.terms:
            raise VargenError(f"{path} requires the group {quoted(name)}, which has no terms.")
    reached = {tuple(split_words(name)): name for name in terms.names if split_words(name)}
    if lost := sorted(set(terms.names) - set(reached.values())):
        refuse(
            f"has terms that no prompt can name: {some(lost)}. Case and punctuation do not count, "
            "so give each words of its own"
        )
    shared = [
        synonym
        for group in terms.groups.values()
        for term, names in group.terms.items()
        for synonym in names.get("synonyms", ())
        if reached.setdefault(tuple(split_words(synonym)), term) != term
    ]
    if shared:
        refuse(f"gives one name to several terms: {some(shared)}. Keep it for one of them")
    return terms
