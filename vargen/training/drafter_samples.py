"""A model's real decoding under the drafter so far, with the states that the drafter saw."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Verified
from vargen.acceleration.proposers.corrector import CorrectorDrafter, CorrectorProposer
from vargen.acceleration.rules.base import SeedChoice
from vargen.acceleration.schedules.raster import SpeculativeDecoder
from vargen.acceleration.trees import forked
from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.engine.step import Setup
from vargen.models.drafters.corrector import LEFT, CorrectorNetwork
from vargen.models.drafters.head import Head
from vargen.runtime.stepping import step_function
from vargen.utils.errors import VargenError
from vargen.utils.files import write_bytes

# For each image, by the position predicted: `tokens`, the step that `settled` them, and the final
# `states`. Then what that step's drafter saw: the `stale` state, the tokens `fed` before that, and
# the `reach`. Also `vectors` if the model prompts every position, and `features` if its head has
# two layers. States are guided, in float16.
Samples = dict[str, Tensor]
STEPS_PER_LOOK = 4  # at the clock, which makes a GPU wait


class Recorder(CorrectorProposer):
    """A draft counts only if all before it are right, so it notes each cell as it is committed."""

    state = ("seen",)

    def __init__(self, decoder: SpeculativeDecoder, drafter: CorrectorDrafter, head: Head) -> None:
        super().__init__(decoder, drafter)
        self.head, room = head, decoder.layout.length + 1
        self.parts = {
            "stale": torch.zeros_like(self.memory.states),
            "fed": decoder.zeros(room, LEFT),
            "reach": decoder.zeros(room, 1),
        }
        if head.hidden_weight is not None:
            self.parts["features"] = decoder.zeros(room, head.weight.shape[1], dtype=torch.float32)
        self.seen = list(self.parts.values())

    def update(self, step: Verified) -> None:
        assert step.hidden is not None
        memory = self.memory
        positions = torch.where(step.on_path, step.feed.positions + 1, memory.length)
        now = [
            memory.states_at(positions.minimum(memory.last)),
            memory.tokens_around(positions)[..., -LEFT:],
            (positions - memory.last)[..., None],
        ]
        if "features" in self.parts:
            features = self.head.features(step.hidden).float()
            now.append(self.decoder.engine.sampler.guide(features, positions))
        for part, values in zip(self.seen, now, strict=True):
            part.scatter_(1, positions[..., None].expand_as(values), values)
        super().update(step)

    def samples(self) -> Samples:
        """Once every lane's image is finished."""
        decoder, limit = self.decoder, torch.finfo(torch.float16).max
        parts = {"tokens": decoder.tokens, "settled": decoder.settled, "states": self.memory.states}
        parts = {key: x[:, :-1] for key, x in (parts | self.parts).items()}
        positions = decoder.engine.slots[: self.memory.length].clamp(min=1)
        if (vectors := self.prompt_vectors(positions.expand_as(parts["tokens"]))) is not None:
            parts["vectors"] = vectors
        return {
            key: x.clamp(-limit, limit).half() if x.is_floating_point() else x.contiguous()
            for key, x in parts.items()
        }


@torch.inference_mode()
def draw_samples(
    setup: Setup,
    network: CorrectorNetwork,
    head: Head,
    window: int,
    jobs: Sequence[Job],
    give_up: Callable[[], bool],
) -> Samples | None:
    """Draw a job in each lane under `exact`, as `network` drafts. None if it was given up."""
    recorder = partial(Recorder, drafter=CorrectorDrafter(network, setup.loaded_model), head=head)
    chain = partial(forked, branches=1, depth=1)
    decoder = SpeculativeDecoder(setup, chain, window, recorder, SeedChoice(setup))
    decoder.prepare(dict(enumerate(jobs)))
    for lane, job in enumerate(jobs):
        decoder.admit(lane, job)
    step = step_function(decoder)
    while True:
        for _ in range(STEPS_PER_LOOK):
            step()
        if not decoder.running.any():
            break
        if give_up():
            return None
    if decoder.engine.non_finite().any():
        raise VargenError(
            f"{setup.loaded_model.model.name} gave logits that are NaN or infinite. "
            "Try another --precision, such as bf16 or fp32."
        )
    assert isinstance(decoder.drafts, Recorder)
    return decoder.drafts.samples()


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
