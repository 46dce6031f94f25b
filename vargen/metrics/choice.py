"""Chooses the scorer for some sources. Files of statistics alone need no network."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from vargen.metrics import dinov2
from vargen.metrics.arrays import array_headers, image_key
from vargen.metrics.extractors import INCEPTIONS, Extractor, load_extractor
from vargen.metrics.scorer import Scorer
from vargen.metrics.statistics import Protocol, feature_count, holds_statistics, read_protocol
from vargen.metrics.weights import UnavailableError
from vargen.utils.devices import choose_device
from vargen.utils.errors import VargenError, VargenWarning, unknown

_WIDTHS = dict.fromkeys(INCEPTIONS, 2048) | dinov2.DINOV2_WIDTHS


def load_scorer(
    sources: Sequence[Path],
    features: str | None = None,
    weights: Path | None = None,
    device: str | torch.device = "auto",
    crop: int | None = None,
    sfid: bool = False,
) -> Scorer:
    """A scorer that can read the sources, of which the first is the sample.

    Args:
        features: By default `inception`, or what the sources record if all are statistics.
    """
    for path in sources if features is None else ():
        require_features(path)
    if weights is not None or not all(map(_is_bare_statistics, sources)):
        return Scorer(load_extractor(features or "inception", weights, device), crop, sfid=sfid)
    protocols = [read_protocol(path) for path in sources]
    fullest = max(protocols, key=lambda one: (bool(one.weights), bool(one.features)))
    name = features or fullest.features or "inception"
    if name not in _WIDTHS and name != fullest.features:
        raise unknown("features", name, _WIDTHS)
    stored = _weightless(name, fullest, feature_count(sources[0]), choose_device(device))
    # Only the weights can tell whether two digests are theirs, or give the Inception Score.
    differ = len({one.weights for one in protocols if one.weights and one.features == name}) > 1
    if differ or (name in INCEPTIONS and "feats" in array_headers(sources[0])):
        try:
            loaded = load_extractor(name, None, device)
        except UnavailableError as error:
            if not differ:
                warnings.warn(f"No Inception Score. {error}", VargenWarning, stacklevel=2)
        else:
            if stored.weights in ("", loaded.weights, *loaded.former_weights()):
                return Scorer(loaded, crop or _recorded_crop(fullest), sfid=sfid)
    return Scorer(stored, crop or _recorded_crop(fullest), sfid=sfid)


def require_features(path: Path) -> None:
    """Where no extractor was chosen, refuse statistics that do not record theirs."""
    if holds_statistics(path) and not read_protocol(path).features:
        raise VargenError(
            f"{path} does not record which network and resize made its statistics. Name them with "
            "--features: inception for clean-fid's, inception-legacy-pytorch for pytorch-fid's, "
            "inception-legacy-tensorflow for TensorFlow's, or dinov2-small or dinov2-large."
        )


def _is_bare_statistics(path: Path) -> bool:
    return holds_statistics(path) and image_key(array_headers(path)) is None


def _recorded_crop(protocol: Protocol) -> int | None:
    found = re.match(r"centre crop and Lanczos to (\d+)", protocol.resize)
    return int(found[1]) if found else None


def _weightless(name: str, recorded: Protocol, width: int, device: torch.device) -> Extractor:
    def refuse(_: object) -> NoReturn:
        raise VargenError("This scorer compares statistics only. Load one for the images.")

    own = recorded if recorded.features == name else Protocol(name)
    if name in dinov2.DINOV2_WIDTHS:
        distance = dinov2.DISTANCE
    elif name == "inception-legacy-pytorch" and own.weights:  # the only one that takes any file
        distance = "FD-Inception"
    else:
        distance = "FID" if name in INCEPTIONS else f"FD-{name}"
    resize, width = own.resize.rpartition(", then ")[2], _WIDTHS.get(name, width)
    return Extractor(name, resize, own.weights, distance, width, device, refuse, refuse)
