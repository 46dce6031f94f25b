"""A model's own samples, with the hidden states that a drafter learns to imitate."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from vargen.acceleration.decoder import Job, RasterDecoder
from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.engine.feed import Feed
from vargen.engine.scores import Scores
from vargen.engine.step import Setup
from vargen.models.drafters.head import Head
from vargen.runtime.stepping import step_function
from vargen.utils.errors import VargenError
from vargen.utils.files import write_bytes

# For each image, by the position predicted: `tokens`, and guided float16 `states`. Also `vectors`
# if the model prompts every position, and `features` if its head has two layers.
Samples = dict[str, Tensor]
STEPS_PER_LOOK = 16  # at the clock, which makes a GPU wait


class Recorder(RasterDecoder):
    """Plain sampling that keeps every hidden state."""

    state = ("hidden",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.engine.keeps_hidden = True
        shape = (self.engine.branches, self.layout.length + 1, setup.network.model.core.width)
        self.hidden = self.zeros(*shape, dtype=torch.float32)

    def restart(self, row: int, job: Job, first: Scores) -> None:
        super().restart(row, job, first)
        prefilled = self.engine.prefilled
        assert prefilled is not None and prefilled.hidden is not None
        self.hidden[row, :, 0] = prefilled.hidden[:, -1]

    def step(self) -> None:
        position, running = self.count, self.running[:, None]
        hidden = self.zeros(self.engine.branches, 1, self.hidden.shape[-1], dtype=torch.float32)
        scores = self.run(Feed(self.tokens.gather(1, position - 1), position - 1, running), hidden)
        self.hidden.scatter_(2, position[:, None, :, None].expand_as(hidden), hidden)
        self.commit(position, self.pick(scores, position), running)
        self.advance(running)


class SampleSource:
    """Draws a batch at a time."""

    @torch.inference_mode()
    def __init__(self, setup: Setup, head: Head) -> None:
        self.recorder, self.head = Recorder(setup), head
        self._step = step_function(self.recorder)

    @torch.inference_mode()
    def draw(self, jobs: Sequence[Job], give_up: Callable[[], bool]) -> Samples | None:
        """One image for each lane, or None if it was given up."""
        recorder = self.recorder
        recorder.prepare(dict(enumerate(jobs)))
        for lane, job in enumerate(jobs):
            recorder.admit(lane, job)
        for position in range(1, recorder.layout.length):
            self._step()
            if position % STEPS_PER_LOOK == 0 and recorder.running.any() and give_up():
                return None
        if recorder.engine.non_finite().any():
            raise VargenError(
                f"{recorder.setup.network.model.name} gave logits that are NaN or infinite. "
                "Try another --precision, such as bf16 or fp32."
            )
        images = [self._image(lane) for lane in range(len(jobs))]
        return {key: torch.cat([image[key] for image in images]) for key in images[0]}

    def _image(self, lane: int) -> Samples:
        engine, length = self.recorder.engine, self.recorder.layout.length
        lanes = slice(lane, lane + 1)
        parts = {"states": self.recorder.hidden[lanes, :, :length]}
        if self.head.hidden_weight is not None:
            parts["features"] = self.head.features(parts["states"]).float()
        if engine.prompts.vectors is not None:  # each is fed one position before it predicts
            parts["vectors"] = engine.prompts.vectors[lanes].roll(1, dims=2)
        positions, limit = engine.slots[None, :length], torch.finfo(torch.float16).max
        guided = {
            key: engine.sampler.guide(part, positions, lanes).clamp(-limit, limit).half()
            for key, part in parts.items()
        }
        return guided | {"tokens": self.recorder.tokens[lanes, :length].clone()}


class SampleStore:
    """The latest samples, up to a number of bytes. Each batch is also a file, to outlive a kill.

    Attributes:
        drawn: How many images have ever been added.
        tensors: `Samples`, of which the first `len` images are filled.
    """

    def __init__(self, folder: Path, max_bytes: int, device: torch.device, drawn: int) -> None:
        self.folder, self.max_bytes, self.device, self.drawn = folder, max_bytes, device, drawn
        self.tensors: Samples = {}
        self._files: list[tuple[Path, int]] = []  # each with the count of `_kept` after it
        self._kept = self._capacity = 0
        for path in sorted(folder.glob("[0-9]*.safetensors")):
            with suppress(VargenError):  # a damaged batch is only a little less to learn from
                self._keep(dict(open_checkpoint(path)), path)

    def __len__(self) -> int:
        return min(self._kept, self._capacity)

    def add(self, samples: Samples) -> None:
        """Keep a batch, in place of the oldest images if there is no room."""
        path = self.folder / f"{self.drawn:012}.safetensors"
        write_bytes(path, safetensors.torch.save({key: x.cpu() for key, x in samples.items()}))
        self.drawn += len(samples["tokens"])
        self._keep(samples, path)

    def discard(self) -> None:
        """Free the memory and the files."""
        self.tensors, self._files, self._kept = {}, [], 0
        shutil.rmtree(self.folder, ignore_errors=True)

    def _keep(self, samples: Samples, path: Path) -> None:
        if not self.tensors:
            self._capacity = max(1, self.max_bytes // sum(x[0].nbytes for x in samples.values()))
            self.tensors = {
                key: torch.empty(self._capacity, *x.shape[1:], dtype=x.dtype, device=self.device)
                for key, x in samples.items()
            }
        for image in range(len(samples["tokens"])):
            for key, stored in self.tensors.items():
                stored[self._kept % self._capacity] = samples[key][image]
            self._kept += 1
        self._files.append((path, self._kept))
        while self._files[0][1] <= self._kept - self._capacity:
            self._files.pop(0)[0].unlink(missing_ok=True)
