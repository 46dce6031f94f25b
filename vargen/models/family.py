"""What a family registers: its aliases, how its files are recognised, and its random twin.

Nothing here imports torch, so that aliases are listed at once.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vargen.checkpoints.licences import LICENCES, Licence
from vargen.utils.errors import VargenError

# A function or class; or its name as "module:name", to be imported when it is first needed.
Hook = Callable[..., Any] | str


@dataclass(frozen=True)
class Shape:
    """The size of a published transformer."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int


@dataclass(frozen=True)
class Entry:
    """One alias.

    Attributes:
        prompts: `text`, `class`, or `frames` for a model that continues a clip.
        size: Pixels along the side of its default picture.
        parameters: Of the generator, without tokenizers and text encoders.
        download_bytes: An estimate of all that it fetches; the hub tells the exact sizes.
        repo: Its hub id, or None if it is bundled.
        file: The checkpoint, where the repository holds several.
        revision: The commit that has it, if the latest does not.
    """

    alias: str
    family: str
    prompts: str
    size: int
    parameters: int
    download_bytes: int
    licence: Licence
    repo: str | None = None
    file: str | None = None
    shape: Shape | None = None
    revision: str | None = None

    @property
    def source(self) -> str:
        """Where it comes from. A published model loads by this name too."""
        return "/".join(part for part in (self.repo, self.file) if part) or "bundled"


@dataclass(frozen=True)
class TokenizerFile:
    """A published image tokenizer. `file` is its path in the hub repository `repo`."""

    repo: str
    file: str
    codes: int
    download_bytes: int

    @property
    def name(self) -> str:
        """What it is called when it lies beside a checkpoint."""
        return self.file.rpartition("/")[2]


@dataclass(frozen=True)
class Family:
    """Models that one file of code opens.

    Attributes:
        name: What messages call it.
        keys: A checkpoint file is this family's if each of these starts one of its keys, after
            any prefix that a trainer added. If several families fit, the one with most keys wins.
        open_file: `(Origin, Checkpoint) -> Model`, for such a file.
        model_types: The values of `model_type` in the config.json of its folders.
        open_folder: `(Origin, Settings) -> Model`, for such a folder.
        config: Where that config.json lies in them.
        layouts: Like `keys`, for each way in which such a folder's weights may be named. They find
            the generator in a trainer's file.
        companions: The files that such weights need beside them, apart from config.json.
        twin: `(Entry, Shape) -> Model`, an alias with random weights; see `random_models`.
        tokenizers: The image tokenizers that its authors publish apart, by name.
        open_tokenizer: `(source, Access) -> ImageTokenizer`, for one that the user names.
        prefers_ema: Whether its authors sample from the EMA weights of a file that has them.
        reads_text_encoder: Whether it looks at `Origin.text_encoder`.
    """

    name: str
    aliases: Sequence[Entry] = ()
    keys: tuple[str, ...] = ()
    open_file: Hook | None = None
    model_types: tuple[str, ...] = ()
    open_folder: Hook | None = None
    twin: Hook | None = None
    tokenizers: Mapping[str, TokenizerFile] = field(default_factory=dict)
    open_tokenizer: Hook = "vargen.tokenizers.loading:load_tokenizer"
    prefers_ema: bool = False
    reads_text_encoder: bool = False
    layouts: tuple[tuple[str, ...], ...] = ()
    companions: tuple[str, ...] = ()
    config: str = "config.json"


FAMILIES: dict[str, Family] = {}
CATALOG: dict[str, Entry] = {}
TOKENIZERS: dict[str, TokenizerFile] = {}


def register_family(family: Family) -> None:
    """Make a family's aliases, files and folders known to every command."""
    name, others = family.name, FAMILIES.values()
    taken = [name] * (name in FAMILIES) + [e.alias for e in family.aliases if e.alias in CATALOG]
    taken += [kind for other in others for kind in other.model_types if kind in family.model_types]
    taken += [other.keys[0] for other in others if {*other.keys} == {*family.keys} != set()]
    taken += [key for key, file in family.tokenizers.items() if TOKENIZERS.get(key, file) != file]
    if taken:
        raise VargenError(f"Cannot register {name}: another family has {taken[0]}. Choose another.")
    pairs = ((family.keys, family.open_file), (family.model_types, family.open_folder))
    if any(bool(mark) != bool(hook) for mark, hook in pairs) or not any(hook for _, hook in pairs):
        raise VargenError(f"{name} needs keys with open_file, or model_types with open_folder.")
    if family.twin is None and any(entry.shape for entry in family.aliases):
        raise VargenError(f"{name} has an alias with a shape. Give it a twin that builds one.")
    FAMILIES[name] = family
    CATALOG.update({entry.alias: entry for entry in family.aliases})
    TOKENIZERS.update(family.tokenizers)
    LICENCES.update({entry.repo: entry.licence for entry in family.aliases if entry.repo})


def call(hook: Hook | None, *arguments: Any) -> Any:
    """Run a family's hook."""
    assert hook is not None
    return (pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)(*arguments)


def family_of(entry: Entry) -> Family:
    """The family that registered an alias."""
    return next(f for f in FAMILIES.values() if any(e.alias == entry.alias for e in f.aliases))


def find_entry(name: str) -> Entry | None:
    """The entry with that alias or source on the hub, or alone in that repository; in any case."""
    for entry in CATALOG.values():
        if name.lower() == entry.alias.lower() or (
            entry.repo and name.lower() == entry.source.lower()
        ):
            return entry
    held = [e for e in CATALOG.values() if e.repo and name.lower() == e.repo.lower()]
    return held[0] if len(held) == 1 else None
