"""A run that trains a drafter: it draws samples and learns from them in turns, by the clock."""

from __future__ import annotations

import hashlib
import io
import random
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from vargen.engine.loaded_model import device_memory
from vargen.engine.step import Setup
from vargen.models.base import Model
from vargen.models.conditioning.classes import ClassModel
from vargen.models.drafters.catalog import LOOKUP_FOLDER
from vargen.models.drafters.corrector import CorrectorConfig
from vargen.models.drafters.folder import (
    CONFIG_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
    Target,
    fingerprint,
    save_drafter,
)
from vargen.models.drafters.head import Head
from vargen.models.families.mini import MiniModel
from vargen.pipeline import VargenPipeline
from vargen.runtime import requests
from vargen.runtime.call import Arguments, Call
from vargen.runtime.drafter_cache import machine_key
from vargen.runtime.progress import Progress
from vargen.training.drafter_learner import WARM_UP_STEPS, Learner, training_dtype
from vargen.training.drafter_samples import SampleStore, draw_samples
from vargen.training.drafter_trial import FIRST_SEED, MAX_IMAGES, Trial, compare_drafts
from vargen.utils.claims import is_unused
from vargen.utils.errors import VargenError
from vargen.utils.files import (
    check_version,
    read_json,
    remove_scratch_files,
    write_bytes,
    write_json,
)

STATE_VERSION = 2
SAMPLES_FOLDER = "samples"
WINDOWS = (4, 8, 32, 16, 4, 32)  # of the batches in turn: staleness grows with the window
MAX_WINDOW_LOGITS = 2**25
MAX_SAMPLE_BYTES = 2**30
MAX_PROMPTS = 20_000
MIN_PROMPTS_TO_SPLIT = 16  # of fewer, each is a large part of what there is to learn
MAX_LANES = 32
DRAWING_SHARE = 0.3
MAX_EPOCHS = 12  # where samples are dear, more passes over them would only fit them by heart
SAVE_SECONDS = 15.0
TIMED_STEPS = 8
TRIAL_IMAGES = 4  # what one round of the three methods may cost, in images of plain sampling


def check_draftable(model: Model) -> None:
    """Refuse a model that cannot have a drafter."""
    if model.kind != "raster":
        raise VargenError(
            f"{model.name} does not draw whole tokens one after another, so it cannot have a "
            "drafter. Choose a raster model, such as mini or janus-pro-1b."
        )
    if not model.reads_prompts:
        raise VargenError(
            f"A drafter learns from images drawn for prompts, and {model.name} only continues "
            "clips. Use Jacobi drafts, as in mc-sjd:init=repeat-frame."
        )


def split_prompts(
    model: Model, given: Sequence[str] | None, seed: int
) -> tuple[list[str | int], list[str | int]]:
    """Those to train on and those held out, both shuffled. Of a short list none is held out."""
    own: Sequence[str | int] = model.examples
    if isinstance(model, ClassModel):
        own = range(len(model.class_names) or model.classes)
    elif isinstance(model, MiniModel):
        own = [*own, *model.config.terms.combinations(5 * MAX_PROMPTS)]
    prompts: list[str | int] = list(dict.fromkeys(own if given is None else given))
    if not prompts:
        raise VargenError(f"{model.name} has no example prompts. Give some with --prompts.")
    random.Random(seed).shuffle(prompts)
    held = max(1, len(prompts) // 20) if len(prompts) >= MIN_PROMPTS_TO_SPLIT else 0
    held = min(held, MAX_IMAGES)
    return prompts[held : held + MAX_PROMPTS], prompts[:held]


class DrafterRun:
    """The folder is a usable drafter after every save. The caller holds its lock.

    Args:
        options: Sampling options, as a pipeline's call takes them.
        seconds: For drawing, learning and the trial. Of earlier tries, what they saved counts.
    """

    def __init__(
        self,
        pipe: VargenPipeline,
        folder: Path,
        prompts: Sequence[str] | None,
        options: Mapping[str, Any],
        seconds: float,
        seed: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pipe, self.folder, self.options, self.seed = pipe, folder, dict(options), seed
        self.seconds, self.clock = seconds, clock
        model, loaded_model = pipe.model, pipe.loaded_model
        check_draftable(model)
        self.prompts, self.held_out = split_prompts(model, prompts, seed)
        every = self.prompts + self.held_out
        arguments = Arguments(prompt=every, seed=0, output_type="tokens", **options)
        self.call = call = Call(pipe.load_method("ar"), arguments)
        self.target = Target.of(model)
        self.settings = {
            "model": fingerprint(model, ""),  # a fine-tune may have kept its first layer
            "adapter": [pipe.source.get(key) for key in ("lora_digest", "lora_scale")],
            "prompts": hashlib.sha256(repr(call.pairs).encode()).hexdigest()[:16],
            "sampling": asdict(call.sampling),
            "size": list(call.layout.shape),
            "seed": seed,
        }
        state = self._read_state()
        self.finished = state.get("finished", 0) >= seconds
        self._repeated = self.finished
        self.was_lookup = state.get("format_version") == 1
        if self.was_lookup:  # nothing in it carries over to a corrector
            state = {"seconds": state["seconds"]} if self.finished else {}
        self.resumed: float = state.get("seconds", 0.0)
        self.drawing: float = state.get("drawing", 0.0)
        self._image_seconds = self._time_an_image()
        least = (TRIAL_IMAGES + 2) * self._image_seconds
        if least > max(seconds, 60):
            raise VargenError(
                f"One image of {model.name} takes about {self._image_seconds:.0f} s here. Give "
                f"--minutes {least // 60 + 1:.0f} at the very least, or use a GPU."
            )
        for_trial = min(seconds / 20, MAX_IMAGES * TRIAL_IMAGES * self._image_seconds)
        self._for_trial = max(for_trial, TRIAL_IMAGES * self._image_seconds)
        self._end = seconds - self._for_trial - seconds / 50

        self.head = Head(model.core_weights()).to(training_dtype(pipe.device)).to(pipe.device)
        config, embedder = CorrectorConfig.suiting(model), loaded_model.embedder(call.layout)
        self.learner = Learner(config, embedder, self.head, call.sampling.temperature, seed)
        if "learner" in state:
            self.learner.restore(state["learner"])
        self.starts_afresh = self.was_lookup and not self.finished
        if self.starts_afresh:
            self._set_lookup_aside()
        room = min(MAX_SAMPLE_BYTES, device_memory(pipe.device)[0] // 4)
        self.store = SampleStore(folder / SAMPLES_FOLDER, room, pipe.device, state.get("drawn", 0))
        self.overlap: float = state.get("overlap", 0.0)
        self._batches: int = state.get("batches", 0)
        # A finished run has discarded its samples, so an extension counts from where it began.
        self._since: tuple[float, int, int] = state.get("since", (0.0, 0, 0))
        if state.get("finished") and not self.finished:
            self._since, self.drawing = (self.resumed, self.learner.seen, self.store.drawn), 0.0
        config_file = folder / CONFIG_FILE
        self._faster = read_json(config_file).get("faster", {}) if config_file.exists() else {}
        self._began = clock() - self.resumed

    @property
    def spent(self) -> float:
        """Seconds of the job so far."""
        return self.clock() - self._began

    def train(self, report: Callable[[], object], stop: Callable[[], bool]) -> None:
        """Work until only the trial's time is left, or until `stop`; then save."""
        if self.finished:
            return
        learner, store = self.learner, self.store
        self._save()
        saved_at, save_seconds = self.spent, SAVE_SECONDS
        while not stop() and (self.spent < self._end or not learner.steps):
            progress = min(self.spent / self._end, 0.99) if self._end > 0 else 0.0
            began, seen, drawn = self._since
            part = (self.spent - began) / (span := max(self._end - began, 1e-9))
            # The square root moves drawing forward, so that late steps have most to choose from.
            due = self.drawing < DRAWING_SHARE * span * max(part, 0) ** 0.5 and part < 0.9
            worn = (
                learner.seen - seen > MAX_EPOCHS * (store.drawn - drawn) * self.call.layout.length
            )
            if not len(store) or (learner.steps and (due or worn)):
                self._draw(stop)
            else:
                overlap = learner.step(store, progress)
                self.overlap += (overlap - self.overlap) / min(learner.steps, 20)
            report()
            if (now := self.spent) > saved_at + save_seconds:
                self._save()
                saved_at, save_seconds = self.spent, max(SAVE_SECONDS, 20 * (self.spent - now))
        self.finished = not stop()
        self._save()
        if self.finished:
            store.discard()

    def trial(self) -> Trial:
        """Compare on the held-out prompts, or with new seeds if there are none."""
        least = self._for_trial if self._repeated else self.seconds / 50
        until = max(self.seconds, self.spent + least)

        def has_time(seconds: float) -> bool:
            return self.spent + 2 * seconds < until

        prompts = self.held_out or self.prompts
        return compare_drafts(self.pipe, self.folder, prompts, self.options, has_time)

    def conclude(self, trial: Trial) -> bool:
        """Fail if a corrector is no better than none. Else record and return if it is faster here.

        A finished run that is only repeated keeps the verdict that it has for this machine.
        """
        if self.was_lookup:
            return trial.saves_time
        record, key = read_json(self.folder / CONFIG_FILE), machine_key(self.pipe.loaded_model)
        if self._repeated and key in self._faster:
            return bool(self._faster[key])
        if self.learner.steps <= WARM_UP_STEPS or not trial.saves_steps:
            record.pop("faster", None)
            write_json(self.folder / CONFIG_FILE, record)
            raise VargenError(
                f"The drafter has learnt nothing of use: after {self.learner.steps} steps of "
                f"training on {self.store.drawn} samples it commits "
                f"{trial.drafter.tokens_per_step:.2f} tokens a step, and Jacobi drafts "
                f"{trial.jacobi.tokens_per_step:.2f}. Repeat the command with a greater --minutes."
            )
        verdicts = self._faster | {key: trial.saves_time}
        write_json(self.folder / CONFIG_FILE, record | {"faster": verdicts})
        return trial.saves_time

    def _set_lookup_aside(self) -> None:
        """The state goes last, so that a kill on the way leaves a run that can do the rest."""
        shutil.rmtree(self.folder / SAMPLES_FOLDER, ignore_errors=True)
        (self.folder / LOOKUP_FOLDER).mkdir(exist_ok=True)
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            with suppress(FileNotFoundError):
                (self.folder / name).rename(self.folder / LOOKUP_FOLDER / name)
        shutil.copy(self.folder / STATE_FILE, self.folder / LOOKUP_FOLDER)
        self.was_lookup = False

    def _time_an_image(self) -> float:
        """Seconds of plain sampling, estimated from a few steps."""
        times: list[float] = []

        def note(progress: Progress) -> None:
            _ = progress.tokens  # waits for a GPU
            times.append(self.clock())
            if len(times) > TIMED_STEPS:
                raise InterruptedError

        options = {**self.options, "method": "ar", "output_type": "tokens"}
        with suppress(InterruptedError):
            self.pipe(self.prompts[0], on_progress=note, **options)
        gaps = sorted(after - before for before, after in pairwise(times))
        return gaps[len(gaps) // 2] * self.call.layout.length if gaps else 0.0

    def _setup(self, window: int) -> Setup:
        loaded_model, layout = self.pipe.loaded_model, self.call.layout
        slots = requests.prefix_slots(self.call.lengths[0], loaded_model.device)
        lanes = min(MAX_LANES, max(1, MAX_WINDOW_LOGITS // (window * len(self.head.weight))))
        if loaded_model.device.type == "cpu":  # where a batch costs nearly as much as its images
            lanes = int(min(lanes, max(1, self.seconds / 50 / max(self._image_seconds, 1e-3))))
        fitting = requests.choose_batch(None, lanes, loaded_model, slots + layout.length, 0, lanes)
        return Setup(loaded_model, layout, self.call.sampling, fitting, slots)

    def _draw(self, stop: Callable[[], bool]) -> None:
        before, first = self.spent, self.store.drawn
        setup = self._setup(window := WINDOWS[self._batches % len(WINDOWS)])
        jobs = [
            replace(
                self.call.job(index % len(self.prompts)),
                seed=((self.seed << 32) + 2**31 + index) % FIRST_SEED,
            )
            for index in range(first, first + setup.batch_size)
        ]

        def give_up() -> bool:
            return stop() or (self.spent > self._end and bool(self.store))

        with setup.loaded_model.computing():
            samples = draw_samples(setup, self.learner.export(), self.head, window, jobs, give_up)
        if samples is not None:
            self.store.add(samples)
            self.drawing, self._batches = self.drawing + self.spent - before, self._batches + 1
        elif stop():  # a batch that was lost does not count
            self._began += self.spent - before

    def _save(self) -> None:
        counts = {"seconds": round(self.spent, 1), "drawn": self.store.drawn}
        counts["overlap"] = round(self.overlap, 3)
        if self.learner.steps:  # before the state, which may call the run finished
            record = counts | {"steps": self.learner.steps, "sampling": self.settings["sampling"]}
            kept = {"faster": self._faster} if self._faster else {}  # while a run is extended
            save_drafter(self.folder, self.learner.export(), self.target, record, **kept)
        state = {
            "format_version": STATE_VERSION,
            "settings": self.settings,
            "drawing": self.drawing,
            "batches": self._batches,
            "since": self._since,
            "finished": self.seconds if self.finished else 0,
            "learner": self.learner.state(),
        }
        buffer = io.BytesIO()  # given a path, torch reports a full disk as an internal error
        torch.save(state | counts, buffer)
        write_bytes(self.folder / STATE_FILE, buffer.getvalue())

    def _read_state(self) -> dict[str, Any]:
        path = self.folder / STATE_FILE
        if not path.exists():
            if not is_unused(self.folder):
                raise VargenError(
                    f"{self.folder} exists and holds no drafter's run to resume. "
                    "Choose a new or empty folder for --output."
                )
            return {}
        try:
            state = dict(torch.load(path, map_location="cpu", weights_only=True))
            held = {"adapter": self.settings["adapter"]} | state["settings"]  # older runs lack it
            if state["format_version"] == 1:  # whose default prompts were others
                held["prompts"] = self.settings["prompts"]
            changed = [key for key, x in self.settings.items() if held.get(key) != x]
        except Exception as error:  # a damaged pickle can raise anything
            raise VargenError(
                f"{path} cannot be read ({type(error).__name__}), so the run cannot resume. "
                "Restore it, or choose another --output."
            ) from error
        check_version(state, STATE_VERSION, path)
        if changed:
            raise VargenError(
                f"{self.folder} holds a run that differs in its {' and '.join(changed)}. Repeat "
                "its options to resume it, delete it, or choose another --output."
            )
        for place in (self.folder, self.folder / SAMPLES_FOLDER):
            remove_scratch_files(place)
        return state
