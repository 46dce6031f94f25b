"""Drafts from vargen's own drafter; see `models/drafters/corrector.py`.

Every draft is drawn with its position's own noise, as in Predictive Sampling (Wiggers and
Hoogeboom, arXiv 2002.09928), so a sweep changes only the drafts whose inputs have changed. That is
lossless under every rule. A cell's q depends on earlier positions alone, and nothing before a cell
depends on its noise, so its draft is a fair sample of the q of the last sweep.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.acceleration.proposers.growing import GrowingProposer
from vargen.acceleration.proposers.own import OwnDrafter, OwnProposer
from vargen.acceleration.rules.base import Proposal
from vargen.engine.noise import SharedNoise
from vargen.models.drafters.corrector import LEFT

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder

SWEEPS = 4


class CorrectorDrafter(OwnDrafter):
    def __call__(self, decoder: SpeculativeDecoder) -> CorrectorProposer:
        return CorrectorProposer(decoder, self)


class CorrectorProposer(OwnProposer):
    """It sweeps a chain, and drafts a tree in order.

    In a tree, a node's estimate ends with the `LEFT - 1` last tokens on the way to it.
    """

    uses_shared_noise = True

    def __init__(self, decoder: SpeculativeDecoder, drafter: OwnDrafter) -> None:
        super().__init__(decoder, drafter)
        self.sweeps = decoder.setup.sweeps or SWEEPS

    def propose_in_torch(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder, memory, drafts = self.decoder, self.memory, self.decoder.tree.size - 1
        if not (drafts and decoder.tree.is_chain):
            return GrowingProposer.propose(self, ahead, shared)
        positions = ahead[:, :drafts].clamp(max=memory.length)
        memory.guess_ahead(positions)
        context, stale = self._read(positions)
        vocab = decoder.noise.vocab_size if decoder.acceptance.reads_q else 0
        q = decoder.zeros(drafts + 1, vocab, dtype=torch.float32)
        for sweep in range(min(self.sweeps, drafts)):
            # Each sweep settles one more draft. With enough of them, it need touch no other.
            cells = slice(sweep, sweep + 1 if self.sweeps >= drafts else drafts)
            at = positions[:, cells]
            estimates = self.module(context[:, cells], stale[:, cells], memory.tokens_around(at))
            scores = self.score_states(estimates, at)
            memory.tokens.scatter_(1, at, scores.pick(shared.select(cells), *["p"][:vocab]))
            if vocab:
                q[:, cells] = scores.p
        candidates = F.pad(memory.tokens.gather(1, positions), (0, 1))
        offered = F.pad(positions < memory.length - 1, (0, 1))  # the last token is never fed
        return Proposal(candidates[..., None], offered[..., None], q, offered)

    def estimate_root(self) -> Tensor:
        left = self.memory.tokens_around(self.decoder.count)[..., :LEFT]
        return self.estimate(left[..., 1:].float(), left[..., 0], 0)

    def estimate(self, parents: Tensor, tokens: Tensor, depth: int, *_: Tensor) -> Tensor:
        memory = self.memory
        position = (memory.count + depth).clamp(max=memory.length)
        if depth:  # drafts a whole row deeper look at the likeliest
            before = torch.where(position < memory.length, position - 1, position)
            memory.tokens.scatter_(1, before, tokens[:, :1])
        left = torch.cat((tokens[..., None], parents[..., 1 - LEFT :].long()), dim=-1)
        others = memory.tokens_around(position)[..., LEFT:].expand(-1, tokens.shape[1], -1)
        estimates = self.module(*self._read(position), torch.cat((left, others), dim=-1))
        return torch.cat((estimates, left[..., :-1].float()), dim=-1)

    def guided(self, estimates: Tensor, position: Tensor) -> Tensor:
        return estimates[..., : 1 - LEFT]

    def _read(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The context of some cells, and their stale states; both [images, n, width]."""
        memory, states = self.memory, self.memory.states_around(positions)
        if (vectors := self.prompt_vectors(positions)) is not None:
            states = torch.cat((states, vectors[:, :, None]), dim=2)
        context = self.module.read(states, memory.edge[positions], positions - memory.last)
        return context, states[:, :, 0]
