"""Decoding methods, and all that it takes to write one: a rule, a proposer or a schedule."""

from vargen.acceleration.decoder import Decoder, Job, RasterDecoder
from vargen.acceleration.methods import register_rule
from vargen.acceleration.plugins import load_plugin
from vargen.acceleration.proposers.base import GuessProposer, Proposer, Verified
from vargen.acceleration.proposers.jacobi import JacobiProposer
from vargen.acceleration.registry import (
    Method,
    MethodType,
    Option,
    default_method,
    method_names,
    parse_method,
    ready_methods,
    register_method,
    register_proposer,
)
from vargen.acceleration.rules.base import (
    Acceptance,
    Proposal,
    RejectionSampling,
    SeedChoice,
    Trial,
    Verdict,
)
from vargen.acceleration.schedules.raster import SpeculativeDecoder
from vargen.engine.feed import Feed
from vargen.engine.noise import Noise, Purpose, SharedNoise
from vargen.engine.scores import Scores
from vargen.engine.step import Setup
from vargen.engine.tree import Tree
from vargen.models.layout import Layout

__all__ = [
    "Acceptance",
    "Decoder",
    "Feed",
    "GuessProposer",
    "JacobiProposer",
    "Job",
    "Layout",
    "Method",
    "MethodType",
    "Noise",
    "Option",
    "Proposal",
    "Proposer",
    "Purpose",
    "RasterDecoder",
    "RejectionSampling",
    "Scores",
    "SeedChoice",
    "Setup",
    "SharedNoise",
    "SpeculativeDecoder",
    "Tree",
    "Trial",
    "Verdict",
    "Verified",
    "default_method",
    "load_plugin",
    "method_names",
    "parse_method",
    "ready_methods",
    "register_method",
    "register_proposer",
    "register_rule",
]
