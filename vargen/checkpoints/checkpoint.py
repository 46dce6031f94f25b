"""Checkpoints as read-only mappings whose tensors are read one at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vargen.checkpoints.pickles import EMA, WRAPPERS
from vargen.checkpoints.shards import index_of, read_shards
from vargen.checkpoints.weight_files import Weight
from vargen.utils.errors import VargenError, quoted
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
_PEFT = re.compile(r"(?<![^.])(?:base_model\.model|base_layer)\.")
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


def open_checkpoint(
    path: Path, prefixes: tuple[str, ...] = ("",), adapter: bool = False
) -> Checkpoint:
    """Open a safetensors file, a torch pickle, or a folder that holds one or its shards.

    Args:
        prefixes: Shards that hold no key with one of these need not be there.
        adapter: Keep what PEFT adds to keys.
    """
    contents, files = read_shards(_weights_in(path) if path.is_dir() else path, prefixes)
    opened = {
        place: Checkpoint(str(path), _unwrapped(weights, path, adapter), files)
        for place, weights in contents.parts.items()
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
    whole.parts, whole.recorded = opened, contents.recorded
    return whole


def several_places(source: str, what: str, places: Sequence[object]) -> VargenError:
    """The error for a file in which only the order of its keys could choose a network."""
    return VargenError(
        f"{source} holds {what} in several places ({', '.join(map(str, places[:9]))}). "
        "Save the one that you want in a file of its own."
    )


def _unwrapped(weights: Mapping[str, Weight], path: Path, adapter: bool) -> dict[str, Weight]:
    plain: dict[str, Weight] = {}
    for key, weight in weights.items():
        name = _WRAPPER.sub("", key if adapter else _PEFT.sub("", key))
        if plain.setdefault(name, weight) != weight:
            raise VargenError(f"{path} holds {name} twice, once as {key}. Save only one model.")
    return plain


def weight_files(folder: Path) -> list[Path]:
    """The files in a folder that are named like a model's weights."""
    files = (file for file in folder.glob("[!.]*") if file.suffix in WEIGHT_SUFFIXES)
    return sorted(file for file in files if not _NOT_A_MODEL.fullmatch(file.stem))


def checkpoints_in(folder: Path) -> list[Path]:
    """Of its `weight_files`, one file that stands for each checkpoint."""
    return list(dict.fromkeys(map(index_of, weight_files(folder))))


def configured_weights(config: Path) -> str | None:
    """The weights that a config.json names in place of the usual ones, as transformers reads it."""
    with suppress(VargenError):  # a family that needs the config reports its faults
        name = read_json(config).get("transformers_weights")
        return Path(name).name if isinstance(name, str) else None
    return None


def _weights_in(folder: Path) -> Path:
    if name := configured_weights(folder / "config.json"):
        if not (folder / name).is_file():
            raise VargenError(
                f"{folder} lacks {quoted(name)}, which its config.json names as "
                "transformers_weights. Copy that file there, or name another as the model."
            )
        return folder / name
    for name in WEIGHT_NAMES:
        if (folder / name).exists():
            return folder / name
    if len(files := checkpoints_in(folder)) != 1:
        held = _some([file.name for file in files]) or "no weights"
        raise VargenError(
            f"{folder} holds {held}. It needs model.safetensors or pytorch_model.bin, or the "
            "index of their shards. Finish the download, or name one file."
        )
    return files[0]
