"""The public object for serving: requests join and leave a running batch."""

from __future__ import annotations

from dataclasses import fields
from functools import partial
from typing import Any

import torch

from vargen.acceleration import Method
from vargen.pipeline import VargenPipeline
from vargen.runtime.call import Arguments, Call
from vargen.runtime.loop import Request
from vargen.runtime.outputs import Generated, check_output_type
from vargen.runtime.progress import Progress
from vargen.runtime.requests import refuse_unknown
from vargen.utils.errors import RequestError, VargenError
from vargen.utils.limits import MAX_BATCH

ARGUMENTS = [field.name for field in fields(Arguments)]
SHARED = ("method", "batch_size")


class Scheduler:
    """Continuous batching under one method. Use it from one thread at a time.

    At int8 each request draws exactly what it would draw alone. It keeps the device, precision and
    weights that the pipeline had when it was made.

    Args:
        method: By default the model's.
        batch_size: The most requests that run at once; the others wait, in order.
        output_type: For requests that name none.
    """

    def __init__(
        self,
        pipe: VargenPipeline,
        method: str | Method | None = None,
        batch_size: int | None = None,
        output_type: str = "pil",
    ) -> None:
        check_output_type(output_type)
        self._loaded, self._output_type = pipe.load_method(method), output_type
        loaded_model = self._loaded.loaded_model
        layout, sampling = loaded_model.model.layout(), loaded_model.model.defaults
        guides = "guidance_scale" not in loaded_model.model.unused_settings
        if guides and not sampling.guided and not loaded_model.backend.reads_hidden_slots:
            # An idle branch costs this back end nothing, and lets a guided request join at once.
            sampling = sampling.updated(guidance_scale=2)
        lengths = [1 for _ in self._loaded.models(layout)]
        self._loop = self._loaded.loop(layout, sampling, lengths, batch_size, MAX_BATCH, True)
        self._outcomes: dict[int, Generated | Exception] = {}  # held while errors are raised
        self._tickets, self._layouts = 0, {layout}

    @property
    def method(self) -> Method:
        """The method of every request."""
        return self._loaded.method

    @property
    def batch_size(self) -> int:
        """The most requests that run at once. It halves if memory runs out."""
        return self._loop.setup.batch_size

    @property
    def progress(self) -> Progress:
        """The running requests; its `indices` are their tickets."""
        return self._loop.progress

    def __len__(self) -> int:
        """Requests that are waiting or running."""
        return len(self._loop) + len(self._outcomes)

    def add(self, prompt: Any = None, **options: Any) -> int:
        """Queue one image, and return its ticket. The arguments are those of a pipeline's call.

        Raises:
            VargenError: If the request is bad. The scheduler is then as it was.
        """
        for key in options.keys() & SHARED:
            raise VargenError(f"All requests share one {key}. Pass it to Scheduler(...) instead.")
        for key in options.keys() & {"best_of", "scorer"}:
            raise VargenError(f"A request is one image. For {key}, call the pipeline.")
        refuse_unknown(options, ARGUMENTS, "Scheduler.add")
        options.setdefault("output_type", self._output_type)
        call = Call(self._loaded, Arguments(prompt=prompt, **options))
        if call.count != 1:
            raise VargenError(
                f"A request is one image, and this one asks for {call.count}. Add each by itself."
            )
        if call.layout not in self._layouts:  # a method checks its options as it is built
            with torch.inference_mode(), self._loaded.loaded_model.computing():
                self.method.decoder(self._loop.setup.changed(layout=call.layout, batch_size=1))
            self._layouts.add(call.layout)
        ticket, self._tickets = self._tickets, self._tickets + 1
        self._loop.add(Request(ticket, call.job(0), call.layout, partial(call.result, 0)))
        return ticket

    def prompt_length(self, ticket: int) -> int:
        """The tokens that the model reads before a waiting or running request's image."""
        running = {request.ticket: request for request in self._loop.running.values()}
        return (running.get(ticket) or self._loop.waiting[ticket]).job.conditioning.length

    def abort(self, ticket: int) -> bool:
        """Drop a request, waiting or running. False if it has left already, or never was."""
        return self._loop.abort(ticket) or self._outcomes.pop(ticket, None) is not None

    def step(self, seconds: float = 0.0) -> list[Generated]:
        """Admit what fits, and take one step. Returns the images that finished, by ticket `index`.

        Args:
            seconds: Go on stepping for this long, unless an image finishes first.

        Raises:
            RequestError: If a request has failed, and left. Go on stepping for the others.
        """
        if not self._outcomes:
            self._outcomes.update(self._loop.step(seconds))
        results = []
        for ticket, outcome in self._outcomes.items():
            if isinstance(outcome, Exception):
                del self._outcomes[ticket]
                raise RequestError(f"Request {ticket} failed: {outcome}", [ticket]) from outcome
            results.append(outcome)
        self._outcomes.clear()
        return results

    def close(self) -> None:
        """Drop every request, and give up the batch's memory until the next one."""
        self._outcomes.clear()
        self._loop.close()
