"""Staggered rows: ZipAR (He et al., arXiv 2412.04062) and row-parallel Jacobi (arXiv 2606.05703).

A row opens once the row above holds `lag` tokens, and never passes it. Every input keeps its true
position and slot, and sees only earlier slots that have been written.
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
        rows, columns = self.layout.rows, self.layout.columns
        lag, window = min(lag, columns), min(window, columns)
        runs = min(rows, -(-columns // lag) + (window > 1))
        self.adaptive, self.coupling = adaptive, coupling
        self.row_numbers, self.runs, self.offsets = (
            torch.arange(count, device=self.device) for count in (rows, runs, window)
        )
        self.lags = torch.where((self.row_numbers == 1) & first_row_alone, columns, lag)
        self.counts = self.zeros(rows) + columns  # tokens committed in each row
        self.written = self.zeros(len(self.engine.slots), dtype=torch.bool)
        self.just_finished = self.zeros(1, dtype=torch.bool)
        self.acceptance = RejectionSampling(setup)
        span = runs * self.layout.stride
        self.drafts = jacobi_drafts(self, span, init) if adaptive or window > 1 else None
        # Each run is a chain. The input after them is the last token of a row that has just ended.
        inputs = torch.arange(runs * window + 1, device=self.device)
        self.parent = (inputs - (inputs % window > 0).long())[:-1]
        same_run = inputs // window == inputs[:, None] // window
        self.ancestors = same_run & (inputs <= inputs[:, None])

    def restart(self, row: int, job: Job, first: Scores) -> None:
        layout, start = self.layout, job.start
        self.counts[row] = (start + 1 - self.row_numbers * layout.stride).clamp(0, layout.columns)
        self.written[row] = self.engine.slots < start
        self.just_finished[row] = start % layout.stride == layout.columns - 1
        if self.drafts:
            self.drafts.restart(row, first, start)

    @property
    def draft_depth(self) -> int | None:
        return len(self.offsets) - 1 or None

    def abort(self, row: int) -> None:
        super().abort(row)
        self.counts[row] = self.layout.columns

    def step(self) -> None:
        layout = self.layout
        rows = (self.counts == layout.columns).sum(1, keepdim=True) + self.runs
        inside, rows = rows < layout.rows, rows.clamp(max=layout.rows - 1)
        count = self.counts.gather(1, rows)
        above = torch.where(
            rows > 0, self.counts.gather(1, (rows - 1).clamp(min=0)), layout.columns
        )
        is_open = inside & (above >= self.lags[rows])
        # All three are [images, runs, window], and describe the position that an input predicts.
        columns = count[..., None] + self.offsets
        runs = rows[..., None] * layout.stride + columns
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
                final = final & (survived | (count > 0) | (above == layout.columns))

        self.commit(predicted, tokens, final)
        self._mark_written(feed.positions, final)
        gained = final.view_as(runs).sum(-1)
        self.counts.scatter_add_(1, rows, gained)
        self.just_finished.copy_((count + gained)[:, :1] == layout.columns)
        self.running &= self.counts[:, -1] < layout.columns

    def _heads(self, rows: Tensor, count: Tensor) -> Tensor:
        """Each run's first input, [images, runs].

        A row's first cell follows the end of the row above. Until that is decoded, the nearest
        decoded token stands in. (If rows end in a forced token, the model feeds that instead.)
        """
        layout = self.layout
        newest = self.row_numbers * layout.stride + self.counts - 1
        distance = (rows[..., None] - 1 - self.row_numbers).square()
        distance = distance + (layout.columns - self.counts[:, None]).square()
        distance = distance.masked_fill(self.counts[:, None] == 0, 2 * (layout.length + 1) ** 2)
        source = torch.where(count > 0, rows, distance.argmin(-1))
        return self.tokens.gather(1, newest.gather(1, source))

    def _run_with_ending(self, runs: Feed, top_row: Tensor, top_count: Tensor) -> Scores:
        """Feed the runs, and the last token of a row that has just ended."""
        layout, heads = self.layout, slice(None, None, len(self.offsets))
        ending = ((top_row - 1) * layout.stride + layout.columns - 1).clamp(min=0)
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
