"""What training scripts pickle around the weights."""

from __future__ import annotations

import argparse
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vargen.utils.errors import VargenError

# The levels that LlamaGen's own loader tries, in its order, and that of torch's tutorial.
WRAPPERS = ("model", "module", "state_dict", "model_state_dict")
_ARGUMENTS = ("args", "hyper_parameters")
MAX_DEPTH = 4
EMA = re.compile(r"(?<![^._])ema(?![^._])", re.IGNORECASE)  # in a place's name
# Trainers save their callbacks and settings beside the weights. These are never imported.
_BOOKKEEPING = re.compile(
    r"(pytorch_lightning|lightning|lightning_fabric|omegaconf|easydict|pathlib|numpy|datetime)\..+"
    r"|typing\.Any|collections\.defaultdict|builtins\.(dict|list|int|str|float|bool)"
)


class _Skipped:
    """Unpickles to nothing, in place of an object that no weight depends on."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Dictionary:
    """In place of a subclass of `dict`, as torch's unpickler sets items on its own kinds only."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def stand_ins(path: Path, zipped: bool) -> list[Any]:
    """For `safe_globals`: a command line, and something inert for each `_BOOKKEEPING` name."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    inert = [
        (_Dictionary if name.endswith(("Dict", "defaultdict")) else _Skipped, name)
        for name in filter(_BOOKKEEPING.fullmatch, names)
    ]
    return [argparse.Namespace, (argparse.Namespace, "types.SimpleNamespace"), *inert]


def state_dicts(content: object, path: Path) -> dict[str, dict[str, Tensor]]:
    """Every mapping of tensors but an optimiser's, by its dotted place; the main one first."""
    found: dict[str, dict[str, Tensor]] = {}
    seen: set[int] = set()

    def visit(value: object, place: tuple[str, ...]) -> None:
        if not isinstance(value, Mapping) or "param_groups" in value or id(value) in seen:
            return
        seen.add(id(value))
        if tensors := {str(key): one for key, one in value.items() if isinstance(one, Tensor)}:
            found[".".join(place)] = tensors
        for key in sorted(value, key=_rank) if len(place) < MAX_DEPTH else ():
            visit(value[key], (*place, str(key)))

    visit(content, ())
    if not found:
        raise VargenError(
            f"{path} holds no state dict, or an empty one. If it is an optimiser's file, name the "
            "model's. Or save the weights with torch.save({'model': model.state_dict()}, path)."
        )

    def standing(place: str) -> tuple[bool, int, int]:
        return bool(EMA.search(place)), _rank(place.partition(".")[0]), -len(found[place])

    return {place: found[place] for place in sorted(found, key=standing)}


def _rank(key: object) -> int:
    return WRAPPERS.index(key) if key in WRAPPERS else len(WRAPPERS)


def recorded_arguments(content: object) -> dict[str, Any]:
    """The plain values among the arguments that a training script saved."""
    values: dict[str, Any] = {}
    for key in _ARGUMENTS if isinstance(content, Mapping) else ():
        saved = content.get(key)  # type: ignore[attr-defined]
        saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
        values = {**saved, **values} if isinstance(saved, Mapping) else values
    return {key: x for key, x in values.items() if isinstance(x, int | float | str)}
