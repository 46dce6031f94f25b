"""The state that every decoding method keeps, and plain sampling."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vargen.engine.feed import Feed
from vargen.engine.host_noise import make_noise
from vargen.engine.kinds import make_engine
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.engine.state import Stateful
from vargen.engine.step import Engine, Setup
from vargen.engine.tree import Tree
from vargen.models.base import Conditioning
from vargen.utils.devices import upload
from vargen.utils.sampling import Sampling


@dataclass(frozen=True, eq=False)
class Job:
    """One image to draw.

    Attributes:
        draft_conditioning: The same prompt for a drafting model.
        sampling: By default the `Setup`'s.
        known: The tokens that are given, by position, and -1 elsewhere; int64 [length].
    """

    conditioning: Conditioning
    seed: int
    draft_conditioning: Conditioning | None = None
    sampling: Sampling | None = None
    known: Tensor | None = None

    @property
    def start(self) -> int:
        """The first position that is not given, or else the last one."""
        return 0 if self.known is None else int((self.known[:-1] >= 0).cumprod(0).sum())


def is_built_in(*code: object) -> bool:
    """Whether classes or functions are vargen's own, and so keep no state in Python."""
    return all(one.__module__.startswith("vargen.") for one in code)


class Decoder(Stateful, ABC):
    """Draws a batch of images, each at its own pace.

    `step` is tensor code with static shapes that changes its state in place and reads no value
    back. List what it changes in `state`. A finished or empty lane is fed padding. What
    plug-ins override calls an image's lane its `row`.

    Attributes:
        tokens: Committed tokens and drafts by position, int64 [images, length + 1]. The last
            column takes the writes that are masked out.
        settled: The step at which each position was committed, or 0; shaped like `tokens`.
        steps: Forward passes that each image has taken, int64 [images].
        processed: Image tokens fed for each, int64 [images].
        running: Which lanes hold an unfinished image, bool [images].
        tunes_every_step: Whether `tune` must come before each step; otherwise now and then will do.
        skips_known_prefix: Whether the prefill feeds an image's leading known tokens, so that
            `restart` finds `job.start` committed. Known tokens are forced either way.
        tunable: Whether the runtime is to choose the window, with `set_window`.
        repeatable: Whether a step does nothing in Python that `Operations.whole_step` would skip.
    """

    state: ClassVar[tuple[str, ...]] = (
        "engines",
        "tokens",
        "settled",
        "steps",
        "processed",
        "running",
    )
    tunes_every_step = False
    skips_known_prefix = False
    tunable = False
    repeatable = False

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        self.setup, self.layout, self.device = setup, setup.layout, setup.loaded_model.device
        self.operations = setup.loaded_model.operations
        self.tokens, self.settled = (self.zeros(self.layout.length + 1) for _ in range(2))
        self.steps, self.processed = self.zeros(), self.zeros()
        self.running = self.zeros(dtype=torch.bool)
        self.noise = make_noise(self.steps, sum(setup.loaded_model.model.code_parts))
        self.engines: list[Engine] = []
        self.engine = self.add_engine(setup, spare_slots)

    def add_engine(self, setup: Setup, spare_slots: int = 0) -> Engine:
        """An engine for another model, whose lanes follow this decoder's."""
        engine = make_engine(setup, spare_slots)
        self.engines.append(engine)
        return engine

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """New state, [images, *shape]."""
        return torch.zeros(self.setup.batch_size, *shape, dtype=dtype, device=self.device)

    def prepare(self, jobs: Mapping[int, Job]) -> None:
        """Run the prompts of images that are about to be admitted, by lane, in shared passes."""
        for lane, job in jobs.items():
            self.configure(lane, job)
        self.engine.prefill_together({lane: job.conditioning for lane, job in jobs.items()})

    def configure(self, row: int, job: Job) -> None:
        """Give every engine an image's settings."""
        for engine in self.engines:
            engine.configure(row, job.sampling, job.known)

    def admit(self, row: int, job: Job) -> None:
        """Start an image in a lane. Its first step, the prefill, commits position 0."""
        self.begin(row, job, job.start if self.skips_known_prefix else 0)

    def begin(self, row: int, job: Job, first: int) -> None:
        """`admit`, for an image that starts at the position `first`."""
        self.configure(row, job)
        scores = self.adjusted(self.engine.admit(row, job.conditioning, first), 0)
        # Assigning a number to a single element would make the host wait for a GPU.
        for state in (self.tokens, self.settled, self.processed):
            state[row].zero_()
        given = first if self.skips_known_prefix else 0
        if given and job.known is not None:
            known = self.setup.loaded_model.model.first_stage(job.known[:given])
            self.tokens[row, :given] = upload(known, self.device)
            self.processed[row].fill_(given)
        self.tokens[row, first] = scores.choose(self.noise.seed(row, job.seed, first)).squeeze()
        self.steps[row].fill_(1)
        self.settled[row, first - given : first + 1].fill_(1)
        self.running[row].fill_(self.layout.length > given + 1)
        self.restart(row, job, scores)

    def restart(self, row: int, job: Job, first: Scores) -> None:
        """Reset a method's own state for a lane whose first position has just been committed."""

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

    def abort(self, row: int) -> None:
        """Give up a lane's image."""
        self.running[row].fill_(False)

    def tokens_so_far(self, lanes: list[int]) -> Tensor:
        """The tokens of some lanes so far, [lanes, *layout.shape]."""
        return self.layout.to_grid(self.tokens[lanes])

    def final_tokens(self, row: int, job: Job) -> Tensor:
        """A finished image's tokens on the CPU, [*layout.shape]."""
        drawn, sampling = self.tokens[row, :-1].cpu(), job.sampling or self.setup.sampling
        tokens = self.engine.close(drawn, job.conditioning, job.seed, sampling)
        if self.engine.closing_passes and job.known is not None:
            tokens = tokens.where(job.known.cpu() < 0, job.known.cpu())
        return self.layout.to_grid(tokens)

    def set_window(self, window: int) -> None:
        """Change the width of the steps that follow, if it is `tunable`."""

    @property
    def current_window(self) -> int | None:
        """The inputs of a step, if the method has a window."""
        return None

    @property
    def draft_depth(self) -> int | None:
        """The most drafts in a row that a step could accept; None if the method verifies none."""
        return None

    def draft_passes(self, lane: int) -> int:
        """Passes that a drafter has made for a lane's image."""
        return 0

    def run(self, feed: Feed, hidden: Tensor | None = None) -> Scores:
        """Make the step's forward pass, and count it. For `hidden` see `Engine.forward`."""
        self.tally(feed)
        return self.engine.step(feed, hidden)

    def pick(self, scores: Scores, positions: Tensor) -> Tensor:
        """The seed's own choice at the predicted `positions`; both int64 [images, inputs]."""
        return scores.pick(SharedNoise(self.noise, positions))

    def tally(self, feed: Feed) -> None:
        """Count a forward pass."""
        self.operations.tally(self.steps, self.processed, self.running, feed.active)

    def commit(self, positions: Tensor, tokens: Tensor, final: Tensor) -> Tensor:
        """Settle the tokens where `final` is true; all [images, n]. Counts them, [images, 1]."""
        state = (self.tokens, self.settled, self.steps)
        return self.operations.commit(*state, positions, tokens, final)


class RasterDecoder(Decoder):
    """Commits positions in order.

    Attributes:
        count: Tokens committed, int64 [images, 1]. It is the length in an empty lane.
    """

    state: ClassVar[tuple[str, ...]] = ("count",)
    skips_known_prefix = True

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        super().__init__(setup, spare_slots)
        self.count = self.zeros(1) + self.layout.length

    def restart(self, row: int, job: Job, first: Scores) -> None:
        self.count[row] = job.start + 1

    def abort(self, row: int) -> None:
        super().abort(row)
        self.count[row] = self.layout.length

    def advance(self, gained: Tensor) -> None:
        """Count the tokens that a step has committed, [images, 1]."""
        self.operations.advance(self.count, self.running, gained, self.layout.length)

    def sample_next(self, root: Tree) -> None:
        """One step of plain sampling, given the tree of a single node."""
        feed = self.operations.lay_out(root, self.tokens, self.count, self.engine.sampler, None)
        tokens = self.pick(self.run(feed), self.count)
        self.advance(self.commit(self.count, tokens, feed.active))


class PlainDecoder(RasterDecoder):
    """One token a step."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.root, self.repeatable = Tree([], self.device), is_built_in(type(self))

    def step(self) -> None:
        self.sample_next(self.root)
