"""From an alias, a hub id, a folder or a file to a model. Only its own family is imported."""

from __future__ import annotations

import warnings
from contextlib import suppress
from pathlib import Path

from vargen.errors import VargenError, VargenWarning, quoted, unknown
from vargen.files import read_json
from vargen.models.base import Model
from vargen.models.catalog import BUNDLED, CATALOG, MINI_FOLDER, MINI_TYPE, Entry, find_entry
from vargen.models.checkpoints import WEIGHT_SUFFIXES, open_checkpoint, weight_files
from vargen.models.core import CoreConfig
from vargen.models.sources import Folder, locate
from vargen.tokenizers.loading import load_tokenizer

_FAMILIES = {MINI_TYPE: "mini", "janus": "janus", "multi_modality": "janus", "emu3": "emu3"}


def load_model(
    source: str | Path,
    *,
    size: int | None = None,
    heads: int | None = None,
    tokenizer: str | Path | None = None,
    text_encoder: str | Path | None = None,
) -> Model:
    """Open a model and check its keys and shapes. Its weights are read later, one at a time.

    Args:
        source: An alias, a folder, a file, a hub id, or a file on the hub as `owner/name/file`.
            An alias wins over a path of the same name; write `./mini` for the path.
        size: The picture's side in pixels, for a LlamaGen file whose name does not tell.
        heads: Attention heads, for a LlamaGen file of an unpublished width.
        tokenizer: An image tokenizer to use in place of the model's own: a LlamaGen VQ file, or
            the folder of a diffusers `VQModel`.
        text_encoder: The folder or hub id of the T5 for a LlamaGen text model.
    """
    entry = find_entry(source) if isinstance(source, str) else None
    name = entry.alias if entry else str(source)
    folder, file = _find(source, entry)
    replacement = None if tokenizer is None else load_tokenizer(tokenizer)
    model: Model
    if file is not None:
        from vargen.models.llamagen_files import open_llamagen
        from vargen.tokenizers.vqgan import VQ16_SCALE

        scale = VQ16_SCALE if replacement is None else replacement.scale
        model = open_llamagen(folder, file, name, size, heads, scale, text_encoder)
    else:
        for option, value in (("heads", heads), ("text_encoder", text_encoder)):
            if value is not None:
                raise VargenError(f"{option} is for LlamaGen files only, not {name}. Omit it.")
        if entry is not None:  # before the download
            _check_size(size, entry.size, name)
        model = _open_folder(folder, name)
        _check_size(size, model.grid[0] * model.scale, name)
    if replacement is not None:
        _check_codes(len(replacement.code_vectors()), str(tokenizer), model)
        model.tokenizer, model.scale = replacement, replacement.scale
    return model


def random_model(alias: str) -> Model:
    """A published shape with seeded random weights, for timing. Nothing is downloaded."""
    from vargen.models.random_models import build

    published = [entry.alias for entry in CATALOG.values() if entry.shape]
    entry = find_entry(alias)
    if entry is None or entry.shape is None:
        raise unknown("published model", alias, published)
    return build(entry, entry.shape)


def published_core(source: str | Path) -> CoreConfig | None:
    """The transformer that an alias would download, so that its memory can be checked first."""
    entry = find_entry(source) if isinstance(source, str) else None
    return random_model(entry.alias).core if entry and entry.shape else None


def _find(source: str | Path, entry: Entry | None) -> tuple[Folder, str | None]:
    """Where a model lies, and the name of its checkpoint if it has no config.json."""
    if entry is not None:
        return Folder(entry.repo or BUNDLED / entry.alias), entry.file
    text = str(source)
    path_like = isinstance(source, Path) or "/" in text or text.endswith(WEIGHT_SUFFIXES)
    if not text or not (path_like or Path(text[:255]).exists()):
        raise unknown("model", text, CATALOG)
    if shared := [e.alias for e in CATALOG.values() if e.repo == text and not Path(text).exists()]:
        raise VargenError(f"{text} holds several models. Choose from: {', '.join(shared)}.")
    folder, file = locate(source)
    if file == "config.json":
        return folder, None
    if isinstance(folder.place, str):
        return folder, file
    configured = (folder.place / "config.json").exists()
    if file is not None:
        # One file of a model that its folder describes stands for the folder.
        whole = configured and file.startswith(("model", "pytorch_model"))
        return folder, None if whole and _model_type(folder) in _FAMILIES else file
    if configured:
        return folder, None
    files = [file.name for file in weight_files(folder.place) if not file.name.startswith("vq_")]
    if len(files) != 1:
        held = f"several checkpoints ({', '.join(files[:9])})" if files else "no checkpoint"
        raise VargenError(
            f"{folder.place} has no config.json and {held}. Name a model's folder or file, or an "
            "alias from `vargen models`."
        )
    return folder, files[0]


def _model_type(folder: Folder) -> str:
    return str(read_json(folder.file("config.json")).get("model_type") or "")


def _open_folder(folder: Folder, name: str) -> Model:
    model_type = _model_type(folder)
    if not model_type:
        raise VargenError(
            f"The config.json of {name} has no model_type. Restore it, or for LlamaGen name the "
            "checkpoint file itself."
        )
    if model_type not in _FAMILIES:
        fix = (
            "Use emu3-gen, the same model in transformers' layout"
            if model_type == "Emu3"
            else "vargen runs LlamaGen, Janus-Pro, Emu3 and its own models; see `vargen models`"
        )
        raise VargenError(f"{name} has the unsupported model_type {quoted(model_type)}. {fix}.")
    if _FAMILIES[model_type] == "mini":
        from vargen.models.mini import MiniModel

        place = folder.weights()
        return MiniModel(place, name, MINI_FOLDER if place.parent == BUNDLED else None)

    from vargen.models.emu3 import Emu3
    from vargen.models.janus import open_janus
    from vargen.models.settings import Settings
    from vargen.models.text import TextTokenizer

    config = folder.file("config.json")
    text = TextTokenizer(folder.file("tokenizer.json"))
    if _FAMILIES[model_type] == "janus" and text.find("<|User|>") is None:
        with suppress(VargenError):  # without that file, transformers spells the roles out too
            text.add_listed(folder.file("special_tokens_map.json"))
    checkpoint = open_checkpoint(folder.weights())
    family = open_janus if _FAMILIES[model_type] == "janus" else Emu3
    return family(name, Settings(read_json(config), str(config)), checkpoint, text)


def _check_size(size: int | None, own: int, name: str) -> None:
    if size not in (None, own):
        raise VargenError(
            f"size is for LlamaGen files only, and {name} draws {own} px by default. Omit it; "
            "height and width choose among the sizes that a model can draw."
        )


def _check_codes(codes: int, source: str, model: Model) -> None:
    message = (
        f"{source} has {codes} codes, but {model.name} draws {model.core.vocab_size}. "
        "Use the tokenizer that the model was trained with."
    )
    if codes < model.core.vocab_size:
        raise VargenError(message)
    if codes > model.core.vocab_size:
        warnings.warn(message, VargenWarning, stacklevel=3)
