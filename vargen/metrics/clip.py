"""CLIP score: the cosine between a picture and its prompt. The defaults are LlamaGen's."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from vargen.data.images import ImageSource, read_image
from vargen.metrics.extractors import Extractor
from vargen.metrics.features import BATCH, Progress, crop_square, extract, no_progress
from vargen.metrics.sources import ImageSet
from vargen.metrics.weights import UnavailableError, brief, fingerprint, import_extra, load_from_hub
from vargen.utils.devices import choose_device
from vargen.utils.errors import VargenError, quoted, unknown
from vargen.utils.files import user_path

MODEL = "ViT-B-32-quickgelu"
WEIGHTS = "openai"
PREFIX = "A photo depicts "
CROP = 256
_TEXT_BATCH = 128
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
_HUB_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
# What open_clip raises for a file that is not the architecture's weights.
WRONG_FILE = (RuntimeError, AssertionError, EOFError, SafetensorError, pickle.PickleError)


class PromptScorer:
    """Scores images against their prompts, by the cosine under an open_clip network.

    Attributes:
        key: What its mean is called in JSON.
        provenance: What must be quoted beside its scores.
    """

    key: str
    provenance: dict[str, str]
    prefix, scale = "", 1.0
    crop: int | None = None

    def __init__(
        self,
        model: str,
        network: Any,
        prepare: Callable[[Image.Image], Tensor],
        device: str | torch.device,
    ) -> None:
        self._open_clip = import_extra("open_clip", "Scoring against prompts")
        self.device = choose_device(device)
        self.network = network.eval().to(self.device)
        self.tokenize = self._open_clip.get_tokenizer(model)
        self._model, self._prepare = model, prepare

    def __call__(self, images: Sequence[ImageSource], prompts: Sequence[str]) -> list[float]:
        """The score of each image in memory, with its own prompt. Higher is better."""
        if len(images) != len(prompts):
            raise VargenError(f"There are {len(images)} images for {len(prompts)} prompts.")
        vectors = []
        for start in range(0, len(images), BATCH):
            batch = [read_image(image) for image in images[start : start + BATCH]]
            batch = [crop_square(image, self.crop) if self.crop else image for image in batch]
            pixels = torch.stack([self._prepare(image) for image in batch]).to(self.device)
            vectors += list(self._embed(pixels).float().cpu().numpy())
        return (self.scale * self._cosines(vectors, prompts)).tolist()

    def scores(
        self, images: ImageSet, prompts: Sequence[str], progress: Progress = no_progress
    ) -> np.ndarray:
        """Each image's score as papers print it, float32 [images]. Features are cached."""
        return self.scale * self.cosines(images, prompts, progress)

    def cosines(
        self, images: ImageSet, prompts: Sequence[str], progress: Progress = no_progress
    ) -> np.ndarray:
        """Each image's cosine with its prompt, unscaled, float32 [images]."""
        features, _ = extract(self._images, images, self.crop, progress)
        return self._cosines(features, prompts)

    @cached_property
    def _images(self) -> Extractor:
        name = f"{self.key.partition('_')[0]}-{self._model}"
        width = self._open_clip.get_model_config(self._model)["embed_dim"]
        # One file gives other features under another activation or preprocessing.
        how = self.network.visual, self.network.visual.preprocess_cfg, fingerprint(self.network)
        digest = hashlib.sha256(repr(how).encode()).hexdigest()[:16]
        return Extractor(name, "", digest, "", width, self.device, self._prepare, self._embed)

    @torch.no_grad()
    def _embed(self, pixels: Tensor) -> Tensor:
        return self.network.encode_image(pixels, normalize=True)

    @torch.no_grad()
    def _cosines(self, vectors: Iterable[np.ndarray], prompts: Sequence[str]) -> np.ndarray:
        distinct = list(dict.fromkeys(prompts))
        texts: dict[str, np.ndarray] = {}
        for start in range(0, len(distinct), _TEXT_BATCH):
            batch = distinct[start : start + _TEXT_BATCH]
            tokens = self.tokenize([self.prefix + prompt for prompt in batch]).to(self.device)
            encoded = F.normalize(self.network.encode_text(tokens), dim=-1).cpu().numpy()
            texts.update(zip(batch, encoded, strict=True))
        return np.array([v @ texts[prompt] for v, prompt in zip(vectors, prompts, strict=True)])


class Clip(PromptScorer):
    """An open_clip model, with `weights` given as one of its tags or as a local file."""

    key, crop = "clip_score", CROP

    def __init__(
        self,
        model: str = MODEL,
        weights: str = WEIGHTS,
        prefix: str = PREFIX,
        device: str | torch.device = "auto",
    ) -> None:
        open_clip = import_extra("open_clip", "CLIP score")
        model = model.replace("/", "-")  # papers use OpenAI's spelling, ViT-B/32
        stated, model = model.endswith("gelu"), model.removesuffix("-gelu")
        if model not in open_clip.list_models():
            raise unknown("CLIP model", model, open_clip.list_models())
        network, prepare = _load(open_clip, model, weights, stated)
        super().__init__(model, network, prepare, device)
        self.prefix = f"{prefix.strip()} ".lstrip()
        self.provenance = {
            "clip_model": model,
            "clip_weights": weights,
            "clip_prefix": self.prefix,
            "clip_resize": f"centre crop and Lanczos to {CROP}, then the model's own",
        }


def _common_preprocessing(open_clip: Any, model: str) -> dict[str, Any]:
    """What all of an architecture's tags agree on, such as SigLIP's colour scale."""
    names = open_clip.list_pretrained_tags_by_model(model)
    tags = [open_clip.get_pretrained_cfg(model, name) for name in names]
    found = {key: {tag.get(key) for tag in tags} for key in _PREPROCESSING}
    return {key: values.pop() for key, values in found.items() if len(values) == 1}


def _load(open_clip: Any, model: str, weights: str, activation_stated: bool) -> tuple[Any, Any]:
    tag = open_clip.get_pretrained_cfg(model, weights) or _common_preprocessing(open_clip, model)

    def load(path: Path) -> tuple[Any, Any]:
        # Given a file, open_clip knows nothing of the activation and preprocessing of its tag.
        return open_clip.create_model_from_pretrained(
            model,
            pretrained=str(path),
            force_quick_gelu=tag.get("quick_gelu", False),
            **{f"image_{k}": tag.get(k) for k in _PREPROCESSING},
        )

    if tag.get("hf_hub"):
        repository, _, name = tag["hf_hub"].rpartition("/")
        try:
            return load_from_hub(repository, [name] if name else _HUB_FILES, load)
        except UnavailableError as error:
            raise UnavailableError(
                f"{error} Pass a local copy with --clip-weights FILE."
            ) from error
    if not user_path(weights).is_file():
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(model)) or "none"
        raise VargenError(
            f"The CLIP weights {quoted(weights, 200)} are neither a file nor a tag of {model}. "
            f"Its tags are: {tags}."
        )
    if not activation_stated and f"{model}-quickgelu" in open_clip.list_models():
        raise VargenError(
            f"{weights} does not record its activation. Pass --clip-model {model}-quickgelu for "
            f"OpenAI's, MetaCLIP's or DFN's weights, or {model}-gelu for others, such as LAION's."
        )
    try:
        return load(user_path(weights))
    except WRONG_FILE as error:
        raise VargenError(
            f"{weights} does not hold CLIP {model} ({brief(error)}). Give open_clip's "
            "safetensors file, and name its architecture with --clip-model."
        ) from error
