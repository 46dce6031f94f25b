"""From an alias, a hub id, a folder or a file to a model. Only its own family is imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.lora import ADAPTER_FILES, Adapter
from vargen.checkpoints.sources import Folder, locate
from vargen.models import recognition
from vargen.models.adapters import adapted
from vargen.models.base import Model
from vargen.models.conditioning.class_names import read_class_names
from vargen.models.conditioning.classes import ClassModel
from vargen.models.family import CATALOG, Entry, Family, call, find_entry
from vargen.models.origin import Origin
from vargen.models.random_models import build
from vargen.models.recognition import ADAPTER_CONFIG, CONFIG
from vargen.models.transformer.core import CoreConfig
from vargen.utils.errors import VargenError, unknown
from vargen.utils.files import read_json
from vargen.utils.torch_settings import own_settings


def load_model(
    source: str | Path,
    *,
    size: int | None = None,
    heads: int | None = None,
    tokenizer: str | Path | None = None,
    text_encoder: str | Path | None = None,
    ema: bool | None = None,
    classes: str | Path | Sequence[str] | None = None,
    access: Access = DEFAULT_ACCESS,
    check: Callable[[CoreConfig], None] | None = None,
    adapter: Adapter | Literal[False] | None = None,
) -> Model:
    """Open a model and check its keys and shapes. Its weights are read later, one at a time.

    Args:
        source: An alias, a folder, a file, a hub id, or a file on the hub as `owner/name/file`.
            An alias wins over a path of the same name; write `./mini` for the path.
        size: The picture's side in pixels, where neither the file nor its name tells.
        heads: Attention heads, for an unpublished width in a file that does not record them.
        tokenizer: An image tokenizer to use in place of the model's own: a checkpoint file, or
            the folder of a diffusers `VQModel`.
        text_encoder: The folder or hub id of the T5 for a LlamaGen text model.
        ema: Whether to take the EMA weights of a trainer's file. By default, as its authors do.
        classes: The names of a fine-tune's classes; see `read_class_names`.
        access: How the hub is asked. Its revision is that of the model's own repository.
        check: Is shown the transformer before its weights are downloaded, and may refuse it.
        adapter: A LoRA to merge. If one lies beside the weights, it must be given, or else False.
    """
    entry = recognition.named_entry(source)
    name = entry.alias if entry else str(source)
    folder, file = recognition.find(source, entry, access)
    origin = Origin(name, folder, file, size, heads, text_encoder, entry, check)
    names = None if classes is None else read_class_names(classes)
    for part in (tokenizer, text_encoder):  # all that can be checked comes before the download
        if part is not None:
            locate(part)
    if entry is not None:
        _check_published(entry, origin, names)
        if twin := published_twin(entry.alias):
            _check_options(origin, twin, twin.core.heads if entry.file else None)
            if check:
                check(twin.core)
    with own_settings():
        model = _open(origin, tokenizer, ema, adapter_stated=adapter is not None)
    if names is not None:
        if not isinstance(model, ClassModel):
            raise VargenError(f"{name} draws from text, so it has no classes. Omit them.")
        model.name_classes(names)
    named = {"tokenizer": tokenizer, "text_encoder": text_encoder, "classes": classes}
    model.opened_with = {"size": size, "heads": heads, "ema": ema}
    model.opened_with |= {"classes": names}  # unless they came from a path
    model.opened_with |= {key: str(x) for key, x in named.items() if isinstance(x, str | Path)}
    model.opened_with |= {"revision": folder.commit(file or recognition.config_name(folder, entry))}
    model.access = replace(access, revision=None)
    return adapted(model, adapter) if adapter else model


def random_model(alias: str) -> Model:
    """A published shape with seeded random weights, for timing. Nothing is downloaded."""
    entry = find_entry(alias)
    if entry is None or entry.shape is None:
        raise unknown("published model", alias, [e.alias for e in CATALOG.values() if e.shape])
    return build(entry, entry.shape)


def published_twin(source: str | Path) -> Model | None:
    """What an alias would download, with random weights."""
    entry = recognition.named_entry(source)
    return random_model(entry.alias) if entry and entry.shape else None


def _open(
    origin: Origin, tokenizer: str | Path | None, ema: bool | None, adapter_stated: bool
) -> Model:
    """A file's keys tell its family. If they do not, or no file is named, config.json does."""
    folder, name = origin.folder, origin.name
    fresh = origin.entry is None and not recognition.is_at_hand(folder, origin.file)
    file = open_checkpoint(folder.file(origin.file)) if origin.file else None
    by_keys = file and recognition.file_family(file)
    if not by_keys:
        options: dict[str, object] = {"heads": origin.heads, "text_encoder": origin.text_encoder}
        options["ema"] = None if file else ema or None
        for option in (key for key, value in options.items() if value is not None):
            raise VargenError(f"{option} is for checkpoint files only, not {name}. Omit it.")
    config_name = CONFIG if file else recognition.config_name(folder, origin.entry)
    family: Family = by_keys or (
        recognition.folder_family(folder.file(config_name), name)
        if file is None
        else recognition.family_beside(file, folder, name)
    )
    if origin.text_encoder is not None and not family.reads_text_encoder:
        raise VargenError(f"{name} has no text_encoder. Omit it.")
    if not adapter_stated:
        refuse_adapter_beside(folder, name, fresh)
    if tokenizer is not None:
        access = replace(folder.access, revision=None)
        origin = replace(origin, replacement=call(family.open_tokenizer, tokenizer, access))
    origin = replace(origin, family=family, ema=ema)
    model: Model
    if file and by_keys:
        origin, generator = origin.unpack(file)
        model = call(family.open_file, origin, generator)
        for entry in () if file.recorded else family.aliases:  # a copy of a published file
            if entry.file == origin.file and entry.shape and entry.shape.width == model.core.width:
                _check_published(entry, origin)
    else:
        config = folder.file(config_name)
        model = call(family.open_folder, origin, Settings(read_json(config), str(config)))
    model.source_files = model.weight_files or (file.files if file else ())
    _check_options(origin, model, model.core.heads)
    if (replacement := origin.replacement) is not None:
        model.adopt(replacement, str(tokenizer))
        if (codes := len(replacement.code_vectors())) != model.code_count:
            raise VargenError(
                f"{tokenizer} has {codes} codes, but {name} draws {model.code_count}. Use the "
                "tokenizer that the model was trained with."
            )
        model.tokenizer, model.scale = replacement, replacement.scale
    return model


def refuse_adapter_beside(folder: Folder, name: str, fresh: bool) -> None:
    """The weights may or may not include it. The hub is asked only with a `fresh` download."""
    fix = None
    with suppress(VargenError):  # the model's own download explains it
        if (folder.optional if fresh else folder.at_hand)(ADAPTER_CONFIG):
            fix = f"To apply it, give {folder.place} as lora (--lora)."
        elif bare := next(filter(folder.at_hand, ADAPTER_FILES), None):
            fix = f"To apply {bare}, put its {ADAPTER_CONFIG} there and give it as lora (--lora)."
    if fix:
        raise VargenError(
            f"A LoRA adapter lies beside the weights of {name}. {fix} To use the weights as they "
            "are, give lora='none' (--lora none)."
        )


def _check_published(entry: Entry, origin: Origin, classes: object = None) -> None:
    """Options that contradict a published model would load cleanly and draw noise."""
    if origin.text_encoder is not None and entry.prompts == "class":
        raise VargenError(f"{origin.name} draws classes, so it has no text_encoder. Omit it.")
    if classes is not None and entry.prompts != "class":
        raise VargenError(f"{origin.name} draws from text, so it has no classes. Omit them.")


def _check_options(origin: Origin, model: Model, heads: int | None) -> None:
    if origin.size not in (None, size := model.grid[0] * model.scale):
        raise VargenError(
            f"{origin.name} draws {size} px pictures, but size={origin.size} was requested. Omit "
            f"size. {model.advise_on_size(origin.size)}"
        )
    if heads is not None and origin.heads not in (None, heads):
        raise VargenError(
            f"{origin.name} has {heads} attention heads, not {origin.heads}. Omit heads."
        )
