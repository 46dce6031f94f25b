"""What vargen's images record of their drawing, and whether a set of them is of one run."""

from __future__ import annotations

import json
import warnings
from typing import Any

from PIL import Image

from vargen.data.images import DESCRIPTION
from vargen.png import KEY
from vargen.utils.errors import VargenWarning, quoted

_OWN = ("prompt", "seed", "input_digest")  # what tells the images of one run apart
_INCIDENTAL = ("device", "backend", "vargen_version", "format_version", "input", "lora")


def _record(image: Image.Image) -> dict[str, Any]:
    try:
        record = json.loads(image.info.get(KEY) or image.info[DESCRIPTION])
    except (KeyError, TypeError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def recorded_prompt(image: Image.Image) -> str | None:
    """The prompt that vargen wrote into an image's file."""
    return _text(_record(image).get("prompt"))


class Records:
    """The prompt and seed of each image of a set, as far as it records them.

    `vargen generate` replaces no file, so a second command adds to the first one's folder.
    """

    def __init__(self, name: str) -> None:
        self.prompts: list[str | None] = []
        self.seeds: list[str | None] = []
        self._name, self._repeats, self._difference = name, 0, ""
        self._first: dict[str, Any] = {}
        self._seen: set[int] = set()

    def add(self, image: Image.Image) -> None:
        """Take note of one image of the set."""
        record = _record(image)
        self.prompts.append(_text(record.get("prompt")))
        self.seeds.append(_text(record.get("seed")))
        if "vargen_version" not in record:
            return
        first = self._first = self._first or record
        for key in sorted((first.keys() | record.keys()) - {*_OWN, *_INCIDENTAL}):
            if not self._difference and first.get(key) != record.get(key):
                self._difference = f"{key} {quoted(first.get(key))} and {quoted(record.get(key))}"
        if record.get("prompt") is not None:  # embeddings are not recorded, and may differ
            own = hash(repr([record.get(key) for key in _OWN]))
            self._repeats += own in self._seen
            self._seen.add(own)

    def warn(self) -> None:
        """Say so if the images that were added are of several runs."""
        if self._difference:
            problem = f"{self._name} mixes images that were drawn with {self._difference}"
        elif self._repeats:
            problem = (
                f"{self._repeats:,} of the images in {self._name} repeat the prompt and seed of "
                "another, which biases the distances and shrinks the errors"
            )
        else:
            return
        warnings.warn(f"{problem}. Give each run a folder of its own.", VargenWarning, 1)
