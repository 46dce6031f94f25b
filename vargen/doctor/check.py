"""One check's outcome, and how a function becomes one."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from vargen.utils.devices import is_out_of_memory
from vargen.utils.errors import VargenWarning

# How the warnings begin with which vargen goes on without a part that failed.
FALLBACKS = ("Running without", "The triton back end failed", "Running on the CPU")
NO_REFERENCE = "This model has no independent reference, so a wrong port would pass"


@dataclass(frozen=True)
class Check:
    """What was checked, how it went, and the figures or the cause."""

    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Skipped(Exception):
    """The check does not apply here, for this reason."""


class Failed(Exception):
    """The check ran, and found this."""


def require(holds: bool, detail: str) -> str:
    """Fail with `detail` unless something holds; otherwise return it."""
    if not holds:
        raise Failed(detail)
    return detail


def attempt(name: str, run: Callable[[], str]) -> Check:
    """Run a function that returns its detail. Any error, and any fallback, is a failure."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", VargenWarning)
        try:
            detail = run()
        except Skipped as reason:
            return Check(name, "skipped", str(reason))
        except Failed as fault:
            return Check(name, "failed", str(fault))
        except Exception as error:  # whatever broke belongs in the report
            if is_out_of_memory(error):
                return Check(name, "skipped", "it does not fit in memory")
            return Check(name, "failed", f"{type(error).__name__}: {str(error).strip()[-600:]}")
    fallbacks = [text for one in caught if (text := str(one.message)).startswith(FALLBACKS)]
    return Check(name, "failed", fallbacks[0]) if fallbacks else Check(name, "passed", detail)
