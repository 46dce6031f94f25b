"""The page: its three tabs, and what their buttons do."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from vargen.acceleration import default_method
from vargen.demo import views
from vargen.demo.api import add_api
from vargen.demo.controls import AT_ONCE, Form, panel
from vargen.demo.racing import default_rivals
from vargen.demo.requests import MAX_REQUESTS, redraw
from vargen.demo.service import DemoService
from vargen.utils.errors import VargenError

LOST = "The demo's server did not answer. Check that it is running, and try again."


def read_asset(name: str) -> str:
    """A script or a style sheet of this package."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def build_page(service: DemoService, report: str | None) -> gr.Blocks:
    """The page and the API, ready to launch."""
    with gr.Blocks(title="vargen", analytics_enabled=False) as page:
        panel(views.render("header"))
        with gr.Tab("Generate"), gr.Column(elem_id="vg-generate", elem_classes="vg-tab"):
            form = Form(
                service, "vg-generate", "Generate", ["Method"], lambda m: [default_method(m)]
            )
            _add_output(service, form)
        with gr.Tab("Race"), gr.Column(elem_id="vg-race", elem_classes="vg-tab"):
            form = Form(service, "vg-race", "Start the race", ["Left", "Right"], default_rivals)
            _add_output(service, form)
        with gr.Tab("Benchmark"):
            panel(views.benchmark(report), elem_id="vg-benchmark")
        add_api(service)
    return page.queue(api_open=False, max_size=4 * MAX_REQUESTS)


def _when_lost(html: str) -> str:
    """A panel's script: it shows this JavaScript expression once the server stops answering."""
    return f"element.closest('.vg-tab').addEventListener('vg-lost', () => props.value = {html});"


def _add_output(service: DemoService, form: Form) -> None:
    """The column of results. A mistake is shown above them, and leaves them as they are."""
    triggers = [form.start.click]
    with gr.Column(elem_classes="vg-output", min_width=0):
        notice = panel(js_on_load=_when_lost(json.dumps(views.failure(VargenError(LOST)))))
        halt = _when_lost("vargen.interrupted(props.value)")
        if form.single:
            work, view = service.generate, views.images
            stage = panel(views.render("no_images"), js_on_load=halt)
            editor = panel(views.render("editor"), js_on_load=read_asset("paint.js"))
            triggers.append(editor.submit)
        else:
            work, view = service.race, views.race
            stage = panel(views.render("no_race"), js_on_load=halt + read_asset("replay.js"))
    shown = gr.State(())  # the results on this visitor's page, which a redraw starts from

    def start(values: dict[Any, Any], visitor: gr.Request, event: gr.EventData) -> Iterator[Any]:
        try:
            request, last = form.request(values), None
            if isinstance(event.target, gr.HTML):  # the editor
                request = redraw(request, values[shown], event.image, event.cells)
            for update in work(request, (visitor.session_hash, form.tab)):
                # Gradio can end a generator only at a yield, so an idle tick yields too.
                if update.repeats(last):
                    yield gr.skip()
                    continue
                changes: dict[Any, Any] = {stage: view(request, update)}
                if form.single:
                    changes[shown] = tuple(frame.result for frame in update.work or ())
                yield changes if last else changes | {notice: ""}
                last = update
        except Exception as error:
            if not isinstance(error, VargenError):
                logging.getLogger(__name__).exception("A request failed.")
            yield {notice: views.failure(error)}
        yield gr.skip()  # Gradio repeats the last value, which may be later than the next request's

    def stop(visitor: gr.Request) -> None:
        service.stop((visitor.session_hash, form.tab))

    tab, inputs = json.dumps(form.tab), form.inputs | {shown}
    drawing = gr.on(
        triggers,
        start,
        inputs,
        [stage, notice, shown],
        js=f"(...values) => vargen.pressed({tab}, values.slice(0, {len(inputs)}))",
        trigger_mode="multiple",  # a press during a drawing replaces it
        show_progress="hidden",
        api_visibility="private",
        concurrency_limit=None,  # the service keeps the queue, so mistakes need not wait in it
    )
    drawing.then(None, js=f"() => vargen.ended({tab})", **AT_ONCE)
    drawing.failure(None, js=f"() => vargen.lost({tab})", **AT_ONCE)
    form.stop.click(stop, **AT_ONCE)
