"""What a step costs, beside transformers and the machine's floor, all measured in one run."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vargen.acceleration import Method, parse_method
from vargen.acceleration.decoder import Job
from vargen.acceleration.speculative import SpeculativeDecoder
from vargen.acceleration.stepping import step_function
from vargen.benchmark.clock import median_seconds
from vargen.benchmark.memory import MemoryMeter
from vargen.benchmark.speed_decoder import time_decoder
from vargen.benchmark.speed_floor import measure_floor
from vargen.benchmark.speed_peer import time_peer
from vargen.engine.step import Setup
from vargen.pipeline import VargenPipeline
from vargen.request import choose_batch

Record = dict[str, Any]


@dataclass(frozen=True)
class SpeedPlan:
    """What to measure.

    Attributes:
        windows: Tokens a step, each timed at batch 1. 1 is `ar`; the others are `exact`, on
            raster models.
        batches: Images in flight, each timed with `ar`.
        methods: To time over whole images, at every batch size, beside `ar`.
        rounds: How often each method draws a batch. The methods take turns.
        budget: Seconds spent on each figure of a step.
    """

    windows: Sequence[int]
    batches: Sequence[int]
    methods: Sequence[Method]
    rounds: int
    peer: bool
    budget: float


class SpeedRun:
    """Steps are timed at mid-image, sampling included, with the model's default settings."""

    def __init__(self, pipe: VargenPipeline, plan: SpeedPlan) -> None:
        self.pipe, self.plan, model = pipe, plan, pipe.model
        self.layout = model.layout()
        self.conditioning = model.condition(model.examples[0], None, self.layout)
        self.middle = self.layout.length // 2
        self.context = self.conditioning.length + self.middle

    def records(self) -> Iterator[Record]:
        """Measure, yielding each figure as it comes; its `kind` says what it is."""
        pipe, plan, model = self.pipe, self.plan, self.pipe.model
        grid = (self.layout.rows, self.layout.columns)
        with MemoryMeter(pipe.device).watching() as peak:  # first, before the peer fills the heap
            started = time.perf_counter()
            _ = pipe.network.backend
            yield {"kind": "load", "seconds": time.perf_counter() - started}
            for method in plan.methods:  # refuse an option that does not suit the model early
                pipe.stream(model.examples[0], method=method, output_type="tokens")
            self.time_step(1, 1, budget=0, then_decode=True)
            yield {"kind": "memory", "peak_bytes": peak()}
        decoder = time_decoder(model.tokenizer, grid, pipe.device)
        yield {"kind": "decoder", **vars(decoder)}
        floor = measure_floor(pipe.network, plan.budget / 2)
        yield {"kind": "floor", "bandwidth": floor.bandwidth, "arithmetic": floor.arithmetic}
        branches = 2 if model.defaults.guided else 1
        windows = plan.windows if model.kind == "raster" else ()
        shapes = [(1, 1), *((1, w) for w in windows), *((b, 1) for b in plan.batches)]
        for batch, window in dict.fromkeys(shapes):
            yield {
                "kind": "step",
                "batch": batch,
                "window": window,
                "seconds": self.time_step(batch, window, plan.budget),
                "floor_seconds": floor.seconds(model.core, batch * branches, window, self.context),
            }
        yield from self.time_images()
        for precision in ("fp32", "fp16" if pipe.precision == "fp16" else "bf16") * plan.peer:
            sizes = (model.core, model.defaults, self.context)
            seconds = time_peer(*sizes, pipe.device, precision, plan.budget)
            yield {"kind": "peer", "precision": precision, "seconds": seconds}

    @torch.inference_mode()
    def time_step(self, batch: int, window: int, budget: float, then_decode: bool = False) -> float:
        """Seconds for one step. The cache is filled with noise, as its contents cost nothing."""
        pipe, length = self.pipe, self.conditioning.length
        choose_batch(batch, batch, pipe.network, length + self.layout.length)  # refuses too many
        method = parse_method("ar" if window == 1 else f"exact:window={window}")
        decoder = method.decoder(
            Setup(pipe.network, self.layout, pipe.model.defaults, batch, length)
        )
        cache = decoder.engine.cache
        cache.copy_(torch.randn(cache.shape[-2:], generator=torch.Generator().manual_seed(0)))
        for row in range(batch):
            decoder.admit(row, Job(self.conditioning, row))
        committed = decoder.count if isinstance(decoder, SpeculativeDecoder) else decoder.steps
        advance = step_function(decoder)

        def step() -> None:
            committed.fill_(self.middle)
            decoder.running.fill_(True)
            advance()

        seconds = median_seconds(step, pipe.device, budget)
        if then_decode:  # while the cache is held, as in a real call
            pipe.decode(self.layout.to_grid(decoder.tokens))
        return seconds

    def time_images(self) -> Iterator[Record]:
        """Whole images, tokens only. Every method gets the same prompts and seeds."""
        pipe, plan, examples = self.pipe, self.plan, self.pipe.model.examples
        methods = {str(method): method for method in (parse_method("ar"), *plan.methods)}
        for batch in dict.fromkeys((1, *plan.batches)) if plan.methods else ():
            seconds, steps = dict.fromkeys(methods, 0.0), dict.fromkeys(methods, 0)
            for method in methods.values():
                pipe.warm_up(
                    examples[0],
                    method=method,
                    num_images_per_prompt=batch,
                    batch_size=batch,
                    output_type="tokens",
                )
            for first in range(0, plan.rounds * batch, batch):
                prompts = [examples[(first + i) % len(examples)] for i in range(batch)]
                for name, method in methods.items():
                    started = time.perf_counter()
                    out = pipe(
                        prompts, method=method, seed=first, batch_size=batch, output_type="tokens"
                    )
                    seconds[name] += time.perf_counter() - started
                    steps[name] += sum(stats.steps for stats in out.stats)
            images = plan.rounds * batch
            for name in methods:
                figures = {"seconds": seconds[name] / images, "steps": steps[name] / images}
                yield {"kind": "image", "method": name, "batch": batch, **figures}
