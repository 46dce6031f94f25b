"""The page's HTML, from the macros of `form.html` and `results.html`. Jinja escapes every value."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from vargen.acceleration import parse_method
from vargen.acceleration.registry import spell
from vargen.demo import comparison, racing
from vargen.demo.editing import Edit
from vargen.demo.pictures import SMALL_SIDE, data_url, order_map, png_base64
from vargen.demo.task import Update
from vargen.models.base import Model
from vargen.models.conditioning import imagenet
from vargen.models.conditioning.classes import ClassModel
from vargen.models.families.mini import MiniModel
from vargen.pipeline import VargenPipeline
from vargen.serving.requests import ImageRequest
from vargen.serving.service import Service
from vargen.utils.errors import UnknownPrompt, VargenError
from vargen.utils.files import slug

HERE = Path(__file__).parent
PROMISES = {
    "seed-identical": "The very image that plain sampling draws from this seed.",
    "lossless": "Another image from the same distribution.",
    "lossy": "It trades some quality for fewer steps.",
}
EXAMPLES = 8
MAX_TERMS_SHOWN = 8
MAX_SUBJECTS = 2000

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(HERE),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_environment.filters |= {"url": data_url, "png": png_base64, "slug": slug, "order_map": order_map}
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and keys keep their order


def asset(name: str) -> str:
    """A script or a style sheet of this package."""
    return (HERE / name).read_text(encoding="utf-8")


def small(model: Model) -> bool:
    """Whether its images are shown enlarged."""
    return max(model.grid) * model.scale <= SMALL_SIDE


def render(macro: str, template: str = "form.html", **values: Any) -> str:
    """One macro's HTML."""
    return str(getattr(_environment.get_template(template).module, macro)(**values))


def failure(error: Exception) -> str:
    """Why nothing was drawn. Only a visitor's own mistake is spelled out."""
    return render("failure", parts=_message(error), browse=isinstance(error, UnknownPrompt))


def examples(model: Model) -> str:
    """A few prompts to press, and a list to search if the model knows only certain ones."""
    every: dict[str, dict[str, list[str]]] = {text: {} for text in model.examples}
    noun = "examples"
    if isinstance(model, ClassModel):
        known = {names[0]: {"synonyms": names[1:]} for names in imagenet.class_names()}
        every = {name: known.get(name, {}) for name in map(model.describe, range(model.classes))}
        noun = "classes"
    elif isinstance(model, MiniModel):
        for group in model.config.terms.groups.values():
            if group.required:
                every, noun = group.terms, "subjects"
                break
    listed = every if len(every) <= MAX_SUBJECTS else {}
    return render("examples", first=model.examples[:EXAMPLES], every=listed, noun=noun)


def model_card(pipe: VargenPipeline) -> str:
    """A model's size and device, and the optional words of a model that `vargen train` made."""
    model, words = pipe.model, {}
    if isinstance(model, MiniModel):
        for name, group in model.config.terms.groups.items():
            if len(group.terms) <= MAX_TERMS_SHOWN and not group.required:
                # "on blue" for "blue background"; a bare "blue" would not choose it.
                words[name] = [
                    [*names.get("synonyms", ()), term][0] if term.endswith(f" {name}") else term
                    for term, names in group.terms.items()
                ]
    height, width = (side * model.scale for side in model.grid)
    return render("model_card", pipe=pipe, width=width, height=height, words=words)


def method_card(text: str, name: object, service: Service) -> str:
    """What a method promises, its options within the demo's limits, and any mistake in them."""
    method, mistake, rows = None, None, []
    try:
        served = service.model(name)
        pipe = served.pipe
        model, bare = pipe.model, parse_method(text.partition(":")[0])
        bare.check(model)
        method, defaults = bare, bare.resolved(pipe.loaded_model).options
        for key, option in served.options(method.kind).items():
            values = option.values
            if key == "draft":
                values = ", ".join(served.choices(method.kind))
            default = "" if defaults[key] is None else f"={spell(defaults[key])}"
            rows.append((key + default, option.help, values))
        method = served.method(text)
    except VargenError as error:
        mistake = _message(error)
    promise = method and PROMISES[method.guarantee]
    return render("method_card", method=method, promise=promise, rows=rows, mistake=mistake)


def results(request: ImageRequest, update: Update, edit: Edit | None) -> str:
    """A tab's results: images, a race under way, or a finished one."""
    rows, columns = request.pipe.model.grid
    shape = f"aspect-ratio: {columns} / {rows};"
    shape += "image-rendering: pixelated" * small(request.pipe.model)
    macro = partial(render, template="results.html", request=request, update=update, shape=shape)
    if len(request.methods) == 1:
        return macro("images", edit=edit)
    if update.state != "done":
        return macro("racing")
    lanes, pipe = update.work, request.pipe
    layout = pipe.model.layout()
    replays = [  # for replay.js
        {
            "times": lane.times,
            "layers": [grid.tolist() for grid in layout.to_layers(lane.result.settled)],
            "map": lane.result.settled_map.tolist(),
        }
        for lane in lanes
    ]
    return macro(
        "race",
        replays=replays,
        comparisons=[comparison.by_seconds(lanes, pipe.device), comparison.by_steps(lanes)],
        identical=racing.identical(lanes),
        same=float((lanes[0].result.tokens == lanes[1].result.tokens).float().mean()),
        pace=racing.replay_pace(lanes),
        toy=isinstance(pipe.model, MiniModel),
    )


def _message(error: Exception) -> list[str]:
    """Its text, cut so that every second part is a command."""
    if isinstance(error, UnknownPrompt):
        return [error.problem]
    if isinstance(error, VargenError):
        return re.split(r"`(vargen [^`]*)`", str(error).encode(errors="replace").decode())
    return ["The demo's terminal has the cause."]
