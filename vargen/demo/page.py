"""The page: its three tabs, and what their buttons do."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from typing import Any

import gradio as gr

from vargen.demo import views
from vargen.demo.api import add_api
from vargen.demo.editing import redraw
from vargen.demo.form import read_form, render_form
from vargen.demo.service import DemoService
from vargen.utils.errors import VargenError

LOST = "The demo's server did not answer. Check that it is running, and try again."
HIDDEN: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}


def build_page(service: DemoService, report: str | None) -> gr.Blocks:
    """The page and the API, ready to launch.

    It has no `gr.State`, for which each idle tab would hold one of a browser's six connections.
    """
    with gr.Blocks(title="vargen", analytics_enabled=False) as page:
        _panel(views.render("header"))
        _add_tab(service, "Generate", "Generate", ["Method"])
        _add_tab(service, "Race", "Start the race", ["Left", "Right"])
        with gr.Tab("Benchmark"):
            shown = views.render("benchmark", report=report, style=views.asset("report.css"))
            _panel(shown, elem_id="vg-benchmark")

        def explain(method: str, model: str) -> str:
            return views.method_card(method, model, service)

        gr.api(explain, api_name="explain", queue=False, api_visibility="undocumented")
        add_api(service)
    return page.queue(api_open=False, max_size=2 * service.limits.max_queue)


def _panel(html: str, script: str | None = None, **options: Any) -> gr.HTML:
    return gr.HTML(html, apply_default_css=False, js_on_load=script, **options)


def _add_tab(service: DemoService, name: str, action: str, titles: list[str]) -> None:
    """A form and its results. A mistake is shown above them, and leaves them as they are."""
    racing, tab = len(titles) > 1, f"vg-{name.lower()}"
    with gr.Tab(name), gr.Column(elem_id=tab, elem_classes="vg-tab"):
        form = _panel(render_form(service, action, titles), views.asset("form.js"))
        with gr.Column(elem_classes="vg-output", min_width=0):
            lost = json.dumps(views.failure(VargenError(LOST)))
            listen = "element.closest('.vg-tab').addEventListener"
            notice = _panel("", f"{listen}('vg-lost', () => props.value = {lost})")
            stage = _panel(
                views.render("no_race" if racing else "no_images"),
                views.asset("stage.js") + views.asset("replay.js" if racing else "paint.js"),
            )

    def start(visitor: gr.Request, sent: gr.EventData) -> Iterator[Any]:
        try:
            methods = sent.methods[: len(titles)]
            request, edit, last = read_form(service, sent.fields, methods), None, None
            if sent.edit and not racing:
                request, edit = redraw(request, sent.edit)
            work = service.race if racing else service.generate
            for update in work(request, (visitor.session_hash, tab)):
                # Gradio can end a generator only at a yield, so an idle tick yields too.
                if update == last:
                    yield gr.skip()
                    continue
                html = views.results(request, update, edit)
                yield {stage: html} if last else {stage: html, notice: ""}
                last = update
        except Exception as error:
            if not isinstance(error, VargenError):
                logging.getLogger(__name__).exception("A request failed.")
            yield {notice: views.failure(error)}
        yield gr.skip()  # Gradio repeats the last value, which may be later than the next request's

    def stop(visitor: gr.Request) -> None:
        service.stop((visitor.session_hash, tab))

    drawing = form.submit(
        start,
        outputs=[stage, notice],
        trigger_mode="multiple",  # a press during a drawing replaces it
        concurrency_limit=None,  # the service keeps the queue, so mistakes need not wait in it
        **HIDDEN,
    )
    for after, event in ((drawing.then, "vg-ended"), (drawing.failure, "vg-lost")):
        tell = f"() => {{ document.getElementById('{tab}').dispatchEvent(new Event('{event}')) }}"
        after(None, js=tell, **HIDDEN)
    form.stop(stop, queue=False, **HIDDEN)
