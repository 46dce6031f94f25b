"""A run's images as the evaluators of ADM, GenEval and DPG-Bench read them."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vargen.benchmark.folder import RunStore
from vargen.benchmark.manifest import EXPORTS
from vargen.benchmark.plan import Plan
from vargen.data.images import read_image
from vargen.data.prompts import read_captions
from vargen.data.text import read_text
from vargen.metrics import write_adm_npz
from vargen.metrics.arrays import ADM_KEY, PROMPTS_KEY, array_headers
from vargen.utils.errors import VargenError, quoted, unknown
from vargen.utils.files import write_bytes

DPG_TILES = 4


def export_npz(store: RunStore) -> None:
    """Write `npz/NAME.npz`, unless it is there, whole, with its prompts and up to date."""
    path = store.root / "npz" / f"{store.name}.npz"
    try:
        headers = array_headers(path)
    except VargenError:
        headers = {}
    whole = headers.keys() == {ADM_KEY, PROMPTS_KEY} and headers[ADM_KEY].shape[0] == store.count
    drawn = (store.image(index).stat().st_mtime_ns for index in range(store.count))
    if not whole or path.stat().st_mtime_ns < max(drawn):
        write_adm_npz(store.images(), path)


class Export:
    """Reads and checks the prompt file at once, so that a run fails before it draws."""

    def __init__(self, layout: str, plan: Plan) -> None:
        if layout not in EXPORTS:
            raise unknown("export", layout, EXPORTS)
        if (file := plan.prompt_file) is None or str(file) == "-":
            raise VargenError(f"--export {layout} needs that benchmark's file as --prompts.")
        self.layout = layout
        self._labels = _metadata(file) if layout == "geneval" else _names(file, plan.column)
        if len(self._labels) != len(plan.prompts or ()):
            raise VargenError(f"{file} does not hold the prompts of this run, one an entry.")
        self._order = plan.prompt_order(len(self._labels))

    def write(self, stores: Sequence[RunStore]) -> None:
        """One method's sets of seeds. Every image of a prompt is one of its samples."""
        folder = stores[0].root / self.layout / stores[0].name
        samples: dict[int, list[Path]] = {}
        for store in stores:
            for index, prompt in enumerate(self._order):
                samples.setdefault(prompt, []).append(store.image(index))
        if self.layout == "dpg":
            named = {self._labels[prompt]: paths for prompt, paths in samples.items()}
            tiles = min(DPG_TILES, *map(len, named.values()))
            for name, paths in named.items():
                write_bytes(folder / f"{name}.png", _grid(paths[:tiles]))
            return
        for prompt, paths in samples.items():
            own = folder / f"{prompt:05d}"
            write_bytes(own / "metadata.jsonl", self._labels[prompt].encode())
            for number, path in enumerate(paths):
                write_bytes(own / "samples" / f"{number:04d}.png", path.read_bytes())


def _metadata(file: Path) -> list[str]:
    try:
        records = [json.loads(line) for line in read_text(file).split("\n") if line.strip()]
    except ValueError:
        records = [None]
    if not all(isinstance(one, dict) and {"tag", "prompt"} <= one.keys() for one in records):
        raise VargenError(
            f"GenEval needs a tag and a prompt on each line, and {file} lacks them. "
            "Pass its evaluation_metadata.jsonl as --prompts."
        )
    return [json.dumps(record) for record in records]


def _names(file: Path, column: str | None) -> list[str]:
    names: list[str] = []
    owners: dict[str, str] = {}
    for caption in read_captions(file, column):
        found = (caption.names[key] for key in ("item_id", "key", "id") if key in caption.names)
        # Its evaluator takes the name up to the first dot.
        if not re.fullmatch(r"\w[\w -]{0,99}", name := next(found, "")):
            raise VargenError(
                f"DPG-Bench finds an image by its prompt's name, and {quoted(caption.prompt)} has "
                "none of letters and digits alone. Pass its prompts folder as --prompts."
            )
        if owners.setdefault(name.casefold(), caption.prompt) != caption.prompt:
            raise VargenError(f"Two prompts in {file} are named {quoted(name)}. Rename one.")
        names.append(name)
    return names


def _grid(paths: Sequence[Path]) -> bytes:
    """A PNG of up to four images, two a row, with no gaps."""
    images = [read_image(path) for path in paths]
    (width, height), data = images[0].size, io.BytesIO()
    grid = Image.new("RGB", (width * min(len(images), 2), height * (1 + (len(images) > 2))))
    for index, image in enumerate(images):
        grid.paste(image, (index % 2 * width, index // 2 * height))
    grid.save(data, "PNG")
    return data.getvalue()
