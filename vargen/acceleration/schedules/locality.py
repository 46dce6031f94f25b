"""Draws a raster model's cells in fixed, growing groups. Ours: a close relative of ZipAR."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vargen.acceleration.decoder import Decoder
from vargen.acceleration.schedules.locality_orders import raster_groups
from vargen.engine.feed import Feed
from vargen.engine.loaded_model import PerModel
from vargen.engine.step import Setup
from vargen.models.layout import Layout
from vargen.utils.errors import VargenError
from vargen.utils.sampling import check_number

REPULSION = 1


@dataclass(frozen=True)
class Passes:
    """What every pass after the prefill feeds; the first three are [passes, inputs].

    Attributes:
        positions: -1 for padding.
        sources: The position whose token is fed: its own, or for a placeholder the nearest decoded.
        wanted: Whether the input predicts a cell of the group, or only fills the cache.
        written_at: The first pass that writes each slot, int64 [length + 1].
    """

    positions: Tensor
    sources: Tensor
    wanted: Tensor
    written_at: Tensor


_PASSES: PerModel[Passes] = PerModel()


def plan_passes(layout: Layout, groups: list[list[int]], device: torch.device) -> Passes:
    """Feed each group's left neighbours, and the previous group so that it is cached."""
    cell_positions = layout.cell_positions().flatten()
    places = torch.empty(layout.length, 2, dtype=torch.int64)
    for first, grid in layout.grids:  # far apart, so that a placeholder comes from its own grid
        within = torch.arange(grid.length)
        row, column = within // grid.stride + first * layout.length, within % grid.stride
        places[first : first + grid.length] = torch.stack((row, column), dim=1)
    decoded = torch.empty(0, dtype=torch.int64)
    written_at = torch.full((layout.length + 1,), len(groups))
    passes = []
    for index, (previous, group) in enumerate(pairwise(groups)):
        decoded = torch.cat((decoded, cell_positions[previous])).sort().values
        before = cell_positions[group] - 1
        positions = torch.cat((before, cell_positions[previous])).unique()
        sources = decoded[(places[positions, None] - places[decoded]).square().sum(-1).argmin(1)]
        written_at[positions] = written_at[positions].clamp(max=index)
        passes.append((positions, sources, torch.isin(positions, before)))
    positions, sources, wanted = (
        pad_sequence(list(column), batch_first=True, padding_value=padding).to(device)
        for column, padding in zip(zip(*passes, strict=True), (-1, 0, 0), strict=True)
    )
    return Passes(positions, sources, wanted, written_at.to(device))


def _groups(layout: Layout, steps: int, repulsion: int) -> list[list[int]]:
    """Grids are drawn in turn. Each has two passes, and its cells' share of the others."""
    groups: list[list[int]] = []
    sizes = [grid.rows * grid.columns for _, grid in layout.grids]
    for index, (_, grid) in enumerate(layout.grids):
        spare, left = steps - len(groups) - 2 * len(sizes[index:]), sizes[index:]
        share = 2 + spare * (left[0] - 2) // max(sum(left) - 2 * len(left), 1)
        own = raster_groups(grid.rows, grid.columns, share, repulsion)
        groups += [[cell + sum(sizes[:index]) for cell in group] for group in own]
    return groups


class LocalityDecoder(Decoder):
    """Takes exactly `steps` passes; by default a quarter of the number of cells."""

    def __init__(self, setup: Setup, steps: int | None, repulsion: int | None, order: str) -> None:
        if order != "locality":
            raise VargenError(
                f"order={order} needs a model that was trained with position queries, such as "
                f"mini-lpd, and {setup.loaded_model.model.name} was not. Omit order."
            )
        repulsion = REPULSION if repulsion is None else repulsion
        layout = setup.layout
        cells, least = layout.cell_positions().numel(), 2 * len(layout.grids)
        steps = max(least, cells // 4) if steps is None else steps
        budget = self.budget = check_number("steps", steps, least, cells, whole=True)
        super().__init__(setup)
        self.passes = _PASSES.get(
            setup.loaded_model,
            (layout, budget, repulsion),
            lambda: plan_passes(layout, _groups(layout, budget, repulsion), self.device),
        )

    def step(self) -> None:
        passes, running = self.passes, self.running[:, None]
        index = (self.steps - 1).clamp(0, self.budget - 2)
        positions, wanted = passes.positions[index], passes.wanted[index] & running
        feed = Feed(
            tokens=self.tokens.gather(1, passes.sources[index]),
            positions=positions,
            active=(positions >= 0) & running,
            wanted=wanted,
            written=passes.written_at <= index[:, None],
        )
        scores = self.run(feed)
        self.commit(positions + 1, self.pick(scores, positions + 1), wanted)
        self.running &= self.steps < self.budget
