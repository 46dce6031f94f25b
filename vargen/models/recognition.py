"""Telling which files a name means, and which family they are of. A named file is never swapped."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path

from vargen.checkpoints.access import Access
from vargen.checkpoints.checkpoint import WEIGHT_SUFFIXES, Checkpoint, checkpoints_in, weight_files
from vargen.checkpoints.places import find_places
from vargen.checkpoints.shards import index_of
from vargen.checkpoints.sources import Folder, locate
from vargen.models.catalog import BUNDLED
from vargen.models.family import CATALOG, FAMILIES, TOKENIZERS, Entry, Family, family_of, find_entry
from vargen.models.unpacking import LORA, generator_places
from vargen.tokenizers.loading import tokenizer_places
from vargen.utils.errors import VargenError, VargenWarning, quoted, unknown
from vargen.utils.files import read_json, user_path

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"


def named_entry(source: str | Path) -> Entry | None:
    """The alias that is meant. Only its exact spelling wins over a path that exists."""
    entry = find_entry(source) if isinstance(source, str) else None
    if entry is None or source == entry.alias:
        return entry
    return None if _holds_model(Path(source)) else entry


def _holds_model(path: Path) -> bool:
    return path.is_file() or any(map(Folder(path).at_hand, _configs())) or bool(weight_files(path))


def _configs() -> list[str]:
    return list(dict.fromkeys(family.config for family in FAMILIES.values()))


def config_name(folder: Folder, entry: Entry | None) -> str:
    """The file that describes a folder's model. In a diffusers pipeline it is a component's."""
    if entry is not None:
        return family_of(entry).config
    found = chain(filter(folder.at_hand, _configs()), filter(folder.optional, _configs()))
    return next(found, CONFIG)


def is_at_hand(folder: Folder, file: str) -> bool:
    """Whether that file, or else the folder's configuration, needs no download."""
    return any(map(folder.at_hand, [file] if file else _configs()))


def find(source: str | Path, entry: Entry | None, access: Access) -> tuple[Folder, str]:
    """Where a model lies, and the name of its checkpoint, or "" if its folder tells that."""
    if entry is not None:
        path = Path(entry.alias)
        if path.is_dir() and _holds_model(path) and path.resolve().parent != BUNDLED:
            message = f"{path} is an alias, and is used as one. For the folder, write ./{path}."
            warnings.warn(message, VargenWarning, stacklevel=3)
        access = replace(access, revision=access.revision or entry.revision)
        return Folder(entry.repo or BUNDLED / entry.alias, access), entry.file or ""
    text = str(source)
    if not text or not os.path.exists(user_path(source)):  # noqa: PTH110 (pathlib's can raise)
        if not (isinstance(source, Path) or "/" in text or text.endswith(WEIGHT_SUFFIXES)):
            raise unknown("model", text, CATALOG)
        if shared := [entry.alias for entry in CATALOG.values() if entry.repo == text]:
            raise VargenError(f"{text} holds several models. Choose from: {', '.join(shared)}.")
    folder, file = locate(source, access)
    if file and file.startswith(("adapter_model.", ADAPTER_CONFIG)):
        raise _only_an_adapter(text)
    if file == CONFIG or isinstance(folder.place, str):
        return folder, "" if file == CONFIG else file or ""
    if file:  # a shard stands for its whole checkpoint
        return folder, index_of(folder.place / file).name
    if is_at_hand(folder, ""):
        if folder.at_hand(ADAPTER_CONFIG) and not weight_files(folder.place):
            raise _only_an_adapter(text)
        return folder, ""
    tokenizers = ("vq_", *(published.name for published in TOKENIZERS.values()))
    files = [f.name for f in checkpoints_in(folder.place) if not f.name.startswith(tokenizers)]
    if not files and folder.at_hand(ADAPTER_CONFIG):
        raise _only_an_adapter(text)
    if len(files) != 1:
        held = f"several checkpoints ({', '.join(files[:9])})" if files else "no checkpoint"
        raise VargenError(
            f"{folder.place} has no config.json and {held}. Name a model's folder or file, or an "
            "alias from `vargen models`."
        )
    return folder, files[0]


def _only_an_adapter(name: str) -> VargenError:
    return VargenError(
        f"{name} is a LoRA adapter, not a model. Name the model that it was trained on, and give "
        "the adapter as lora (--lora) or to load_lora_weights."
    )


def chameleon(name: str) -> VargenError:
    """The error for the models that Lumina-mGPT started from."""
    return VargenError(
        f"{name} is Chameleon or Anole, which vargen does not run. Of that family it runs "
        "Lumina-mGPT, such as lumina-mgpt-7b-512."
    )


def file_family(file: Checkpoint) -> Family | None:
    """The family whose keys a checkpoint has."""
    if find_places(file, ["layers.0.attention.q_normalization."]):  # its other keys are LlamaGen's
        raise chameleon(file.source)
    fitting = [f for f in FAMILIES.values() if f.keys and find_places(file, f.keys)]
    return max(fitting, key=lambda family: len(family.keys), default=None)


def folder_family(config: Path, name: str) -> Family:
    """The family that a folder's config.json names."""
    model_type = str(read_json(config).get("model_type") or "")
    if family := _with_model_type(model_type):
        return family
    if not model_type:
        raise VargenError(
            f"The config.json of {name} has no model_type. Restore it, or for {_file_families()} "
            "name the checkpoint file itself."
        )
    fix = (
        "Use emu3-gen, the same model in transformers' layout"
        if model_type == "Emu3"
        else "`vargen models` lists the families that vargen runs"
    )
    raise VargenError(f"{name} has the unsupported model_type {quoted(model_type)}. {fix}.")


def family_beside(file: Checkpoint, folder: Folder, name: str) -> Family:
    """For a file whose keys tell no family: that of the config.json beside it."""
    laid_out = next((f for f in FAMILIES.values() if generator_places(file, f)), None)
    if not laid_out and any(not place.prefix for place in tokenizer_places(file)):
        raise VargenError(
            f"{name} is an image tokenizer, not a generator. Pass it as the tokenizer, and "
            "a file such as c2i_B_256.pt as the model."
        )
    if not laid_out and any(map(LORA.search, file)):
        raise _only_an_adapter(name)
    config = folder.optional(CONFIG)
    if family := config and _with_model_type(read_json(config).get("model_type")):
        return family
    if laid_out:
        needed = ", ".join((CONFIG, *laid_out.companions))
        raise VargenError(
            f"{name} holds weights of the {laid_out.name} family, but their config.json is not "
            f"beside it. Copy there those of these files that its base model has: {needed}."
        )
    raise file.refusal(f"a generator of {_file_families()}, and no config.json describes it")


def _with_model_type(model_type: object) -> Family | None:
    return next((f for f in FAMILIES.values() if model_type in f.model_types), None)


def _file_families() -> str:
    *first, last = (family.name for family in FAMILIES.values() if family.keys)
    return f"{', '.join(first)} or {last}"
