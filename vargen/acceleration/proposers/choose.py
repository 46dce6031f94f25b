"""What the option `draft` stands for."""

from __future__ import annotations

from functools import partial

from vargen.acceleration.proposers.base import ProposerFactory
from vargen.acceleration.proposers.draft_model import DraftModelProposer
from vargen.engine.step import Setup


def named_proposer(setup: Setup) -> ProposerFactory | None:
    """None for Jacobi drafts. The model, drafter or proposer that `draft` names is in `setup`."""
    if setup.drafter is not None:
        return partial(DraftModelProposer, setup=setup.drafter)
    return setup.proposer
