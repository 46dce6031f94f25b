"""What Jacobi drafting remembers between steps. `Operations.guess` and `redraw` work on it."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.engine.noise import Noise
from vargen.engine.scores import Scores
from vargen.engine.state import Stateful
from vargen.models.layout import Layout

# Of a position that has no draft yet: any code, a neighbour's, or one from a neighbour's scores.
GUESSES = ("random", "repeat", "sample")


class JacobiDrafts(Stateful):
    """Keeps drafts by position, so it serves any schedule.

    Attributes:
        tokens: The decoder's, where the drafts follow the committed tokens.
        drafted: Which positions hold a token or a draft; shaped like `tokens`.
        draft_probs: The latest distribution of each position in a ring, then three fixed rows;
            float32 [images, ring + 3, vocab].
        distance: Positions from the neighbour that a guess is taken from to the one that it is for.
    """

    state = ("drafted", "draft_probs")

    def __init__(
        self, tokens: Tensor, noise: Noise, layout: Layout, span: int, guess: str, distance: int
    ) -> None:
        """`span` is the most positions from a step's first draft to its last."""
        self.tokens, self.noise, self.layout = tokens, noise, layout
        self.guess, self.distance = guess, distance
        self.drafted = torch.zeros_like(tokens, dtype=torch.bool)
        self.ring = min(span + layout.stride + 1, layout.length)
        self.uniform, self.certain, self.discard = range(self.ring, self.ring + 3)
        shape = (len(tokens), self.ring + 3, noise.vocab_size)
        self.draft_probs = tokens.new_zeros(shape, dtype=torch.float32)
        self.draft_probs[:, self.uniform] = 1 / noise.vocab_size
        self.draft_probs[:, self.certain, 0] = 1
        self.images = torch.arange(len(tokens), device=tokens.device)[:, None]

    def restart(self, lane: int, first: Scores, position: int) -> None:
        """Forget a lane's drafts. `first` are the scores of `position`, the last one committed."""
        self.drafted[lane] = False
        self.drafted[lane, : position + 1].fill_(True)
        if position:  # given tokens have no distribution, and the last image's must not show
            self.draft_probs[lane, : self.ring] = 1 / self.noise.vocab_size
        self.draft_probs[lane, position % self.ring] = first.p.flatten()

    def neighbours(self, runs: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest position with a token, in steps of `distance`, and if there is one.

        Args:
            runs, drawn: Positions, and which have drafts; [images, runs, window].
        """
        last = runs[..., :1] + drawn.sum(-1, keepdim=True) - 1
        source = runs + (last - runs) // self.distance * self.distance
        if self.layout.end_of_line and self.distance == 1:
            source = source - self.layout.is_forced(source).long()
        source = source.flatten(1)
        inside = source.clamp(0, self.layout.length - 1)
        return inside, (source >= 0) & self.drafted.gather(1, inside)
