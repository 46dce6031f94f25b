"""The engine for each kind of model."""

from __future__ import annotations

from vargen.engine.coarse import CoarseEngine
from vargen.engine.continuous import ContinuousEngine
from vargen.engine.queries import QueryEngine
from vargen.engine.split import SplitEngine
from vargen.engine.step import Engine, Setup
from vargen.models.kinds import CoarseModel

ENGINES: dict[str, type[Engine]] = {
    "continuous": ContinuousEngine,
    "queries": QueryEngine,
    "split": SplitEngine,
}


def make_engine(setup: Setup, spare_slots: int = 0) -> Engine:
    """An engine that suits the model; see `Engine`."""
    model = setup.loaded_model.model
    if isinstance(model, CoarseModel):  # to every method it is a raster model
        return CoarseEngine(setup, spare_slots)
    return ENGINES.get(model.kind, Engine)(setup, spare_slots)
