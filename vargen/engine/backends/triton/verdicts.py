"""What `vargen doctor` saw of the Triton back end on this card, which `auto` goes by."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

import vargen.kernels.triton
from vargen.models.base import Model
from vargen.utils.errors import VargenError
from vargen.utils.files import cache_folder, read_json, write_json

FORMAT_VERSION = 1


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _software() -> str:
    files = [*Path(vargen.kernels.triton.__file__).parent.glob("*.py")]
    files += Path(__file__).parent.glob("*.py")
    # By the module's name: torch has shipped it in distributions of several names.
    names = metadata.packages_distributions().get("triton", ())
    versions = (torch.__version__, *map(metadata.version, names))
    return _digest(versions, [file.read_bytes() for file in sorted(files)])


def _folder(device: torch.device, precision: str) -> Path:
    """Another card, torch, Triton or kernel starts with no verdict."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return cache_folder() / "doctor" / _digest(card, _software(), precision)


def _mark(device: torch.device) -> Path:
    return cache_folder() / "cards" / _digest(torch.cuda.get_device_name(device))


def is_known(device: torch.device) -> bool:
    """Whether the user has been told of the doctor on this kind of card, or has run it there."""
    return os.path.exists(_mark(device))  # noqa: PTH110 (pathlib's raises in a forbidden folder)


def mark_known(device: torch.device) -> None:
    """Remember that, if the cache can be written."""
    with suppress(OSError):
        _mark(device).mkdir(parents=True)


def record(model: Model, device: torch.device, precision: str, preferred: bool) -> None:
    """Store whether the kernels both passed their checks and beat torch on this model."""
    verdict = {"format_version": FORMAT_VERSION, "kind": model.kind, "preferred": preferred}
    folder = _folder(device, precision)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / f"{_digest(model.kind, model.core)}.json", verdict)


def is_preferred(model: Model, device: torch.device, precision: str) -> bool:
    """By the verdict on this model's shape; failing that, by all those on its kind."""
    if not (cache_folder() / "doctor").is_dir():
        return False
    verdicts = {}
    for path in _folder(device, precision).glob("*.json"):
        with suppress(VargenError):  # a damaged one counts as none
            found = read_json(path)
            if (found.get("format_version"), found.get("kind")) == (FORMAT_VERSION, model.kind):
                verdicts[path.stem] = found.get("preferred") is True
    return verdicts.get(_digest(model.kind, model.core), bool(verdicts) and all(verdicts.values()))
