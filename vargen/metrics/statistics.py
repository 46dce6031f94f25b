"""What is known of a set of pictures, and the `.npz` files that store it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from vargen.metrics.arrays import (
    ADM_KEY,
    PROMPTS_KEY,
    Header,
    array_headers,
    pack_texts,
    read_array,
    read_texts,
    refuse_batches,
)
from vargen.metrics.dinov2 import RELEASED_DIGESTS
from vargen.metrics.frechet import Gaussian
from vargen.metrics.inception import INCEPTIONS
from vargen.metrics.pairwise import Cloud
from vargen.utils.errors import VargenError
from vargen.utils.files import atomic_path, check_version

FORMAT_VERSION = 1
_CAPTIONED_KEY = "vargen_captioned"
_SEEDS_KEY = "vargen_seeds"
# What vargen and other tools call their arrays.
_MOMENTS = (("mu", "sigma"), ("mean", "cov"))
_FEATURES = ("feats", "features", "reps", "activations", ADM_KEY)


@dataclass(frozen=True)
class Protocol:
    """What must agree for two sets of features to be comparable. Empty means not recorded."""

    features: str
    weights: str = ""
    resize: str = ""

    def __str__(self) -> str:
        return (
            f"{self.features} ({self.resize}; weights {self.weights})"
            if self.weights
            else self.features
        )


@dataclass(frozen=True)
class Statistics:
    """A set's features [images, features], its stored Gaussian, or both.

    Attributes:
        count: The pictures behind `gaussian`; None if a file does not say.
        spatial: The same of the features that sFID reads.
        prompts: What each row of `features` was drawn from, as far as that is known.
        captioned: Whether some `prompts` are the user's captions, which may be of photographs.
        seeds: Of each row of `features`, as far as they are known.
    """

    name: str
    count: int | None
    features: np.ndarray | None
    stored: Gaussian | None = None
    device: torch.device | str = "cpu"
    spatial: Statistics | None = None
    prompts: Sequence[str | None] = ()
    captioned: bool = False
    seeds: Sequence[str | None] = ()

    def with_captions(self, captions: Sequence[str | None]) -> Statistics:
        """A copy in which the images that record no prompt have their captions."""
        known = [own or given for own, given in zip(self.prompts, captions, strict=True)]
        return replace(self, prompts=known, captioned=known != list(self.prompts))

    @cached_property
    def gaussian(self) -> Gaussian:
        """The stored Gaussian, or else the one that fits the features."""
        if self.stored is not None:
            return self.stored
        assert self.features is not None
        return Gaussian.fit(self.features)

    @cached_property
    def cloud(self) -> Cloud | None:
        """The features, ready for the metrics that compare pairs."""
        return None if self.features is None else Cloud(self.features, self.device)


def save_statistics(statistics: Statistics, protocol: Protocol, path: Path) -> None:
    """Write `mu` and `sigma` as other tools read them, with the features and their protocol."""
    arrays = {
        "format_version": FORMAT_VERSION,
        "extractor": protocol.features,
        "weights": protocol.weights,
        "resize": protocol.resize,
        "mu": statistics.gaussian.mean,
        "sigma": statistics.gaussian.covariance,
        "samples": statistics.count,
        "feats": statistics.features,
        PROMPTS_KEY: pack_texts(statistics.prompts),
        _CAPTIONED_KEY: statistics.captioned or None,
        _SEEDS_KEY: pack_texts(statistics.seeds),
    }
    if (spatial := statistics.spatial) is not None:
        arrays |= {"mu_s": spatial.gaussian.mean, "sigma_s": spatial.gaussian.covariance}
    with atomic_path(path, overwrite=False) as scratch, scratch.open("wb") as file:
        known = {key: np.asarray(value) for key, value in arrays.items() if value is not None}
        np.savez(file, **known)  # type: ignore[arg-type]


def holds_statistics(path: Path) -> bool:
    """Whether a path is an `.npz` or `.npy` with a mean and a covariance, or with features."""
    return any(_keys(array_headers(path)))


def feature_count(path: Path) -> int:
    """How many features a file's statistics have."""
    moments, key = _keys(headers := array_headers(path))
    return (0, *headers[moments[0] if moments else str(key)].shape)[-1]


def _keys(headers: dict[str, Header]) -> tuple[tuple[str, str] | None, str | None]:
    moments = next((pair for pair in _MOMENTS if set(pair) <= set(headers)), None)
    tables = (key for key in _FEATURES if key in headers and len(headers[key].shape) == 2)
    return moments, next((key for key in tables if headers[key].dtype.kind == "f"), None)


def read_protocol(path: Path) -> Protocol:
    """What made a file's statistics, as far as the file tells."""
    keys = set(array_headers(path))
    if "format_version" not in keys:
        return Protocol(_foreign_extractor(path, keys))
    version = read_array(path, "format_version").tolist()
    check_version({"format_version": version}, FORMAT_VERSION, path)
    features, weights, resize = (
        str(read_array(path, key)) if key in keys else ""
        for key in ("extractor", "weights", "resize")
    )
    return Protocol(features, RELEASED_DIGESTS.get(weights, weights), resize)


def read_statistics(path: Path, spatial: bool = True) -> tuple[Statistics, Protocol]:
    """The statistics in a file, with sFID's if `spatial`, and what made them."""
    protocol, headers = read_protocol(path), array_headers(path)
    moments, key = _keys(headers)
    gaussian = moments and _read_gaussian(path, *moments)
    features = None if key is None else read_array(path, key)
    count = None if gaussian or features is None else len(features)
    if features is not None:
        width = len(gaussian.mean) if gaussian else features.shape[1]
        if len(features) < 2 or not 0 < width == features.shape[1] or not _finite(features):
            raise VargenError(
                f"{key} in {path} should be finite, [2 or more images, {width} features], not "
                f"{list(features.shape)}. Make the file again."
            )
        if not gaussian and len(features) == width and np.allclose(features, features.T):
            raise VargenError(
                f"{path} holds a symmetric matrix, which is a covariance and not features. "
                "Save it with its mean: np.savez(FILE, mu=mean, sigma=covariance)."
            )
        refuse_batches(path, headers, str(key))
        features = features.astype(np.float32, copy=False)
    if {"format_version", "samples"} <= set(headers):
        count = int(read_array(path, "samples"))
    second = None
    if spatial and {"mu_s", "sigma_s"} <= set(headers):
        second = Statistics(str(path), count, None, _read_gaussian(path, "mu_s", "sigma_s"))
    prompts = read_texts(path, PROMPTS_KEY)
    prompts = prompts if features is not None and len(prompts) == len(features) else []
    stored = Statistics(
        str(path),
        count,
        features,
        gaussian,
        spatial=second,
        prompts=prompts,
        captioned=_CAPTIONED_KEY in headers,
        seeds=read_texts(path, _SEEDS_KEY),
    )
    return stored, protocol


def _read_gaussian(path: Path, *keys: str) -> Gaussian:
    mean, covariance = (read_array(path, key) for key in keys)
    shaped = mean.ndim == 1 and mean.size and covariance.shape == mean.shape * 2
    if not (shaped and _finite(mean) and _finite(covariance)):
        raise VargenError(
            f"{path} should hold finite {keys[0]} [features] and {keys[1]} [features, features], "
            f"not {list(mean.shape)} and {list(covariance.shape)}. Make the file again."
        )
    return Gaussian.from_covariance(mean, covariance)


def _finite(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.isfinite(array).all())


def _foreign_extractor(path: Path, names: set[str]) -> str:
    if "mu_s" in names:  # ADM's evaluator, which runs the TensorFlow graph
        return "inception-legacy-tensorflow"
    # clean-fid names its files DATASET_MODE_SPLIT_RESOLUTION.
    found = re.search(r"_(clean|legacy_[a-z]+)_[^_]+_(?:\d+|na)(?:_kid)?\.npz$", path.name)
    return next((name for name, (mode, _) in INCEPTIONS.items() if found and found[1] == mode), "")
