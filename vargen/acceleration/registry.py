"""Method strings, `NAME` or `NAME:key=value,key=value`, and the table of methods."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from vargen.acceleration.decoder import Decoder
from vargen.acceleration.plugins import load_installed
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.step import Setup
from vargen.models.base import Kind, Model
from vargen.models.kinds import ContinuousModel, ScaleModel
from vargen.models.layout import Layout
from vargen.models.video import VideoModel
from vargen.utils.errors import UnknownInMethod, VargenError, quoted, unknown
from vargen.utils.sampling import check_number

Guarantee = Literal["seed-identical", "lossless", "lossy"]
DEFAULTS = ("exact", "locality", "ar")
MAX_CHARACTERS = 2000
BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


@dataclass(frozen=True)
class Option:
    """One key of a method string.

    Attributes:
        default: None means that it is worked out from the model, or not used.
        limits: For a number, its least and greatest value. Two ints make it a whole number.
        choices: For a word, the valid ones. With neither, it is a flag if the default is a bool,
            and otherwise any text.
        only: The one kind of model that it is for, if not for all that the method suits.
        cpu: The default on a CPU, if `default` is only for GPUs.
        paper: The published value, which `key=paper` stands for.
        tuned: Whether the picture is the same for any value where the back end is batch-invariant.
            There it stays None unless it is given, and the decoder chooses it.
    """

    default: Any
    help: str = ""
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    only: Kind | None = None
    cpu: Any = None
    paper: Any = None
    tuned: bool = False

    @property
    def follows_machine(self) -> bool:
        """Whether the default is unknown until the device and back end are."""
        return self.tuned or self.cpu is not None

    def default_on(self, device: str) -> Any:
        """The fixed default for a type of device, such as `cpu` or `cuda`."""
        return self.cpu if device == "cpu" and self.cpu is not None else self.default

    @property
    def values(self) -> str:
        """What it accepts, in words."""
        if self.limits:
            return "{} to {}".format(*self.limits)
        return ", ".join(self.choices) or (
            "true, false" if isinstance(self.default, bool) else "text"
        )

    def parse(self, key: str, text: str, method: str = "This method") -> Any:
        """The value that `text` stands for."""
        if text.lower() == "paper" and self.paper is not None:
            return self.paper
        if self.limits:
            if text.lower() == "paper":
                raise VargenError(
                    f"{method} has no published {key}. Omit {key}, or give a number from "
                    f"{self.values}."
                )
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
    """A row of the registry.

    Attributes:
        build: Makes the decoder for a raster model from a `Setup` and every option by keyword, or
            is None if the method does not suit those.
        others: The same for each other kind of model that it suits.
        needs_draft: Whether it cannot run without a second model.
        mixed_sampling: Whether images with unlike sampling settings may share a batch. Leave it
            false if the method reads `setup.sampling`: such images then wait for each other.
        control: Gives the method that a benchmark must set beside it, for a fair comparison.
        parts: The code that `build` puts together, by which a benchmark tells if it has changed.
        images_only: Whether it reads the layout as one image, and so does not suit a clip.
    """

    name: str
    label: str
    guarantee: Guarantee
    build: Callable[..., Decoder] | None
    options: Mapping[str, Option] = field(default_factory=dict)
    others: Mapping[Kind, Callable[..., Decoder]] = field(default_factory=dict)
    needs_draft: bool = False
    mixed_sampling: bool = False
    control: Callable[[Method, Layout], str] | None = None
    parts: tuple[Callable[..., Any], ...] = ()
    images_only: bool = False

    def options_for(self, model: Model) -> list[str]:
        """The options that mean something for a model."""
        return [key for key, option in self.options.items() if option.only in (None, model.kind)]

    def builder(self, model: Model) -> Callable[..., Decoder] | None:
        """What makes its decoder for a model, or None if it does not suit that."""
        if self.images_only and isinstance(model, VideoModel):
            return None
        return self.build if model.kind == "raster" else self.others.get(model.kind)


@dataclass(frozen=True)
class ProposerType:
    """What `draft=NAME` stands for. `build` takes the decoder, and the options by keyword."""

    build: Callable[..., Any]
    options: Mapping[str, Option] = field(default_factory=dict)


# The option of a drafter that `draft` names by an alias or a path.
SWEEPS = Option(None, "the most passes of vargen's own drafter in a step", (1, 256))

METHODS: dict[str, MethodType] = {}
PROPOSERS: dict[str, ProposerType] = {}


def check_new_name(what: str, name: str, taken: Collection[str]) -> None:
    """Refuse a name that a method string could not hold, or that is in use."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9+_-]*", name):
        raise VargenError(f"The {what} name {quoted(name)} may hold only a-z, 0-9, +, _ and -.")
    if name in taken:
        raise VargenError(f"A {what} named {name!r} exists already. Choose another name.")


def register_method(kind: MethodType) -> None:
    """Make a method available by its name, everywhere in this process."""
    check_new_name("method", kind.name, METHODS)
    METHODS[kind.name] = kind


def register_proposer(
    name: str, proposer: Callable[..., Any], options: Mapping[str, Option] | None = None
) -> None:
    """Let `draft=NAME` choose a `Proposer` under any rule.

    Args:
        proposer: Called with the decoder, and with its options by keyword.
        options: Its own keys, which a method string holds beside those of the method.
    """
    check_new_name("proposer", name, ["none", *PROPOSERS])
    _refuse_shared_keys(METHODS["sjd"], name, options or {})  # every rule has these keys
    PROPOSERS[name] = ProposerType(proposer, dict(options or {}))


def _refuse_shared_keys(kind: MethodType, proposer: str, options: Mapping[str, Option]) -> None:
    if shared := sorted(kind.options.keys() & options):
        raise VargenError(
            f"The method {kind.name} and the proposer {proposer} both have an option named "
            f"{shared[0]}. Rename the proposer's."
        )


def method_names(model: Model | None = None) -> list[str]:
    """Every registered name, or those that suit a model."""
    load_installed()
    return [name for name, kind in METHODS.items() if model is None or kind.builder(model)]


def ready_methods(model: Model) -> list[str]:
    """The names that run on a model with no option given."""
    alone = not _second_model(model).get("draft")
    return [name for name in method_names(model) if not (alone and METHODS[name].needs_draft)]


def _second_model(model: Model) -> dict[str, Any]:
    """The model's own options for a method that needs two models."""
    if isinstance(model, ScaleModel):
        return {"draft": model.companion, "steps": model.handover}
    return {"draft": model.companion} if isinstance(model, ContinuousModel) else {}


def default_method(model: Model) -> str:
    """The first of `DEFAULTS` that suits the model."""
    return next(name for name in DEFAULTS if METHODS[name].builder(model))


def spell(value: Any) -> str:
    """A value as a method string writes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Method:
    """A method with the options that were given. `str` gives its canonical string."""

    kind: MethodType
    given: Mapping[str, Any]

    def __str__(self) -> str:
        pairs = [f"{key}={spell(self.given[key])}" for key in self.accepted if key in self.given]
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
        if not self.draft or self.kind.needs_draft:
            return self.kind.label
        return f"{self.kind.label.removesuffix(' on Jacobi drafts')} on drafts of {self.draft}"

    @property
    def proposer(self) -> ProposerType | None:
        """The registered proposer that `draft` names, if it names one."""
        return PROPOSERS.get(self.draft or "")

    @property
    def accepted(self) -> dict[str, Option]:
        """The options that it takes: its own, then its proposer's."""
        if self.proposer:
            return {**self.kind.options, **self.proposer.options}
        return {**self.kind.options, **({"sweeps": SWEEPS} if self.takes_sweeps else {})}

    @property
    def takes_sweeps(self) -> bool:
        """Whether `draft` may name a drafter, and the method has no `sweeps` of its own."""
        own = self.proposer or self.kind.needs_draft or "sweeps" in self.kind.options
        return bool(self.draft and not own)

    @property
    def options(self) -> dict[str, Any]:
        """Every option's value, defaults included. Those that follow the machine are None."""
        return {
            key: self.given.get(key, None if option.follows_machine else option.default)
            for key, option in self.accepted.items()
        }

    @property
    def draft(self) -> str | None:
        """The second model or the proposer that is named, if there is one."""
        draft = self.given.get("draft")
        return None if str(draft).lower() == "none" else draft

    def explicit(self) -> Method:
        """The same method with its defaults written out, so that it outlives a change of them."""
        return Method(
            self.kind, {k: value for k, value in self.options.items() if value is not None}
        )

    def pinned(self, device: str) -> Method:
        """Like `explicit`, with nothing left to the clock on this type of device."""
        return self._with_defaults(device, tunes=False).explicit()

    def resolved(self, loaded_model: LoadedModel) -> Method:
        """The same method, with the defaults that follow the machine written out.

        A `tuned` option stays open only where it cannot change the picture. To learn that, this
        reads the weights, as a back end may fall back to another while it loads.
        """
        tuned = any(one.tuned and key not in self.given for key, one in self.accepted.items())
        return self._with_defaults(
            loaded_model.device.type, tuned and loaded_model.backend.batch_invariant
        )

    def _with_defaults(self, device: str, tunes: bool) -> Method:
        defaults = {
            key: value
            for key, option in self.accepted.items()
            if option.follows_machine and not (tunes and option.tuned)
            if (value := option.default_on(device)) is not None
        }
        return Method(self.kind, {**defaults, **self.given})

    def check(self, model: Model) -> Callable[..., Decoder]:
        """Refuse a model that it does not suit. Returns what makes its decoder."""
        if (build := self.kind.builder(model)) is None:
            raise VargenError(
                f"The method {self.name} does not suit {model.name}. "
                f"Choose from: {', '.join(method_names(model))}."
            )
        for key in self.given:
            if self.accepted[key].only not in (None, model.kind):
                raise VargenError(f"{self.name}'s option {key} is not for {model.name}. Omit it.")
        return build

    def fitted(self, model: Model) -> Method:
        """`check`, then fill in the second model and when it takes over, if one is needed."""
        self.check(model)
        if not self.kind.needs_draft:
            return self
        own = _second_model(model)
        if not (self.draft if "draft" in self.given else own.get("draft")):
            raise VargenError(
                f"{self.name} needs two models, and {model.name} has no smaller one by default. "
                f"Name the other, as in {self.name}:draft=MODEL."
            )
        return Method(
            self.kind, {k: own[k] for k in own if k in self.kind.options} | {**self.given}
        )

    def decoder(self, setup: Setup) -> Decoder:
        """A decoder for one batch."""
        model, options = setup.loaded_model.model, self.resolved(setup.loaded_model).options
        if proposer := self.proposer:
            own = {key: options[key] for key in proposer.options}
            setup = replace(setup, proposer=partial(proposer.build, **own))
        elif self.takes_sweeps:
            setup = replace(setup, sweeps=options["sweeps"])
        return self.check(model)(
            setup, **{key: options[key] for key in self.kind.options_for(model)}
        )


def parse_method(text: str | Method, model: Model | None = None) -> Method:
    """Read a method string. A mistake raises `VargenError`, naming the nearest valid choice.

    Args:
        model: Only what suits it is suggested. `Method.check` refuses what does not.
    """
    if isinstance(text, Method):
        return text
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise VargenError(
            f"A method is a string of up to {MAX_CHARACTERS} characters, such as "
            f"'mc-sjd:window=32', not {quoted(text)}."
        )
    name, _, rest = text.partition(":")
    if name.strip().lower() not in METHODS or "draft" in rest.lower():
        load_installed()  # only now, as looking through every package takes a while
    if (kind := METHODS.get(name.strip().lower())) is None:
        raise UnknownInMethod(str(unknown("method", name.strip(), method_names(model))), text)
    pairs = [pair.partition("=") for pair in rest.split(",") if pair.strip()]
    texts = [(key.strip().lower().replace("-", "_"), value.strip()) for key, _, value in pairs]
    drafts = {key: value for key, value in texts if key == "draft" and key in kind.options}
    drafted = Method(kind, drafts)
    if drafted.proposer:
        _refuse_shared_keys(kind, drafts["draft"], drafted.proposer.options)
    accepted, given = drafted.accepted, dict[str, Any]()
    for key, value in texts:
        if key not in accepted:
            raise UnknownInMethod(_unknown_option(drafted, key, model), text)
        if not value:
            raise VargenError(f"The option {key} needs a value. Write {kind.name}:{key}=VALUE.")
        if key in given:
            raise VargenError(f"The option {key} is given twice in {quoted(text)}. Keep one.")
        given[key] = accepted[key].parse(key, value, kind.name)
    return Method(kind, given)


def _unknown_option(method: Method, key: str, model: Model | None) -> str:
    if model is not None:
        method.check(model)  # no option would help
    if key == "sweeps" and "tree" in method.accepted:
        return "sweeps are a drafter's passes. Name one with draft=, or omit sweeps."
    kinds = (None, model and model.kind)
    if keys := [name for name, option in method.accepted.items() if option.only in kinds]:
        return str(unknown(f"{method.name} option", key, keys))
    if model is None and method.accepted:
        return f"{method.name} has no option {quoted(key)}. Omit it."
    whose = f" for {model.name}" if model and method.accepted else ""
    return f"{method.name} has no options{whose}. Write just {method.name!r}."
