"""A model's files, whether they lie on disk or on the hub."""

from __future__ import annotations

import filecmp
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import WEIGHT_SUFFIXES, configured_weights
from vargen.checkpoints.shards import shard_names
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import user_path

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class Folder:
    """A local folder, or the id of a hub repository whose files are fetched when asked for.

    Attributes:
        subfolder: Where a file that was named on the hub lies. Those beside it win over the top's.
    """

    place: Path | str
    access: Access = DEFAULT_ACCESS
    subfolder: str = ""
    _fetched: dict[str, Path] = field(default_factory=dict, init=False, compare=False, repr=False)

    def file(self, name: str) -> Path:
        """The path of a file that must exist."""
        if isinstance(self.place, str):
            from vargen.checkpoints import hub

            *nearer, name = self._names(name)
            found = self.optional(nearer[0]) if nearer else None
            return found or self._noted(name, hub.download(self.place, name, access=self.access))
        if not (self.place / name).is_file():
            raise VargenError(f"{self.place} has no {name}. Copy it from the model's repository.")
        return self.place / name

    def optional(self, name: str) -> Path | None:
        """The path of a file, or None if there is none. A fetch that fails is an error."""
        if isinstance(self.place, Path):
            return self.at_hand(name)
        from vargen.checkpoints import hub

        for one in self._names(name):
            if path := hub.download_optional(self.place, one, self.access):
                return self._noted(one, path.parents[one.count("/")])
        return None

    def at_hand(self, name: str) -> Path | None:
        """The path of a file, if it can be had without a request."""
        if isinstance(self.place, Path):
            return self.place / name if (self.place / name).is_file() else None
        from vargen.checkpoints import hub

        paths = [hub.cached(self.place, one, self.access) for one in self._names(name)]
        return next(filter(None, paths), None)

    def weights(self, prefixes: tuple[str, ...] = ("",)) -> Path:
        """A folder with config.json and at least the weights that have these key prefixes."""
        if isinstance(self.place, Path):
            return self.place
        from vargen.checkpoints import hub

        name = configured_weights(self.file("config.json"))
        top = hub.download_weights(self.place, ["config.json"], prefixes, self.access, name)
        return self._noted("config.json", top).parent

    def component(self, name: str, stem: str) -> Path:
        """A network's folder in a diffusers pipeline, with its config.json and its safetensors."""
        config, weights = f"{name}/config.json", f"{name}/{stem}.safetensors"
        self.file(config)
        index = None if self.at_hand(weights) else self.optional(f"{weights}.index.json")
        files = [f"{name}/{shard}" for shard in shard_names(index)] if index else [weights]
        if isinstance(self.place, str):
            from vargen.checkpoints import hub

            hub.download(self.place, *files, access=self.access)  # together, to tell their size
        return [self.file(one) for one in files][-1].parent

    def _names(self, name: str) -> list[str]:
        return [f"{self.subfolder}/{name}", name] if self.subfolder and "/" not in name else [name]

    def _noted(self, name: str, top: Path) -> Path:
        """A file in its commit's folder. A download may be of a later commit than what was read."""
        from vargen.checkpoints import hub

        for other, before in list(self._fetched.items()):
            if before != top / other:
                now = hub.download(str(self.place), other, access=self.access) / other
                # Without symlinks, each commit has its own copy of an unchanged file.
                if not (now.samefile(before) or filecmp.cmp(now, before, shallow=False)):
                    raise VargenError(
                        f"{self.place} was updated on the hub since its {other} was cached, and "
                        "two versions cannot be mixed. Load the model again for the new one."
                    )
        self._fetched[name] = top / name
        return top / name

    def commit(self, name: str) -> str | None:
        """The commit that a file from the hub belongs to."""
        return (
            self.file(name).parents[name.count("/")].name if isinstance(self.place, str) else None
        )

    def other(self, repo: str) -> Folder:
        """A repository that this model needs too. A revision is that of one repository only."""
        return self if repo == self.place else Folder(repo, replace(self.access, revision=None))

    def published(self, repo: str, name: str) -> Path:
        """A file that this model needs too, from the model's own revision if that holds it."""
        folder = self.other(repo)
        if folder.access.revision is None:
            return folder.file(name)
        return folder.optional(name) or Folder(repo, replace(self.access, revision=None)).file(name)


def locate(source: str | Path, access: Access = DEFAULT_ACCESS) -> tuple[Folder, str | None]:
    """Split a path, `owner/name` or `owner/name/file` into a folder and, if named, a file.

    What can only be a mistyped path is refused without asking the hub.
    """
    path = user_path(source)
    if os.path.exists(path) and str(source):  # noqa: PTH110 (pathlib's raises on a long name)
        path = path.absolute()  # some files are read late, perhaps from another working directory
        return (
            (Folder(path, access), None)
            if path.is_dir()
            else (Folder(path.parent, access), path.name)
        )
    found = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if found and ".." not in found[0]:
        repo, file = found.groups()
        names_weights = path.suffix in WEIGHT_SUFFIXES
        if names_weights == bool(file) and not (file and Path(repo).exists()):
            return Folder(repo, access, (file or "").rpartition("/")[0]), file
    raise VargenError(
        f"{quoted(source, 300)} does not exist. Check the path, or give a hub id such as "
        "owner/name, or a file on the hub as owner/name/file.pt."
    )
