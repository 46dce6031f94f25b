"""The defaults that follow the device, such as windows. A run keeps those that it began with."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from vargen.acceleration import Method
from vargen.benchmark.manifest import MANIFEST, Manifest
from vargen.benchmark.variants import method_options

# A run that records no defaults had these windows on every device, and 16 for the other methods.
_FIRST_WINDOWS = {"mc-sjd": 32, "lantern++": 58, "zip-jacobi": 4}


class Defaults:
    """Those of `generate` on a type of device, unless the run in `root` began with others.

    Attributes:
        used: For each method's name, the values that `pin` has filled in, for `run.json`.
    """

    def __init__(self, device: str, root: Path | None = None) -> None:
        self.device, self.used = device, dict[str, dict[str, Any]]()
        self._held = _recorded(Manifest.read(root)) if root and (root / MANIFEST).exists() else {}

    def pin(self, method: Method) -> Method:
        """The method with every default written out, so that its steps follow no clock."""
        values = {**method.pinned(self.device).options, **self._held.get(method.name, {})}
        filled = {
            key: values[key]
            for key, option in method.accepted.items()
            if option.follows_machine and key not in method.given and values[key] is not None
        }
        if filled:
            self.used.setdefault(method.name, {}).update(filled)
        return Method(method.kind, {**method.given, **filled}).explicit()


def _recorded(held: Manifest) -> dict[str, dict[str, Any]]:
    if "defaults" in held.about:
        return dict(held.about["defaults"])
    found = {}
    for entry in held.entries:
        name = entry.method.partition(":")[0]
        if method_options(entry.method).get("window") == str(first := _FIRST_WINDOWS.get(name, 16)):
            found[name] = {"window": first}
    return found
