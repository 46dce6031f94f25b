"""What the demo adds to a request: its limits and its list of methods."""

from __future__ import annotations

from vargen.acceleration import method_names
from vargen.serving.limits import Limits
from vargen.serving.served_model import ServedModel

MAX_REQUESTS, MAX_IMAGES = 16, 4
LIMITS = Limits(
    max_n=MAX_IMAGES, max_prompt=1000, max_queue=MAX_REQUESTS * MAX_IMAGES, max_schedulers=2
)
DRAFTED = ("exact", "mc-sjd")  # listed once more for each drafter; any other takes `draft=` too


def offered_methods(served: ServedModel) -> list[str]:
    """The method strings to list for a model."""
    listed = []
    for name in method_names(served.pipe.model):
        drafters = served.drafters if name in DRAFTED else ()
        listed += [name, *(f"{name}:draft={drafter}" for drafter in drafters)]
    return listed
