"""The engine's one operation: feed each image a block of tokens, get the distributions after."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vargen.engine.feed import Feed
from vargen.engine.kv_cache import KVCache
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.prefill import PREFILL_BLOCK, Prefill, PromptInputs, run_prompts
from vargen.engine.prompts import Prompts
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores
from vargen.engine.state import Stateful
from vargen.models.base import Conditioning
from vargen.models.layout import Layout
from vargen.utils.sampling import Sampling


@dataclass(frozen=True)
class Setup:
    """What stays fixed while a batch is drawn.

    Attributes:
        sampling: Every image's, unless the method has `mixed_sampling`. Even then, no image is
            guided if this is not.
        batch_size: Lanes for images in flight.
        prefix_length: Slots for a prompt. The cache grows for a longer one.
        drafter: The same for a second model, if the method has one.
        proposer: A learned drafter, if one is named: called with a decoder, it gives a `Proposer`.
        sweeps: The most passes of that drafter in a step, if it sweeps and they are given.
    """

    loaded_model: LoadedModel
    layout: Layout
    sampling: Sampling
    batch_size: int
    prefix_length: int
    drafter: Setup | None = None
    proposer: Callable[[Any], Any] | None = None
    sweeps: int | None = None

    def changed(self, **changes: Any) -> Setup:
        """A copy with changes that hold for the drafting model too."""
        return replace(self, drafter=self.drafter and self.drafter.changed(**changes), **changes)


class Engine(Stateful):
    """Runs the model for one batch. Each image has a lane, with a sequence for each branch.

    Attributes:
        slots: The index of every image slot, int64 [layout.length + spare_slots + 1].
        keeps_hidden: Whether a prefill leaves its hidden states in `prefilled`.
        prefilled: What the latest `prefill` gave.
        closing_passes: Forward passes that `close` makes.
    """

    state: ClassVar[tuple[str, ...]] = ("cache", "sampler")
    closing_passes = 0

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        """`spare_slots` is negative if the end of the image is never fed."""
        loaded_model, layout, lanes = setup.loaded_model, setup.layout, setup.batch_size
        self.setup, self.backend, self.operations = (
            setup,
            loaded_model.backend,
            loaded_model.operations,
        )
        self.branches = 2 if setup.sampling.guided else 1
        self.embedder = loaded_model.embedder(layout)
        self.slots = torch.arange(layout.length + spare_slots + 1, device=loaded_model.device)
        self.cache = KVCache(
            self.backend, lanes, self.branches, setup.prefix_length, len(self.slots)
        )
        self.prompts = Prompts(
            loaded_model.model, layout, (lanes, self.branches), loaded_model.device
        )
        self.prompts.reserve(self.cache.prefix_length)
        self.sampler = Sampler.of(
            loaded_model.model, layout, lanes, setup.sampling, loaded_model.device
        )
        self.keeps_hidden = False
        self.prefilled: Prefill | None = None
        self._early: dict[int, tuple[Conditioning, Prefill]] = {}

    @property
    def variant(self) -> Hashable:
        """Changes whenever a step would run other operations."""
        return self.operations.variant(self.sampler)

    def configure(self, lane: int, sampling: Sampling | None, known: Tensor | None = None) -> None:
        """Set a lane's settings and given tokens, before its prefill; see `Sampler.configure`."""
        self.sampler.configure(lane, sampling, known)

    def release(self, lane: int) -> None:
        """Forget a lane's image."""
        self.sampler.release(lane)
        self._early.pop(lane, None)

    def close(
        self, tokens: Tensor, conditioning: Conditioning, seed: int, sampling: Sampling
    ) -> Tensor:
        """An image's final tokens, from those that a method drew; both [length], on the CPU."""
        return tokens

    def non_finite(self) -> Tensor:
        """Which lanes have met a logit that is NaN or infinite, bool [lanes]."""
        return self.sampler.non_finite

    def admit(self, row: int, conditioning: Conditioning, cell: int = 0) -> Scores:
        """Run a new image's prompt in a lane. Returns the scores of `cell`, [1, 1, vocab]."""
        raw = self.prefill(row, conditioning, cell)
        return self.score(raw, self.slots[None, cell : cell + 1], lanes=slice(row, row + 1))

    def step(self, feed: Feed, hidden: Tensor | None = None) -> Scores:
        """One forward pass. Returns scores [images, inputs, vocab]. For `hidden` see `forward`."""
        predicted = self.operations.offset(feed.positions, self.slots[1:2])
        wanted = feed.active if feed.wanted is None else feed.wanted
        return self.score(self.forward(feed, hidden), predicted, wanted)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy cache entries between each image's slots; both int64 [images, moves]."""
        self.cache.move(sources, targets)

    def prefill_together(self, conditionings: Mapping[int, Conditioning]) -> None:
        """Run several lanes' prompts in few passes. `prefill` then finds them done."""
        self._early.clear()
        done = run_prompts(self, conditionings)
        self._early = {lane: (conditionings[lane], done[lane]) for lane in done}

    def prefill(self, lane: int, conditioning: Conditioning, cell: int = 0) -> Tensor:
        """`admit` without guidance and filters: raw logits [1, branches, 1, vocab].

        Args:
            cell: The position to predict. The lane's known tokens before it are fed too.
        """
        early, done = self._early.pop(lane, (None, None))
        if done is None or early is not conditioning:
            done = run_prompts(self, {lane: conditioning}, cell)[lane]
        self.prefilled = self.lead_up_to(lane, cell, done)
        return self.prefilled.raw

    def after_prompt(self, inputs: PromptInputs, lanes: slice, cell: int) -> PromptInputs:
        """A prompt's inputs, with whatever else its pass must feed to predict `cell`."""
        return inputs

    def lead_up_to(self, lane: int, cell: int, done: Prefill) -> Prefill:
        """Go on from the prompt, through the known tokens before `cell`."""
        lanes, width = slice(lane, lane + 1), self.backend.config.width
        states = [] if done.hidden is None else [done.hidden]
        raw = done.raw
        for start in range(0, cell, PREFILL_BLOCK):
            positions = self.slots[None, start : min(start + PREFILL_BLOCK, cell)]
            tokens = self.sampler.known[lanes].gather(1, positions).clamp(min=0)
            feed = Feed(tokens, positions, positions >= 0, wanted=positions == cell - 1)
            hidden = raw.new_zeros(1, self.branches, positions.shape[1], width) if states else None
            raw = self.forward(feed, hidden, lanes)[:, :, -1:]
            states += [] if hidden is None else [hidden[0]]
        return Prefill(raw, torch.cat(states, dim=1) if states else None, done.prefixes)

    def forward(
        self, feed: Feed, hidden: Tensor | None = None, lanes: slice = EVERY_LANE
    ) -> Tensor:
        """`step` without guidance and filters: raw logits [images, branches, inputs, vocab].

        Args:
            hidden: Receives the last hidden states, float32 [images, branches, inputs, width].
            lanes: The images that `feed` is about.
        """
        inputs = self.operations.embed(self, feed, hidden, lanes)
        cache = self.cache.tensor if lanes == EVERY_LANE else self.cache.of(lanes)
        raw = self.backend.forward(inputs, cache)
        return raw.view(-1, self.branches, *raw.shape[1:])

    def score(
        self,
        raw: Tensor,
        predicted: Tensor,
        wanted: Tensor | None = None,
        lanes: slice = EVERY_LANE,
    ) -> Scores:
        """Guide and filter raw logits; see `Operations.sample`."""
        return self.operations.sample(self.sampler, raw, predicted, wanted, lanes)
