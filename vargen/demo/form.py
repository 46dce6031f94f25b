"""The form that Generate and Race share: what it offers for each model, and how it is read."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vargen.acceleration import default_method, method_names, parse_method
from vargen.acceleration.registry import PROPOSERS
from vargen.demo import views
from vargen.demo.racing import default_rivals
from vargen.demo.service import LIMITS
from vargen.models.base import Model
from vargen.serving.requests import ImageRequest
from vargen.serving.served_model import ServedModel
from vargen.serving.service import Service
from vargen.utils.sampling import check_number

DRAFTED = ("exact", "mc-sjd")  # listed once more for each drafter; any other takes `draft=` too


@dataclass(frozen=True)
class Slider:
    """A number's box and its slider, with the value that they start at."""

    label: str
    min: float
    max: float
    step: float
    value: float

    def read(self, text: Any) -> Any:
        """The number in the box. A mistake names the box and its range."""
        whole = self.step == 1
        with suppress(OverflowError, TypeError, ValueError):  # what stays text is refused below
            text = float(text)
            text = int(text) if text.is_integer() else text
        number = check_number(self.label, text, self.min, self.max, whole)
        return number if whole else float(number)


def sliders(model: Model) -> dict[str, Slider]:
    """Those that mean something for a model, by `Service.check`'s keywords."""
    most = LIMITS.max_n
    found = {"images": Slider("Images", 1, most, 1, most if views.small(model) else 1)}
    for key, label, low, high, step in (
        ("guidance_scale", "Guidance (CFG)", 1, 20, 0.1),
        ("temperature", "Temperature", 0, 2, 0.05),
        ("top_k", "Top-k (0 keeps all)", 0, max(model.code_parts), 1),
        ("top_p", "Top-p", 0.01, 1, 0.01),
    ):
        if key not in model.unused_settings:
            value = max(getattr(model.defaults, key), low)
            found[key] = Slider(label, low, max(high, value), step, value)
    return found


def render_form(service: Service, action: str, titles: Sequence[str]) -> str:
    """The form, with a list of methods for each title. `form.js` fills it in from the presets."""
    presets, labels = {}, dict[str, str]()
    for name, served in service.models.items():
        model = served.pipe.model
        numbers = sliders(model)
        labels |= {key: slider.label for key, slider in numbers.items()}
        presets[name] = {
            "prompt": "".join(model.examples[:1]),
            "sliders": {key: vars(slider) for key, slider in numbers.items()},
            "usual": default_rivals(model) if len(titles) > 1 else [default_method(model)],
            "methods": {one: _takes(one, served) for one in offered_methods(served)},
            "examples": views.examples(model),
            "about": views.model_card(served.pipe),
        }
    return views.render("form", presets=presets, labels=labels, action=action, titles=titles)


def offered_methods(served: ServedModel) -> list[str]:
    """The method strings to list for a model."""
    drafted = ["", *(f":draft={drafter}" for drafter in served.drafters)]
    names = method_names(served.pipe.model)
    return [name + draft for name in names for draft in drafted if name in DRAFTED or not draft]


def _takes(choice: str, served: ServedModel) -> dict[str, Any]:
    """The keys that may follow a listed method, and those that each of its drafts adds."""
    method = parse_method(choice)
    drafts = served.choices(method.kind)
    return {
        "keys": [key for key in served.options(method.kind) if key not in method.given],
        "drafts": {one: [*PROPOSERS[one].options] if one in PROPOSERS else [] for one in drafts},
    }


def read_form(service: Service, fields: dict[str, Any], methods: Sequence[str]) -> ImageRequest:
    """Check what the form sent: its boxes by their names, and a string for each method."""
    model = service.model(fields.get("model")).pipe.model
    values = {key: fields.get(key) for key in ("prompt", "model", "seed", "negative_prompt")}
    values |= {key: one.read(fields[key]) for key, one in sliders(model).items() if key in fields}
    return service.check(methods=methods, **values)
