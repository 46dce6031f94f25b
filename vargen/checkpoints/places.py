"""Finding one network in a trainer's file, which may also hold its EMA, or other networks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from vargen.checkpoints.checkpoint import WRAPPER_NAMES, Checkpoint, several_places
from vargen.checkpoints.pickles import EMA, WRAPPERS
from vargen.utils.errors import VargenError, some

_LIGHTNING_EMA = "model_ema."  # and then a key without its dots
_LIGHTNING_COUNTERS = {"decay", "num_updates"}
_LIGHTNING_TRAINED = "current_model_state"
_MMENGINE_TRAINED = "ema_state_dict"  # others keep a true EMA there, without the counter "steps"


@dataclass(frozen=True)
class Place:
    """One of a file's `parts`, and the prefix that a module's keys have in it."""

    part: str
    prefix: str

    def __str__(self) -> str:
        return f"{self.part}.{self.prefix}".strip(".") or "its top"

    @property
    def averaged(self) -> bool:
        """Whether it is named like an exponential moving average."""
        return bool(EMA.search(str(self)))

    def holds(self, other: Place) -> bool:
        """Whether the other is this module, or lies inside it."""
        return other.part == self.part and other.prefix.startswith(self.prefix)

    def read(self, file: Checkpoint) -> Checkpoint:
        """Its tensors."""
        return parts_of(file)[self.part].under(self.prefix)


def parts_of(file: Checkpoint) -> Mapping[str, Checkpoint]:
    """Its state dicts, the main one first."""
    return file.parts or {"": file}


def without(file: Checkpoint, places: Sequence[Place]) -> Checkpoint:
    """The file less the modules in these places."""
    parts = {}
    for name, part in parts_of(file).items():
        left_out = tuple(place.prefix for place in places if place.part == name)
        if kept := {key: x for key, x in part.weights.items() if not key.startswith(left_out)}:
            parts[name] = Checkpoint(file.source, kept, file.files)
    rest = Checkpoint(file.source, next(iter(parts.values())).weights, file.files)
    rest.parts, rest.recorded = parts, file.recorded
    return rest


def find_places(file: Checkpoint, marks: Sequence[str]) -> list[Place]:
    """Every place that has, for each of these marks, a key that starts with it."""

    def prefixes(keys: Iterable[str], mark: str) -> set[str]:
        return {key[:start] for key in keys if (start := f".{key}".find(f".{mark}")) >= 0}

    return [
        Place(name, prefix)
        for name, part in parts_of(file).items()
        for prefix in sorted(set.intersection(*(prefixes(part, mark) for mark in marks)))
    ]


def plain_place(file: Checkpoint, places: Sequence[Place], what: str) -> Place:
    """The one that is no EMA, unless there is no other. A choice between equals is refused."""
    plain = [place for place in places if not place.averaged] or places
    main = next(iter(parts_of(file)))
    if main in ("", *WRAPPERS):
        plain = [place for place in plain if place.part == main] or plain
    if len(plain) > 1:
        raise several_places(file.source, what, plain)
    return plain[0]


def unaveraged_place(file: Checkpoint, place: Place) -> Place | None:
    """Where the trained weights lie, if the trainer saved their average as the model.

    Lightning's `WeightAveraging` and MMEngine's `EMAHook` do so.
    """
    if place.part != "state_dict":
        return None
    if _LIGHTNING_TRAINED in parts_of(file):
        return Place(_LIGHTNING_TRAINED, place.prefix)
    swapped = "steps" in parts_of(file).get(_MMENGINE_TRAINED, ())
    return Place(_MMENGINE_TRAINED, place.prefix) if swapped else None


def averaged_weights(
    file: Checkpoint, places: Sequence[Place], place: Place, plain: Checkpoint
) -> Checkpoint | None:
    """The EMA of the network `plain`, if there is one. It may leave out what was not trained."""
    if place.averaged:
        return plain
    averages = [other for other in places if other.averaged]
    # One that leaves out the marks lies in a part of its own.
    averages = averages or [
        Place(name, "")
        for name, part in parts_of(file).items()
        if EMA.search(name) and part.keys() <= plain.keys()
    ]
    if averages:
        found = dict(plain_place(file, averages, "EMA weights").read(file).weights)
        found.pop("n_averaged", None)  # the counter of torch's AveragedModel
    else:
        stored = parts_of(file)[place.part].weights
        found = {key: stored[name] for name, key in _lightning_keys(stored, plain).items()}
    return Checkpoint(plain.source, {**plain.weights, **found}, plain.files) if found else None


def _lightning_keys(stored: Iterable[str], plain: Checkpoint) -> dict[str, str]:
    """For each stored key of Lightning's EMA, the key of `plain` that it averages."""

    def bare(key: str) -> str:  # without dots, a wrapper's name runs into its neighbours
        return re.sub(rf"{WRAPPER_NAMES}|\.", "", key.removeprefix(_LIGHTNING_EMA))

    keys = {bare(key): key for key in plain}
    names = [name for name in stored if name.startswith(_LIGHTNING_EMA)]
    found = {name: keys[bare(name)] for name in names if bare(name) in keys}
    lost = [name for name in names if name not in found and bare(name) not in _LIGHTNING_COUNTERS]
    if found and lost:
        raise VargenError(
            f"Some EMA weights in {plain.source} fit none of the model's: {some(lost)}. "
            "Save the EMA under the model's own keys, or pass ema=False (--no-ema)."
        )
    return found
