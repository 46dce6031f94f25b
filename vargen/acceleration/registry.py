"""Method strings, `NAME` or `NAME:key=value,key=value`, and the table of methods."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from vargen.acceleration.decoder import Decoder
from vargen.engine.step import Setup
from vargen.errors import VargenError, quoted, unknown
from vargen.sampling import check_number

Guarantee = Literal["seed-identical", "lossless", "lossy"]
MOST_CHARACTERS = 2000
BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


@dataclass(frozen=True)
class Option:
    """One key of a method string.

    Attributes:
        default: None means that it is worked out from the model, or not used.
        limits: For a number, its least and greatest value. Two ints make it a whole number.
        choices: For a word, the valid ones. With neither, it is a flag if the default is a bool,
            and otherwise any text.
        pinned: The value for reproducible runs, if the default depends on the machine.
    """

    default: Any
    help: str = ""
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    pinned: Any = None

    @property
    def values(self) -> str:
        """What it accepts, in words."""
        if self.limits:
            return "{} to {}".format(*self.limits)
        return ", ".join(self.choices) or (
            "true, false" if isinstance(self.default, bool) else "text"
        )

    def parse(self, key: str, text: str) -> Any:
        """The value that `text` stands for."""
        if self.limits:
            whole = all(isinstance(limit, int) for limit in self.limits)
            value: Any = text
            with suppress(ValueError):  # what stays text is refused below
                value = int(text) if whole else float(text)
            return check_number(key, value, *self.limits, whole=whole)
        if isinstance(self.default, bool):
            if text.lower() not in BOOLEANS:
                raise unknown(f"value for {key}", text, ["true", "false"])
            return BOOLEANS[text.lower()]
        if self.choices and text.lower() not in self.choices:
            raise unknown(f"value for {key}", text, self.choices)
        return text.lower() if self.choices else text


@dataclass(frozen=True)
class MethodType:
    """A row of the registry. `build` gets a `Setup` and every option by keyword."""

    name: str
    label: str
    guarantee: Guarantee
    build: Callable[..., Decoder]
    options: Mapping[str, Option] = field(default_factory=dict)


METHODS: dict[str, MethodType] = {}


def register_method(kind: MethodType) -> None:
    """Make a method available by its name, everywhere in this process."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9+_-]*", kind.name):
        raise VargenError(
            f"The method name {quoted(kind.name)} may hold only a-z, 0-9, +, _ and -."
        )
    if kind.name in METHODS:
        raise VargenError(f"A method named {kind.name!r} exists already. Choose another name.")
    METHODS[kind.name] = kind


def method_names() -> list[str]:
    """Every registered name."""
    return list(METHODS)


def spell(value: Any) -> str:
    """A value as a method string writes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Method:
    """A method with the options that were given. `str` gives its canonical string."""

    kind: MethodType
    given: Mapping[str, Any]

    def __str__(self) -> str:
        pairs = [
            f"{key}={spell(self.given[key])}" for key in self.kind.options if key in self.given
        ]
        return f"{self.name}:{','.join(pairs)}" if pairs else self.name

    @property
    def name(self) -> str:
        return self.kind.name

    @property
    def guarantee(self) -> Guarantee:
        return self.kind.guarantee

    @property
    def label(self) -> str:
        """What a report calls it. It says where the drafts come from if the paper's differ."""
        source = f"drafts of {self.draft}" if self.draft else "Jacobi drafts"
        return self.kind.label.replace("Jacobi drafts", source)

    @property
    def options(self) -> dict[str, Any]:
        """Every option's value, defaults included."""
        return {
            key: self.given.get(key, option.default) for key, option in self.kind.options.items()
        }

    @property
    def draft(self) -> str | None:
        """The model that proposes tokens, if there is one."""
        return self.given.get("draft")

    def explicit(self) -> Method:
        """The same method with its defaults written out, so that it outlives a change of them."""
        return Method(
            self.kind, {k: value for k, value in self.options.items() if value is not None}
        )

    def pinned(self) -> Method:
        """Like `explicit`, with nothing left to the machine: step counts are reproducible."""
        pins = {
            k: option.pinned for k, option in self.kind.options.items() if option.pinned is not None
        }
        return Method(self.kind, pins | dict(self.explicit().given))

    def decoder(self, setup: Setup) -> Decoder:
        """A decoder for one batch."""
        return self.kind.build(setup, **self.options)


def parse_method(text: str | Method) -> Method:
    """Read a method string. A mistake raises `VargenError`, naming the nearest valid choice."""
    if isinstance(text, Method):
        return text
    if not isinstance(text, str) or len(text) > MOST_CHARACTERS:
        raise VargenError(
            f"A method is a string of up to {MOST_CHARACTERS} characters, such as "
            f"'mc-sjd:window=32', not {quoted(text)}."
        )
    name, _, rest = text.partition(":")
    if (kind := METHODS.get(name.strip().lower())) is None:
        raise unknown("method", name.strip(), METHODS)
    given: dict[str, Any] = {}
    for pair in filter(str.strip, rest.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        key = key.lower().replace("-", "_")
        if not kind.options:
            raise VargenError(f"{kind.name} has no options. Write just {kind.name!r}.")
        if key not in kind.options:
            raise unknown(f"{kind.name} option", key, kind.options)
        if not value:
            raise VargenError(f"The option {key} needs a value. Write {kind.name}:{key}=VALUE.")
        if key in given:
            raise VargenError(f"The option {key} is given twice in {quoted(text)}. Keep one.")
        given[key] = kind.options[key].parse(key, value)
    return Method(kind, given)
