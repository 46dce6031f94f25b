"""Teacher forcing: what the model would have predicted along a finished image."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from vargen.engine.feed import Feed
from vargen.engine.kinds import make_engine
from vargen.engine.scales import scale_feed
from vargen.engine.step import Engine, Setup
from vargen.models.base import Conditioning, Model
from vargen.models.layout import ScaleLayout
from vargen.utils.errors import VargenError

BLOCK = 256  # positions to a pass, which bounds the memory of the logits


def check_has_probabilities(model: Model) -> None:
    """Refuse a model that teacher forcing cannot score."""
    if not model.has_probabilities:
        raise VargenError(
            f"{model.name} draws vectors, whose probabilities are not known. So it has no "
            "log-probabilities, likelihood scorer or audit. Use another scorer, or `vargen bench`."
        )


def teacher_engine(setup: Setup) -> Engine:
    """An engine for `teacher_forced`. The batch size must be 1."""
    check_has_probabilities(setup.loaded_model.model)
    return make_engine(setup, BLOCK if setup.loaded_model.model.kind == "queries" else 0)


def teacher_forced(
    engine: Engine, conditioning: Conditioning, sequence: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run one image, int64 [layout.length], as plain sampling would have.

    Yields:
        In order, raw logits [1, branches, n, vocab] and the positions they predict, [1, n].
    """
    yield engine.prefill(0, conditioning), engine.slots[None, :1]
    sequence = engine.setup.loaded_model.model.first_stage(sequence).to(engine.slots.device)
    if isinstance(layout := engine.setup.layout, ScaleLayout):
        for scale in range(1, len(layout.sides)):
            feed = scale_feed(engine, sequence[None], engine.slots[:1] == 0, scale, scale)
            yield engine.forward(feed), feed.positions
        return
    for start in range(0, len(sequence) - 1, BLOCK):
        positions = engine.slots[None, start : min(start + BLOCK, len(sequence) - 1)]
        feed = Feed(sequence[positions], positions, torch.ones_like(positions, dtype=torch.bool))
        if engine.setup.loaded_model.model.kind == "queries":
            feed = _with_queries(engine, feed)
        yield engine.forward(feed)[:, :, -positions.shape[1] :], positions + 1


def _with_queries(engine: Engine, feed: Feed) -> Feed:
    """Append a query for the cell after each token. Each has a spare slot that it alone sees."""
    positions, count = feed.positions, feed.positions.shape[1]
    slots = torch.cat((positions, engine.slots[None, engine.setup.layout.length :][:, :count]), 1)
    query = torch.full_like(positions, engine.setup.loaded_model.model.core.vocab_size)
    return Feed(
        tokens=torch.cat((feed.tokens, query), 1),
        positions=torch.cat((positions, positions + 1), 1),
        active=feed.active.repeat(1, 2),
        slots=slots,
        visible=(engine.slots <= positions.repeat(1, 2)[..., None])
        | (engine.slots == slots[..., None]),
        wanted=torch.cat((~feed.active, feed.active), 1),
    )
