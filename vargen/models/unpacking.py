"""Taking a generator and its image tokenizer out of whatever a trainer wrapped them in."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from vargen.checkpoints.checkpoint import Checkpoint, several_places
from vargen.checkpoints.pickles import EMA
from vargen.checkpoints.places import (
    Place,
    averaged_weights,
    find_places,
    parts_of,
    plain_place,
    unaveraged_place,
    without,
)
from vargen.models.family import Family
from vargen.tokenizers.loading import tokenizer_in, tokenizer_places
from vargen.utils.errors import VargenError, VargenWarning, quoted

LORA = re.compile(r"(?<![^._])lora_")  # in a key


def generator_places(file: Checkpoint, family: Family) -> list[Place]:
    """Where a file holds a generator of this family, in the first layout that it has."""
    layouts = (family.keys,) if family.keys else family.layouts
    return next(filter(None, (find_places(file, marks) for marks in layouts)), [])


def unpack(
    file: Checkpoint, family: Family, ema: bool | None
) -> tuple[Checkpoint, Checkpoint | None]:
    """A file's generator, and the image tokenizer that its trainer saved with it, if any."""
    _refuse_unmerged(file)
    if not (places := generator_places(file, family)):  # the family says what it lacks
        return file, None
    embedded = None
    # Otherwise the tokenizer is among the model's own weights.
    if (family.keys or family.tokenizers) and (tokenizers := tokenizer_places(file)):
        embedded = tokenizer_in(file)
        file = without(file, [x for x in tokenizers if not any(map(x.holds, places))])
    place = plain_place(file, places, f"a generator of {family.name}")
    generator, trained = _generator_at(file, places, place), unaveraged_place(file, place)
    others = [one for one in places if not one.averaged and one not in (place, trained)]
    if others := [x for x in others if x.read(file).weights != place.read(file).weights]:
        raise several_places(file.source, f"a generator of {family.name}", [place, *others])
    usual = family.prefers_ema or trained is not None
    if trained:
        if ema is False:
            own = generator.shapes
            generator = trained.read(file).renamed(lambda key: key if key in own else None)
    elif ema or (ema is None and usual):
        averaged = averaged_weights(file, places, place, generator)
        if averaged is None and ema:
            raise VargenError(f"{file.source} holds no EMA weights. Omit ema (--ema).")
        generator = averaged or generator
    elif ema is False and place.averaged:
        raise VargenError(f"{file.source} holds only EMA weights. Omit ema (--no-ema).")
    if ema not in (None, usual):
        generator.files = ()  # the int8 cache knows a file's usual weights alone
    generator.recorded = file.recorded
    return generator, embedded


def _refuse_unmerged(file: Checkpoint) -> None:
    for part in parts_of(file).values():
        if key := next(filter(LORA.search, part), None):
            raise VargenError(
                f"{file.source} holds a LoRA adapter that was never merged ({quoted(key, 200)}), "
                "and does not record its strength. Merge it into the weights, as PEFT's "
                "merge_and_unload does, and save the model again."
            )


def _generator_at(file: Checkpoint, places: Sequence[Place], place: Place) -> Checkpoint:
    """Its tensors, less any EMA that shares their state dict."""
    nested = tuple(x.prefix for x in places if x.part == place.part and not x.holds(place))

    def aside(key: str) -> bool:
        averaged = EMA.search(key.partition(".")[0]) and not place.averaged
        return key.startswith(nested) or bool(averaged)

    rest = parts_of(file)[place.part].renamed(lambda key: None if aside(key) else key)
    if outside := [key.partition(".")[0] for key in rest if not key.startswith(place.prefix)]:
        modules = ", ".join(list(dict.fromkeys(outside))[:5])
        message = f"Of {file.source}, the generator in {place} is used, and not: {modules}."
        warnings.warn(message, VargenWarning, stacklevel=4)
    return rest.under(place.prefix)
