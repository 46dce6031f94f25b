"""A model that was loaded at the start, and the methods that a request may ask of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from vargen.acceleration import Method, default_method, parse_method
from vargen.acceleration.registry import MAX_CHARACTERS, PROPOSERS, MethodType, Option
from vargen.acceleration.rules.lantern import MAX_TABLE_ENTRIES
from vargen.models.layout import ScaleLayout
from vargen.pipeline import VargenPipeline
from vargen.runtime.drafts import bundled_drafters
from vargen.runtime.requests import check_drafter
from vargen.serving.limits import Limits
from vargen.serving.paths import PATH_SETTINGS, PublicNames
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import user_path
from vargen.utils.sampling import check_number


class ServedModel:
    """A request can make it load nothing that was not named at the start, or bundled.

    Args:
        methods: Those that were named at the start. Their options are trusted.
        others: Models that a request may name as its draft, if they can be one.

    Attributes:
        name: What clients call it.
        methods: Those that suit it, or else its own. The first is the default.
        size: The width and height that it draws by default.
        drafters: The bundled ones.
    """

    def __init__(
        self,
        name: str,
        pipe: VargenPipeline,
        methods: Sequence[Method],
        others: Mapping[str, VargenPipeline],
        limits: Limits,
        names: PublicNames,
    ) -> None:
        self.pipe, self._limits, self._names, model = pipe, limits, names, pipe.model
        suited = [method for method in methods if method.kind.builder(model)]
        own = parse_method(default_method(model))
        self.methods = [method.fitted(model) for method in suited or [own]]
        self._trusted = {pair for one in self.methods for pair in one.given.items()}
        for key in PATH_SETTINGS:
            names.add(pipe.source.get(key), name if key == "model" else None)
        for method in self.methods:
            for key, value in method.given.items():
                names.add(value if method.accepted[key].values == "text" else None)
        if user_path(name).is_absolute():  # it may spell the model's path in another way
            names.add(name)
        self.name = name if names.public(name) == name else names.public(name).removeprefix("./")
        self.size = model.grid[1] * model.scale, model.grid[0] * model.scale
        self.drafters = bundled_drafters(model)
        self._others = {key: self._can_draft(other) for key, other in others.items()}

    def options(self, kind: MethodType) -> dict[str, Option]:
        """A method's options, within the library's, the model's and the front end's limits."""
        model, ceilings = self.pipe.model, self._limits.ceilings("lag" in kind.options)
        layout, codes = model.layout(), model.core.vocab_size
        ceilings["k"] = min(ceilings["k"], codes - 1, MAX_TABLE_ENTRIES // codes)
        if kind.name in ("ar", "locality", "code", "cspd") and "steps" in kind.options:
            cells = layout.cell_positions().numel()
            ceilings["steps"] = len(layout.sides) - 1 if isinstance(layout, ScaleLayout) else cells
        options = {key: kind.options[key] for key in kind.options_for(model)}
        for key, option in list(options.items()):
            if key in ceilings and option.limits:
                low, high = option.limits
                options[key] = replace(option, limits=(low, min(high, ceilings[key])))
        return options

    def choices(self, kind: MethodType, key: str = "draft") -> list[str]:
        """What a text option may name, besides its default. Any other might be a path or hub id."""
        named = sorted(self._names.public(value) for k, value in self._trusted if k == key)
        if key == "draft":
            named += [name for name, can in self._others.items() if can]
            named = named if kind.needs_draft else [*self.drafters, *named, *PROPOSERS, "none"]
        return list(dict.fromkeys(named))

    def method(self, text: object) -> Method:
        """The method that a request names, or the default. What a refusal advises is accepted."""
        if text is None:
            return self.methods[0]
        if isinstance(text, str) and len(text) <= MAX_CHARACTERS:
            self._check_numbers(text)
        # Fitting may name a second model, which counts too.
        method = parse_method(text, self.pipe.model).fitted(self.pipe.model)  # type: ignore[arg-type]
        given = dict(method.given)
        for key, value in method.given.items():
            option = method.accepted[key]
            if option.values != "text" or value == option.default:
                continue
            given[key], choices = self._names.private(value), self.choices(method.kind, key)
            if self._names.public(given[key]) not in choices and (key != "draft" or method.draft):
                cause = "was not loaded at the start"
                if value in self._others:
                    cause = f"cannot draft for {self.name}"
                raise VargenError(
                    f"{method.name} would load {quoted(value)}, which {cause}. "
                    f"Set {key} to one of: {', '.join(choices) or 'its default'}."
                )
        return Method(method.kind, given)

    def _check_numbers(self, text: str) -> None:
        """Before the library does, which would advise a value within its own, wider limits."""
        name, _, pairs = text.partition(":")
        method = parse_method(name, self.pipe.model)
        method.check(self.pipe.model)
        options = self.options(method.kind)
        for pair in pairs.split(","):
            key, _, word = (part.strip().lower() for part in pair.partition("="))
            option, own = options.get(key), method.kind.options.get(key)
            if not (word and option and own and option.limits and option != own):
                continue
            with suppress(VargenError):
                value = own.parse(key, word)
                if value in (own.default, own.cpu) or (key, value) in self._trusted:
                    continue
            try:
                check_number(key, option.parse(key, word), *option.limits)
            except VargenError as error:
                limit = f"This server limits {method.name}'s {key} to {option.limits[1]}"
                raise VargenError(f"{limit}: {error}") from None

    def _can_draft(self, other: VargenPipeline) -> bool:
        with suppress(VargenError):
            check_drafter(self.pipe.model, other.model, self.pipe.model.layout())
            return True
        return False
