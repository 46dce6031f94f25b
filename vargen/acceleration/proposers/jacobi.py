"""Jacobi drafts: the model's own last guess at every position that is not settled.

Speculative Jacobi Decoding (Teng et al., arXiv 2410.01699), with the couplings of Speculative
Coupled Decoding (So et al., arXiv 2510.24211). A draft's `q` is always replaced together with the
draft, whether the token changed or not: keeping the old one would bias the output.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vargen.acceleration.decoder import Decoder, Job
from vargen.acceleration.proposers.base import Proposer, Verified, best_candidates
from vargen.acceleration.rules.base import Proposal, Verdict
from vargen.engine.jacobi import JacobiDrafts
from vargen.engine.noise import Purpose, SharedNoise
from vargen.engine.scores import Scores
from vargen.models.layout import Layout
from vargen.models.video import VideoLayout
from vargen.utils.arithmetic import wide
from vargen.utils.errors import VargenError

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder

COUPLINGS = ("independent", "maximal", "gumbel")
INITS = ("random", "repeat-left", "repeat-above", "sample-left", "sample-above")
FRAME_INIT = "repeat-frame"  # in a clip: the same cell of the frame before


def guess_distance(layout: Layout, init: str) -> int:
    """Positions from the one that a first guess is taken from to the one that it is for."""
    if init != FRAME_INIT:
        return layout.stride if init.endswith("above") else 1
    if not isinstance(layout, VideoLayout):
        raise VargenError(f"An image has no frame before it. For init choose: {', '.join(INITS)}.")
    return layout.length // layout.frames


def jacobi_drafts(decoder: Decoder, span: int, init: str) -> JacobiDrafts:
    """For a decoder whose drafts lie within `span` positions."""
    guess, distance = init.partition("-")[0], guess_distance(decoder.layout, init)
    return JacobiDrafts(decoder.tokens, decoder.noise, decoder.layout, span, guess, distance)


def coupled(verdict: Verdict, coupling: str) -> Tensor | None:
    """The next step's drafts, or None if they are to be drawn afresh."""
    return {"gumbel": verdict.target_token, "maximal": verdict.unbiased}.get(coupling)


class JacobiProposer(Proposer):
    """Jacobi drafts along the spine, and other samples of the same distributions beside it."""

    state = ("jacobi",)
    reads_scores = ("p",)

    def __init__(self, decoder: SpeculativeDecoder, coupling: str, init: str) -> None:
        super().__init__(decoder)
        self.jacobi, self.coupling = jacobi_drafts(decoder, decoder.tree.size, init), coupling

    def restart(self, row: int, job: Job, first: Scores) -> None:
        self.jacobi.restart(row, first, job.start)

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder, tree = self.decoder, self.decoder.tree
        with_q = decoder.acceptance.reads_q or not tree.is_chain
        spine = decoder.operations.guess(self.jacobi, shared, tree.spine, with_q=with_q)
        if tree.is_chain:
            return Proposal(*spine)
        # Under Gumbel coupling the siblings are the runners-up of the position's own noise.
        near = slice(0, tree.side_depth)
        if self.coupling == "gumbel":
            gumbel = shared.select(near).gumbel()
        else:
            gumbel = decoder.noise.gumbel(Purpose.SIBLING, ahead[:, near])
        keys = wide(spine.q[:, near]).log().float() + gumbel
        keys.scatter_(-1, spine.candidates[:, near], -torch.inf)
        others, allowed = (
            torch.nn.functional.pad(part, (0, 0, 0, tree.spine - tree.side_depth))
            for part in best_candidates(keys, tree.siblings - 1)
        )
        candidates = decoder.by_node(torch.cat((spine.candidates, others), dim=-1))
        offered = decoder.by_node(torch.cat((spine.offered, allowed & spine.offered), dim=-1))
        # Even a leaf tests the spine's draft, which keeps it in step with the drafts after it.
        offered &= tree.nodes[: tree.siblings] < tree.children.clamp(min=1)[:, None]
        return Proposal(candidates, offered, decoder.by_node(spine.q), decoder.by_node(spine.drawn))

    def update(self, step: Verified) -> None:
        tokens = coupled(step.verdict, self.coupling)
        self.decoder.operations.redraw(self.jacobi, step.ahead, step.scores.p, tokens)
