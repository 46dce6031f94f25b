"""The cleaning that LlamaGen's captions had in training, which its prompts therefore need.

The rules come from DeepFloyd IF. Their quirks are kept on purpose: "epsilon" loses its "eps".
"""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote_plus

Rules = Sequence[tuple[str, str]]

_DASHES = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c) == "Pd")
_EXTENSION = "(?:png|jpg|jpeg|bmp|webp|eps|pdf|apk|mp4)"
_HOST = r"[a-zA-Z0-9.-]+\.(?:com|co|ru|net|org|edu|gov|it)[\w/-]*\b/?(?!@)"
_LETTER = "[a-zA-Z]"

_ADDRESSES: Rules = (
    ("<person>", "person"),
    *((rf"\b(?:{start}:(?:/{{1,3}}|[a-zA-Z0-9%])|{_HOST})", "") for start in ("https?", "www")),
)
_SYMBOLS: Rules = (
    (r"@\w+\b", ""),
    ("[\u31c0-\u9fff]+", ""),
    (f"[{re.escape(_DASHES)}]+", "-"),
    ("[`´«»“”¨]", '"'),
    ("[‘’]", "'"),
    ("&quot;?", ""),
    ("&amp", ""),
    (r"\d{1,3}(?:\.\d{1,3}){3}", " "),
    (r"\d:\d\d\s+$", ""),
    (r"\\n", " "),
    (r"#\d{1,3}\b", ""),
    (r"#\d{5,}\b", ""),
    (r"\b\d{6,}\b", ""),
    (rf"\S+\.{_EXTENSION}", ""),
    ("[\"']{2,}", '"'),
    (r"\.{2,}", " "),
    (r"[#®•©™&@·º½¾¿¡§~()\[\]{}|\\/*]+", " "),
    (r"\s+\.\s+", " "),
)
_SHOP_TALK: Rules = (
    (rf"\b{_LETTER}{{1,3}}\d{{3,15}}\b", ""),
    (rf"\b{_LETTER}+\d+{_LETTER}+\b", ""),
    (rf"\b\d+{_LETTER}+\d+\b", ""),
    (r"(?:worldwide\s+)?(?:free\s+)?shipping", ""),
    (r"(?:free\s)?download(?:\sfree)?", ""),
    (r"\bclick\s(?:for|on)\s\w+", ""),
    (rf"\b{_EXTENSION}(?:\simages?)?", ""),
    (r"\bpage\s+\d+\b", ""),
    (rf"\b\d*{_LETTER}+\d+{_LETTER}+\d+[a-zA-Z\d]*\b", " "),
    (r"\b\d+\.?\d*[xх×]\d+\.?\d*\b", ""),
)
_SPACING: Rules = (
    (r"\b\s+:\s+", ": "),
    (r"(\D[,./])\b", r"\1 "),
    (r"\s+", " "),
)
_EDGES: Rules = (
    (r"""^["'](.+)["']$""", r"\1"),
    ("^['_,:;-]", ""),
    ("['_,:+-]$", ""),
    (r"^\.\S+$", ""),
)


def _apply(text: str, *groups: Rules) -> str:
    for rules in groups:
        for pattern, replacement in rules:
            text = re.sub(pattern, replacement, text)
    return text


def _clean_once(text: str) -> str:
    text = _apply(unquote_plus(text).strip().lower(), _ADDRESSES)
    if "<" in text or "&" in text:  # on plain text, the parser only warns that it is not HTML
        from bs4 import BeautifulSoup, ParserRejectedMarkup

        with suppress(ParserRejectedMarkup):
            text = BeautifulSoup(text, "html.parser").get_text()
    text = _apply(text, _SYMBOLS)
    if text.count("-") + text.count("_") > 3:
        text = re.sub("[-_]", " ", text)
    if "&" in text or not (text.isascii() and text.isprintable()):  # plain text needs no mending
        import ftfy

        text = ftfy.fix_text(text)
    text = html.unescape(html.unescape(text)).strip()
    return _apply(text, _SHOP_TALK, _SPACING, _EDGES).strip()


def clean_caption(text: str) -> str:
    """The text that reaches T5's tokenizer."""
    return _clean_once(_clean_once(text))
