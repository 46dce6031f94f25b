"""Continuous Speculative Decoding (Wang et al., arXiv 2411.11925), as its code was released.

It is lossy: it keeps any draft that lies near the model's own sample, and the model checks several
passes' drafts without seeing any of them.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import pairwise

import torch
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.schedules.masked import MaskedDecoder
from vargen.engine.continuous import ContinuousEngine
from vargen.engine.diffusion import Denoised
from vargen.engine.noise import Purpose
from vargen.engine.step import Setup
from vargen.utils.arithmetic import working_dtype

WIDENING = 42  # of both deviations in the first test
TRIES = 100  # at a replacement; after them the token is 0


def round_bounds(steps: int, gamma: int, rho: float) -> tuple[list[int], int]:
    """The passes at which the model's steps begin and end, and how many it makes alone."""
    alone = min(int(rho * steps) + 1, steps)
    checks = [k + 1 for k in range(alone, steps) if k % gamma == 0 or k == steps - 1]
    return [*range(alone + 1), *checks], alone


def _log_density(x: Tensor, chain: Denoised, widening: float = 1) -> Tensor:
    """Of the last step's Gaussian, but for a constant; x is [..., tries, channels]."""
    mean, log_sigma = chain.tokens[..., None, :], chain.last_log_sigma[..., None, :]
    return -(((x - mean) / (widening * log_sigma.exp())).square() / 2 + log_sigma).sum(-1)


def verify(draft: Denoised, target: Denoised, luck: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that stand, [..., channels], and which of them are the drafts.

    Args:
        luck: Uniform, for the test and then for each try; [..., 1 + TRIES].
        noise: Normal, [..., TRIES, channels].
    """
    paths, x = (target.path_log_sigma - draft.path_log_sigma)[..., None], draft.tokens[..., None, :]
    log_ratio = paths + _log_density(x, target, WIDENING) - _log_density(x, draft, WIDENING)
    kept = luck[..., :1] < log_ratio.exp()
    tries = target.tokens[..., None, :] + target.last_log_sigma.exp()[..., None, :] * noise
    taken = (
        luck[..., 1:] < 1 - (_log_density(tries, draft) - paths - _log_density(tries, target)).exp()
    )
    first = taken & (taken.cumsum(-1) == 1)
    other = torch.where(first[..., None], tries, 0).sum(-2)
    return torch.where(kept, draft.tokens, other), kept[..., 0]


class SpeculativeMaskedDecoder(MaskedDecoder):
    """A step is one pass of the model, after the drafter's passes that it checks.

    Attributes:
        passes: How many cells are known before each of the drafter's passes in each step, and after
            the last; int64 [steps, gamma + 1]. In a step that the model makes alone, all are equal.
    """

    def __init__(
        self,
        setup: Setup,
        steps: int | None,
        denoising_steps: int | None,
        gamma: int,
        rho: float,
        draft: str,
    ) -> None:
        """`draft` has been loaded by the pipeline, and is found in `setup`."""
        super().__init__(setup, steps, denoising_steps)
        assert setup.drafter is not None
        drafter = self.add_engine(setup.drafter)
        assert isinstance(drafter, ContinuousEngine)
        self.drafter, self.draft_times = drafter, drafter.embedder.times(self.timesteps)
        self.noise.reserve((1 + TRIES) * self.channels)
        counts = self.bounds
        rounds, self.alone = round_bounds(len(counts) - 1, gamma, rho)
        self.rounds = [
            counts[first : (last if first >= self.alone else first) + 1]
            for first, last in pairwise(rounds)
        ]
        longest = max(map(len, self.rounds))
        rows = [ends + ends[-1:] * (longest - len(ends)) for ends in self.rounds]
        self.passes = torch.tensor(rows, device=self.device)
        self.bounds = [counts[k] for k in rounds]
        self.table = torch.tensor(self.bounds, device=self.device)
        self.drafting = (0, 1)  # passes, and the cells of the largest
        self.wide = working_dtype() if self.device.type == "cpu" else torch.float32

    def admit(self, row: int, job: Job) -> None:
        assert job.draft_conditioning is not None
        super().admit(row, job)
        self.drafter.store_prompt(row, job.draft_conditioning)

    def draft_passes(self, lane: int) -> int:
        return sum(len(ends) - 1 for ends in self.rounds)

    def tune(self) -> Hashable:
        rounds = [self.rounds[step] for step in self.steps[self.running].tolist()]
        sizes = [end - start for ends in rounds for start, end in pairwise(ends)]
        self.drafting = (max(map(len, rounds), default=1) - 1, max(sizes, default=1))
        return super().tune(), self.drafting

    def step(self) -> None:
        (lanes, _, width), (passes, draft_width) = self.shape, self.drafting
        start, end = self.span()
        cells, wanted = self.group(start, end, width)
        ends = torch.minimum(self.passes[self.steps[:lanes].clamp(max=len(self.passes) - 1)], end)
        # By place in the group: the drafts, their last deviations and their paths'.
        drafts = self.latents.new_zeros(lanes, width + 1, 2 * self.channels + 1)
        for index in range(passes):
            first, last = ends[:, index, None], ends[:, index + 1, None]
            own, real = self.group(first, last, draft_width)
            drawn = self.sample(self.drafter, self.draft_times, first, last, own, real)
            self.write(own, real, drawn.tokens)
            packed = torch.cat((*drawn[:2], drawn.path_log_sigma[..., None]), dim=-1)
            places = torch.where(real, first - start + self.engine.slots[:draft_width], width)
            drafts.scatter_(1, places[..., None].expand_as(packed), packed)
        target = self.sample(self.engine, self.times, start, end, cells, wanted)
        tokens = target.tokens
        if passes:
            mean, log_sigma, path = drafts[:, :width].split(self.channels, dim=-1)
            positions = self.padded(cells)
            luck = self.noise.own_uniform(positions, 1 + TRIES, Purpose.ACCEPT)[:lanes]
            noise = self.noise.normal(positions, TRIES * self.channels, Purpose.RESIDUAL)[:lanes]
            draft = Denoised(mean, log_sigma, path[..., 0])
            draft, target = (Denoised(*(x.to(self.wide) for x in one)) for one in (draft, target))
            checked = verify(draft, target, luck, noise.unflatten(-1, (TRIES, -1)))[0].float()
            tokens = torch.where(self.steps[:lanes, None, None] < self.alone, tokens, checked)
        self.write(cells, wanted, tokens)
        self.finish_step(start, cells, wanted)
