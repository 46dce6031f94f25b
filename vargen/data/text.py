"""Turns the bytes of a text file into text, whichever program saved it."""

from __future__ import annotations

import json
import re
import sys
import unicodedata
from pathlib import Path

from vargen.utils.errors import VargenError, quoted, warn_sparingly
from vargen.utils.files import user_path

MAX_BYTES = 256 * 2**20

# What tools leave behind: the marks of joined files, colour codes, padding, DOS's end of file.
_RESIDUE = re.compile(r"\ufeff|\x1b\[[0-9;]*m|(?<!\x00)\x00++(?!\w)|\x1a\Z")
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_text(source: str | Path) -> str:
    """The text of a file, or of standard input for `-`."""
    try:
        if str(source) == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with user_path(source).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise VargenError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise VargenError(
            f"{source_name(source)} is larger than the limit of {MAX_BYTES >> 20} MB. Split it."
        )
    return decode_text(data, source_name(source))


def source_name(source: str | Path) -> str:
    """What messages call a source."""
    return "Standard input" if str(source) == "-" else str(source)


def decode_text(data: bytes, name: object) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with plain line ends."""
    from bs4 import UnicodeDammit

    if not data.strip(b"\xef\xbb\xbf\xfe\xff\0"):
        return ""
    unicode = json.detect_encoding(data)
    allowed = [unicode, "windows-1252"] if unicode.startswith("utf-8") else [unicode]
    found = UnicodeDammit(data, user_encodings=allowed)
    # Past these the library guesses, and guesses garble short text.
    marked = found.original_encoding == found.detector.sniffed_encoding
    if not (marked or found.original_encoding in allowed) or found.contains_replacement_characters:
        raise VargenError(
            f"{name} is not whole UTF-8, UTF-16, UTF-32 or Windows-1252 text. "
            "Save the file as UTF-8 text or CSV."
        )
    text = re.sub(r"\r+\n|\r", "\n", _RESIDUE.sub("", found.unicode_markup or ""))
    if control := _CONTROLS.search(text):
        number = text.count("\n", 0, control.start()) + 1
        raise VargenError(
            f"{name} is not plain text: line {number} holds the control character "
            f"{control[0]!r}. Remove it, or save the file as UTF-8 text or CSV."
        )
    if found.original_encoding == "windows-1252":
        import ftfy

        text = ftfy.fix_encoding(text)  # a file edited on two systems has lines of UTF-8 too
        sample = next((word for word in text.split() if not word.isascii()), "")
        message = f"{name} is not UTF-8, so it was read as Windows-1252: {quoted(sample)}."
        fix = "If that is wrong, save the file as UTF-8."
        warn_sparingly("files read as Windows-1252", str(name), f"{message} {fix}")
    return text


def tidy_prompt(prompt: str) -> str:
    """One spelling for prompts that look alike, so that a model reads them alike."""
    return unicodedata.normalize("NFC", _RESIDUE.sub("", prompt).replace("\xa0", " ")).strip()
