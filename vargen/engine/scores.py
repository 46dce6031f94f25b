"""From raw logits to the distribution that plain sampling draws from."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vargen.engine.noise import SharedNoise

MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Scores:
    """The model's view of the next position after each input; both float32 [..., vocab].

    Attributes:
        guided: Logits after guidance alone.
        logits: After temperature, top-k and top-p too; -inf marks a forbidden code.
    """

    guided: Tensor
    logits: Tensor

    @property
    def p(self) -> Tensor:
        """`probs`, for a reader that does not change them."""
        return self.probs()

    def probs(self) -> Tensor:
        """The sampling distribution, [..., vocab]."""
        return self.logits.softmax(-1)

    def choose(self, gumbel: Tensor) -> Tensor:
        """Sample by the Gumbel-max rule: noise [..., vocab] -> codes [...]."""
        return (self.logits + gumbel).argmax(-1)

    def pick(self, shared: SharedNoise, *fields: str) -> Tensor:
        """The seed's own choice, as plain sampling makes it; int64 [images, inputs].

        Args:
            fields: Those of `guided`, `logits` and `p` that will be read next, which a kernel then
                writes in the same pass.
        """
        return self.choose(shared.gumbel())

    def select(self, inputs: slice | Tensor) -> Scores:
        """The scores after some of the inputs; the same ones for every image."""
        return Scores(self.guided[:, inputs], self.logits[:, inputs])

    def parts(self, codes: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The draws that make up `codes` [...]: each one's logits [..., values] and outcome."""
        return [(self.logits, codes)]


def keep_best(logits: Tensor) -> Tensor:
    """Greedy sampling, as logits: 0 for the first best code of [..., vocab], -inf for the rest."""
    best = logits.argmax(-1, keepdim=True)
    return torch.full_like(logits, -torch.inf).scatter_(-1, best, 0.0)


def keep_top_p(logits: Tensor, top_p: Tensor | float) -> Tensor:
    """Forbid each code of [..., vocab] that has more than `top_p` of the mass ranked above it."""
    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    above = torch.nn.functional.pad(ranked.softmax(-1).cumsum(-1)[..., :-1], (1, 0))
    dropped = torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, above > top_p)
    return logits.masked_fill(dropped, -torch.inf)


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Sample from unnormalised `weights` [..., vocab] with one number in (0, 1) each, [...]."""
    running = weights.cumsum(-1)
    target = (uniform[..., None] * running[..., -1:]).clamp(min=torch.finfo(weights.dtype).tiny)
    # A parallel running sum can creep up across a zero weight, which must never be drawn.
    return ((running >= target) & (weights > 0)).to(torch.uint8).argmax(-1)
