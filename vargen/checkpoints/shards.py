"""Checkpoints that were saved as several files. A part must not pass for a smaller model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from vargen.checkpoints.weight_files import Contents, Weight, index_file
from vargen.utils.errors import VargenError, some
from vargen.utils.files import read_json

_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")
# As Megatron, DeepSpeed, Meta and NVIDIA name the file or folder of each process.
_RANK = re.compile(r"(?<![a-z])(?:[mtp]p|rank|shard|consolidated)[_.-]?(\d+)", re.IGNORECASE)
_SAMPLE = 64  # elements of each matrix that are compared


def shard_names(index: Path, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    """The files in which a sharded checkpoint keeps the keys with these prefixes."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise VargenError(f"{index} has no weight_map of files beside it. Download it again.")
    return sorted({name for key, name in shards.items() if key.startswith(prefixes)})


def index_of(shard: Path) -> Path:
    """The file that stands for a shard's whole checkpoint: its index, or else its first shard."""
    for index in sorted(shard.parent.glob("[!.]*.index*.json")):
        with suppress(VargenError):  # some other program's file
            if shard.name in shard_names(index):
                return index
    first = _numbered(shard)[0]
    return first if first.exists() else shard


def _numbered(file: Path) -> list[Path]:
    """All of a series such as `model-00002-of-00004.safetensors`, or else that file."""
    if not (found := _NUMBERED.fullmatch(file.name)):
        return [file]
    stem, number, rest, count = found.groups()
    series = [file.with_name(f"{stem}{i:0{len(number)}}{rest}") for i in range(int(count) + 1)]
    series = series[:-1] if series[0].exists() else series[1:]  # some count from 0
    return series if file in series else [file]


def read_shards(file: Path, prefixes: tuple[str, ...]) -> tuple[Contents, list[Path]]:
    """All that a file, an index or a numbered shard stands for, and the files that hold it."""
    listed: Mapping[str, str] = {}
    if file.match("*.index*.json"):
        files = [file.with_name(name) for name in shard_names(file, prefixes)]
        listed = read_json(file)["weight_map"]
        if not files:
            raise VargenError(
                f"{file} lists none of the weights that are needed. Download it again."
            )
    else:
        files = _numbered(file)
    if files != [file] and (missing := [shard.name for shard in files if not shard.exists()]):
        raise VargenError(
            f"{file.parent} lacks {some(missing, 3)}, so it holds only a part of the checkpoint. "
            "Finish the download."
        )
    contents = [index_file(shard) for shard in files]
    if len(files) == 1:
        _refuse_one_rank(files[0], contents[0])
        return contents[0], files
    weights: dict[str, Weight] = {}
    for shard, one in zip(files, contents, strict=True):
        for key, weight in _main(one).items():
            if key in weights and not listed:  # each holds a slice of it
                raise _a_part(shard, files[0])
            if key not in weights or listed.get(key) == shard.name:  # two may hold it
                weights[key] = weight
    return Contents({"": weights}, contents[0].recorded), files


def _main(contents: Contents) -> Mapping[str, Weight]:
    return next(iter(contents.parts.values()))


def _refuse_one_rank(file: Path, contents: Contents) -> None:
    """Ranks that train in data parallel save equal copies, of which any one is the model."""
    path = str(Path(file.parent.name, file.name))
    for found in _RANK.finditer(path):
        before, after, digits = path[: found.start(1)], path[found.end(1) :], len(found[1])
        ranks = [file.parent.parent / f"{before}{rank:0{digits}}{after}" for rank in (0, 1)]
        other = ranks[int(found[1]) == 0]
        if all(map(Path.is_file, ranks)) and not _alike(_main(contents), _main(index_file(other))):
            raise _a_part(file, other)


def _alike(one: Mapping[str, Weight], other: Mapping[str, Weight]) -> bool:
    if {key: x.shape for key, x in one.items()} != {key: x.shape for key, x in other.items()}:
        return False
    sizes = {key: min(math.prod(x.shape), _SAMPLE) for key, x in one.items() if len(x.shape) > 1}
    return all(one[key].read(0, n).equal(other[key].read(0, n)) for key, n in sizes.items())


def _a_part(file: Path, other: Path) -> VargenError:
    return VargenError(
        f"{file} is one rank's part of a checkpoint: {other} holds another. Join them with the "
        "trainer's own tool, and name the result. If it is a whole model, rename it."
    )
