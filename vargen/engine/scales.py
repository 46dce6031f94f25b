"""Feeding whole scales, for a model that predicts each map from the coarser ones."""

from __future__ import annotations

from torch import Tensor

from vargen.engine.feed import Feed
from vargen.engine.step import Engine
from vargen.models.layout import ScaleLayout


def scale_feed(engine: Engine, tokens: Tensor, running: Tensor, first: int, last: int) -> Feed:
    """The inputs of the scales `first` to `last`. Only the last one's scores are wanted.

    A position predicts itself, and sees its whole scale and the coarser ones. Scale 0 is the
    prefix, so its slot stays empty.

    Args:
        tokens: Known up to the scale before `last`, int64 [images, length or more].
        running: Which images to feed, bool [images].
    """
    layout = engine.setup.layout
    assert isinstance(layout, ScaleLayout)
    starts, slots = layout.starts, engine.slots
    positions = slots[starts[first] : starts[last + 1]].expand(len(tokens), -1)
    visible = (slots > 0) & (slots < starts[last + 1])
    for end in starts[first + 1 : last + 1]:
        visible = visible & ((positions[0, :, None] >= end) | (slots < end))
    active = running[:, None].expand_as(positions)
    return Feed(
        tokens=tokens[:, : starts[last]],
        positions=positions,
        active=active,
        visible=visible.expand(*positions.shape, -1),
        wanted=active & (positions >= starts[last]),
    )
