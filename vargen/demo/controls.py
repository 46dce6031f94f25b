"""The form that Generate and Race share. `page.js` makes it follow the chosen model."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from vargen.demo import views
from vargen.demo.encoding import SMALL_SIDE
from vargen.demo.requests import MAX_IMAGES, offered_methods
from vargen.models.base import Model
from vargen.serving.requests import ImageRequest
from vargen.serving.service import Service

# For events that only change the form. They skip the queue, so they work while it is full.
AT_ONCE: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}
LIST: dict[str, Any] = {"min_width": 120, "elem_classes": "vg-list"}
BOX: dict[str, Any] = {"max_lines": 1, "min_width": 130}


def panel(value: str = "", **options: Any) -> gr.HTML:
    """HTML that `views` rendered."""
    bare: dict[str, Any] = {"apply_default_css": False, "js_on_load": None}
    return gr.HTML(value, **bare | options)


def slider(label: str, low: float, high: float, step: float, **options: Any) -> gr.Slider:
    """Without Gradio's reset button, which knows only the first model's value."""
    return gr.Slider(low, high, step=step, label=label, buttons=[], **options)


def method_string(name: object, options: object) -> str:
    """The two boxes as one string. The name may have come with options of its own."""
    name, options = str(name or ""), str(options or "").strip()
    return f"{name}{',' if ':' in name else ':'}{options}" if options else name


class MethodPicker:
    """A method, its options as a method string spells them, and a card that explains both."""

    def __init__(self, title: str, service: Service, model: gr.Dropdown) -> None:
        with gr.Row():
            # Any value passes Gradio's check: ours knows the model, and words it better.
            self.name = gr.Dropdown(label=title, allow_custom_value=True, **LIST)
            self.options = gr.Textbox(label=f"{title} options", placeholder="key=value,...", **BOX)
        self.card = panel()

        def explain(model: str, name: str, options: str) -> str:
            return views.method_card(method_string(name, options), model, service)

        gr.on(
            [model.change, self.name.change, self.options.blur, self.options.submit],
            explain,
            [model, self.name, self.options],
            self.card,
            js="(...values) => vargen.clip(values.slice(0, 3))",
            trigger_mode="always_last",
            **AT_ONCE,
        )


class Form:
    """Two columns of controls: the prompt with its buttons, and the settings.

    Args:
        tab: The element id of the tab's content.
        titles: One for each method to choose.
        usual: Gives the methods that a model starts with.
    """

    def __init__(
        self,
        service: Service,
        tab: str,
        action: str,
        titles: Sequence[str],
        usual: Callable[[Model], Sequence[str]],
    ) -> None:
        self.service, self.tab, self.usual, self.single = service, tab, usual, len(titles) == 1
        names = list(service.models)
        with gr.Column(elem_classes=["vg-form", "vg-ask"], min_width=0):
            self.prompt = gr.Textbox(label="Prompt", max_lines=4, elem_classes="vg-prompt")
            self.examples = panel()
            with gr.Row(elem_classes="vg-actions"):
                self.start = gr.Button(
                    action, variant="primary", scale=3, min_width=120, elem_classes="vg-start"
                )
                self.stop = gr.Button("Stop", scale=1, min_width=80)
        with gr.Column(elem_classes=["vg-form", "vg-settings"], min_width=0):
            with gr.Row():
                self.model = gr.Dropdown(
                    names, value=names[0], label="Model", filterable=False, **LIST
                )
                self.seed = gr.Textbox(label="Seed", placeholder="random", **BOX)
            self.about = panel()
            self.pickers = [MethodPicker(title, service, self.model) for title in titles]
            self.images = slider("Images", 1, MAX_IMAGES, 1, visible=self.single)
            with gr.Accordion("Sampling", open=False):
                self.sampling = {
                    "guidance_scale": slider("Guidance (CFG)", 1, 20, 0.1),
                    "temperature": slider("Temperature", 0, 2, 0.05),
                    "top_k": slider("Top-k (0 keeps all)", 0, 1, 1, precision=0),
                    "top_p": slider("Top-p", 0.01, 1, 0.01),
                }
                self.reset = gr.Button("Use the model's defaults", size="sm")
                self.negative = gr.Textbox(label="Negative prompt", max_lines=2)
        self._follow_model({name: self._preset(name) for name in names})

    @property
    def inputs(self) -> set[Any]:
        """The controls that `request` reads."""
        return {self.model, self.seed, self.negative, *self._fields, *self._methods}

    def request(self, values: dict[Any, Any]) -> ImageRequest:
        """Check the form's values."""
        return self.service.check(
            values[self.prompt],
            values[self.model],
            [method_string(values[one.name], values[one.options]) for one in self.pickers],
            values[self.seed],
            values[self.images] if self.single else 1,
            values[self.negative],
            **{key: values[control] for key, control in self.sampling.items()},
        )

    @property
    def _fields(self) -> list[Any]:
        return [self.prompt, self.images, *self.sampling.values()]

    @property
    def _methods(self) -> list[Any]:
        return [part for picker in self.pickers for part in (picker.name, picker.options)]

    def _preset(self, name: str) -> dict[str, Any]:
        """What the form starts with for a model; its `fields` go with `_fields`."""
        pipe = self.service.models[name].pipe
        model = pipe.model
        small = max(model.grid) * model.scale <= SMALL_SIDE
        fields: list[dict[str, Any]] = [
            {"value": "".join(model.examples[:1])},
            {"value": MAX_IMAGES if small else 1},
        ]
        ends = {"guidance_scale": 20, "temperature": 2, "top_k": max(model.code_parts), "top_p": 1}
        for key, control in self.sampling.items():
            value = max(getattr(model.defaults, key), control.minimum)
            fields.append({"value": value, "maximum": max(ends[key], value)})
        return {
            "fields": fields,
            "methods": list(self.usual(model)),
            "choices": offered_methods(self.service.models[name]),
            "cards": [views.examples(model), views.model_card(pipe)],
        }

    def _follow_model(self, presets: dict[str, dict[str, Any]]) -> None:
        name, first = next(iter(presets.items()))
        for control, settings in zip(self._fields, first["fields"], strict=True):
            for key, value in settings.items():
                setattr(control, key, value)
        self.examples.value, self.about.value = first["cards"]
        for picker, method in zip(self.pickers, first["methods"], strict=True):
            picker.name.choices = [(choice, choice) for choice in first["choices"]]
            picker.name.value = method
            picker.card.value = views.method_card(method, name, self.service)

        following = [*self._fields, *self._methods]
        arguments = f"{json.dumps(self.tab)}, {json.dumps(presets)}"
        self.model.change(
            None,
            [self.model, *following],
            [*following, self.examples, self.about],
            js=f"(name, ...values) => vargen.follow({arguments}, name, values)",
            **AT_ONCE,
        )
        defaults = {
            name: [field["value"] for field in preset["fields"][-len(self.sampling) :]]
            for name, preset in presets.items()
        }
        script = f"name => ({json.dumps(defaults)})[name]"
        self.reset.click(None, self.model, list(self.sampling.values()), js=script, **AT_ONCE)
