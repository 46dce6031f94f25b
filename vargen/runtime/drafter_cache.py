"""The drafters that `vargen train-drafter` leaves in the cache, where plain `exact` finds them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from vargen.acceleration.proposers.base import ProposerFactory
from vargen.engine.loaded_model import LoadedModel, PerModel
from vargen.models.base import Model
from vargen.models.drafters.folder import CONFIG_FILE, fingerprint
from vargen.runtime.drafts import draft_stamp, load_drafter
from vargen.utils.errors import VargenError, warn
from vargen.utils.files import cache_folder, read_json

# From this many weights a step is bound by memory, so a drafter should pay.
LARGE_MODEL = 10**8

_FOLDERS: PerModel[Path] = PerModel()
_DRAFTERS: PerModel[ProposerFactory | None] = PerModel()


def cached_folder(model: Model) -> Path:
    """The place of the drafter for these weights."""
    return _root() / f"{_shape_name(model)}-{fingerprint(model)}"


def machine_key(loaded_model: LoadedModel) -> str:
    """What a drafter's timing holds for."""
    return f"{loaded_model.device.type} {loaded_model.backend_name} {loaded_model.precision}"


def cached_drafter(loaded_model: LoadedModel) -> ProposerFactory | None:
    """A finished drafter for this model, if `exact` draws the same picture with it, and sooner."""
    if (
        folder := _existing_folder(loaded_model)
    ) is None or not loaded_model.backend.batch_invariant:
        return None
    try:
        verdicts = read_json(folder / CONFIG_FILE).get("faster")
        guess = loaded_model.model.core.parameters >= LARGE_MODEL
        if not isinstance(verdicts, dict) or not verdicts.get(machine_key(loaded_model), guess):
            return None
        key = (folder, draft_stamp(str(folder)))
        return _DRAFTERS.get(loaded_model, key, lambda: load_drafter(loaded_model, str(folder)))
    except VargenError as error:  # the picture does not need it
        warn(f"The drafter in the cache is not used. Delete {folder}, or mend it: {error}", 3)
        return None


def suggests_drafter(loaded_model: LoadedModel) -> bool:
    """True once, for a large model without a drafter that `exact` would use one for."""
    model = loaded_model.model
    suits = model.kind == "raster" and model.reads_prompts and loaded_model.backend.batch_invariant
    if suits and model.core.parameters >= LARGE_MODEL and not _existing_folder(loaded_model):
        with suppress(OSError):  # it has been said, or could not be remembered
            _root().mkdir(parents=True, exist_ok=True)
            (_root() / f".suggested-{_shape_name(model)}").touch(exist_ok=False)
            return True
    return False


def _existing_folder(loaded_model: LoadedModel) -> Path | None:
    model = loaded_model.model
    with suppress(OSError):
        # The fingerprint reads weights, so look first whether any model of this shape has one.
        if model.kind == "raster" and any(_root().glob(f"{_shape_name(model)}-*")):
            folder = _FOLDERS.get(loaded_model, _root(), lambda: cached_folder(model))
            return folder if (folder / CONFIG_FILE).is_file() else None
    return None


def _root() -> Path:
    return cache_folder().absolute() / "drafters"


def _shape_name(model: Model) -> str:
    return f"{model.core.width}x{model.core.layers}"
