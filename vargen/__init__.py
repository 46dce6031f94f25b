"""vargen: a fast inference engine for autoregressive image generators."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from vargen.utils.errors import RequestError, VargenError, VargenWarning

if TYPE_CHECKING:
    from vargen.diffusers_pipeline import VargenDiffusionPipeline
    from vargen.pipeline import VargenPipeline
    from vargen.scheduler import Scheduler

__version__ = "0.2.0"
__all__ = [
    "RequestError",
    "Scheduler",
    "VargenDiffusionPipeline",
    "VargenError",
    "VargenPipeline",
    "VargenWarning",
]

# Imported on first use, so that `import vargen` and `vargen --help` load no torch.
_LAZY = {
    "Scheduler": "vargen.scheduler",
    "VargenPipeline": "vargen.pipeline",
    "VargenDiffusionPipeline": "vargen.diffusers_pipeline",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'vargen' has no attribute {name!r}")
