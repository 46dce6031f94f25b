"""What vargen's own drafters remember of the model's passes. `Operations.keep` writes it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vargen.engine.state import Stateful
from vargen.models.drafters.corrector import LEFT
from vargen.models.drafters.parts import surroundings
from vargen.models.layout import Layout

if TYPE_CHECKING:
    from vargen.engine.step import Engine


class LastPass(Stateful):
    """By position, each with a last column for masked writes. `positions` are int64 [images, n].

    Attributes:
        tokens, count: The decoder's. Past `count` lie the model's last choices, and then drafts.
        states: The latest state that predicted each position, guided as the logits are; float32
            [images, length + 1, width]. It is final before `count`.
        fed: The token that the model was last fed at each position; shaped like `tokens`.
        last: The furthest position that the last pass predicted, int64 [images, 1].
        above, edge: The tables of `surroundings`.
    """

    state = ("states", "fed", "last")

    def __init__(self, tokens: Tensor, count: Tensor, layout: Layout, width: int) -> None:
        self.tokens, self.count, self.length = tokens, count, layout.length
        self.states = tokens.new_zeros(*tokens.shape, width, dtype=torch.float32)
        self.fed, self.last = torch.zeros_like(tokens), torch.zeros_like(count)
        self.above, self.edge = (x.to(tokens.device) for x in surroundings(layout))
        self.states_read, self.tokens_read = (x.to(tokens.device) for x in places_read(layout))

    def restart(self, engine: Engine, lane: int, start: int) -> None:
        """Take over a lane's prefill, which has committed the position `start`."""
        assert engine.prefilled is not None and engine.prefilled.hidden is not None
        known, lanes = start + 1, slice(lane, lane + 1)
        hidden, predicted = engine.prefilled.hidden[None, :, -known:], engine.slots[None, :known]
        self.states[lanes, :known] = engine.sampler.guide(hidden, predicted, lanes)
        self.fed[lane] = self.tokens[lane]
        self.last[lane].fill_(start)

    def states_at(self, positions: Tensor) -> Tensor:
        """int64 [images, ...] -> [images, ..., width]."""
        index = positions.flatten(1)[..., None].expand(-1, -1, self.states.shape[-1])
        return self.states.gather(1, index).view(*positions.shape, -1)

    def states_around(self, positions: Tensor) -> Tensor:
        """The corrector's `STATES`, [images, n, STATES, width]."""
        return self.states_at(self.states_read[positions].minimum(self.last[..., None]))

    def tokens_around(self, positions: Tensor) -> Tensor:
        """The corrector's `TOKENS`, int64 [images, n, TOKENS]."""
        present = self.tokens_read[positions]
        fed = self.tokens_read[positions.minimum(self.last), :LEFT]
        parts = ((self.tokens, present), (self.fed, fed))
        return torch.cat([x.gather(1, at.flatten(1)).view_as(at) for x, at in parts], dim=-1)

    def guess_ahead(self, positions: Tensor) -> None:
        """Give those that the last pass did not reach the last token that it chose."""
        self.tokens.scatter_(1, positions, self.tokens.gather(1, positions.minimum(self.last)))


def places_read(layout: Layout) -> tuple[Tensor, Tensor]:
    """The positions of each cell's states, [length + 1, STATES], and of its present tokens.

    Where the image has no cell above, the one to the left stands in.
    """
    positions = torch.arange(layout.length + 1)[:, None]
    left, above = (positions - torch.arange(1, LEFT + 1)).clamp(min=0), surroundings(layout)[0]
    above = torch.where(above < 0, left[:, :1], above)
    return torch.cat((positions, left[:, :1], above), 1), torch.cat((left, above[:, :2]), 1)
