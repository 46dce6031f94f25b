"""What a checkpoint does not record: where it lies, and which image tokenizer goes with it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from vargen.checkpoints.checkpoint import Checkpoint, open_checkpoint
from vargen.checkpoints.sources import Folder
from vargen.models.base import Model
from vargen.models.family import Entry, Family, TokenizerFile
from vargen.models.transformer.core import CoreConfig
from vargen.models.unpacking import unpack
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.loading import open_tokenizer, tokenizer_in
from vargen.utils.errors import VargenError, quoted
from vargen.utils.sampling import check_number

_COUNTER = re.compile(
    r"\d+(k?(step|epoch|iter)s?|ep|k)(?![a-z\d])|^checkpoint-\d+$"
    r"|((step|epoch|iter)s?|(?<![a-z])(ep|g?bs|batch([-_]?size)?|seed|rank))[-_=]?\d+",
    re.IGNORECASE,
)


def without_counters(name: str) -> str:
    """A checkpoint's name without its steps, batch size and such, which may look like sizes."""
    return _COUNTER.sub("", name)


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and what the user said of it; see `load_model`.

    Attributes:
        name: What messages call the model.
        file: The checkpoint's name in `folder`, unless the folder's own weights are meant.
        entry: Its alias, if it was named by one.
        replacement: The image tokenizer that the user named.
        embedded: The image tokenizer that lies in the model's own file.
        trained_with: The path of the image tokenizer, if that file records it.
    """

    name: str
    folder: Folder
    file: str = ""
    size: int | None = None
    heads: int | None = None
    text_encoder: str | Path | None = None
    entry: Entry | None = None
    check: Callable[[CoreConfig], None] | None = None
    replacement: ImageTokenizer | None = None
    embedded: Checkpoint | None = None
    trained_with: str = ""
    family: Family | None = None
    ema: bool | None = None

    def weights(self, core: CoreConfig) -> Checkpoint:
        """Fetch and open the weights beside config.json, once it is clear that `core` will fit."""
        return self.unpack(self.fetch(core))[1]

    def fetch(self, core: CoreConfig) -> Checkpoint:
        """As `weights`, but with all else that their file holds."""
        if self.check and not self.entry:  # an alias has been checked already
            self.check(core)
        return open_checkpoint(self.folder.file(self.file) if self.file else self.folder.weights())

    def unpack(self, file: Checkpoint) -> tuple[Origin, Checkpoint]:
        """This origin with what a file tells of its tokenizer, and the generator in that file."""
        if self.family is None:
            return self, file
        generator, embedded = unpack(file, self.family, self.ema)
        used = file.recorded.get("vq_ckpt") or file.recorded.get("vae_path")  # LlamaGen's, MAR's
        return replace(self, embedded=embedded, trained_with=str(used or "")), generator

    def beside(self, *names: str) -> Path | None:
        """The first of these files that lies beside a local checkpoint."""
        place = self.folder.place
        paths = [place / name for name in names] if isinstance(place, Path) else []
        return next((path for path in paths if path.is_file()), None)

    def side(self, unit: int) -> int | None:
        """`size` in units of so many pixels, if it was given."""
        if self.size is None:
            return None
        size = check_number("size", self.size, unit, 4096, whole=True)
        if size % unit:
            raise VargenError(f"size must be a multiple of {unit}, such as {size - size % unit}.")
        return size // unit

    def tokenizer_checkpoint(self, published: TokenizerFile, codes: int, *names: str) -> Checkpoint:
        """The one in the model's file; or by its published name, beside that or on the hub.

        Args:
            names: What else it may be called beside a local checkpoint.
        """
        if self.embedded:
            return self.embedded
        if PureWindowsPath(self.trained_with).stem not in ("", Path(published.name).stem):
            raise VargenError(
                f"{self.name} records that it was trained with {quoted(self.trained_with, 200)}. "
                f"Name that tokenizer (--tokenizer), or {published.name} if it is a copy of that."
            )
        fix = f"Put {published.name} beside the checkpoint, or name the tokenizer (--tokenizer)."
        path = self.beside(*names, published.name, published.file)
        if path := path or self.beside_on_the_hub(published.repo, published.file):
            return tokenizer_in(open_checkpoint(path))
        if codes != published.codes:
            raise VargenError(f"No published tokenizer has this model's {codes} codes. {fix}")
        try:
            path = self.folder.published(published.repo, published.file)
        except VargenError as error:
            if isinstance(self.folder.place, str):
                raise
            raise VargenError(f"The image tokenizer is missing. {fix} {error}") from error
        return tokenizer_in(open_checkpoint(path))

    def beside_on_the_hub(self, repo: str, file: str) -> Path | None:
        """A fine-tune's repository may hold its own version of a file that `repo` publishes."""
        if self.entry or isinstance(self.folder.place, Path) or self.folder.place == repo:
            return None
        name = file.rpartition("/")[2]
        try:
            return self.folder.optional(name)
        except VargenError as error:
            raise VargenError(
                f"Cannot tell whether {self.name} has its own {name}. {error}"
            ) from error

    def tokenizer(self, published: TokenizerFile, model: Model) -> ImageTokenizer:
        """Read that file, and check that it fits the model."""
        checkpoint = self.tokenizer_checkpoint(published, model.code_count)
        return model.adopt(open_tokenizer(checkpoint), checkpoint.source)
