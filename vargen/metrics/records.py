"""What vargen's images record of their drawing, and whether a set of them is of one run."""

from __future__ import annotations

import json
from typing import Any, NoReturn

from PIL import Image

from vargen.data.images import DESCRIPTION
from vargen.png import KEY
from vargen.utils.errors import VargenError, quoted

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

    `vargen generate` replaces no file, so a second command adds to the first one's folder. With
    `one_run`, such a mix is refused.
    """

    def __init__(self, name: str, one_run: bool) -> None:
        self.prompts: list[str | None] = []
        self.seeds: list[str | None] = []
        self._name, self._one_run = name, one_run
        self._first: dict[str, Any] = {}
        self._seen: set[int] = set()

    def add(self, image: Image.Image) -> None:
        """Take note of one image of the set."""
        record = _record(image)
        self.prompts.append(_text(record.get("prompt")))
        self.seeds.append(_text(record.get("seed")))
        if not (self._one_run and "vargen_version" in record):
            return
        first = self._first = self._first or record
        for key in sorted((first.keys() | record.keys()) - {*_OWN, *_INCIDENTAL}):
            if (ours := first.get(key)) != (theirs := record.get(key)):
                self._refuse(f"drawn with {key} {quoted(ours)} and {quoted(theirs)}")
        if record.get("prompt") is not None:  # embeddings are not recorded, and may differ
            if (own := hash(repr([record.get(key) for key in _OWN]))) in self._seen:
                self._refuse(f"of {quoted(record['prompt'])} that repeat seed {record.get('seed')}")
            self._seen.add(own)

    def _refuse(self, kind: str) -> NoReturn:
        raise VargenError(
            f"{self._name} holds images {kind}, so its score would be that of no one run. Give "
            "each run a folder of its own. To score a mix, copy the images without their metadata."
        )
