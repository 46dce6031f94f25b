"""Text prompts: checking them and splitting them into tokens."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from vargen.models.base import Prompt
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

EXAMPLE_PROMPTS = (
    "a red fox asleep in fresh snow, morning light",
    "a lighthouse on a rocky coast at sunset, oil painting",
    "a bowl of ramen on a wooden table, seen from above",
    "a portrait of an old fisherman in a yellow raincoat",
    "a blue vintage car parked in front of a brick wall",
    "a hummingbird beside a purple flower, macro photograph",
    "a mountain lake that reflects a forest in autumn",
    "a small robot reading a book, watercolour",
)


class Vocabulary(Protocol):
    """What the families need from a text tokenizer."""

    def encode(self, text: str) -> list[int]:
        """Token ids, with no start or end token added."""

    def find(self, token: str) -> int | None:
        """The id of one token, if there is such a token."""


class TextTokenizer:
    """A tokenizer.json, run as written: transformers' Llama class would rebuild DeepSeek's."""

    def __init__(self, path: Path | Tokenizer) -> None:
        """A live tokenizer is copied."""
        from tokenizers import Tokenizer

        try:
            text = path.read_text(encoding="utf-8-sig") if isinstance(path, Path) else path.to_str()
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises plain Exception
            raise VargenError(
                f"{path} is not a readable tokenizer ({error}). Download it again."
            ) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def find(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def as_json(self) -> str:
        """The text of its tokenizer.json."""
        return self._tokenizer.to_str()

    def add_listed(self, path: Path) -> None:
        """Append the tokens of a special_tokens_map.json that it lacks, as transformers does."""
        listed = read_json(path).get("additional_special_tokens") or []
        tokens = [token.get("content") if isinstance(token, dict) else token for token in listed]
        self._tokenizer.add_special_tokens([token for token in tokens if isinstance(token, str)])


def checked_text(prompt: Prompt, model: str, blank: bool = False) -> str:
    """The prompt, if it is text that a tokenizer can take. `blank` allows an empty one."""
    if isinstance(prompt, Tensor):
        raise VargenError(f"{model} has no text encoder, so it takes no prompt_embeds. Give text.")
    if not isinstance(prompt, str):
        raise VargenError(
            f"{model} draws from text, not the class id {prompt}. Describe a picture."
        )
    if not (blank or prompt.strip()):
        raise VargenError("The prompt is empty. Describe a picture.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise VargenError(
            f"The prompt {quoted(prompt)} is not valid Unicode. Use UTF-8."
        ) from error
    return prompt
