"""Places a plot's ticks and labels so that none touches another. The axes must be laid out."""

from __future__ import annotations

from itertools import pairwise, product
from typing import Any

import numpy as np

from vargen.metrics.weights import import_extra

MAX_TICKS = 7
# Round ratios within a decade, from few to many.
DECADES = ((1,), (1, 3), (1, 2, 5), (1, 2, 3, 5), (1, 1.5, 2, 3, 4, 6))
# In points: between ticks, around a label, and from a marker's centre to its edge.
TICK_GAP, LABEL_GAP, MARKER = 5.0, 0.7, 3.0
# From a marker's centre to its label. Beyond the first, a line joins the two.
DISTANCES = (4.0, 9.0, 15.0, 22.0)
DIRECTIONS = ((0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1), (1, 0), (-1, 0))


def set_ratio_ticks(axes: Any) -> None:
    """As many round ratios as fit along a logarithmic x axis."""
    low, high = axes.get_xlim()
    locator = import_extra("matplotlib.ticker", "The plots").MaxNLocator
    choices = [[step * 10.0**power for power in range(-4, 5) for step in one] for one in DECADES]
    if high / low < 4:  # so short a range is nearly linear
        choices += [locator(n, steps=[1, 2, 5, 10]).tick_values(low, high) for n in range(2, 8)]
    inside = ([tick for tick in ticks if low <= tick <= high] for ticks in choices)
    axes.minorticks_off()
    for ticks in sorted((one for one in inside if len(one) <= MAX_TICKS), key=len, reverse=True):
        axes.set_xticks(ticks, [f"{tick:.4g}×" for tick in ticks])
        if not _crowded(axes):
            return


def thin_ticks(axes: Any) -> None:
    """Drop ticks from a linear x axis until they stand apart."""
    for count in range(MAX_TICKS, 0, -1):
        if _crowded(axes):
            axes.locator_params(axis="x", nbins=count)


def _crowded(axes: Any) -> bool:
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    gap = TICK_GAP * axes.figure.dpi / 72
    return any(right.x0 - left.x1 < gap for left, right in pairwise(boxes))


def place_labels(axes: Any) -> None:
    """Move each annotation to the nearest free place, off the curves if it can be.

    One that finds no place is dropped: the tables have its value.
    """
    scale, frame = axes.figure.dpi / 72, axes.get_window_extent().extents
    curves = [axes.transData.transform(line.get_xydata()) for line in axes.lines]
    taken = [np.r_[xy - MARKER * scale, xy + MARKER * scale] for one in curves for xy in one]
    strokes = [np.linspace(*ends, 60) for one in curves for ends in pairwise(one)]
    dots = np.concatenate([np.empty((0, 2)), *strokes])
    for label in list(axes.texts):
        anchor = axes.transData.transform(label.xy)
        half = label.get_window_extent().size / 2 + LABEL_GAP * scale
        others, free = np.array(taken), []
        for distance, direction in product(DISTANCES, map(np.array, DIRECTIONS)):
            reach = max(distance / np.linalg.norm(direction), MARKER + 0.1) * scale
            centre = anchor + direction * (half + reach)
            low, high = centre - half, centre + half
            inside = (low >= frame[:2]).all() and (high <= frame[2:]).all()
            if inside and not ((low < others[:, 2:]) & (high > others[:, :2])).all(1).any():
                crosses = ((low < dots) & (dots < high)).all(1).any()
                edge = anchor + direction * reach
                free.append((distance + 6 * crosses, distance, centre, edge))
        if not free:
            label.remove()
            continue
        _, distance, centre, edge = min(free, key=lambda place: place[0])
        label.set_position((centre - anchor) / scale)
        taken.append(np.r_[centre - half, centre + half])
        if distance > DISTANCES[0]:
            x, y = axes.transData.inverted().transform([anchor, edge]).T
            axes.plot(x, y, c=label.get_color(), lw=0.4, zorder=1.9, scalex=False, scaley=False)
