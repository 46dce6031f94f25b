"""`run.json`: what a folder's run is, and which changes it can take."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from vargen.benchmark.digest import has_changed
from vargen.benchmark.folder import FORMAT_VERSION, Record, RunStore, folder_name
from vargen.utils.arithmetic import FIRST
from vargen.utils.claims import is_unused
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import check_version, read_json, write_json
from vargen.utils.limits import MAX_IMAGES

MANIFEST = "run.json"
# Between sets of seeds: room for any run and its reference, so that each set can grow.
SEED_STRIDE = 2 * MAX_IMAGES
REFERENCE = ".reference"
EXPORTS = ("geneval", "dpg")
_NO_FILES = "e3b0c44298fc1c14"  # the digest that older runs have under an adapter or --ema


@dataclass(frozen=True)
class Entry:
    """A row of the run, with all that a report says of it where its plug-in is not loaded.

    Attributes:
        key: The method string, with the swept `sampling` values.
        digest: See `method_digest`.
    """

    key: str
    method: str
    title: str
    label: str
    guarantee: str
    sampling: dict[str, Any] = field(default_factory=dict)
    digest: str | None = None

    @property
    def name(self) -> str:
        """Of its folders."""
        return folder_name(self.key)


@dataclass(frozen=True)
class Manifest:
    """A run in the folder `root`.

    Attributes:
        settings: Everything besides the method that the images and their timings depend on.
        about: What the latest command adds to the report, such as its baseline and notes.
    """

    root: Path
    settings: Record
    entries: list[Entry]
    repeats: int = 1
    about: Record = field(default_factory=dict)
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, root: Path) -> Manifest:
        """The run that a folder holds."""
        if not (path := root / MANIFEST).is_file():
            raise VargenError(
                f"{root} holds no benchmark run. Name the --output folder of `vargen bench`."
            )
        held = read_json(path)
        check_version(held, FORMAT_VERSION, path)
        try:
            settings, version = held["settings"], held["format_version"]
            if len(settings["prompts"]) != settings["num_images"]:
                raise KeyError("prompts")
            if settings.get("weight_files") == _NO_FILES:
                del settings["weight_files"]
            settings.setdefault("arithmetic", FIRST)
            if version == 1:
                settings["backend"] = "c" if settings["precision"] == "int8" else "torch"
                return cls(root, settings, _first_entries(root, held["methods"]), version=1)
            known = [one.name for one in fields(Entry)]
            entries = [Entry(**{key: row[key] for key in known}) for row in held["rows"]]
            return cls(root, settings, entries, int(held["repeats"]), dict(held["about"]))
        except (KeyError, TypeError, ValueError) as error:
            raise VargenError(f"{path} is damaged ({error!r}). Restore the file.") from error

    def write(self) -> None:
        """Mark the folder as this run's."""
        held = {"format_version": FORMAT_VERSION, "methods": [one.key for one in self.entries]}
        held |= {"rows": [asdict(entry) for entry in self.entries], "repeats": self.repeats}
        write_json(self.root / MANIFEST, held | {"about": self.about, "settings": self.settings})

    def stores(self, entry: Entry, reference: bool = False) -> list[RunStore]:
        """A row's images for each set of seeds, or else the `reference` at the seeds after them."""
        count, seed = self.settings["num_images"], self.settings["seed"]
        return [
            RunStore(
                self.root,
                entry.name + f".set{index + 1}" * (index > 0) + REFERENCE * reference,
                count,
                seed + index * SEED_STRIDE + count * reference,
            )
            for index in range(self.repeats)
        ]

    def plan_removal(self, fresh: bool, redraw: Sequence[str]) -> list[str]:
        """Refuse a folder unless this run can continue what it holds. Returns the stale stores.

        Methods, images and repeats may be added, since they change no image that is there.
        """
        if not (self.root / MANIFEST).exists():
            if not is_unused(self.root):
                raise VargenError(
                    f"{self.root} exists and holds no benchmark run. Choose an empty --output."
                )
            return []
        held = Manifest.read(self.root)
        dropped = [e for e in held.entries if fresh or e.method.partition(":")[0] in redraw]
        if not fresh:
            self._refuse_changes(held, [entry for entry in held.entries if entry not in dropped])
        moved = held.entries if held.settings["num_images"] != self.settings["num_images"] else []
        stale = [store for entry in dropped for store in held.stores(entry)]
        stale += [store for entry in (*dropped, *moved) for store in held.stores(entry, True)]
        return [store.name for store in stale]

    def _refuse_changes(self, held: Manifest, kept: Sequence[Entry]) -> None:
        ours, settings = {entry.key: entry for entry in self.entries}, dict(self.settings)
        if (count := held.settings["num_images"]) < settings["num_images"]:
            settings |= {"num_images": count, "prompts": settings["prompts"][:count]}
        changes = list(_changes(held.settings, settings))
        changes += [f"it has {held.repeats} repeats"] * (held.repeats > self.repeats)
        changes += [f"it includes {entry.key}" for entry in kept if entry.key not in ours]
        if changes:
            raise VargenError(
                f"{self.root} holds a run with other settings: {changes[0]}. Repeat the settings "
                f"in its {MANIFEST} to resume it, choose another --output, or replace it with "
                "--fresh."
            )
        for entry in kept:
            if held.version > 1 and has_changed(entry.digest, ours[entry.key].digest):
                raise VargenError(
                    f"The code or the drafter of {entry.method} has changed since it drew the "
                    f"images in {self.root}. Add --redraw {entry.method.partition(':')[0]} to "
                    "replace those, or --fresh to replace the whole run."
                )

    def holds_export(self, layout: str) -> bool:
        """Whether `npz` or one of `EXPORTS` was written here, and must keep up with the images."""
        return any((self.root / layout).rglob("*.npz" if layout == "npz" else "*.png"))

    def remove(self, names: Sequence[str]) -> None:
        """Delete those stores and their exports. Records go first: they mark images as done."""
        for name in names:
            for part in ("records", "images"):
                if (folder := self.root / part / name).is_dir():
                    shutil.rmtree(folder)
            (self.root / "npz" / f"{name}.npz").unlink(missing_ok=True)
            for layout in EXPORTS:  # an evaluator's results may lie among them
                for image in list((self.root / layout / name).rglob("*.png")):
                    image.unlink()


def held_arithmetic(root: Path) -> int | None:
    """That of the run in a folder, if there is one. Every image of a run has the same."""
    return Manifest.read(root).settings["arithmetic"] if (root / MANIFEST).exists() else None


def _changes(old: Record, new: Record) -> Iterator[str]:
    for key, value in new.items():
        if key in ("weight_files", "meanings", "eager", "kernel") and key not in old:
            continue  # an older run
        if key == "parts":  # an older run left out a scale of 0, and --no-ema
            held = {name: x for name, x in value.items() if not x} | old.get(key, {})
            yield from _changes(held, {name: None for name, x in held.items() if x} | value)
        elif isinstance(value, dict) and value.keys() == old.get(key, {}).keys():
            yield from _changes(old.get(key, {}), value)
        elif key in ("compile", "eager") and old.get(key) != value:
            yield f"it ran {'without' if value else 'with'} --{key}"
        elif key == "kernel" and old[key] != value:
            yield f"its VARGEN_KERNEL was {quoted(old[key]) if old[key] else 'unset'}"
        elif key == "meanings" and old[key] != value:
            yield "its model's class names or terms differ"
        elif old.get(key) != value:
            were = f"its {key} is {quoted(old.get(key))}, not {quoted(value)}"
            yield f"its {key} differ" if key in ("prompts", "weights", "weight_files") else were


def first_report(root: Path) -> Record:
    """The `report.json` of a version 1 run, which alone holds its titles and scores."""
    return read_json(root / "report.json") if (root / "report.json").is_file() else {"rows": []}


def _first_entries(root: Path, methods: Sequence[str]) -> list[Entry]:
    rows = {row["method"]: row for row in first_report(root)["rows"]}
    entries = []
    for method in methods:
        row = rows.get(method, {"title": method, "guarantee": "not recorded"})
        label = row["title"].partition(" (")[0]
        entries.append(Entry(method, method, row["title"], label, row["guarantee"]))
    return entries
