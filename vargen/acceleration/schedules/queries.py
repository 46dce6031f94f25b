"""Locality-aware Parallel Decoding (Zhang et al., arXiv 2507.01957), for models with queries."""

from __future__ import annotations

from itertools import accumulate

import torch

from vargen.acceleration.decoder import Decoder, Job
from vargen.acceleration.schedules.lpd_orders import draw_order, lpd_sizes
from vargen.engine.feed import Feed
from vargen.engine.step import Setup
from vargen.models.kinds import QueryModel
from vargen.utils.devices import upload
from vargen.utils.sampling import check_number


class QueryDecoder(Decoder):
    """Each pass encodes the last group's tokens and asks about the next group's cells.

    A cell's slot is its place in the order: its query writes there, and then its token does.

    Attributes:
        order: Each image's cells in the order of drawing, int64 [images, cells].
        starts: The place of each group's first cell, and the number of cells; int64 [steps + 1].
    """

    def __init__(self, setup: Setup, steps: int | None, repulsion: int | None, order: str) -> None:
        cells = setup.layout.length
        model = setup.loaded_model.model
        assert isinstance(model, QueryModel)
        own_steps, own_repulsion = model.grouping
        steps = min(own_steps, cells) if steps is None else steps
        self.sizes = lpd_sizes(cells, check_number("steps", steps, 2, cells, whole=True))
        self.repulsion = own_repulsion if repulsion is None else repulsion
        self.order_kind = order
        super().__init__(setup)
        self.order = self.zeros(cells)
        self.starts = torch.tensor([0, *accumulate(self.sizes)], device=self.device)

    def admit(self, row: int, job: Job) -> None:
        grid = (self.layout.rows, self.layout.columns)
        order = draw_order(self.order_kind, grid, self.sizes, self.repulsion, job.seed)
        self.order[row] = upload(torch.tensor(order), self.device)
        self.begin(row, job, order[0])

    def step(self) -> None:
        width, last = max(self.sizes), self.layout.length - 1
        group = self.steps.clamp(1, len(self.sizes) - 1)[:, None]
        # [images, 2, width]: the last group's places, then this one's.
        halves = torch.cat((group - 1, group), dim=1)[..., None]
        places, ends = self.starts[halves] + self.engine.slots[:width], self.starts[halves + 1]
        active = (places < ends) & self.running[:, None, None]
        places = places.clamp(max=last)
        cells = self.order.gather(1, places.flatten(1))
        known, asked = cells[:, :width], cells[:, width:]
        query = torch.full_like(asked, self.noise.vocab_size)
        feed = Feed(
            tokens=torch.cat((self.tokens.gather(1, known), query), dim=1),
            positions=cells,
            active=active.flatten(1),
            slots=places.flatten(1),
            visible=self.engine.slots < ends.expand_as(places).flatten(1)[..., None],
            wanted=(active & (halves == group[..., None])).flatten(1),
        )
        self.tally(feed)
        scores = self.engine.score(
            self.engine.forward(feed)[:, :, width:], places[:, 1], active[:, 1]
        )
        self.commit(asked, self.pick(scores, asked), active[:, 1])
        self.running &= self.steps < len(self.sizes)


def plain_queries(setup: Setup) -> QueryDecoder:
    """Plain sampling on such a model: one cell a step, in raster order."""
    return QueryDecoder(setup, setup.layout.length, None, "raster")
