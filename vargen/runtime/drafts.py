"""What `draft=` names: a learned drafter, or else a second model."""

from __future__ import annotations

import os
import warnings
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vargen.acceleration.proposers.base import ProposerFactory
from vargen.acceleration.proposers.corrector import CorrectorDrafter
from vargen.acceleration.proposers.lookup import LookupDrafter
from vargen.checkpoints.checkpoint import WEIGHT_NAMES, open_checkpoint, weight_files
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import Folder, locate
from vargen.engine.loaded_model import LoadedModel
from vargen.models.base import Model
from vargen.models.catalog import find_entry
from vargen.models.drafters.catalog import DRAFTERS, LOOKUP_DRAFTERS, LOOKUP_FOLDER, find_drafter
from vargen.models.drafters.corrector import CorrectorNetwork
from vargen.models.drafters.folder import (
    CONFIG_FILE,
    DRAFTER_TYPE,
    open_drafter,
    read_config,
    warn_of_other_weights,
)
from vargen.utils.arithmetic import FIRST
from vargen.utils.errors import VargenError, VargenWarning, unknown
from vargen.utils.files import read_json, user_path


class SelfDrafting(Model):
    """A model that makes its own drafter in memory. `draft=` knows that as `drafter_name`."""

    drafter_name: str

    @abstractmethod
    def drafter(self) -> CorrectorNetwork:
        """The drafter, in float32 on the CPU."""


def bundled_drafters(model: Model) -> list[str]:
    """The aliases of the drafters that come with vargen for these very weights."""
    return [
        entry.alias
        for entry in DRAFTERS.values()
        if not isinstance(entry.place, str)
        and read_config(entry.place / CONFIG_FILE)[1].is_met_by(model)
    ]


def draft_stamp(name: str | None) -> list[tuple[int, ...]]:
    """Changes when the weights of a local drafter or draft model do, without reading them."""
    with suppress(OSError, ValueError):  # an alias or a hub id
        if name:
            path = user_path(name)
            path = path.parent if path.name == CONFIG_FILE else path
            stats = map(Path.stat, weight_files(path) if path.is_dir() else [path])
            return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
    return []


def load_drafter(loaded_model: LoadedModel, name: str) -> ProposerFactory | None:
    """Open an alias, a folder or a hub id. None if that is not a drafter, and so may be a model."""
    model = loaded_model.model
    if isinstance(model, SelfDrafting) and name == model.drafter_name:
        return CorrectorDrafter(model.drafter(), loaded_model)
    folder, file = _find(name, loaded_model)
    path = None if folder is None else folder.optional(CONFIG_FILE)
    if folder is None:
        return None
    if path is None:
        _refuse_bare_drafter(folder, file, name)
        return None
    config = Settings(read_json(path), str(path))
    if config.get("model_type") == DRAFTER_TYPE:
        if model.kind != "raster":
            raise VargenError(
                f"{name} drafts one token after another, and {model.name} does not draw that "
                "way. Omit draft."
            )
        weights = open_drafter(folder, name, model, file)
        kind = CorrectorDrafter if isinstance(weights, CorrectorNetwork) else LookupDrafter
        return kind(weights, loaded_model)
    if config.get("num_hidden_layers") != 1:
        return None
    checkpoint = open_checkpoint(folder.file(file) if file else folder.weights())
    if "fc.weight" not in checkpoint:
        return None
    from vargen.acceleration.proposers.eagle import EagleDrafter
    from vargen.models.drafters.eagle import open_eagle  # it brings two families with it

    eagle = open_eagle(name, config, checkpoint, model)
    entry, own = find_drafter(name), find_entry(model.name)
    if entry and own and entry.model != own.alias:
        warn_of_other_weights(name, entry.model, model.name)
    return EagleDrafter(eagle, loaded_model)


def is_superseded(loaded_model: LoadedModel, name: str | None) -> bool:
    """Whether a name opens a lookup drafter here, and a corrector for new pictures."""
    folder = _find(name, loaded_model)[0] if name and loaded_model.arithmetic == FIRST else None
    return folder is not None and LOOKUP_FOLDER in Path(folder.place).parts[-2:]


def _refuse_bare_drafter(folder: Folder, file: str, name: str) -> None:
    """Loaded as a model, a drafter's weights would get a refusal that is beside the point."""
    names = [file] if file else WEIGHT_NAMES
    if path := next(filter(None, map(folder.at_hand, names)), None):
        keys = open_checkpoint(path).keys()
        if {"fc.weight", "embed_tokens.weight"} <= keys or "mix.weight" in keys:
            raise VargenError(
                f"{name} holds a drafter's weights, but {folder.place} has no config.json. Copy "
                "there the one that the drafter was trained with."
            )


def _find(name: str, loaded_model: LoadedModel) -> tuple[Folder | None, str]:
    """Where a drafter would lie, and its weights' file if that was named."""
    access = replace(loaded_model.model.access, revision=None)  # a revision is one repository's
    if entry := find_drafter(name):
        if (Path(name) / CONFIG_FILE).is_file() and Path(name) != entry.place:
            message = f"{name} is an alias, and is used as one. For the folder, write ./{name}."
            warnings.warn(message, VargenWarning, stacklevel=3)
        old = loaded_model.arithmetic == FIRST and isinstance(entry.place, Path)
        return Folder(LOOKUP_DRAFTERS / entry.model if old else entry.place, access), ""
    if find_entry(name):
        return None, ""
    try:
        folder, file = locate(name, access)
    except VargenError:
        if "drafter" in name.lower() and not {"/", os.sep} & set(name):
            raise unknown("drafter", name, DRAFTERS) from None
        return None, ""  # loading it as a model says what is wrong, and what was meant
    if loaded_model.arithmetic == FIRST and (
        kept := folder.at_hand(f"{LOOKUP_FOLDER}/{CONFIG_FILE}")
    ):
        folder = Folder(kept.parent, access)  # what the folder held when that picture was drawn
    return folder, "" if file == CONFIG_FILE else file or ""
