"""The model's side of a benchmark: drawing, timing and auditing into a store."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import platform
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from vargen.benchmark import audit
from vargen.benchmark.folder import Record, RunStore
from vargen.benchmark.memory import MemoryMeter
from vargen.benchmark.plan import Plan
from vargen.benchmark.variants import Variant, without_default_drafter
from vargen.engine.graphs import Execution
from vargen.pipeline import VargenPipeline
from vargen.png import save_image
from vargen.runtime import requests as request
from vargen.runtime.outputs import Generated, convert_pixels
from vargen.utils.arithmetic import FIRST

PIXEL_TOLERANCE = 0.5  # mean levels; another machine's rounding stays far below it
MAX_PROBES = 64


def describe_machine(device: torch.device) -> str:
    """The hardware, as a speed figure should name it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    threads = torch.get_num_threads()
    used = f"{threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else device.type
    return f"{next(names, platform.processor() or platform.machine())}, {used}"


class Generation:
    """Image i of every method has `prompts[i]`, and the seed of its store plus i."""

    def __init__(self, pipe: VargenPipeline, plan: Plan) -> None:
        self.pipe, self.plan = pipe, plan
        self.prompts = plan.prompt_list(pipe.model.examples)
        self.layout = pipe.model.layout(plan.options.get("height"), plan.options.get("width"))
        self.machine = describe_machine(pipe.device)
        self.memory = MemoryMeter(pipe.device)

    def settings(self) -> Record:
        """Everything besides the method that the pictures and their timings depend on."""
        pipe, options = self.pipe, self.plan.options
        sampling = pipe.model.defaults
        sampling = sampling.updated(**{key: options.get(key) for key in vars(sampling)})
        # One matrix names the weights in any file format; `weight_files` notices any other change.
        matrix = next(weight for _, weight in pipe.model.core_weights() if weight.ndim == 2)
        grids = [list(grid.shape) for _, grid in self.layout.grids]
        execution, usual = pipe.loaded_model.execution, Execution.choose(pipe.device)
        return {
            "model": pipe.model.name,
            "weights": hashlib.sha256(matrix.float().numpy().tobytes()).hexdigest()[:16],
            "weight_files": _files_digest(pipe.model.weight_files or pipe.model.source_files),
            "meanings": _json_digest(pipe.model.meanings()),
            "parts": {
                key: value
                for key, value in pipe.source.items()
                if key not in ("model", "revision") and value is not None
            },
            "precision": pipe.precision,
            "backend": pipe.backend,
            "device": pipe.device.type,
            "arithmetic": pipe.loaded_model.arithmetic,
            # Timings with and without it must not share a table. Older folders have no such key.
            "compile": execution.compiler is not None or None,
            "eager": usual.recorder is not None and execution.recorder is None,
            # What was asked for, not the instruction set in use: a run may move to another machine.
            "kernel": (pipe.device.type == "cpu" and os.environ.get("VARGEN_KERNEL")) or None,
            "sampling": {key: x for key, x in vars(sampling).items() if x is not None},
            "negative_prompt": options.get("negative_prompt"),
            "grid": [self.layout.rows, self.layout.columns],
            **({"grids": grids} if len(grids) > 1 else {}),
            "size": self.plan.size,
            "seed": self.plan.seed,
            "num_images": len(self.prompts),
            "prompts": self.prompts,
        }

    def check(self, variants: Sequence[Variant]) -> None:
        """Refuse a prompt or method that the model cannot take. An unread stream only checks."""
        self._stream(variants[0], range(len(self.prompts)), 0, 1)
        for variant in variants[1:]:
            self._stream(variant, [0], 0, 1)
        self._batch(len(self.prompts))

    def draw(self, variant: Variant, store: RunStore, indices: Sequence[int]) -> Iterator[int]:
        """Draw those images, yielding each index once it is safe on disk."""
        if not indices:
            return
        batch = self._batch(len(indices))
        # A GPU tunes its kernels to the batch's shape; a CPU only has to touch the weights.
        self._warm_up(variant, indices[: 1 if self.pipe.device.type == "cpu" else batch])
        with self.memory.watching() as peak:
            start = time.perf_counter()
            for result in self._stream(variant, indices, store.seed, batch):
                image, index, stats = self._picture(result), indices[result.index], result.stats
                seconds = time.perf_counter() - start
                save_image(image, store.image(index), result.settings, overwrite=True)
                record = {
                    "steps": stats.steps,
                    "tokens_processed": stats.tokens_processed,
                    "draft_passes": stats.draft_passes,
                    "window": stats.window,
                    "draft_depth": stats.draft_depth,
                    "replayed": stats.replayed,
                    "device_seconds": seconds,  # since the last image, so that they add up
                    "batch_size": min(batch, stats.batch_size or batch),
                    "machine": self.machine,
                    "peak_bytes": peak(),
                    "bytes": store.image(index).stat().st_size,
                    "pixels": hashlib.sha256(image.tobytes()).hexdigest()[:32],
                    "tokens": result.tokens.tolist(),
                    "settled": result.settled.tolist(),
                }
                store.write(index, record)
                yield index
                start = time.perf_counter()

    def store_probe(self, variant: Variant, store: RunStore) -> None:
        """The PyTorch back end rounds by batch size, so keep an image that was drawn alone."""
        if self.pipe.backend == "torch" and store.read("probe") is None:
            store.write("probe", self._probe(variant, store))

    def _probe(self, variant: Variant, store: RunStore) -> Record:
        (result,) = self._stream(variant, [0], store.seed, 1)
        return {"machine": self.machine, "tokens": result.tokens.tolist()}

    def repeats_itself(self, variant: Variant, store: RunStore) -> bool:
        """False if a stored image comes out otherwise today, which no digest may have foretold."""
        index = next(filter(store.is_finished, range(min(store.count, MAX_PROBES))), None)
        if index is None:
            return True
        (held,), (now,) = store.records([index]), self._stream(variant, [index], store.seed, 1)
        tokens = torch.tensor(held["tokens"])
        (image,) = self.pipe.decode(tokens[None], settings=[now.settings])
        decoded = dataclasses.replace(now, tokens=tokens, image=image)
        with Image.open(store.image(index)) as stored:
            gap = np.abs(np.asarray(self._picture(decoded), float) - np.asarray(stored)).mean()
        if gap > PIXEL_TOLERANCE:
            return False
        if self.pipe.loaded_model.arithmetic == FIRST and held["machine"] != self.machine:
            return True  # that arithmetic rounds by processor
        if self.pipe.backend != "torch":
            return (now.tokens.tolist(), now.stats.steps) == (held["tokens"], held["steps"])
        probe = store.read("probe")
        if probe is None or probe["machine"] != self.machine:  # another machine rounds otherwise
            return True
        return bool(self._probe(variant, store)["tokens"] == probe["tokens"])

    def audit(self, variant: Variant, store: RunStore, indices: Sequence[int]) -> Iterator[int]:
        """Add a tally to each of those images' records that has none."""
        for index, record in zip(indices, store.records(indices), strict=True):
            if "tally" not in record:
                image = self.prompts[index], torch.tensor(record["tokens"]), store.seed + index
                tally = audit.tally(self.pipe, *image, **{**self.plan.options, **variant.sampling})
                store.write(index, record | {"tally": dataclasses.asdict(tally)})
            yield index

    def time(self, work: Sequence[tuple[Variant, RunStore]], rounds: int) -> Iterator[int]:
        """Record the seconds of the first images, drawn alone. Yields after each round.

        In a round every method draws the same image, and the first to go changes each time, so a
        machine whose speed drifts treats them alike. Times are kept only if all were taken so.
        """
        held = [store.read("latency") or {} for _, store in work]
        marks = {(h.get("turns"), h.get("machine"), len(h.get("seconds", ()))) for h in held}
        complete = all("replayed" in one for one in held)  # an older run's timings lack it
        if not rounds or (complete and marks == {(held[0].get("turns"), self.machine, rounds)}):
            return
        seconds: list[list[float]] = [[] for _ in work]
        replayed = [True] * len(work)
        for index in range(rounds):
            for turn in range(index, index + len(work)):
                variant, store = work[turn % len(work)]
                # Few graphs or compiled steps are kept, and each serves one length of prefix.
                if not index or not self.pipe.loaded_model.execution.is_eager:
                    self._warm_up(variant, [index])
                else:
                    self._load(variant, index)
                start = time.perf_counter()
                (result,) = self._stream(variant, [index], store.seed, 1)
                self._picture(result)
                seconds[turn % len(work)].append(time.perf_counter() - start)
                replayed[turn % len(work)] &= result.stats.replayed
            yield index
        mark = {"turns": secrets.token_hex(4), "machine": self.machine}
        for (_, store), own, whole in zip(work, seconds, replayed, strict=True):
            store.write("latency", mark | {"seconds": own, "replayed": whole})

    def _prefix_slots(self, index: int) -> int:
        negative = self.plan.options.get("negative_prompt")
        length = self.pipe.model.condition(self.prompts[index], negative, self.layout).length
        return request.prefix_slots(length, self.pipe.device)

    def _batch(self, count: int) -> int:
        slots = self._prefix_slots(0) + self.layout.length
        return min(
            count, request.choose_batch(self.plan.batch_size, count, self.pipe.loaded_model, slots)
        )

    def _warm_up(self, variant: Variant, indices: Sequence[int]) -> None:
        for result in self._stream(variant, indices, self.plan.seed, len(indices)):
            self._picture(result)

    def _load(self, variant: Variant, index: int) -> None:
        """A pipeline keeps only its latest drafter, table of neighbours and encoded prompt."""
        method = without_default_drafter(variant.method)
        options = {**self.plan.options, **variant.sampling}
        self.pipe.warm_up(self.prompts[index], method=method, seed=self.plan.seed, **options)

    def _stream(
        self, variant: Variant, indices: Sequence[int], seed: int, batch: int
    ) -> Iterator[Generated]:
        return self.pipe.stream(
            [self.prompts[index] for index in indices],
            method=without_default_drafter(variant.method),
            seed=[seed + index for index in indices],
            batch_size=batch,
            output_type="pil" if self.plan.size is None else "tokens",
            **{**self.plan.options, **variant.sampling},
        )

    @torch.no_grad()
    def _picture(self, result: Generated) -> Image.Image:
        if self.plan.size is None:
            return result.image
        # Before clamping and without antialiasing, as LlamaGen's published figures were made.
        model, device = self.pipe.model, self.pipe.device
        with self.pipe.loaded_model.computing():
            pixels = model.decode(result.tokens, device, result.settings)[None].float()
        pixels = F.interpolate(pixels, size=self.plan.size, mode="bicubic")
        return convert_pixels(pixels[0], "pil", model.truncates_pixels)


def _json_digest(value: object) -> str | None:
    text = json.dumps(value, sort_keys=True)
    return None if value is None else hashlib.sha256(text.encode()).hexdigest()[:16]


def _files_digest(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
