"""Telling which files a name means, and which family they are of. A named file is never swapped."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vargen.checkpoints.access import Access
from vargen.checkpoints.checkpoint import WEIGHT_SUFFIXES, Checkpoint, index_of, weight_files
from vargen.checkpoints.pickles import EMA
from vargen.checkpoints.places import (
    Place,
    averaged_weights,
    find_places,
    parts_of,
    plain_place,
    unaveraged_place,
)
from vargen.checkpoints.sources import Folder, locate
from vargen.models.catalog import BUNDLED
from vargen.models.family import CATALOG, FAMILIES, TOKENIZERS, Entry, Family, find_entry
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
    return path.is_file() or (path / CONFIG).exists() or bool(weight_files(path))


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
    if file:  # a shard stands for all that its own index lists
        return folder, index_of(folder.place / file).name
    if folder.at_hand(CONFIG):
        if folder.at_hand(ADAPTER_CONFIG) and not weight_files(folder.place):
            raise _only_an_adapter(text)
        return folder, ""
    tokenizers = ("vq_", *(published.name for published in TOKENIZERS.values()))
    files = [f.name for f in weight_files(folder.place) if not f.name.startswith(tokenizers)]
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


def file_family(file: Checkpoint) -> Family | None:
    """The family whose keys a checkpoint has."""
    fitting = [f for f in FAMILIES.values() if f.keys and find_places(file, f.keys)]
    return max(fitting, key=lambda family: len(family.keys), default=None)


def folder_family(folder: Folder, name: str) -> Family:
    """The family that a folder's config.json names."""
    model_type = str(read_json(folder.file(CONFIG)).get("model_type") or "")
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
    if any(not place.prefix for place in tokenizer_places(file)):
        raise VargenError(
            f"{name} is an image tokenizer, not a generator. Pass it as the tokenizer, and "
            "a file such as c2i_B_256.pt as the model."
        )
    if any(".lora_" in key for key in file):
        raise _only_an_adapter(name)
    config = folder.optional(CONFIG)
    if family := config and _with_model_type(read_json(config).get("model_type")):
        return family
    raise file.refusal(f"a generator of {_file_families()}, and no config.json describes it")


def _with_model_type(model_type: object) -> Family | None:
    return next((f for f in FAMILIES.values() if model_type in f.model_types), None)


def _file_families() -> str:
    *first, last = (family.name for family in FAMILIES.values() if family.keys)
    return f"{', '.join(first)} or {last}"


def unpack(
    file: Checkpoint, family: Family, ema: bool | None
) -> tuple[Checkpoint, Checkpoint | None]:
    """A file's generator, and the image tokenizer that its trainer saved with it, if any."""
    places, tokenizers = find_places(file, family.keys), tokenizer_places(file)
    place = plain_place(file, places, f"a generator of {family.name}")
    known = tuple(
        other.prefix
        for other in (*places, *tokenizers)
        if other.part == place.part and not place.prefix.startswith(other.prefix)
    )
    rest = parts_of(file)[place.part].renamed(
        lambda key: None if _is_aside(key, place, known) else key
    )
    _mention_outside([key for key in rest if not key.startswith(place.prefix)], place, file)
    generator = rest.under(place.prefix)
    usual, trained = family.prefers_ema, unaveraged_place(file, place)
    for other in (one for one in places if not one.averaged and one not in (place, trained)):
        if other.read(file).weights != place.read(file).weights:
            message = f"Of {file.source}, the generator in {place} is used, and not the one in"
            fix = "To use that, save it in a file of its own."
            warnings.warn(f"{message} {other}. {fix}", VargenWarning, stacklevel=3)
    if trained:
        usual = True
        if ema is False:
            own = generator.shapes
            generator = trained.read(file).renamed(lambda key: key if key in own else None)
    elif ema or (ema is None and usual):
        averaged = averaged_weights(file, places, place, generator)
        if averaged is None and ema:
            raise VargenError(f"{file.source} holds no EMA weights. Omit ema (--ema).")
        generator = averaged or generator
    elif ema is False and place.averaged:
        raise VargenError(f"{file.source} holds only EMA weights. Omit ema (--no-ema).")
    if ema not in (None, usual):
        generator.files = ()  # the int8 cache knows a file's usual weights alone
    generator.recorded = file.recorded
    if not tokenizers:
        return generator, None
    return generator, plain_place(file, tokenizers, "an image tokenizer").read(file)


def _is_aside(key: str, place: Place, known: tuple[str, ...]) -> bool:
    """Whether a key of the generator's state dict belongs to its EMA or to a tokenizer."""
    module = key.partition(".")[0]
    return key.startswith(known) or (bool(EMA.search(module)) and not place.averaged)


def _mention_outside(keys: Sequence[str], place: Place, file: Checkpoint) -> None:
    if keys:
        modules = ", ".join(list(dict.fromkeys(key.partition(".")[0] for key in keys))[:5])
        message = f"Of {file.source}, the generator in {place} is used, and not: {modules}."
        warnings.warn(message, VargenWarning, stacklevel=4)
