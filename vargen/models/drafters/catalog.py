"""The drafters that have an alias. Listing them needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from vargen.checkpoints.licences import LICENCES, Licence
from vargen.models.catalog import BUNDLED


@dataclass(frozen=True)
class DrafterEntry:
    """One alias for `draft=`.

    Attributes:
        model: The alias of the model that it was trained for.
        place: A bundled folder, or a hub id.
    """

    alias: str
    model: str
    place: Path | str


_PLACES: dict[str, Path | str] = {
    "mini": BUNDLED / "drafters" / "mini",
    "mini-photo": BUNDLED / "drafters" / "mini-photo",
    "llamagen-xl-t2i-256": "jadohu/llamagen_drafter",
    "llamagen-xl-t2i-512": "jadohu/llamagen2_drafter",
    "lumina-mgpt-7b-768": "sihwanpark/LANTERN-Lumina-mGPT-7B-768",
}
DRAFTERS = {f"{x}-drafter": DrafterEntry(f"{x}-drafter", x, _PLACES[x]) for x in _PLACES}
_LANTERN = Licence(
    "unconfirmed; LANTERN's code has the Chameleon research licence",
    "https://github.com/jadohu/LANTERN",
)
LICENCES.update({place: _LANTERN for place in _PLACES.values() if isinstance(place, str)})


LOOKUP_FOLDER = "format-1"  # where a drafter of version 1 lies once a corrector has its place
# The bundled drafters of format 1. The pictures and runs of arithmetic 1 were drafted by these.
LOOKUP_DRAFTERS = BUNDLED / "drafters" / LOOKUP_FOLDER


def find_drafter(name: str) -> DrafterEntry | None:
    """The entry with this alias or hub id, in any case."""
    name = name.lower()
    return next((x for x in DRAFTERS.values() if name in (x.alias, str(x.place).lower())), None)
