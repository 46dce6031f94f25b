"""Writing a `CausalLM` as a folder that both transformers and vargen open."""

from __future__ import annotations

import filecmp
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from vargen.checkpoints.checkpoint import WEIGHT_NAMES, open_checkpoint, weight_files
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import locate
from vargen.models.base import Model
from vargen.models.causal_lm.description import FILE
from vargen.models.causal_lm.model import CausalLM, ClassLM, our_weights
from vargen.models.causal_lm.opening import TEXT_FILE
from vargen.models.conditioning.text import TextTokenizer
from vargen.models.families.backbones import HEAD, WORDS, backbone_of
from vargen.models.recognition import CONFIG
from vargen.tokenizers.diffusers_vq import DiffusersTokenizer
from vargen.utils.errors import VargenError
from vargen.utils.files import find_files, locked_folder, read_json, write_json

SHARD_VALUES = 500_000_000  # a shard is held whole while it is written
IMAGE_TOKENIZER = "image_tokenizer"


def save_causal_lm(model: Model, folder: Path, overwrite: bool) -> None:
    """Add vargen.json to a folder, and whatever else it lacks. A refusal changes nothing."""
    if not isinstance(model, CausalLM):
        raise VargenError(
            f"save_pretrained is for a model from from_transformers, and {model.name} is not one. "
            "Copy its own files."
        )
    description = model.description
    if callable(description.prompt) or callable(description.unconditional):
        raise VargenError(
            f"{FILE} holds no code, so it cannot hold a function as prompt or unconditional. Give "
            'a template such as "{prompt}<image_start>", token ids, or class_ids.'
        )
    record = description.record()
    if isinstance(model, ClassLM) and model.class_names:
        record["class_names"] = list(model.class_names)
    with locked_folder(folder), TemporaryDirectory(dir=folder, prefix=".") as scratch:
        staged = Path(scratch)
        record |= _stage_image_tokenizer(model, folder, staged)
        if (text := model.text_tokenizer) and not _same_text(text, folder / TEXT_FILE):
            (staged / TEXT_FILE).write_text(text.as_json(), encoding="utf-8")
        if not weight_files(folder):
            _stage_weights(model, staged)
        elif not _holds(folder, model):
            raise VargenError(
                f"{folder} holds other weights than {model.name}'s, and those are never "
                "overwritten. Choose another folder."
            )
        elif read_json(folder / CONFIG).get("architectures") != [model.backbone.architecture]:
            # A subclass of the user's, whose logits the check has found to be its parent's.
            record["ignore_config"] = sorted({*description.ignore_config, "architectures"})
        write_json(staged / FILE, record)
        files = sorted(find_files(staged), key=lambda path: path.name == FILE)  # that one last
        moves = [(file, folder / file.relative_to(staged)) for file in files]
        for file, target in moves:
            if not overwrite and target.exists() and not filecmp.cmp(file, target, shallow=False):
                raise VargenError(
                    f"{target} exists and differs. Pass overwrite=True to replace it."
                )
        for file, target in moves:
            target.parent.mkdir(exist_ok=True)
            file.replace(target)


def _same_text(text: TextTokenizer, path: Path) -> bool:
    return path.exists() and json.loads(TextTokenizer(path).as_json()) == json.loads(text.as_json())


def _holds(folder: Path, model: CausalLM) -> bool:
    """Whether the folder's own model is this one."""
    theirs = backbone_of(Settings(read_json(folder / CONFIG), str(folder / CONFIG)))
    ours, length = model.backbone, min(model.backbone.context, 2)
    if theirs.core(1) != ours.core(1) or not theirs.rotations(length).equal(ours.rotations(length)):
        return False
    stored, own = our_weights(open_checkpoint(folder), theirs), model.checkpoint
    return stored.weights == own.weights or (
        stored.shapes == own.shapes and all(torch.equal(stored[key], own[key]) for key in own)
    )


def _stage_weights(model: CausalLM, staged: Path) -> None:
    """In transformers' layout, with any adapter merged."""
    backbone, weights = model.backbone, model.checkpoint.weights
    tied = weights[HEAD] is weights[WORDS]
    stored = backbone.upright(model.checkpoint).renamed(
        lambda key: backbone.stored_name(key) if key != HEAD else None if tied else key
    )
    split = split_state_dict_into_shards_factory(
        {key: torch.Size(shape) for key, shape in stored.shapes.items()},
        get_storage_size=torch.Size.numel,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_VALUES,
    )
    for name, keys in split.filename_to_tensors.items():
        save_file({key: stored[key] for key in keys}, staged / name, {"format": "pt"})
    if split.is_sharded:
        write_json(
            staged / WEIGHT_NAMES[1], {"metadata": {}, "weight_map": split.tensor_to_filename}
        )
    own = {"architectures": [backbone.architecture], "tie_word_embeddings": tied}
    write_json(staged / CONFIG, {**backbone.settings.values, **own})


def _stage_image_tokenizer(model: CausalLM, folder: Path, staged: Path) -> dict[str, Any]:
    """Its keys in vargen.json. A local one is copied, so that the folder can move."""
    if (tokenizer := vars(model).get("tokenizer")) is None:
        return {}
    source = (model.opened_with or {}).get("tokenizer") or model.description.tokenizer
    if isinstance(source, str | Path):
        holder, file = locate(source)
        if isinstance(holder.place, str):
            return {"tokenizer": str(source)}
        if (path := holder.place / (file or "")).is_relative_to(folder.absolute()):
            return {"tokenizer": path.relative_to(folder.absolute()).as_posix()}
        if not isinstance(tokenizer, DiffusersTokenizer):
            (staged / IMAGE_TOKENIZER).mkdir()
            shutil.copyfile(path, staged / IMAGE_TOKENIZER / path.name)
            return {"tokenizer": f"{IMAGE_TOKENIZER}/{path.name}"}
    if not isinstance(tokenizer, DiffusersTokenizer):
        raise VargenError(
            f"{FILE} holds no code, so it cannot hold this image tokenizer. Give a diffusers "
            "VQModel, or the path of a tokenizer that vargen reads."
        )
    tokenizer.network.save_pretrained(staged / IMAGE_TOKENIZER)
    return {"tokenizer": IMAGE_TOKENIZER} | ({"unit_range": True} if tokenizer.unit_range else {})
