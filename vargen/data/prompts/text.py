"""Turns the bytes of a text file into text, whichever program saved it."""

from __future__ import annotations

import re
import sys
import unicodedata
import warnings
from pathlib import Path

from vargen.utils.errors import VargenError, VargenWarning, quoted, warn_sparingly
from vargen.utils.files import user_path

MAX_BYTES = 256 * 2**20

# What tools leave behind: the marks of joined files, colour codes, padding, DOS's end of file.
_RESIDUE = re.compile(r"\ufeff|\x1b\[[0-9;]*m|\x00|\x1a\Z")
_INNER_NUL = re.compile(r"(?<=[^\x00\r\n])\x00++[^\r\n]")
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")
_FENCE = re.compile(r"^ {0,3}(?:```+|~~~+)[\w-]* *$", re.MULTILINE)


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
    """Decode UTF-8, UTF-16, UTF-32 or, with a warning, Windows-1252, with plain line ends."""
    from bs4 import UnicodeDammit

    if not data.strip(b"\xef\xbb\xbf\xfe\xff\0"):
        return ""
    tried = [*_unmarked_utf16(data), "utf-8", "windows-1252"]
    found = UnicodeDammit(data, user_encodings=tried)
    mark = found.detector.sniffed_encoding
    # Past these the library would guess, and guesses garble short text.
    allowed = tried if mark in (None, "utf-8") else [mark]
    if found.original_encoding not in allowed or found.contains_replacement_characters:
        raise VargenError(
            f"{name} is not whole UTF-8, UTF-16, UTF-32 or Windows-1252 text. "
            "Save the file as UTF-8 text or CSV."
        )
    decoded = found.unicode_markup or ""
    text = re.sub(r"\r+\n|\r", "\n", _RESIDUE.sub("", decoded))
    if joined := _INNER_NUL.search(decoded):
        number = decoded.count("\n", 0, joined.start()) + 1
        message = f"In line {number} of {name}, the text around a NUL character is joined."
        fix = "If it separates prompts, write one a line."
        warn_sparingly("files with NUL characters", str(name), f"{message} {fix}")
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


def _unmarked_utf16(data: bytes) -> list[str]:
    """The library knows UTF-16 only by its mark. Without one, every other byte tends to be zero."""
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    wide = abs(even - odd) > min(len(data), 4096) / 16 and min(even, odd) * 4 < max(even, odd)
    return ["utf-16be" if even > odd else "utf-16le"] * wide


def unfenced(text: str, name: object) -> str:
    """What stands between Markdown's code fences, if there are any. Lines keep their numbers."""
    parts = _FENCE.split(text)
    if len(parts) == 1 or parts[0].count('"') % 2:  # that fence is inside a quoted cell
        return text
    if len(parts) == 2:  # only one end was copied
        return "".join(parts)
    if outside := "".join(parts[::2]).strip():
        message = f"Left out the text outside the code fences of {name}: {quoted(outside)}."
        warnings.warn(message, VargenWarning, stacklevel=2)
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))


def tidy_prompt(prompt: str) -> str:
    """One spelling for prompts that look alike, so that a model reads them alike."""
    return unicodedata.normalize("NFC", _RESIDUE.sub("", prompt).replace("\xa0", " ")).strip()
