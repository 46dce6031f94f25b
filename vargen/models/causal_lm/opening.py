"""From a live language model, its folder or its hub id to a checked `CausalLM`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor, nn

from vargen.checkpoints.access import Access
from vargen.checkpoints.checkpoint import WEIGHT_SUFFIXES, Checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import Folder, locate
from vargen.models import recognition
from vargen.models.causal_lm.checks import check_logits, check_settings
from vargen.models.causal_lm.description import (
    CLASS,
    FILE,
    Description,
    describe,
    read_record,
    undescribed,
)
from vargen.models.causal_lm.model import CausalLM, ClassLM
from vargen.models.conditioning.text import TextTokenizer
from vargen.models.families.backbones import backbone_of
from vargen.models.loading import refuse_adapter_beside
from vargen.models.origin import Origin
from vargen.models.transformer.core import CoreConfig
from vargen.tokenizers.foreign import as_tokenizer
from vargen.tokenizers.loading import load_tokenizer
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import read_json, user_path
from vargen.utils.torch_settings import own_settings

TEXT_FILE = "tokenizer.json"
_CALLER = "from_transformers"


def open_folder(origin: Origin, config: Settings) -> CausalLM:
    """A folder that describes itself."""
    if not origin.folder.optional(FILE):
        raise undescribed(origin.name)
    stored = _stored(origin.folder, {"tokenizer": origin.replacement})
    return _open(origin, config, describe(stored, origin.folder.file(FILE)), origin.weights)


def open_causal_lm(
    lm: Any,
    given: Mapping[str, Any],
    access: Access,
    check: Callable[[CoreConfig], None],
    adapter_stated: bool,
) -> CausalLM:
    """`given` holds fields of a `Description`, and overrules a folder's vargen.json."""
    given = {key: value for key, value in given.items() if value is not None}
    with own_settings():
        if isinstance(lm, str | Path):
            folder, file = recognition.find(lm, None, access)
            if not adapter_stated:
                refuse_adapter_beside(folder, str(lm), not folder.at_hand(recognition.CONFIG))
            # Pictures record this name, and must not be redrawn from a file that says otherwise.
            name = f"{_CALLER}({lm})" if given else str(lm)
            origin, path = Origin(name, folder, file, check=check), folder.file(recognition.CONFIG)
            config = Settings(read_json(path), str(path))
            backbone_of(config)
            description = describe(_stored(folder, given), _CALLER)
            model = _open(origin, config, description, origin.weights)
            model.opened_with = {"revision": folder.commit(recognition.CONFIG)}
        else:
            lm = _unwrapped(lm)
            name = type(lm).__name__
            config = Settings(json.loads(lm.config.to_json_string()), f"The config of {name}")
            description = describe(given, _CALLER)
            origin = Origin(f"{_CALLER}({name})", Folder(lm.config.name_or_path, access))
            model = _open(origin, config, description, lambda _: _live_weights(lm), lm)
    model.source_files, model.access = model.weight_files, replace(access, revision=None)
    return model


def _open(
    origin: Origin,
    config: Settings,
    description: Description,
    weights: Callable[[CoreConfig], Checkpoint],
    live: nn.Module | None = None,
) -> CausalLM:
    """All that is small is read and checked before the weights are fetched."""
    backbone, access = backbone_of(config), replace(origin.folder.access, revision=None)
    check_settings(backbone, description, live is not None)
    text, tokenizer = _text_tokenizer(origin, description, access), description.tokenizer
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(tokenizer, access)
    if tokenizer is not None:
        count = len(description.codes)
        tokenizer = as_tokenizer(tokenizer, description.grid, count, description.unit_range)
    kind = ClassLM if description.class_ids else CausalLM
    stored = weights(backbone.core(len(description.codes)))
    model = kind(origin.name, backbone, stored, description, text)
    if tokenizer is not None:
        model.tokenizer, model.scale = tokenizer, tokenizer.scale
    check_logits(model, live)
    return model


def _stored(folder: Folder, given: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's vargen.json under what was `given`. Its own tokenizers become paths."""
    given = {key: value for key, value in given.items() if value is not None}
    values = read_record(path) if (path := folder.optional(FILE)) else {}
    for key in ("tokenizer", "text_tokenizer"):
        if key not in given and (name := values.get(key)) is not None:
            if not (isinstance(name, str) and name):
                raise VargenError(f"{path}: {key} must be a path or a hub id, not {quoted(name)}.")
            values[key] = _within(folder, name.replace("\\", "/"), key)
    return values | given


def _within(folder: Folder, name: str, key: str) -> Path | str:
    """A path is relative to the model's folder, never to the working directory."""
    if isinstance(folder.place, Path):
        if (path := folder.place / user_path(name)).exists():
            return path
    elif ".." not in (inner := PurePosixPath(name)).parts and not inner.is_absolute():
        if inner.suffix in (*WEIGHT_SUFFIXES, ".json"):
            if found := folder.optional(str(inner)):
                return found
        elif key == "text_tokenizer":
            if found := folder.optional(str(inner / TEXT_FILE)):
                return found
        elif folder.optional(str(inner / "config.json")):
            return folder.file(str(inner / "diffusion_pytorch_model.safetensors")).parent
    if "/" not in name or name.startswith(".") or user_path(name).exists():
        raise VargenError(
            f"The {FILE} of {folder.place} names the {key} {quoted(name, 200)}, which is not in "
            "that folder. Give a path relative to it, or a hub id."
        )
    return name


def _text_tokenizer(origin: Origin, given: Description, access: Access) -> TextTokenizer | None:
    templates = [x for x in (given.prompt, given.unconditional) if isinstance(x, tuple)]
    parts = [given.end_of_line, *(part for template in templates for part in template)]
    if not any(isinstance(part, str) and part.replace(CLASS, "") for part in parts):
        return None
    source, place = given.text_tokenizer, origin.folder.place
    if hasattr(backend := getattr(source, "backend_tokenizer", source), "to_str"):
        return TextTokenizer(backend)
    path = None
    if isinstance(source, str | Path):
        folder, file = locate(source, access)
        path = folder.optional(file or TEXT_FILE)
    elif source is None and place:
        # A live model remembers the folder or hub id that it was loaded from.
        folder = (
            origin.folder if isinstance(place, Path) else locate(place, origin.folder.access)[0]
        )
        path = folder.optional(TEXT_FILE)
    if path is None:
        raise VargenError(
            f"The templates of {origin.name} have text, and no {TEXT_FILE} was found to read it. "
            "Save that beside the weights, or give text_tokenizer: a transformers tokenizer, its "
            "folder or its hub id."
        )
    return TextTokenizer(path)


def _unwrapped(lm: Any) -> Any:
    if isinstance(lm, nn.Module) and hasattr(lm, "peft_config"):
        raise VargenError(
            "This model has a PEFT adapter. Give model.merge_and_unload(), or the base model with "
            "the adapter's folder as lora."
        )
    while inner := next(
        filter(None, (getattr(lm, x, None) for x in ("_orig_mod", "module"))), None
    ):
        lm = inner  # from torch.compile or DDP
    if not (hasattr(lm, "get_output_embeddings") and lm.get_output_embeddings() is not None):
        raise VargenError(
            f"{_CALLER} takes a causal language model with its head, as AutoModelForCausalLM "
            f"loads it, or its folder or hub id; not {type(lm).__name__}."
        )
    return lm


@dataclass(frozen=True, eq=False)
class _Live:
    """A live model's tensor, shared and not copied. Training it further is noticed."""

    tensor: Tensor
    version: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self, start: int, stop: int) -> Tensor:
        if _version(self.tensor) != self.version:
            raise VargenError(
                f"The model's weights have changed since {_CALLER} was given it. Call that again."
            )
        return self.tensor.flatten()[start:stop].to("cpu", copy=True)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _live_weights(lm: nn.Module) -> Checkpoint:
    shared: dict[int, _Live] = {}
    weights = {}
    for key, parameter in lm.state_dict(keep_vars=True).items():
        if (tensor := parameter.detach()).is_meta:
            raise VargenError(f"{key} is offloaded or was never loaded. Give the model's folder.")
        weights[key] = shared.setdefault(id(parameter), _Live(tensor, _version(tensor)))
    return Checkpoint(type(lm).__name__, weights)
