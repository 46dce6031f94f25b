"""The prompt vocabulary of models that `vargen train` makes.

A *term* is a word or phrase that has an embedding. Terms can form groups, such as subjects or
backgrounds, from each of which a picture has one.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, product
from typing import Any

import regex

from vargen.utils.errors import UnknownPrompt, nearest, quoted, warn_sparingly

ARTICLES = frozenset({"a", "an", "the"})
ENDINGS = (("", ""), ("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("", "s"), ("y", "ies"))
MAX_WORDS_NAMED = 5
EXAMPLES_NAMED = 6
MIN_LIKENESS = 0.1  # a word that shares no letter with any term has no nearest one

Phrase = tuple[str, ...]


def split_words(text: str, whole: bool = True) -> list[str]:
    """A text's words, lower-cased, in order, without articles.

    Unless `whole`, a combining mark (a vowel of Hindi or Tamil, say) is dropped and ends a word.
    """
    pattern = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*" if whole else r"[\p{L}\p{N}]+"
    words = regex.findall(pattern, unicodedata.normalize("NFKC", text).casefold())
    return [word for word in words if word not in ARTICLES] or words


@dataclass(frozen=True)
class Group:
    """Terms that exclude each other.

    Attributes:
        terms: For each, its `synonyms`, which count as its name, and its `hints`, which choose it
            only if no term of the group is named.
        required: Whether a prompt must choose one.
        default: The term for prompts that choose none. Without it the model chooses.
    """

    terms: dict[str, dict[str, list[str]]]
    required: bool = False
    default: str | None = None


@dataclass(frozen=True)
class Terms:
    """The groups by name, the words outside any group, and the words that mean nothing.

    A model without `whole_words` learnt words cut at their combining marks, and must read them so.
    """

    groups: dict[str, Group] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    whole_words: bool = True

    @staticmethod
    def parse(record: dict[str, Any]) -> Terms:
        """Build it from JSON. Raises `TypeError` for a wrong shape."""
        groups = record.get("groups", {})
        if not isinstance(groups, dict):
            raise TypeError("groups must map names to groups")
        for name, group in groups.items():
            if not isinstance(group, dict) or "terms" not in group:
                raise TypeError(f"group {quoted(name)} needs an entry named terms")
            if odd := sorted(group.keys() - {"terms", "required", "default"}):
                raise TypeError(
                    f"group {quoted(name)} can have terms, required and default, "
                    f"not {quoted(odd[0])}"
                )
        terms = Terms(
            {name: Group(**group) for name, group in groups.items()},
            record.get("words", []),
            record.get("ignored", []),
            record.get("whole_words") is not False,
        )
        lists = [terms.words, terms.ignored]
        for name, group in terms.groups.items():
            if not isinstance(group.terms, dict) or group.default not in (None, *group.terms):
                raise TypeError(f"group {name} needs a mapping of terms that holds its default")
            for term, names in group.terms.items():
                if not isinstance(names, dict) or set(names) - {"synonyms", "hints"}:
                    raise TypeError(f"term {term} can have only synonyms and hints")
                lists += names.values()
        if not all(isinstance(x, list) and all(isinstance(y, str) for y in x) for x in lists):
            raise TypeError("words, synonyms and hints must be lists of text")
        if twice := [term for term, count in Counter(terms.names).items() if count > 1]:
            raise TypeError(f"term {twice[0]} is listed twice")
        return terms

    @property
    def names(self) -> list[str]:
        """Every term, in the order of the embeddings."""
        return [term for group in self.groups.values() for term in group.terms] + self.words

    def combinations(self, most: int) -> list[str]:
        """Prompts with a term of each required group and at most one of each other group."""
        if not any(group.required for group in self.groups.values()):
            return []
        choices = [[*group.terms, *[""] * (not group.required)] for group in self.groups.values()]
        each = (", ".join(filter(None, terms)) for terms in product(*choices))
        return list(islice(filter(None, each), most))

    def ordered(self, names: Sequence[str]) -> Terms:
        """The same terms, with these as their `names`. Raises `TypeError` if they cannot be."""
        place = {name: index for index, name in enumerate(names)}
        if odd := sorted(place.keys() ^ set(self.names)):
            raise TypeError(f"only one of terms and term_order has {quoted(odd[0])}")
        groups = [
            (
                name,
                replace(group, terms=dict(sorted(group.terms.items(), key=lambda x: place[x[0]]))),
            )
            for name, group in self.groups.items()
        ]
        groups.sort(key=lambda pair: min(map(place.__getitem__, pair[1].terms), default=len(place)))
        terms = replace(self, groups=dict(groups), words=sorted(self.words, key=place.__getitem__))
        if terms.names != list(names):
            raise TypeError("term_order must list each term once, group by group, the words last")
        return terms


@dataclass
class Reading:
    """What a text says: the terms chosen, known words that had no effect, and unknown words."""

    terms: list[str]
    unused: list[str]
    strangers: list[str]


class Vocabulary:
    """Maps prompts to term ids, and tells the user what it could not map."""

    def __init__(self, model_name: str, terms: Terms, examples: Sequence[str] = ()) -> None:
        self.model_name, self.terms = model_name, terms
        self._split = partial(split_words, whole=terms.whole_words)
        self.examples = examples[:: max(1, len(examples) // EXAMPLES_NAMED)][:EXAMPLES_NAMED]
        self.ids = {term: index for index, term in enumerate(terms.names)}
        self.named = {tuple(self._split(term)): term for term in terms.names}
        self.hinted: dict[Phrase, list[str]] = {}
        for group in terms.groups.values():
            for term, names in group.terms.items():
                for synonym in names.get("synonyms", ()):
                    self.named.setdefault(tuple(self._split(synonym)), term)
                for hint in names.get("hints", ()):
                    self.hinted.setdefault(tuple(self._split(hint)), []).append(term)
        self.ignored = {word for text in terms.ignored for word in self._split(text)}
        self.phrases = {*self.named, *self.hinted}
        self.known = {word for phrase in self.phrases for word in phrase} | self.ignored
        self.longest = max(map(len, self.phrases), default=1)

    def read(self, text: str) -> Reading:
        """Of each group, the first term named wins, or else the one with most hints."""
        phrases = [p for p in dict.fromkeys(self.cut(text)) if p in self.named or self._says(p)]
        named = [self.named[phrase] for phrase in phrases if phrase in self.named]
        votes = Counter(term for phrase in phrases for term in self.hinted.get(phrase, ()))
        ranked = named + sorted(votes, key=lambda term: (-votes[term], self.ids[term]))
        chosen = [term for term in named if self.ids[term] >= len(self.ids) - len(self.terms.words)]
        for group in self.terms.groups.values():
            chosen += [term for term in ranked if term in group.terms][:1]
        idle = [
            " ".join(phrase)
            for phrase in phrases
            if not {self.named.get(phrase), *self.hinted.get(phrase, ())} & set(chosen)
        ]
        strangers = [text for text in idle if " " not in text and text not in self.known]
        unused = [text for text in idle if text not in strangers]
        return Reading(list(dict.fromkeys(chosen)), unused, strangers)

    def complete(self, terms: list[str]) -> list[int]:
        """The sorted ids of the terms, and of the defaults of the groups that have none."""
        groups = [
            group for group in self.terms.groups.values() if not set(terms) & set(group.terms)
        ]
        defaults = [group.default for group in groups if group.default]
        return sorted(self.ids[term] for term in terms + defaults)

    def encode(self, prompt: str, negative: bool = False) -> list[int]:
        """A prompt's term ids. What has no effect gets a warning. A `negative` may have none."""
        reading = self.read(prompt)

        def strangers() -> str:  # finding the nearest terms is slow
            named = [self._describe(word) for word in reading.strangers[:MAX_WORDS_NAMED]]
            return _some(named, len(reading.strangers))

        lacking = [
            name
            for name, group in self.terms.groups.items()
            if group.required and not set(reading.terms) & set(group.terms)
        ]
        if not negative and (lacking or not reading.terms):
            what = f"{lacking[0]} in" if reading.terms else "word of"
            raise UnknownPrompt(
                f"{self.model_name} knows no {what} the prompt {quoted(prompt)}"
                f"{': ' * bool(reading.strangers)}{strangers()}.",
                "It draws only what it was trained on, "
                f"such as {', '.join(map(repr, self.examples))}; `vargen models {self.model_name}` "
                "lists it all. For any prompt use a large model, such as --model janus-pro-1b or "
                "--model llamagen-xl-t2i-512.",
            )
        start = f"{self.model_name} ignores words{' of the negative prompt' * negative}"
        if reading.strangers:
            kind = f"prompts with words that {self.model_name} does not know"
            warn_sparingly(kind, prompt, lambda: f"{start} that it does not know: {strangers()}.")
        if reading.unused:
            unused = _some([repr(x) for x in reading.unused[:MAX_WORDS_NAMED]], len(reading.unused))
            message = f"{start} that it cannot combine with {', '.join(reading.terms)!r}: {unused}."
            kind = f"prompts with words that {self.model_name} cannot combine"
            warn_sparingly(kind, prompt, message)
        if not self.terms.whole_words and self._knows_fragment(prompt):
            message = (
                f"{self.model_name} learnt words without their combining marks, so it may take "
                f"{quoted(prompt)} for other words. Train it anew, in another --output."
            )
            warn_sparingly(f"prompts with marks that {self.model_name} drops", prompt, message)
        if negative:
            return sorted(self.ids[term] for term in reading.terms)
        return self.complete(reading.terms)

    def _knows_fragment(self, text: str) -> bool:
        """Whether cutting the text's words at their marks leaves a known one."""
        return not self.known.isdisjoint({*self._split(text)} - {*split_words(text)})

    def _says(self, phrase: Phrase) -> bool:
        return not self.ignored.issuperset(phrase)

    def cut(self, text: str) -> Iterator[Phrase]:
        """Cut a text into the longest known phrases, whose last word may be singular or plural."""
        words, start = self._split(text), 0
        while start < len(words):
            candidates = (
                (*words[start : end - 1], words[end - 1].removesuffix(old) + new)
                for end in range(min(start + self.longest, len(words)), start, -1)
                for old, new in ENDINGS
                if words[end - 1].endswith(old)
            )
            known = [phrase for phrase in candidates if phrase in self.phrases]
            phrase = max(known, key=lambda p: (len(p), p in self.named), default=(words[start],))
            yield phrase
            start += len(phrase)

    def _describe(self, word: str) -> str:
        # Compared without the words that mean nothing, so that "bleu" finds "on blue".
        phrases = {
            " ".join(part for part in phrase if part not in self.ignored): " ".join(phrase)
            for phrase in self.named
        }
        near = ", ".join(phrases[core] for core in nearest(word, phrases, 3, MIN_LIKENESS))
        return quoted(word, 30) + (f" (nearest: {near})" if near else "")


def _some(first: list[str], count: int) -> str:
    return ", ".join(first) + f" and {count - len(first)} more" * (count > len(first))
