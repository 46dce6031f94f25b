"""The built-in methods, each a choice of schedule, drafts and acceptance."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from vargen.acceleration.decoder import Decoder, PlainDecoder
from vargen.acceleration.proposers.base import ProposerFactory
from vargen.acceleration.proposers.choices import ChoiceProposer
from vargen.acceleration.proposers.choose import named_proposer
from vargen.acceleration.proposers.jacobi import COUPLINGS, FRAME_INIT, INITS, JacobiProposer
from vargen.acceleration.proposers.own import OwnDrafter
from vargen.acceleration.registry import Guarantee, Method, MethodType, Option, register_method
from vargen.acceleration.rules.base import Acceptance, RejectionSampling, SeedChoice
from vargen.acceleration.rules.grouped import Grouped
from vargen.acceleration.rules.lantern import Additive, Multiplicative
from vargen.acceleration.schedules.cspd import SpeculativeMaskedDecoder, round_bounds
from vargen.acceleration.schedules.dynamic import DynamicTreeDecoder
from vargen.acceleration.schedules.locality import LocalityDecoder
from vargen.acceleration.schedules.lpd_orders import ORDERS
from vargen.acceleration.schedules.masked import MaskedDecoder, known_counts
from vargen.acceleration.schedules.queries import QueryDecoder, plain_queries
from vargen.acceleration.schedules.raster import SpeculativeDecoder
from vargen.acceleration.schedules.scales import CollaborativeDecoder, ScaleDecoder
from vargen.acceleration.schedules.staggered import StaggeredDecoder
from vargen.acceleration.trees import forked, lantern_tree
from vargen.engine.step import Setup
from vargen.engine.tree import Path
from vargen.models.layout import Layout
from vargen.utils.errors import VargenError

MAX_WINDOW = 256
# A CPU has few inputs that are nearly free, so its defaults are far below the papers' for a GPU.
# A plug-in's rule gets that of `sjd`, and `exact` uses its own where it is not tuned.
CPU_WINDOW = {
    "exact": 4,
    "sjd": 4,
    "mc-sjd": 4,
    "gsd": 4,
    "lantern": 4,
    "lantern++": 4,
    "zip-jacobi": 2,
}
WINDOW = Option(
    16,
    "inputs per step: the last committed token and the drafts",
    (1, MAX_WINDOW),
    cpu=CPU_WINDOW["sjd"],
)
COUPLING = Option("independent", "how drafts are redrawn between steps", choices=COUPLINGS)
INIT = Option("random", "the first guess at a position", choices=(*INITS, FRAME_INIT))
BEST_INIT = replace(INIT, default="sample-left")
BRANCHES = Option(1, "candidates at the rejection point; 1 is a plain chain", (1, 16))
DEPTH = Option(3, "positions that each side branch covers", (1, 16))
DRAFT = Option(None, "a drafter (which takes sweeps), a smaller model or a proposer; or none")
TREE = Option(None, "dynamic lets a learned drafter shape it", choices=("static", "dynamic"))
NEIGHBOURS = Option(None, "nearest codes that may lend mass; scales with the codebook", (0, 2**20))
LAG = Option(8, "tokens that a row holds before the next row opens", (1, 4096))
JACOBI = {"window": WINDOW, "coupling": COUPLING, "init": INIT, "tree": TREE, "draft": DRAFT}
MASKED = {
    "steps": Option(
        None,
        "passes of MAR; by default 64, and at most one for each cell",
        (1, 2**16),
        only="continuous",
    ),
    "denoising_steps": Option(
        None,
        "diffusion steps for each of MAR's tokens; by default 100",
        (2, 1000),
        only="continuous",
    ),
}


def register_rule(
    name: str,
    rule: Callable[..., Acceptance],
    *,
    label: str | None = None,
    guarantee: Guarantee = "lossy",
    shape: Callable[[int], list[Path]] | None = None,
    options: dict[str, Option] | None = None,
    mixed_sampling: bool = False,
) -> None:
    """Register an acceptance rule as a method that verifies drafts in raster order.

    Args:
        name: The method's name.
        rule: Called with the `Setup` and the rule's own options, by keyword.
        label: What reports call it.
        guarantee: What it promises about the pictures.
        shape: Makes the tree for a window. The default is a chain, forked if `branches` is set.
        options: The rule's own, and replacements for `window`, `coupling` and `init`.
        mixed_sampling: See `MethodType`.
    """

    def build(
        setup: Setup,
        window: int,
        coupling: str,
        init: str,
        branches: int = 1,
        depth: int = 1,
        tree: str | None = None,
        draft: str | None = None,
        **own: Any,
    ) -> Decoder:
        if tree == "dynamic":
            return DynamicTreeDecoder(setup, window, rule(setup, **own))
        paths = shape or partial(forked, branches=branches, depth=depth)
        drafts = named_proposer(setup) or partial(JacobiProposer, coupling=coupling, init=init)
        return SpeculativeDecoder(setup, paths, window, drafts, rule(setup, **own))

    # `draft` goes last, as it does in the method strings that are stored with images.
    own = {**JACOBI, **(options or {})}
    own["draft"] = own.pop("draft")
    register_method(
        MethodType(
            name,
            label or name,
            guarantee,
            build,
            own,
            mixed_sampling=mixed_sampling,
            parts=(rule, shape or forked),
        )
    )


def _exact(
    setup: Setup,
    window: int | None,
    init: str,
    branches: int,
    depth: int,
    tree: str | None,
    draft: str | None,
) -> Decoder:
    if tree == "dynamic":
        return DynamicTreeDecoder(setup, window or WINDOW.default, SeedChoice(setup))
    shape = partial(forked, branches=branches, depth=depth)
    jacobi: ProposerFactory = partial(JacobiProposer, coupling="gumbel", init=init)
    if setup.loaded_model.model.kind == "split":
        _refuse_on_split(setup, branches=branches > 1, draft=setup.drafter is not None)
        jacobi = partial(ChoiceProposer, init=init)
    if named := named_proposer(setup):
        window = window or (None if isinstance(named, OwnDrafter) else 4)
    return SpeculativeDecoder(setup, shape, window, named or jacobi, SeedChoice(setup))


def _zipar(setup: Setup, window: int, adaptive: bool, first_row_alone: bool) -> Decoder:
    if setup.loaded_model.model.kind == "split":
        _refuse_on_split(setup, adaptive=adaptive)
    return StaggeredDecoder(setup, window, adaptive=adaptive, first_row_alone=first_row_alone)


def _as_many_passes(method: Method, layout: Layout) -> str:
    """Plain MAR with the passes that CSpD leaves to the large model."""
    options = method.options
    steps = len(known_counts(layout, options["steps"])) - 1
    passes = len(round_bounds(steps, options["gamma"], options["rho"])[0]) - 1
    denoising = options["denoising_steps"]
    return f"ar:steps={passes}" + (f",denoising_steps={denoising}" if denoising else "")


def _refuse_on_split(setup: Setup, **asked: bool) -> None:
    for key in filter(asked.get, asked):
        raise VargenError(
            f"The option {key} needs a distribution over whole codes, and "
            f"{setup.loaded_model.model.name} draws each code in two parts. Omit {key}."
        )


def _published_window(name: str, paper: int) -> Option:
    return replace(WINDOW, default=paper, cpu=CPU_WINDOW[name], paper=paper)


_method = partial(MethodType, mixed_sampling=True)
_rule = partial(register_rule, mixed_sampling=True)

register_method(
    _method(
        "ar",
        "Plain sampling",
        "seed-identical",
        PlainDecoder,
        MASKED,
        others={
            "queries": plain_queries,
            "split": PlainDecoder,
            "scales": ScaleDecoder,
            "continuous": MaskedDecoder,
        },
    )
)
register_method(
    _method(
        "exact",
        "Seed-exact Jacobi",
        "seed-identical",
        _exact,
        {
            "window": replace(
                WINDOW,
                cpu=CPU_WINDOW["exact"],
                tuned=True,
                help="inputs per step; on the c and triton back ends, by default the fastest",
            ),
            "init": BEST_INIT,
            "branches": BRANCHES,
            "depth": DEPTH,
            "tree": TREE,
            "draft": DRAFT,
        },
        others={"split": _exact},
    )
)
_rule(
    "sjd",
    RejectionSampling,
    label="SJD",
    guarantee="lossless",
    options={"window": _published_window("sjd", 16)},
)
_rule(
    "mc-sjd",
    RejectionSampling,
    label="MC-SJD",
    guarantee="lossless",
    options={
        "window": _published_window("mc-sjd", 32),
        "coupling": replace(COUPLING, default="maximal"),
        "init": BEST_INIT,
        "branches": BRANCHES,
        "depth": DEPTH,
    },
)
_rule(
    "gsd",
    Grouped,
    label="GSD",
    options={
        "window": _published_window("gsd", 16),
        "group": Option(14, "codes around the draft, by rank of probability", (1, 1024)),
        "epsilon": Option(0.15, "largest gap in probability within a group", (0.0, 1.0)),
        "distance": Option(0.5, "largest embedding distance, as a quantile of all", (0.0, 1.0)),
    },
)
_rule(
    "lantern",
    Additive,
    label="LANTERN on Jacobi drafts",
    options={
        "window": _published_window("lantern", 16),  # SJD's, whose drafts it verifies
        "k": NEIGHBOURS,
        "delta": Option(0.1, "most mass that a draft may borrow", (0.0, 1.0)),
    },
)
_rule(
    "lantern++",
    Multiplicative,
    label="LANTERN++ on Jacobi drafts",
    shape=lantern_tree,
    options={
        "window": _published_window("lantern++", 58),
        "k": NEIGHBOURS,
        "lambda": Option(5.0, "most that a draft's probability may be multiplied by", (1.0, 1e6)),
    },
)
register_method(
    _method(
        "zipar",
        "ZipAR",
        "lossy",
        _zipar,
        {
            "window": LAG,
            "adaptive": Option(False, "widen the window until a row's first token is stable"),
            "first_row_alone": Option(False, "finish row 0 first, as the reference code does"),
        },
        others={"split": _zipar},
        images_only=True,
    )
)
register_method(
    _method(
        "zip-jacobi",
        "Row-parallel Jacobi",
        "lossy",
        StaggeredDecoder,
        {
            "lag": LAG,
            "window": replace(
                WINDOW,
                default=4,
                cpu=CPU_WINDOW["zip-jacobi"],
                help="inputs per step in each open row",
            ),
            "coupling": replace(COUPLING, default="maximal"),
            "init": BEST_INIT,
        },
        images_only=True,
    )
)
register_method(
    _method(
        "locality",
        "Locality-aware groups",
        "lossy",
        LocalityDecoder,
        {
            "steps": Option(
                None, "passes; by default the model's own, or a quarter of the cells", (2, 2**16)
            ),
            "repulsion": Option(None, "a group's cells stay further apart than this", (0, 64)),
            "order": Option("locality", "the others are for models with queries", choices=ORDERS),
        },
        others={"queries": QueryDecoder},
        images_only=True,
    )
)
register_method(
    _method(
        "code",
        "CoDe",
        "lossy",
        None,
        {
            "steps": Option(
                None,
                "scales that the larger model draws; by default 8, or as many as it was tuned for",
                (1, 64),
            ),
            "temperature": Option(1.0, "after the filters, on the first 7 scales", (0.01, 100.0)),
            "draft": Option(None, "the other model; by default the family's smallest"),
        },
        others={"scales": CollaborativeDecoder},
        needs_draft=True,
    )
)
register_method(
    _method(
        "cspd",
        "CSpD",
        "lossy",
        None,
        {
            **MASKED,
            "gamma": Option(4, "the drafter's passes to each of the model's", (1, 256)),
            "rho": Option(0.15, "the share of the passes that the model makes first", (0.0, 1.0)),
            "draft": Option(None, "a smaller MAR; by default mar-base"),
        },
        others={"continuous": SpeculativeMaskedDecoder},
        needs_draft=True,
        control=_as_many_passes,
    )
)
