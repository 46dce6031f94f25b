"""The methods that a visitor may ask for. Any value that a refusal advises is then accepted."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from vargen.acceleration import Method, default_method, method_names, parse_method
from vargen.acceleration.registry import MAX_CHARACTERS, PROPOSERS, MethodType, Option
from vargen.acceleration.rules.lantern import MAX_TABLE_ENTRIES
from vargen.models.base import Model
from vargen.pipeline import VargenPipeline
from vargen.runtime.drafts import bundled_drafters
from vargen.runtime.requests import check_drafter
from vargen.utils.errors import VargenError, quoted

# The options that a step's memory grows with.
CEILINGS = {"window": 64, "k": 1024, "group": 256}
MAX_ROW_WINDOW = 16  # with a `lag`, every open row has a window of its own
DRAFTED = ("exact", "mc-sjd")  # listed once more for each drafter; any other takes `draft=` too

Pipelines = Mapping[str, VargenPipeline]
_drafters = lru_cache(maxsize=16)(bundled_drafters)


def offered_methods(model: Model) -> list[str]:
    """The method strings to list for a model."""
    listed = []
    for name in method_names(model):
        drafters = _drafters(model) if name in DRAFTED else ()
        listed += [name, *(f"{name}:draft={drafter}" for drafter in drafters)]
    return listed


def offered_options(kind: MethodType, model: Model) -> dict[str, Option]:
    """A method's options, within the limits of the library, the model and the demo at once."""
    ceilings = CEILINGS | ({"window": MAX_ROW_WINDOW} if "lag" in kind.options else {})
    layout, codes = model.layout(), model.core.vocab_size
    ceilings["k"] = min(ceilings["k"], codes - 1, MAX_TABLE_ENTRIES // codes)
    if kind.name in ("ar", "locality", "code", "cspd"):
        scales = len(layout.to_layers(layout.cell_positions()))
        ceilings["steps"] = scales - 1 if scales > 1 else layout.rows * layout.columns
    options = {key: kind.options[key] for key in kind.options_for(model)}
    for key, option in list(options.items()):
        if key in ceilings and option.limits:
            low, high = option.limits
            options[key] = replace(option, limits=(low, min(high, ceilings[key])))
    return options


def offered_drafts(kind: MethodType, model: Model, pipelines: Pipelines) -> list[str]:
    """What `draft=` may name: what is bundled, or was named at start-up."""
    models = [name for name, other in pipelines.items() if _can_draft(other.model, model)]
    return models if kind.needs_draft else [*_drafters(model), *models, *PROPOSERS, "none"]


def choose_method(text: object, model: Model, pipelines: Pipelines) -> Method:
    """Read a visitor's method string; None stands for the model's default."""
    text = default_method(model) if text is None else text
    if isinstance(text, str) and len(text) <= MAX_CHARACTERS:
        _check_numbers(text, model)
    # Fitting may name a second model, which counts too.
    method = parse_method(text).fitted(model)  # type: ignore[arg-type]
    if method.draft and method.draft not in (
        drafts := offered_drafts(method.kind, model, pipelines)
    ):
        cause = "was not named at start-up"
        if method.draft in pipelines:
            cause = f"cannot draft for {model.name}"
        raise VargenError(
            f"{method.name} would load {quoted(method.draft)}, which {cause}. "
            f"Set draft to one of: {', '.join(drafts)}."
        )
    return method


def _check_numbers(text: str, model: Model) -> None:
    """Before the library does, which would advise a value within its own, wider limits."""
    name, _, pairs = text.partition(":")
    method = parse_method(name)
    method.check(model)
    options = offered_options(method.kind, model)
    for pair in pairs.split(","):
        key, _, value = (part.strip() for part in pair.partition("="))
        key = key.lower()
        if value and key in options and options[key] != method.kind.options[key]:
            try:
                options[key].parse(key, value)
            except VargenError as error:
                limit = options[key].values.partition(" to ")[2]
                raise VargenError(
                    f"The demo limits {method.name}'s {key} to {limit}: {error}"
                ) from None


def _can_draft(other: Model, model: Model) -> bool:
    with suppress(VargenError):
        check_drafter(model, other, model.layout())
        return True
    return False
