"""The models and methods that were loaded at the start. A request can name no others."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from vargen.acceleration import Method, default_method, method_names, parse_method
from vargen.acceleration.registry import PROPOSERS
from vargen.pipeline import VargenPipeline
from vargen.server.errors import ApiError, blaming, invalid
from vargen.server.limits import Limits
from vargen.utils.errors import VargenError, quoted

_OPENAI_MODEL = re.compile(r"(dall-e|gpt-image|chatgpt-image)-[\w.-]+")
_SIZE = re.compile(r"\s*([0-9]{1,9})\s*[x×]\s*([0-9]{1,9})\s*", re.IGNORECASE)
# Besides the window, a step's memory grows with these options.
_CEILINGS = {"k": 1024, "group": 256}
MAX_AREA = 1.25  # times the model's own, for a size that is drawn as it is asked for

Size = tuple[int, int]  # width, height


class ServedModel:
    """One model, under the name that clients use.

    Attributes:
        methods: Those named at the start that suit it, or else its own. The first is the default.
        size: What it draws by default.
    """

    def __init__(self, name: str, pipe: VargenPipeline, methods: Sequence[Method]) -> None:
        self.name, self.pipe, model = name, pipe, pipe.model
        suited = [method for method in methods if method.kind.builder(model)]
        own = parse_method(default_method(model))
        self.methods = [method.fitted(model) for method in suited or [own]]
        self._vetted = {pair for one in (own, *self.methods) for pair in one.given.items()}
        self.size = model.grid[1] * model.scale, model.grid[0] * model.scale

    def method(self, text: str | None, limits: Limits) -> Method:
        """The method that a request names, within the limits, and with its window."""
        if text is None:
            return self.methods[0].resolved(self.pipe.network)
        with blaming("method"):
            method = parse_method(text).fitted(self.pipe.model)
        # With a lag, every open row has a window of its own.
        window = max(limits.max_window // (4 if "lag" in method.kind.options else 1), 1)
        for key, value in method.given.items():
            option = method.accepted[key]
            if (key, value) in self._vetted or value == option.default:
                continue
            if option.values == "text":  # it could be a path or a hub id
                loaded = sorted(str(v) for k, v in self._vetted if k == key)
                allowed = [*loaded, *(["none", *PROPOSERS] if key == "draft" else [])]
                if value not in allowed:
                    raise invalid(
                        "method",
                        f"{key}={quoted(value)} was not loaded at the start. Choose from: "
                        f"{', '.join(allowed) or 'its default'}; or restart with that --method.",
                    )
            elif (most := (_CEILINGS | {"window": window}).get(key)) and value > most:
                raise invalid("method", f"This server limits {method.name}'s {key} to {most}.")
        return method.resolved(self.pipe.network)

    def sizes(self, text: str, limits: Limits) -> tuple[Size, Size]:
        """The size to draw and the size to send, for a request's `size`."""
        if text.strip().lower() == "auto":
            return self.size, self.size
        width, height = self.size
        right = (
            f"Use auto, {width}x{height}, or another size of those proportions, such as "
            f"{width * 2}x{height * 2}, up to {limits.max_pixels:,} pixels."
        )
        found = _SIZE.fullmatch(text)
        asked = (int(found[1]), int(found[2])) if found else (0, 0)
        if not 0 < asked[0] * asked[1] <= limits.max_pixels:
            raise invalid("size", f"The size {quoted(text)} is not offered. {right}")
        if abs(asked[0] * height - asked[1] * width) < max(width, height):  # to within a pixel
            return self.size, asked
        try:
            self.pipe.model.layout(asked[1], asked[0])
        except VargenError as error:
            # A model that draws several shapes lists them.
            shapes = str(error).partition("for example")[2]
            others = f" It also draws, for example{shapes}" if shapes else ""
            message = f"{self.name} cannot draw {asked[0]}x{asked[1]}. {right}{others}"
            raise invalid("size", message) from error
        if asked[0] * asked[1] > (most := int(MAX_AREA * width * height)):
            raise invalid("size", f"Other proportions are drawn up to {most:,} pixels. {right}")
        return asked, asked

    def method_names(self) -> list[str]:
        """The methods that suit it."""
        return method_names(self.pipe.model)


def served_models(
    pipelines: Mapping[str, VargenPipeline], methods: Sequence[str]
) -> list[ServedModel]:
    """One for each pipeline. Every method must suit at least one."""
    if not pipelines:
        raise VargenError("There is no model to serve. Name at least one.")
    parsed = [parse_method(method) for method in methods]
    for method in parsed:
        if not any(method.kind.builder(pipe.model) for pipe in pipelines.values()):
            method.check(next(iter(pipelines.values())).model)
    return [ServedModel(name, pipe, parsed) for name, pipe in pipelines.items()]


def choose_model(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    """The model of that name. OpenAI's names, which front ends send unasked, mean the first."""
    for served in models:
        if served.name == name:
            return served
    if name is None or _OPENAI_MODEL.fullmatch(name):
        return models[0]
    names = ", ".join(served.name for served in models)
    message = f"The model {quoted(name)} is not served here. Choose from: {names}."
    raise ApiError(404, message, "model_not_found", "model")
