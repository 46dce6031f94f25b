"""What the tests of benchmark runs share."""

from dataclasses import replace

import pytest

from vargen.benchmark.plan import Plan
from vargen.benchmark.report import plot

QUICK = Plan(
    methods=["zipar:window=2"],
    num_images=3,
    batch_size=2,
    features="none",
    latency_images=0,
    audit_images=0,
)
TINY = replace(QUICK, methods=["ar"], num_images=2)


def files(root, pattern="images/*/*.png"):
    return {path.relative_to(root): path.read_bytes() for path in root.glob(pattern)}


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing them takes seconds, so only the slow tests do."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(plot, "figures", lambda _: {})
