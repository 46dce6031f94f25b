"""`/generate` and `/race` for programs. An argument that is left out takes the model's default."""

from __future__ import annotations

import html
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from vargen.demo import comparison, racing
from vargen.demo.drawing import Frame
from vargen.demo.pictures import png_base64
from vargen.demo.service import DemoService
from vargen.demo.task import Update
from vargen.utils.errors import VargenError


@contextmanager
def messages() -> Iterator[None]:
    """Report a caller's mistake. Gradio reads the message as HTML, so it is escaped."""
    try:
        yield
    except VargenError as error:
        text = html.escape(str(error), quote=False).encode(errors="replace").decode()
        raise gr.Error(text, print_exception=False) from None


def add_api(service: DemoService) -> None:
    """Add the routes to the `gr.Blocks` that is being built."""

    def generate(
        prompt: str,
        model: str | None = None,
        method: str | None = None,
        seed: int | None = None,
        images: int | None = None,
        negative_prompt: str | None = None,
        guidance_scale: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Iterator[dict]:
        """Draw images. Replies stream, and the last has the state `done`."""
        sampling = _sampling(negative_prompt, guidance_scale, temperature, top_k, top_p)
        with messages():
            request = service.check(prompt, model, [method], seed, images, **sampling)
            for update in service.generate(request):
                yield _reply(update) | {"images": [_frame(frame) for frame in update.work]}

    def race(
        prompt: str,
        model: str | None = None,
        left: str | None = None,
        right: str | None = None,
        seed: int | None = None,
        negative_prompt: str | None = None,
        guidance_scale: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Iterator[dict]:
        """Time two methods on one prompt and seed."""
        sampling = _sampling(negative_prompt, guidance_scale, temperature, top_k, top_p)
        with messages():
            usual = racing.default_rivals(service.model(model).pipe.model)
            methods = [left or usual[0], right or usual[1]]
            request = service.check(prompt, model, methods, seed, **sampling)
            for update in service.race(request):
                reply = _reply(update)
                if update.state == "done":
                    reply["identical"] = racing.identical(update.work)
                    reply["faster"] = comparison.by_seconds(update.work, request.pipe.device).winner
                    reply["lanes"] = [_lane(lane) for lane in update.work]
                yield reply

    for route in (generate, race):
        gr.api(route, api_name=route.__name__, concurrency_limit=None)


def _sampling(*values: object) -> dict[str, Any]:
    keys = ("negative_prompt", "guidance_scale", "temperature", "top_k", "top_p")
    return dict(zip(keys, values, strict=True))


def _reply(update: Update) -> dict[str, Any]:
    return {"state": update.state, "ahead": update.ahead, "warnings": list(update.notes)}


def _frame(frame: Frame) -> dict[str, Any]:
    return {
        "seed": frame.seed,
        "settled": frame.share,
        "steps": frame.steps,
        "seconds": frame.seconds,
        "window": frame.result and frame.result.stats.window,
        "png": frame.image and png_base64(frame.image, getattr(frame.result, "settings", None)),
    }


def _lane(lane: racing.Lane) -> dict[str, Any]:
    frame = Frame.of(lane.result)
    timings = {"method": str(lane.method), "runs": list(lane.runs), "times": lane.times}
    return _frame(frame) | timings | {"map": frame.chart and png_base64(frame.chart)}
