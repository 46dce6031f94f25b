"""Checkpoints as read-only mappings whose tensors are read one at a time."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vargen.checkpoints.pickles import EMA, WRAPPERS
from vargen.checkpoints.weight_files import Weight, index_file
from vargen.utils.errors import VargenError, VargenWarning, quoted
from vargen.utils.files import read_json

Shapes = Mapping[str, tuple[int, ...]]
Module = TypeVar("Module", bound=nn.Module)

# What a folder's weights may be called, in the order in which transformers takes them.
WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# DDP, FSDP, torch.compile, checkpointing and Lightning leave these wherever they wrap a module.
WRAPPER_NAMES = "module|_orig_mod|_(?:fsdp_wrapped|checkpoint_wrapped|forward|original)_module"
_WRAPPER = re.compile(rf"(?<![^.])(?:{WRAPPER_NAMES})\.")
# What trainers save beside a model, under the same suffixes.
_NOT_A_MODEL = re.compile(
    r"(optim|optimi[sz]er|(lr_)?scheduler|(grad_)?scaler|sampler|rng_states?|random_states"
    r"|training_args|training-state|adapter_model|pytorch_lora_weights|.*_optim_states)"
    r"([_.-]?(\d+|of|rank|state))*"
)


class Checkpoint(Mapping[str, Tensor]):
    """Each look-up reads a tensor afresh, in its stored dtype; nothing is kept.

    Attributes:
        source: What messages call it.
        files: Where its tensors lie.
        shapes: Every tensor's shape, known without reading data.
        weights: The tensors, unread.
        parts, recorded: Of a whole file, see `Contents`. It is itself the first of its parts.
    """

    parts: Mapping[str, Checkpoint] = MappingProxyType({})
    recorded: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self, source: str, weights: Mapping[str, Weight], files: Sequence[Path] = ()
    ) -> None:
        self.source, self.files = source, files
        self.shapes = {key: weight.shape for key, weight in weights.items()}
        self.weights = weights

    def __getitem__(self, key: str) -> Tensor:
        shape = self.shapes[key]
        return self._read(key, 0, math.prod(shape)).view(shape)

    def __contains__(self, key: object) -> bool:
        return key in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def rows(self, key: str, indices: Sequence[int]) -> Tensor:
        """Read only these rows of a table, [len(indices), width]."""
        count, width = self.shapes[key]
        if outside := [index for index in indices if not 0 <= index < count]:
            raise VargenError(
                f"Token {outside[0]} is outside the {count} rows of {key} in {self.source}. "
                "Use the tokenizer.json and config.json that came with these weights."
            )
        parts = []
        for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            adjacent = [index for _, index in run]
            parts.append(self._read(key, adjacent[0] * width, (adjacent[-1] + 1) * width))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(-1, width)

    def _read(self, key: str, start: int, stop: int) -> Tensor:
        values = self.weights[key].read(start, stop)
        if len(values) and not all(extreme.isfinite() for extreme in values.aminmax()):
            raise VargenError(
                f"{key} in {self.source} holds NaN or infinite values. Download the file again, "
                "or use a checkpoint from before training diverged."
            )
        return values

    def shape(self, key: str, dimensions: int, kind: str) -> tuple[int, ...]:
        """The shape of a tensor that every checkpoint of this kind has."""
        shape = self.shapes.get(key, ())
        if len(shape) != dimensions or 0 in shape:
            raise self.refusal(f"{kind}: it has no {dimensions}-D tensor {key}")
        return shape

    def refusal(self, kind: str) -> VargenError:
        """The error for a checkpoint that is not of this kind."""
        return VargenError(
            f"{self.source} is not {kind}. Its keys are {_some(list(self))}. Check that this is "
            "the right file."
        )

    def count(self, prefix: str) -> int:
        """How many numbered blocks, such as layers, follow `prefix`."""
        pattern = re.compile(re.escape(prefix) + r"(\d+)\.")
        return len({found[1] for key in self if (found := pattern.match(key))})

    def renamed(self, rename: Callable[[str], str | None]) -> Checkpoint:
        """The same tensors under other keys. Those renamed to None are left out."""
        pairs = ((rename(key), weight) for key, weight in self.weights.items())
        return Checkpoint(
            self.source, {key: weight for key, weight in pairs if key is not None}, self.files
        )

    def under(self, prefix: str) -> Checkpoint:
        """The tensors whose keys start with `prefix`, without it."""
        return self.renamed(lambda key: key[len(prefix) :] if key.startswith(prefix) else None)

    def require(self, expected: Shapes, ignore: Sequence[str] = ()) -> None:
        """Demand exactly these keys and shapes, apart from keys with a prefix in `ignore`."""
        found, ignored = self.shapes, tuple(ignore)
        problems = {
            "missing": [key for key in expected if key not in found],
            "unexpected": [k for k in found if k not in expected and not k.startswith(ignored)],
            "wrong shape": [
                f"{key} is {list(found[key])}, not {list(shape)}"
                for key, shape in expected.items()
                if key in found and found[key] != tuple(shape)
            ],
        }
        if listed := "; ".join(f"{kind}: {_some(keys)}" for kind, keys in problems.items() if keys):
            raise VargenError(
                f"{self.source} does not fit the model ({listed}). Check that it is the whole, "
                "unconverted checkpoint of a family that `vargen models` lists."
            )

    def fill(self, network: Module, ignore: Sequence[str] = ()) -> Module:
        """Strictly give float32 weights to a network that has none yet."""
        expected = shapes_of(network)
        self.require(expected, ignore)
        network.load_state_dict({key: self[key].float() for key in expected}, assign=True)
        return network.eval().requires_grad_(False)


def build_empty(build: Callable[[], Module], source: object) -> Module:
    """Build a library's network from a model's configuration, allocating no weights."""
    try:
        with torch.device("meta"):
            return build()
    except Exception as error:  # libraries meet a bad setting with any kind of exception
        raise VargenError(
            f"Cannot build the network that {source} describes ({' '.join(str(error).split())}). "
            "Use the config.json that came with these weights."
        ) from error


def shapes_of(network: nn.Module) -> dict[str, tuple[int, ...]]:
    """The keys and shapes of a network's state dict."""
    return {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}


def _some(items: Sequence[str], count: int = 3) -> str:
    more = f" and {len(items) - count} more" if len(items) > count else ""
    return ", ".join(items[:count]) + more


def shard_names(index: Path, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    """The files in which a sharded checkpoint keeps the keys with these prefixes."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise VargenError(f"{index} has no weight_map of files beside it. Download it again.")
    return sorted({name for key, name in shards.items() if key.startswith(prefixes)})


def open_checkpoint(path: Path, prefixes: tuple[str, ...] = ("",)) -> Checkpoint:
    """Open a safetensors file, a torch pickle, or a folder that holds one or its shards.

    Args:
        prefixes: Shards that hold no key with one of these need not be there.
    """
    file = _weights_in(path) if path.is_dir() else path
    files = [file]
    if file.match("*.index*.json"):
        files = [file.with_name(name) for name in shard_names(file, prefixes)]
        if missing := [shard.name for shard in files if not shard.exists()]:
            raise VargenError(f"{file.parent} lacks {_some(missing)}. Finish the download.")
    contents = [index_file(shard) for shard in files]
    if not contents:
        raise VargenError(f"{file} lists none of the weights that are needed. Download it again.")
    parts = contents[0].parts
    if len(contents) > 1:
        listed, weights = read_json(file)["weight_map"], {}
        for shard, one in zip(files, contents, strict=True):
            for key, weight in next(iter(one.parts.values())).items():
                if key not in weights or listed.get(key) == shard.name:  # two may hold it
                    weights[key] = weight
        parts = {"": weights}
    opened = {
        place: Checkpoint(str(path), _unwrapped(weights, path), files)
        for place, weights in parts.items()
    }
    main, first = next(iter(opened.items()))
    equals = [
        place
        for place, part in opened.items()
        if part.shapes == first.shapes and not EMA.search(place)
    ]
    if len(equals) > 1 and main not in ("", *WRAPPERS):
        raise several_places(str(path), "the same network", equals)
    whole = Checkpoint(str(path), first.weights, files)
    whole.parts, whole.recorded = opened, contents[0].recorded
    return whole


def several_places(source: str, what: str, places: Sequence[object]) -> VargenError:
    """The error for a file in which only the order of its keys could choose a network."""
    return VargenError(
        f"{source} holds {what} in several places ({', '.join(map(str, places[:9]))}). "
        "Save the one that you want in a file of its own."
    )


def _unwrapped(weights: Mapping[str, Weight], path: Path) -> dict[str, Weight]:
    plain: dict[str, Weight] = {}
    for key, weight in weights.items():
        if plain.setdefault(name := _WRAPPER.sub("", key), weight) != weight:
            raise VargenError(f"{path} holds {name} twice, once as {key}. Save only one model.")
    return plain


def weight_files(folder: Path) -> list[Path]:
    """The files in a folder that are named like a model's weights."""
    files = (file for file in folder.glob("[!.]*") if file.suffix in WEIGHT_SUFFIXES)
    return sorted(file for file in files if not _NOT_A_MODEL.fullmatch(file.stem))


def index_of(shard: Path) -> Path:
    """The index that lists a file among its shards, or else that file."""
    for index in sorted(shard.parent.glob("[!.]*.index*.json")):
        with suppress(VargenError):  # some other program's file
            if shard.name in shard_names(index):
                return index
    return shard


def _weights_in(folder: Path) -> Path:
    for name in WEIGHT_NAMES:
        if (folder / name).exists():
            _mention_rivals(folder / name)
            return folder / name
    files = weight_files(folder)
    if len(files) != 1:
        held = _some([file.name for file in files]) or "no weights"
        raise VargenError(
            f"{folder} holds {held}. It needs model.safetensors or pytorch_model.bin, or the "
            "index of their shards. Finish the download, or name one file."
        )
    return files[0]


def _mention_rivals(file: Path) -> None:
    """Other weights that the folder may mean. Saving in shards leaves an old, whole file."""
    with suppress(VargenError):  # a family that needs the config reports its faults
        named = read_json(file.with_name("config.json")).get("transformers_weights")
        if named and named != file.name:
            message = f"{file} is used, and not {quoted(named)}, which config.json names."
            warnings.warn(f"{message} For that, name it as the model.", VargenWarning, 4)
    index = file.with_name(f"{file.name}.index.json")
    with suppress(VargenError):  # there is no index, or it is some other program's file
        shards = [file.with_name(name) for name in shard_names(index) if name != file.name]
        if shards and all(map(Path.exists, shards)):
            message = f"{file} is used, and not the shards beside it. For those, name {index}."
            warnings.warn(message, VargenWarning, stacklevel=4)
