"""The checks of one model, under each back end and precision that the device has."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from vargen.acceleration import Method, default_method, parse_method, ready_methods
from vargen.doctor.check import NO_REFERENCE, Check, Skipped, attempt, require
from vargen.engine.backends.choice import BACKENDS, DTYPES, choose_precision
from vargen.engine.backends.probe import Probe, relative_error
from vargen.engine.backends.triton import verdicts as triton_verdicts
from vargen.engine.step import Setup
from vargen.engine.teacher import teacher_engine, teacher_forced
from vargen.models.base import Model
from vargen.pipeline import VargenPipeline
from vargen.runtime.outputs import Generated
from vargen.runtime.progress import Progress
from vargen.utils.devices import free_memory, synchronise
from vargen.utils.errors import VargenError
from vargen.utils.torch_settings import own_settings

CPU = torch.device("cpu")
SEED = 0
MAX_STEPS = 64  # of the runs that are compared or raced, so that a large image costs no more
MAIN_METHODS = ("ar", "exact", "sjd", "mc-sjd", "zipar")
# The logits' error, as a share of their spread. A broken kernel makes about 1.
MAX_ERRORS = {"fp32": 0.002, "fp16": 0.02, "bf16": 0.08, "int8": 0.08, "int4": 0.4}


def arithmetics(device: torch.device, backend: str, precision: str) -> list[tuple[str, str]]:
    """The back ends and precisions that run on a device; with `auto`, all of them."""
    found = []
    for name, precisions in BACKENDS.items():
        # The interpreter would take hours over a real model.
        if backend == name or (backend == "auto" and (name, device.type) != ("triton", "cpu")):
            for one in precisions if precision == "auto" else (precision,):
                with suppress(VargenError):
                    found.append((name, choose_precision(one, device, name)))
    return found


class Examination:
    """Only one copy of the weights is loaded at a time.

    Attributes:
        drawn: Each main method's image, for the contact sheet.
    """

    def __init__(self, model: Model, device: torch.device, backend: str, precision: str) -> None:
        self.model, self.device, self.asked = model, device, (backend, precision)
        self.prompt, self.methods = model.examples[0], ready_methods(model)
        self.plain = "ar" if "ar" in self.methods else default_method(model)
        self.drawn: list[tuple[Method, Generated]] = []
        self._reference: Tensor | None = None
        self._seconds: dict[tuple[str, str], list[float]] = {}
        if device.type == "cuda":  # or else loading would advise running the doctor
            triton_verdicts.mark_known(device)

    def checks(self) -> Iterator[Check]:
        """Run them all, yielding each as it ends."""
        yield from self._draw_with_each_method()
        free_memory(self.device)
        if not self.drawn:
            return
        yield attempt("fp32 reference", self._find_reference)
        yield attempt(self.model.reference_name, self._against_reference)
        for backend, precision in arithmetics(self.device, *self.asked):
            free_memory(self.device)
            yield from self._examine(backend, precision)

    def _open(self, backend: str, precision: str, device: torch.device) -> VargenPipeline:
        try:
            return VargenPipeline(self.model, device, precision, backend=backend)
        except VargenError as error:  # the choice has been checked, so it is too large
            raise Skipped(str(error)) from error

    def _draw_with_each_method(self) -> Iterator[Check]:
        backend, precision = self.asked
        pipe = VargenPipeline(self.model, self.device, precision, backend=backend)

        def draw(name: str) -> str:
            pipe.warm_up(self.prompt, method=name)
            image = next(pipe.stream(self.prompt, method=name, seed=SEED))
            self.drawn.append((parse_method(name), image))
            cost = f"{image.stats.steps} steps, {image.stats.seconds:.3f} s"
            return f"{cost} on {pipe.backend} at {pipe.precision}"

        names = [*(name for name in MAIN_METHODS if name in self.methods), self.plain]
        for name in dict.fromkeys((*names, default_method(self.model))):
            yield attempt(f"method {name}", partial(draw, name))

    @torch.inference_mode()
    def _logits(self, pipe: VargenPipeline) -> Tensor:
        """Both branches' along the start of the first image, float32 [2, positions, vocab]."""
        model, layout = self.model, self.model.layout()
        if not model.has_probabilities:  # so its core's outputs stand in
            return Probe(pipe.loaded_model.backend, 32).window()
        conditioning = model.condition(self.prompt, None, layout)
        sampling = model.defaults.updated(guidance_scale=2)
        engine = teacher_engine(Setup(pipe.loaded_model, layout, sampling, 1, conditioning.length))
        tokens = model.first_stage(self.drawn[0][1].tokens)
        blocks = teacher_forced(engine, conditioning, layout.to_sequence(tokens))
        count = 8 if model.kind == "scales" else 2
        return torch.cat([raw[0].cpu() for raw, _ in islice(blocks, count)], dim=1)

    def _find_reference(self) -> str:
        """On the CPU if it fits, as that is the path which the tests hold to the authors' code."""
        try:
            pipe = self._open("torch", "fp32", CPU)
        except Skipped:
            pipe = self._open("torch", "fp32", self.device)
        logits = self._logits(pipe)
        require(bool(logits.isfinite().all()), "some logits are not finite")
        self._reference = logits
        return f"{logits.shape[1]} positions, on {pipe.device}"

    def _against_reference(self) -> str:
        """The other checks compare vargen with itself, so only this one can find a wrong port."""
        model = self.model
        codes = model.layout().to_sequence(self.drawn[0][1].tokens).flatten()[:32]
        with own_settings():
            theirs = model.reference_logits(self.prompt, codes)
        if theirs is None:
            raise Skipped(f"{NO_REFERENCE}: the other checks compare vargen with itself.")
        ours, limit = self._reference, MAX_ERRORS["fp32"]
        if ours is None:
            pipe = self._open(*self.asked, self.device)
            ours, limit = self._logits(pipe), limit + MAX_ERRORS[pipe.precision]
        error = relative_error(ours[0, : len(codes)], theirs)
        return require(error < limit, f"off by {error:.3%} of their spread (limit {limit:.1%})")

    def _examine(self, backend: str, precision: str) -> Iterator[Check]:
        name, opened = f"{backend} {precision}", []

        def logits() -> str:
            pipe = self._open(backend, precision, self.device)
            found = self._logits(pipe)
            opened.append(pipe)
            if self._reference is None:
                require(bool(found.isfinite().all()), "some logits are not finite")
                raise Skipped("they are finite, but fp32 does not fit in memory")
            if precision == "fp16" != self.model.gpu_precision and not found.isfinite().all():
                opened.clear()
                raise Skipped("this model overflows fp16, which is not its default")
            error, limit = relative_error(found, self._reference), MAX_ERRORS[precision]
            detail = f"off by {error:.3%} of their spread (limit {limit:.1%})"
            return require(error < limit, detail)

        done = [attempt(f"{name}: logits against fp32", logits)]
        yield done[0]
        tasks = {}
        # torch promises neither at 16 bits, nor for a diffusion head, which magnifies rounding.
        rounds_alike = backend != "torch" or precision == "fp32"
        if backend == "c" or (rounds_alike and self.model.has_probabilities):
            tasks["alone against in a batch"] = self._alone_against_batched
            if "exact" in self.methods:
                tasks["exact against ar"] = self._exact_against_plain
        if self.device.type == "cuda":
            tasks["graphs against eager"] = self._graphs_against_eager
            tasks["speed"] = self._race
        for task, run in tasks.items() if opened else ():
            done.append(attempt(f"{name}: {task}", partial(run, opened[0])))
            yield done[-1]
        if backend == "triton" and precision in DTYPES and self.device.type == "cuda":
            yield attempt(f"{name}: choice of auto", partial(self._decide, precision, done))

    def _start(self, pipe: VargenPipeline, method: str, images: int = 1) -> Tensor:
        """The tokens of the last image after `MAX_STEPS`, or NaN. Its seed is always the same."""
        tokens = []

        def watch(progress: Progress) -> None:
            if progress.step >= MAX_STEPS and images - 1 in progress.indices:
                lane = progress.indices.index(images - 1)
                known = progress.tokens[lane].cpu().double()
                known[progress.settled[lane].cpu() == 0] = torch.nan
                tokens.append(known)
                raise InterruptedError

        others = self.model.examples[-1:]
        prompts, seeds = [*others] * (images - 1) + [self.prompt], [*range(SEED, images)][::-1]
        options = {"seed": seeds, "batch_size": images, "output_type": "tokens"}
        with suppress(InterruptedError):
            tokens.append(pipe(prompts, method=method, on_progress=watch, **options).tokens[-1])
        return tokens[0]

    def _alone_against_batched(self, pipe: VargenPipeline) -> str:
        return _same(self._start(pipe, self.plain), self._start(pipe, self.plain, 3))

    def _exact_against_plain(self, pipe: VargenPipeline) -> str:
        return _same(self._start(pipe, "ar"), self._start(pipe, "exact:window=8"))

    def _workloads(self) -> list[tuple[str, int]]:
        wide = [("exact:window=16", 1)] if "exact" in self.methods else []
        return [(self.plain, 1), *wide, (self.plain, 8)]

    def _graphs_against_eager(self, pipe: VargenPipeline) -> str:
        method, graphed = self._workloads()[-2][0], pipe.loaded_model.execution
        found = self._start(pipe, method)
        pipe.release()
        pipe.loaded_model.execution = type(graphed)()
        try:
            return _same(found, self._start(pipe, method))
        finally:
            pipe.loaded_model.execution = graphed

    def _race(self, pipe: VargenPipeline) -> str:
        """The best of three runs of each workload. The first also pays for capture."""

        def seconds(method: str, images: int) -> float:
            started = time.perf_counter()
            self._start(pipe, method, images)
            synchronise(self.device)
            return time.perf_counter() - started

        workloads = self._workloads()
        best = [min(seconds(*workload) for _ in range(3)) for workload in workloads]
        self._seconds[pipe.backend, pipe.precision] = best
        pairs = zip(workloads, best, strict=True)
        times = (f"{method} x{images}: {1e3 * time:.1f} ms" for (method, images), time in pairs)
        return f"prompt and up to {MAX_STEPS} steps; {', '.join(times)}"

    def _decide(self, precision: str, done: list[Check]) -> str:
        """Store the verdict that `backend="auto"` goes by."""
        ours, theirs = (self._seconds.get((name, precision)) for name in ("triton", "torch"))
        if any(check.status == "failed" for check in done):
            triton_verdicts.record(self.model, self.device, precision, preferred=False)
            return "torch, as triton failed a check"
        if not ours or not theirs:
            raise Skipped("both back ends must have been timed")
        least = min(other / own for own, other in zip(ours, theirs, strict=True))
        triton_verdicts.record(self.model, self.device, precision, preferred=least > 1)
        return f"{'triton' if least > 1 else 'torch'}: at worst triton is {least:.2f}x as fast"


def _same(first: Tensor, second: Tensor) -> str:
    """Compare the tokens that both runs have settled."""
    first, second = first.cpu().double(), second.cpu().double()
    both = ~(first.isnan() | second.isnan())
    count, differing = int(both.sum()), int((both & (first != second)).sum())
    return require(count > 0 and not differing, f"{differing} of {count} tokens differ")
