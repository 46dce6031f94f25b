"""DINOv2's class token, as Stein et al. (2023) use it for the Fréchet distance."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vargen.metrics.features import Extractor
from vargen.metrics.weights import (
    brief,
    digest_in_order,
    fingerprint,
    hub_file,
    load_from_hub,
    tensor_bytes,
)
from vargen.utils.errors import VargenError

DISTANCE = "FD-DINOv2"
DINOV2_WIDTHS = {"dinov2-small": 384, "dinov2-large": 1024}
_FILES = ("model.safetensors", "model.safetensors.index.json", "config.json")
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
# Release 0.1.0 digested transformers' own key names, which differ between 5.0 and 5.27.
RELEASED_DIGESTS = dict.fromkeys(("b1820a25d8ef5e4c", "f3b40c6fa8060f41"), "c323e901ac246ecc")


def load_dinov2(name: str, weights: Path | None, device: torch.device) -> Extractor:
    """One of `DINOV2_WIDTHS`, from local `weights` or else the hub."""
    repository, width = f"facebook/{name}", DINOV2_WIDTHS[name]

    if weights is None:
        config = hub_file(repository, "config.json")
        network, folder = load_from_hub(
            repository, ["model.safetensors"], lambda file: _read_dinov2(config, file.parent, width)
        )
    else:
        if not weights.is_dir() and weights.name not in _FILES:
            raise VargenError(
                f"{weights} is no folder, and {name} is read only from a model.safetensors with a "
                "config.json beside it. Put the weights in a folder under those names."
            )
        try:
            folder = weights if weights.is_dir() else weights.parent
            network, _ = _read_dinov2(folder / "config.json", folder, width)
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise VargenError(
                f"{weights} does not hold {name} ({brief(error)}). Give a folder with the "
                f"config.json and model.safetensors of {repository}."
            ) from error
    network = network.eval().to(device)
    # With PEFT installed, transformers applies an adapter that lies in the folder, unasked.
    adapted = bool(getattr(network, "peft_config", None))

    def prepare(image: Image.Image) -> Tensor:
        pixels = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC), np.float32)
        return torch.from_numpy((pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_STD).permute(2, 0, 1)

    def embed(x: Tensor) -> Tensor:
        return network(pixel_values=x).pooler_output

    @cache
    def former() -> set[str]:
        return {fingerprint(network)} | (set() if adapted else {digest_in_order(_stored(folder))})

    described = name, "bicubic to 224", _digest(folder, adapted), DISTANCE, width
    return Extractor(*described, device, prepare, embed, former_weights=former)


def _read_dinov2(config_file: Path, folder: Path, width: int) -> tuple[torch.nn.Module, Path]:
    import transformers

    config = transformers.Dinov2Config.from_json_file(config_file)
    if config.hidden_size != width:
        raise ValueError(f"it has {config.hidden_size} features, not {width}")
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        network, report = transformers.Dinov2Model.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise ValueError(f"{len(wrong)} weights are missing or unexpected, such as {wrong[0]}")
    return network, folder


def _stored(folder: Path) -> Iterator[Tensor]:
    """The tensors of a model's files, by name."""
    whole = folder / "model.safetensors"
    for path in [whole] if whole.exists() else sorted(folder.glob("model-*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from (file.get_tensor(key).float() for key in sorted(file.keys()))


def _digest(folder: Path, adapted: bool) -> str:
    """Of the stored values alone: transformers renames weights as it loads and saves them."""
    each = sorted(hashlib.sha256(tensor_bytes(tensor)).digest() for tensor in _stored(folder))
    each += [path.read_bytes() for path in sorted(folder.glob("adapter_*.*")) if adapted]
    return hashlib.sha256(b"".join(each)).hexdigest()[:16]
