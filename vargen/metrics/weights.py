"""Getting the measuring networks' weights, and the libraries that they need."""

from __future__ import annotations

import hashlib
import http.client
import importlib
import pickle
import shutil
import textwrap
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import huggingface_hub
import torch
from safetensors import SafetensorError

from vargen.checkpoints import hub
from vargen.utils.errors import VargenError
from vargen.utils.files import atomic_path, cache_folder

T = TypeVar("T")


class UnavailableError(VargenError):
    """A network cannot be had here: its weights or its library are missing."""


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import a library of the `eval` extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs the eval extra ({brief(error)}). "
            "In vargen's folder, run: pip install '.[eval]'."
        ) from error


def brief(error: BaseException) -> str:
    """A library's error, cut to fit inside a message of ours."""
    if isinstance(error, pickle.UnpicklingError):  # torch's text advises an unsafe way to load it
        return "it is no file of plain tensors"
    return textwrap.shorten(str(error), 200, placeholder="").rstrip(".") or type(error).__name__


@dataclass(frozen=True)
class Published:
    """A file at a fixed address, with its SHA-256 or as much of it as its authors give."""

    url: str
    sha256: str

    @property
    def name(self) -> str:
        """The published file name."""
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        """Whether that file is this one."""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest().startswith(self.sha256)

    def fetch(self) -> Path:
        """The cached copy, downloaded if it is missing or broken."""
        path = cache_folder() / "weights" / self.name
        if path.is_file() and self.matches(path):
            return path
        try:
            if huggingface_hub.is_offline_mode():
                raise OSError("HF_HUB_OFFLINE is set")
            with atomic_path(path) as scratch:
                with urllib.request.urlopen(self.url, timeout=30) as reply, scratch.open("wb") as f:
                    shutil.copyfileobj(reply, f)
                if not self.matches(scratch):
                    raise OSError("its checksum is wrong")
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"Cannot download {self.url}: {brief(error)}.") from error
        return path


def hub_file(repository: str, *names: str) -> Path:
    """The first of `names` that a repository has, from the hub's cache if it is there."""
    try:
        for name in [name for name in names if hub.cached(repository, name)] or names:
            if path := hub.download_optional(repository, name):
                return path
    except VargenError as error:
        raise UnavailableError(str(error)) from error
    raise UnavailableError(f"Cannot download {repository}: the hub offers no {names[0]} there.")


def load_from_hub(repository: str, names: Sequence[str], load: Callable[[Path], T]) -> T:
    """Load a `hub_file`, and download it once more if the cached copy is broken."""
    for _ in range(2):
        path = hub_file(repository, *names)
        try:
            return load(path)
        except (SafetensorError, pickle.UnpicklingError, EOFError):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
    raise UnavailableError(f"The download of {repository} is broken.")


def fingerprint(network: torch.nn.Module) -> str:
    """A digest of a network's weights, the same from whichever file they came."""
    return digest_in_order(weight for _, weight in sorted(network.state_dict().items()))


def digest_in_order(tensors: Iterable[torch.Tensor]) -> str:
    """A short digest of some tensors' values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()[:16]


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's values as they lie in memory."""
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().data
