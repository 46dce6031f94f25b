"""What a step costs, beside transformers and the machine's roofline, all in one run."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from vargen.acceleration import Method, method_names, parse_method
from vargen.acceleration.decoder import Job, RasterDecoder
from vargen.acceleration.schedules.masked import known_counts
from vargen.benchmark.clock import seconds_in_turns
from vargen.benchmark.memory import MemoryMeter
from vargen.benchmark.speed.baseline import time_peer
from vargen.benchmark.speed.decoder import time_decoder
from vargen.benchmark.speed.images import Record, request, time_images
from vargen.benchmark.speed.roofline import Roofline, measure_roofline
from vargen.engine.step import Setup
from vargen.models.kinds import ContinuousModel, SplitModel
from vargen.models.layout import ScaleLayout
from vargen.models.video import VideoModel
from vargen.pipeline import VargenPipeline
from vargen.runtime.requests import choose_batch
from vargen.runtime.stepping import step_function


@dataclass(frozen=True)
class SpeedPlan:
    """What to measure.

    Attributes:
        windows: Tokens a step, each timed at batch 1. 1 is `ar`; the others are `exact`, on
            the models that it suits.
        batches: Images in flight, each timed with `ar`.
        methods: To time over whole images, at every batch size, beside `ar`.
        rounds: How often each method draws a batch. The methods take turns.
        budget: Seconds spent on each figure of a step.
        clip_start: The `image` or `video` that a video model continues. By default it is given
            random tokens, which cost the same but tell nothing about drafts.
    """

    windows: Sequence[int]
    batches: Sequence[int]
    methods: Sequence[Method]
    rounds: int
    peer: bool
    budget: float
    clip_start: Mapping[str, Any] = field(default_factory=dict)


class SpeedRun:
    """Steps are timed at mid-image, sampling included, with the model's default settings.

    On a multi-scale model the step is the last one, which draws the finest scale. For MAR it is
    a whole pass, though its roofline counts only the decoder.
    """

    def __init__(self, pipe: VargenPipeline, plan: SpeedPlan) -> None:
        self.pipe, self.plan, model = pipe, plan, pipe.model
        self.layout = model.layout()
        self.conditioning = model.condition(model.examples[0], None, self.layout)
        self.middle = self.layout.length // 2
        self.context = self.conditioning.length + self.middle
        self.inputs = 1
        if isinstance(self.layout, ScaleLayout):
            self.middle, self.inputs = len(self.layout.sides) - 1, self.layout.sides[-1] ** 2
            self.context = self.layout.length
        if isinstance(model, ContinuousModel):
            self.middle = len(known_counts(self.layout, None)) // 2
            self.inputs = self.context = model.buffer_length + self.layout.length
        self.known = self._clip_start(model) if isinstance(model, VideoModel) else None

    def _clip_start(self, model: VideoModel) -> torch.Tensor:
        """The known tokens of each clip, [frames, rows, columns]."""
        if self.plan.clip_start:
            given = self.pipe.encode(**self.plan.clip_start)[0]
        else:
            shape = model.layout(num_frames=model.input_frames).shape
            given = torch.randint(model.code_count, shape, generator=torch.Generator())
        return torch.cat((given, torch.full(self.layout.shape, -1)[len(given) :]))

    def loading(self) -> Iterator[Record]:
        """What the weights and a first image take. A record's `kind` says what it is."""
        pipe, plan, model = self.pipe, self.plan, self.pipe.model
        with MemoryMeter(pipe.device).watching() as peak:  # first, before the peer fills the heap
            started = time.perf_counter()
            _ = pipe.loaded_model.backend
            yield {"kind": "load", "seconds": time.perf_counter() - started}
            for method in plan.methods:  # refuse an option that does not suit the model early
                pipe.stream(method=method, **request(pipe, 0, 1, self.known))
            plain = self.stepper(1, 1)  # held, as an image's cache is while it is decoded
            plain()
            if model.decodes_tokens_alone:
                shape = (1, *self.layout.shape)
                pipe.decode(model.tokenizer.random_tokens(shape, torch.Generator()))
            yield {"kind": "memory", "peak_bytes": peak()}

    def timings(self, plan: SpeedPlan) -> Iterator[Record]:
        """The other figures, each as it comes."""
        pipe, model = self.pipe, self.pipe.model
        if model.decodes_tokens_alone:
            decoder = time_decoder(model.tokenizer, self.layout.shape, pipe.device)
            yield {"kind": "decoder", **vars(decoder)}
        floor = measure_roofline(pipe.loaded_model, plan.budget / 4)
        yield {"kind": "floor", "bandwidth": floor.bandwidth, "arithmetic": floor.arithmetic}
        windows = plan.windows if "exact" in method_names(model) else ()
        shapes = [(1, 1), *((1, w) for w in windows), *((b, 1) for b in plan.batches)]
        plain = self.stepper(1, 1)
        for batch, window in dict.fromkeys(shapes):
            works = [plain] if batch == window == 1 else [plain, self.stepper(batch, window)]
            times = seconds_in_turns(works, pipe.device, plan.budget)
            cost = statistics.median(
                ours / ar for ar, ours in zip(times[0], times[-1], strict=True)
            )
            del works
            gc.collect()  # a decoder and its proposer form a cycle, which holds a whole cache
            yield {
                "kind": "step",
                "batch": batch,
                "window": window * self.inputs,
                "seconds": statistics.median(times[-1]),
                "of_ar": cost,
                "floor_seconds": self.least_seconds(floor, batch, window * self.inputs),
            }
        del plain
        if plan.methods:
            batches = (1, *plan.batches)
            yield from time_images(pipe, plan.methods, batches, plan.rounds, known=self.known)
        # A Llama stands in only for a core that does the same work.
        peer = plan.peer and model.core.activation == "swiglu" and model.kind != "split"
        for precision in ("fp32", "fp16" if pipe.precision == "fp16" else "bf16") * peer:
            sizes = (model.core, model.defaults, self.context)
            seconds = time_peer(*sizes, pipe.device, precision, plan.budget)
            yield {"kind": "peer", "precision": precision, "seconds": seconds}

    def least_seconds(self, floor: Roofline, batch: int, inputs: int) -> float:
        """The roofline of a step that feeds each image so many inputs."""
        model = self.pipe.model
        rows, once = batch * (2 if model.defaults.guided else 1), 0
        if model.condition_offsets() is None:
            shapes = model.core.shapes().items()
            once = sum(math.prod(shape) for name, shape in shapes if "modulation" in name)
        seconds = floor.seconds(model.core, rows, inputs, self.context, once)
        if isinstance(model, SplitModel):
            seconds += 2 * floor.seconds(model.splitter.core, rows * inputs, 1, 1)
        return seconds

    @torch.inference_mode()
    def stepper(self, batch: int, window: int) -> Callable[[], None]:
        """What takes one step. The cache is filled with noise, as its contents cost nothing."""
        pipe, length = self.pipe, self.conditioning.length
        choose_batch(
            batch, batch, pipe.loaded_model, length + self.layout.length
        )  # refuses too many
        method = parse_method("ar" if window == 1 else f"exact:window={window}")
        decoder = method.decoder(
            Setup(pipe.loaded_model, self.layout, pipe.model.defaults, batch, length)
        )
        cache = decoder.engine.cache.tensor
        cache.copy_(torch.randn(cache.shape[-2:], generator=torch.Generator().manual_seed(0)))
        for row in range(batch):
            decoder.admit(row, Job(self.conditioning, row))
        committed = decoder.count if isinstance(decoder, RasterDecoder) else decoder.steps
        committed.fill_(self.middle)
        advance = step_function(decoder)

        @torch.inference_mode()
        def step() -> None:
            committed.fill_(self.middle)
            decoder.running.fill_(True)
            advance()

        return step
