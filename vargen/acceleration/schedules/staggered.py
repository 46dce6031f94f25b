"""Staggered rows: ZipAR (He et al., arXiv 2412.04062) and row-parallel Jacobi (arXiv 2606.05703).

A row opens once the row above holds `lag` tokens, and never passes it. Every input keeps its true
position and slot, and sees only earlier slots that have been written. Of several grids, each
opens once the one before it is complete.
"""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.acceleration.decoder import Decoder, Job
from vargen.acceleration.proposers.jacobi import coupled, jacobi_drafts
from vargen.acceleration.rules.base import Proposal, RejectionSampling
from vargen.engine.feed import Feed
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.engine.step import Setup


class StaggeredDecoder(Decoder):
    """Each open row has a run of `window` inputs: its newest token, then its drafts.

    With a window of 1 this is ZipAR. If `adaptive`, a row starts only when its first token, drawn
    one pass earlier, survives rejection sampling against the longer row above.
    """

    state = ("counts", "written", "just_finished", "drafts")
    skips_known_prefix = True

    def __init__(
        self,
        setup: Setup,
        lag: int,
        window: int = 1,
        adaptive: bool = False,
        first_row_alone: bool = False,
        coupling: str = "maximal",
        init: str = "random",
    ) -> None:
        super().__init__(setup)
        lines = [
            (first + row * grid.stride, grid.columns, row)
            for first, grid in self.layout.grids
            for row in range(grid.rows)
        ]
        self.starts, self.widths, within = torch.tensor(lines, device=self.device).T.contiguous()
        rows, columns = len(lines), max(width for _, width, _ in lines)
        lag, window = min(lag, columns), min(window, columns)
        runs = min(rows, -(-columns // lag) + (window > 1))
        self.adaptive, self.coupling = adaptive, coupling
        self.row_numbers, self.runs, self.offsets = (
            torch.arange(count, device=self.device) for count in (rows, runs, window)
        )
        self.lags = torch.where((within == 1) & first_row_alone, columns, lag).minimum(self.widths)
        self.follows = within > 0  # whether a row lies below the one before it
        self.tops = self.row_numbers - within  # the first row of its grid
        self.counts = self.zeros(rows) + self.widths  # tokens committed in each row
        self.written = self.zeros(len(self.engine.slots), dtype=torch.bool)
        self.just_finished = self.zeros(1, dtype=torch.bool)
        self.acceptance = RejectionSampling(setup)
        span = runs * (columns + self.layout.end_of_line)
        self.drafts = jacobi_drafts(self, span, init) if adaptive or window > 1 else None
        # Each run is a chain. The input after them is the last token of a row that has just ended.
        inputs = torch.arange(runs * window + 1, device=self.device)
        self.parent = (inputs - (inputs % window > 0).long())[:-1]
        same_run = inputs // window == inputs[:, None] // window
        self.ancestors = same_run & (inputs <= inputs[:, None])

    def restart(self, row: int, job: Job, first: Scores) -> None:
        start = job.start
        self.counts[row] = (start + 1 - self.starts).clamp(min=0).minimum(self.widths)
        self.written[row] = self.engine.slots < start
        self.just_finished[row] = (self.starts + self.widths - 1 == start).any()
        if self.drafts:
            self.drafts.restart(row, first, start)

    @property
    def draft_depth(self) -> int | None:
        return len(self.offsets) - 1 or None

    def abort(self, row: int) -> None:
        super().abort(row)
        self.counts[row] = self.widths

    def step(self) -> None:
        complete = self.counts == self.widths
        rows = complete.sum(1, keepdim=True) + self.runs
        inside, rows = rows < len(self.widths), rows.clamp(max=len(self.widths) - 1)
        count, width, upper = (
            self.counts.gather(1, rows),
            self.widths[rows],
            (rows - 1).clamp(min=0),
        )
        above = torch.where(
            (rows == 0) | complete.gather(1, upper),
            width,
            self.counts.gather(1, upper) * self.follows[rows],
        )
        is_open = inside & (above >= self.lags[rows])
        # All three are [images, runs, window], and describe the position that an input predicts.
        columns = count[..., None] + self.offsets
        runs = self.starts[rows][..., None] + columns
        live = is_open[..., None] & (columns < above[..., None])
        predicted = runs.flatten(1)
        shared = SharedNoise(self.noise, predicted)

        inputs, final = self._heads(rows, count)[..., None], live.flatten(1)
        if self.drafts:
            drafts = self.operations.guess(self.drafts, shared, len(self.offsets), final)
            inputs = torch.cat((inputs, drafts.candidates.view_as(runs)[..., :-1]), dim=-1)
        feed = Feed(inputs.flatten(1), predicted - 1, final)
        scores = self._run_with_ending(feed, rows[:, :1], count[:, :1])
        tokens = scores.pick(shared, *["p"] * bool(self.drafts))
        if self.drafts:
            verdict = self.acceptance.verify(
                scores, Proposal(*drafts), tokens, predicted, self.noise
            )
            redrawn = coupled(verdict, self.coupling)
            self.operations.redraw(self.drafts, predicted, scores.p, redrawn, final)
            chains = (self.parent, self.ancestors[:-1, :-1])
            tokens, final = self.operations.accept(
                feed, *chains, predicted, verdict.token, self.engine.sampler
            )
            if self.adaptive:
                survived = (tokens == drafts.candidates[..., 0]) & drafts.offered[..., 0]
                final = final & (survived | (count > 0) | (above == width))

        self.commit(predicted, tokens, final)
        self._mark_written(feed.positions, final)
        gained = final.view_as(runs).sum(-1)
        self.counts.scatter_add_(1, rows, gained)
        self.just_finished.copy_((count + gained == width)[:, :1])
        self.running &= self.counts[:, -1] < self.widths[-1]

    def _heads(self, rows: Tensor, count: Tensor) -> Tensor:
        """Each run's first input, [images, runs].

        A row's first cell follows the end of the row above. Until that is decoded, the nearest
        decoded token stands in. (If rows end in a forced token, the model feeds that instead.)
        """
        newest, top = self.starts + self.counts - 1, self.tops[(rows - 1).clamp(min=0)]
        distance = (rows[..., None] - 1 - self.row_numbers).square()
        distance = distance + (self.widths - self.counts[:, None]).square()
        absent = (self.counts[:, None] == 0) | (self.row_numbers < top[..., None])
        distance = distance.masked_fill(absent, 2 * (self.layout.length + 1) ** 2)
        source = torch.where(count > 0, rows, distance.argmin(-1))
        return self.tokens.gather(1, newest.gather(1, source))

    def _run_with_ending(self, runs: Feed, top_row: Tensor, top_count: Tensor) -> Scores:
        """Feed the runs, and the last token of a row that has just ended."""
        layout, heads = self.layout, slice(None, None, len(self.offsets))
        ending = (self.starts[top_row] - 1 - int(layout.end_of_line)).clamp(min=0)
        ends = self.just_finished & self.running[:, None]
        if not layout.end_of_line:
            ends = ends & (top_count > 0)  # or else it is the top run's own first input
        feed = Feed(
            tokens=torch.cat((runs.tokens, self.tokens.gather(1, ending)), dim=1),
            positions=torch.cat((runs.positions, ending), dim=1),
            active=torch.cat((runs.active, ends), dim=1),
            wanted=torch.nn.functional.pad(runs.active, (0, 1)),
            ancestors=self.ancestors[None],
            written=self.written,
        )
        # Drafts are not marked as written, so only their own run sees them.
        self._mark_written(feed.positions[:, heads], feed.active[:, heads])
        self.tally(feed)
        return self.engine.score(
            self.engine.forward(feed)[:, :, :-1], runs.positions + 1, runs.active
        )

    def _mark_written(self, positions: Tensor, mask: Tensor) -> None:
        self.written.scatter_(1, torch.where(mask, positions, self.layout.length), True)
