"""The prompt vocabulary of models that `vargen train` makes."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Sequence

from vargen.errors import VargenError, VargenWarning, nearest, quoted

ARTICLES = frozenset({"a", "an", "the"})
MOST_WORDS_NAMED = 5
EXAMPLES_NAMED = 6


def split_words(text: str) -> list[str]:
    """A text's distinct words, lower-cased, in order, without articles."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())
    meaningful = [word for word in words if word not in ARTICLES]
    return list(dict.fromkeys(meaningful or words))


class Vocabulary:
    """Maps prompts to word ids, and tells the user what it could not map."""

    def __init__(self, model_name: str, words: Sequence[str], examples: Sequence[str]) -> None:
        self.model_name = model_name
        self.ids = {word: index for index, word in enumerate(words)}
        self.examples = examples[:: max(1, len(examples) // EXAMPLES_NAMED)][:EXAMPLES_NAMED]

    def encode(self, prompt: str, negative: bool = False) -> list[int]:
        """The sorted ids of the known words; others get a warning. A `negative` may have none."""
        forms = {word: self._known_form(word) for word in split_words(prompt)}
        strangers = [word for word, form in forms.items() if form is None]
        hints = ", ".join(self._describe(word) for word in strangers[:MOST_WORDS_NAMED])
        if len(strangers) > MOST_WORDS_NAMED:
            hints += f" and {len(strangers) - MOST_WORDS_NAMED} more"
        if len(strangers) == len(forms) and not negative:
            raise VargenError(
                f"{self.model_name} knows no word of the prompt {quoted(prompt)}"
                f"{': ' if hints else ''}{hints}. It draws only what it was trained on, such as "
                f"{', '.join(map(repr, self.examples))}; `vargen models {self.model_name}` lists "
                "it all. For any prompt use a large model, such as --model janus-pro-1b or "
                "--model llamagen-xl-t2i-512."
            )
        if strangers:
            place = " of the negative prompt" * negative
            message = f"{self.model_name} ignores words{place} that it does not know: {hints}."
            warnings.warn(message, VargenWarning, stacklevel=2)
        return sorted({self.ids[form] for form in forms.values() if form is not None})

    def _known_form(self, word: str) -> str | None:
        """The word itself, or else its regular singular or plural."""
        forms = (word, word.removesuffix("s"), word.removesuffix("es"), word + "s")
        return next((form for form in forms if form in self.ids), None)

    def _describe(self, word: str) -> str:
        return f"{quoted(word, 30)} (nearest: {', '.join(nearest(word, self.ids, 3))})"
