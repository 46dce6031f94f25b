"""Where each tensor lies in a safetensors file, a torch pickle or a TorchScript archive.

Only the index is read here. Data is later copied straight from the file, because the pages of a
memory map would stay resident beside the quantised weights.
"""

from __future__ import annotations

import json
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vargen.checkpoints.pickles import recorded_arguments, stand_ins, state_dicts
from vargen.checkpoints.torchscript import read_torchscript
from vargen.utils.errors import VargenError

STAMP = "vargen_stamp"  # in the metadata of safetensors files that belong together
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
}


class Weight(Protocol):
    """A tensor that has not been read yet."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> Tensor:
        """New memory holding these elements of the flattened tensor."""


@dataclass(frozen=True)
class _OnDisk:
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int
    modified: int

    def read(self, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.dtype.itemsize)
                whole = file.readinto(values.view(torch.uint8).numpy().data) == values.nbytes
            if whole and self.path.stat().st_mtime_ns == self.modified:
                return values
        except FileNotFoundError:
            pass
        raise VargenError(f"{self.path} changed or vanished while in use. Load the model again.")


@dataclass(frozen=True, eq=False)
class InMemory:
    """A weight that is already a tensor."""

    shape: tuple[int, ...]
    tensor: Tensor

    def read(self, start: int, stop: int) -> Tensor:
        return self.tensor.detach().flatten()[start:stop].clone()


@dataclass(frozen=True)
class Contents:
    """What one file holds.

    Attributes:
        parts: Each state dict by its dotted place in the file, such as `trainer.vae_local`, or ""
            for the top. The one that stands for the file comes first.
        recorded: The training script's arguments, if it saved them; or a `STAMP`.
    """

    parts: dict[str, dict[str, Weight]]
    recorded: Mapping[str, Any]


def index_file(path: Path) -> Contents:
    """The tensors of one file, whose format is told by its content."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise VargenError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if head[8:9] == b"{" and b"\0" in head[:8]:
        return _index_safetensors(path)
    if head.startswith((b"PK\x03\x04", b"\x80")):
        return _index_pickle(path, zipped=head.startswith(b"PK"))
    if head.startswith(b"version https://git-lfs"):
        raise VargenError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
        )
    if re.match(rb"(\xef\xbb\xbf)?\s*<", head):
        raise VargenError(
            f"{path} is an HTML page, not the weights. Download the file itself: on the hub, its "
            "address has /resolve/ in place of /blob/."
        )
    if len(head) < 9:
        raise _damaged(path, "it is empty" if not head else "it ends after a few bytes")
    raise VargenError(
        f"{path} is not a checkpoint. Give a .safetensors file or one written by torch.save."
    )


def _damaged(path: Path, reason: object) -> VargenError:
    detail = str(reason).partition("\n")[0].partition(". ")[0][:120] or "it ends too soon"
    # In the hub's cache the name is a link; deleting the link alone would keep the bad data.
    target = path.resolve() if path.is_symlink() else "it"
    return VargenError(
        f"{path} is truncated or damaged ({detail}). Delete {target} and download it again."
    )


def _index_safetensors(path: Path) -> Contents:
    try:
        with safe_open(path, "numpy"):  # validates the header against the file's length
            pass
    except SafetensorError as error:
        raise _damaged(path, error) from error
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    modified = path.stat().st_mtime_ns
    weights: dict[str, Weight] = {}
    for key, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise VargenError(
                f"{path} stores {key} as {entry['dtype']}, so it is quantised. Use the float "
                "checkpoint: precision='int8' quantises it while loading."
            )
        dtype, offset = _SAFETENSORS_DTYPES[entry["dtype"]], 8 + length + entry["data_offsets"][0]
        weights[key] = _OnDisk(tuple(entry["shape"]), dtype, path.absolute(), offset, modified)
    return Contents({"": weights}, {key: x for key, x in metadata.items() if key == STAMP})


def _index_pickle(path: Path, zipped: bool) -> Contents:
    storages: dict[int, int] = {}

    def note(storage: Any, _device: str) -> Any:
        if storage.nbytes():
            storages[storage.data_ptr()] = storage.nbytes()
        return storage

    try:
        if zipped and (tensors := read_torchscript(path)):
            return Contents({"": {k: InMemory(tuple(x.shape), x) for k, x in tensors.items()}}, {})
        records = _stored_records(path) if zipped else []
        with torch.serialization.safe_globals(stand_ins(path, zipped)), path.open("rb") as file:
            source = path if records else file
            content = torch.load(source, note, weights_only=True, mmap=bool(records))
    except VargenError:
        raise
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise VargenError(
                f"{path} holds pickled code ({named[1]}), which vargen never runs. If you trust "
                "the file, load it yourself and save only its state dict."
            ) from error
        if zipped and _intact(path):
            raise VargenError(
                f"{path} is whole, but torch cannot read its pickle without running code. If you "
                "trust the file, load it yourself and save only its state dict, with torch.save's "
                "default protocol."
            ) from error
        raise _damaged(path, "its pickle is unreadable") from error
    except Exception as error:  # a damaged pickle can fail in almost any way
        raise _damaged(path, error) from error

    # The mapped storages lie in the order of the archive's records, which gives their offsets.
    addresses = sorted(storages)
    matched = [storages[address] for address in addresses] == [size for _, size in records]
    offsets = dict(zip(addresses, (start for start, _ in records), strict=True)) if matched else {}
    modified = path.stat().st_mtime_ns

    def weight(tensor: Tensor) -> Weight:
        shape, address = tuple(tensor.shape), tensor.untyped_storage().data_ptr()
        if address in offsets and tensor.is_contiguous() and tensor.numel():
            offset = offsets[address] + tensor.data_ptr() - address
            return _OnDisk(shape, tensor.dtype, path.absolute(), offset, modified)
        return InMemory(shape, tensor)

    parts = {
        place: {key: weight(tensor) for key, tensor in tensors.items()}
        for place, tensors in state_dicts(content, path).items()
    }
    return Contents(parts, recorded_arguments(content))


def _intact(path: Path) -> bool:
    """Whether an archive's pickle has the checksum that it was written with."""
    with zipfile.ZipFile(path) as archive:
        try:
            return bool(
                archive.read(next(n for n in archive.namelist() if n.endswith("/data.pkl")))
            )
        except zipfile.BadZipFile:
            return False


def _stored_records(path: Path) -> list[tuple[int, int]]:
    """Offset and size of each storage in a torch archive; none if it has been compressed."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        if not any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise VargenError(f"{path} is a zip archive, not a checkpoint. Unpack it first.")
        records = []
        for info in archive.infolist():
            if re.search(r"/data/[^/]+$", info.filename) and info.file_size:
                if info.compress_type != zipfile.ZIP_STORED:
                    return []
                file.seek(info.header_offset + 26)  # the local header's two variable lengths
                start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                records.append((start, info.file_size))
    return sorted(records)
