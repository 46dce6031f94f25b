"""The state that every decoding method keeps, and plain sampling."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from vargen.engine.host_noise import make_noise
from vargen.engine.scores import Scores
from vargen.engine.step import Engine, Feed, Setup
from vargen.models.base import Conditioning


@dataclass(frozen=True)
class Job:
    """One image to draw. `draft_conditioning` is the same prompt for a drafting model."""

    conditioning: Conditioning
    seed: int
    draft_conditioning: Conditioning | None = None


class Decoder(ABC):
    """Draws a batch of images, each at its own pace.

    `step` is tensor code with static shapes that changes its state in place and reads no value
    back. A finished or empty row is fed padding.

    Attributes:
        tokens: Committed tokens and drafts by position, int64 [images, length + 1]. The last
            column takes the writes that are masked out.
        settled: The step at which each position was committed, or 0; shaped like `tokens`.
        steps: Forward passes that each image has taken, int64 [images].
        processed: Image tokens fed for each, int64 [images].
        running: Which rows hold an unfinished image, bool [images].
        tunes_every_step: Whether `tune` must come before each step; otherwise now and then will do.
    """

    tunes_every_step = False

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        self.setup, self.layout, self.device = setup, setup.layout, setup.network.device
        self.engine = Engine(setup, spare_slots)
        self.tokens, self.settled = (self.zeros(self.layout.length + 1) for _ in range(2))
        self.steps, self.processed = self.zeros(), self.zeros()
        self.running = self.zeros(dtype=torch.bool)
        self.noise = make_noise(self.steps, sum(setup.network.model.code_parts))

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """New state, [images, *shape]."""
        return torch.zeros(self.setup.batch_size, *shape, dtype=dtype, device=self.device)

    def admit(self, row: int, job: Job) -> None:
        """Start an image in a row. Its first step, the prefill, commits position 0."""
        self.begin(row, job, 0)

    def begin(self, row: int, job: Job, first: int) -> None:
        """`admit`, for an image that starts at the position `first`."""
        scores = self.adjusted(self.engine.admit(row, job.conditioning, first), 0)
        # Assigning a number to a single element would make the host wait for a GPU.
        for state in (self.tokens, self.settled, self.processed):
            state[row].zero_()
        self.tokens[row, first] = scores.choose(self.noise.seed(row, job.seed, first)).squeeze()
        self.steps[row].fill_(1)
        self.settled[row, first].fill_(1)
        self.running[row].fill_(self.layout.length > 1)
        self.restart(row, job, scores)

    def restart(self, row: int, job: Job, first: Scores) -> None:  # noqa: B027
        """Reset a method's own state for a row whose position 0 has just been committed."""

    def adjusted(self, scores: Scores, place: int) -> Scores:
        """What to sample from after `place` passes, for a method that bends the distribution."""
        return scores

    @abstractmethod
    def step(self) -> None:
        """Advance every running image by one forward pass."""

    def tune(self) -> Hashable:
        """Called between steps, where it may read values back. A method may change its width.

        Returns:
            A name for the shapes of the steps that follow.
        """
        return None

    def run(self, feed: Feed) -> Scores:
        """Make the step's forward pass, and count it."""
        self.tally(feed)
        return self.engine.step(feed)

    def tally(self, feed: Feed) -> None:
        """Count a forward pass."""
        self.steps += self.running
        self.processed += feed.active.sum(1)

    def commit(self, positions: Tensor, tokens: Tensor, final: Tensor) -> None:
        """Settle the tokens where `final` is true; all [images, n]."""
        index = torch.where(final, positions, self.layout.length)
        self.tokens.scatter_(1, index, tokens)
        self.settled.scatter_(1, index, self.steps[:, None].expand_as(index))

    def sample_next(self, position: Tensor) -> None:
        """One step of plain sampling: commit `position` [images, 1], given all before it."""
        running, last = self.running[:, None], (position - 1).clamp(min=0)
        scores = self.run(Feed(self.tokens.gather(1, last), last, running))
        self.commit(position, scores.choose(self.noise.shared(position)), running)


class PlainDecoder(Decoder):
    """One token a step."""

    def step(self) -> None:
        self.sample_next(self.steps[:, None].clone())
        self.running &= self.steps < self.layout.length
