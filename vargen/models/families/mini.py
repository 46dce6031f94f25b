"""The family that `vargen train` makes, of which `mini` is bundled; and its folder format."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, open_checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import Folder
from vargen.checkpoints.weight_files import STAMP
from vargen.models.adapters import Adaptable
from vargen.models.base import Conditioning, Embedder, Kind, Prefix, Prompt
from vargen.models.catalog import BUNDLED, MINI_FOLDER, MINI_TYPE
from vargen.models.conditioning.sketcher import Sketcher
from vargen.models.conditioning.words import Group, Terms, Vocabulary
from vargen.models.kinds import QueryModel
from vargen.models.layout import Layout
from vargen.models.origin import Origin
from vargen.models.transformer.core import CoreConfig
from vargen.models.transformer.rotary import grid_rotations
from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.patches import PatchTokenizer
from vargen.utils.errors import VargenError
from vargen.utils.files import check_version, read_json, write_bytes, write_json
from vargen.utils.lazy import lazy
from vargen.utils.sampling import Sampling

FORMAT_VERSION = 3  # version 1 has no term_order, and version 2 no whole_words
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
WORDS_FILE = "words.safetensors"
TOKENIZER_FILE = "tokenizer.safetensors"
REFINER_FILE = "refiner.safetensors"


@dataclasses.dataclass(frozen=True)
class MiniConfig:
    """A model folder's config.json.

    Attributes:
        kind: `raster`, or `queries`, for which the table of codes has one more row.
        tokenizer: The arguments of `PatchTokenizer`.
        examples: The subjects or training captions, or the first of them if there are many.
        training: How it was made. Loading does not use this.
        refiner_layers: Above 0 for coarse-to-fine prediction; `core` then draws labels.
    """

    kind: Kind
    core: CoreConfig
    grid: int
    tokenizer: dict[str, int]
    defaults: Sampling
    terms: Terms
    map_channels: int
    examples: list[str]
    training: dict[str, Any]
    refiner_layers: int = 0

    @staticmethod
    def read(path: Path) -> MiniConfig:
        """Read and check the file."""
        record: dict[str, Any] = {"refiner_layers": 0} | read_json(path)
        check_version(record, FORMAT_VERSION, path)
        try:
            values = {field.name: record[field.name] for field in dataclasses.fields(MiniConfig)}
            values |= {
                "core": CoreConfig(**record["core"]),
                "defaults": _stored_defaults(record, path),
                "terms": _stored_terms(record, path),
            }
            config = MiniConfig(**values)
            sizes = [config.tokenizer[key] for key in ("codes", "scale", "width", "blocks")]
            sizes += [config.grid, config.map_channels, *dataclasses.astuple(config.core)[:7]]
            sizes += [config.refiner_layers or 1]
            if not all(isinstance(size, int) and 0 < size <= 2**20 for size in sizes):
                raise TypeError("sizes must be positive whole numbers")
            if config.kind not in ("raster", "queries"):
                raise TypeError("kind must be raster or queries")
            if not all(isinstance(text, str) for text in config.examples):
                raise TypeError("examples must be a list of text")
        except (AttributeError, KeyError, TypeError) as error:
            raise VargenError(
                f"{path} has a missing or wrong entry ({error}). Restore the file that "
                "`vargen train` wrote."
            ) from error
        return config


def _stored_defaults(record: dict[str, Any], path: Path) -> Sampling:
    try:
        return Sampling(**record["defaults"])
    except VargenError as error:  # which would read as a fault in the user's own options
        raise VargenError(f"In the defaults of {path}: {error}") from error


def _stored_terms(record: dict[str, Any], path: Path) -> Terms:
    """The terms in the order of their embeddings, whatever a JSON tool did to the keys."""
    terms = Terms.parse({"whole_words": record["format_version"] > 2} | record["terms"])
    if "term_order" in record or record["format_version"] > 1:
        return terms.ordered(record["term_order"])
    # In version 1 the keys' own order is the only record. Two things show that it was lost: a
    # group's fields have moved too, or `examples` lists the required group in another order.
    fields = [field.name for field in dataclasses.fields(Group)]
    stored = record["terms"].get("groups", {}).values()
    moved = any(list(group) != sorted(group, key=fields.index) for group in stored)
    subjects = next((list(group.terms) for group in terms.groups.values() if group.required), [])
    listed = record["examples"] if sorted(record["examples"]) == sorted(subjects) else []
    grouped = len(terms.names) - len(terms.words)
    if grouped < 2 or (not moved and listed in ([], subjects)):
        return terms
    if moved and len(listed) == grouped:
        return terms.ordered(listed + terms.words)
    raise VargenError(
        f"The keys of {path} have been reordered, and in format version 1 their order tells which "
        "embedding each term has. Restore the file that `vargen train` wrote, or add "
        '"term_order": a list of the terms as the training\'s terms.json has them, then the words.'
    )


def save_folder(
    folder: Path,
    config: MiniConfig,
    weights: Mapping[str, Tensor],
    sketcher: Sketcher,
    tokenizer: PatchTokenizer,
    others: Mapping[str, Mapping[str, Tensor]] | None = None,
) -> None:
    """Write a model folder, in float16. The config goes last, as it marks the folder as a model.

    Args:
        others: The tensors of further files, by their names.
    """
    parts = {WORDS_FILE: sketcher.state_dict(), TOKENIZER_FILE: tokenizer.state_dict()}
    # What the ids of codes and of terms mean. A model and those that start from it share that.
    meanings = hashlib.sha256(tokenizer.codebook.cpu().half().numpy().tobytes())
    meanings.update(json.dumps(config.terms.names).encode())
    # The words are trained with the transformer. One entry holds both, as several have no order.
    words = b"".join(x.cpu().half().numpy().tobytes() for x in parts[WORDS_FILE].values())
    stamp = {STAMP: f"{meanings.hexdigest()[:16]}-{hashlib.sha256(words).hexdigest()[:16]}"}
    for name, tensors in {WEIGHTS_FILE: weights, **parts, **(others or {})}.items():
        halves = {key: tensor.cpu().half().contiguous() for key, tensor in tensors.items()}
        write_bytes(folder / name, safetensors.torch.save(halves, stamp))
    header = {"model_type": MINI_TYPE, "format_version": FORMAT_VERSION}
    order = {"term_order": config.terms.names}  # a list, as JSON tools may reorder keys
    record = dataclasses.asdict(config)
    del record["core"]["sandwich_norm"]  # version 3 has no such key, and training never sets it
    write_json(folder / CONFIG_FILE, header | record | order)


def _stamps(file: Checkpoint) -> tuple[str, str]:
    """The digests that `save_folder` records, of the meanings and of the words; or empty."""
    meanings, _, words = file.recorded.get(STAMP, "").partition("-")
    return meanings, words


class MiniModel(Adaptable):
    """The `Sketcher` gives each cell a vector, which is added to the input that predicts it."""

    gpu_precision = "fp16"  # finer than bf16, and its values are small
    prompts_every_position = True

    def __init__(
        self, checkpoint: Checkpoint, name: str, shared: Folder, config: MiniConfig
    ) -> None:
        """`shared` is the folder of the words and the tokenizer."""
        self.shared, self.name, self.config = shared, name, config
        self.core, self.defaults, self.examples = config.core, config.defaults, config.examples
        # A raster model's input is one cell behind the cell that it predicts.
        self.lag = int(config.kind == "raster")
        self.grid, self.scale = (config.grid, config.grid), config.tokenizer["scale"]
        self.vocabulary = Vocabulary(name, config.terms, config.examples)
        width, tables = self.core.width, self._table_shapes()
        self.checkpoint, self.weight_files = checkpoint, checkpoint.files
        self.checkpoint.require(self.core.shapes() | tables)
        with torch.device("meta"):
            sketcher = Sketcher(len(config.terms.names), width, config.grid, config.map_channels)
        self._stamp = _stamps(checkpoint)
        self.sketcher = self._companion(WORDS_FILE).fill(sketcher)

    @lazy
    def tables(self) -> dict[str, Tensor]:
        """The embeddings of `codes` and of `positions`, and whatever else the core lacks."""
        return {key: self.checkpoint[key].float() for key in self._table_shapes()}

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.checkpoint[name]) for name in self.core.shapes())

    def embedder(self, layout: Layout) -> Embedder:
        return Embedder(layout, self.tables["codes"], self.tables["positions"].roll(-self.lag, 0))

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        return grid_rotations(*self.grid, self.core.head_size)

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        if isinstance(prompt, Tensor):
            raise VargenError(f"{self.name} has no text encoder. Pass prompt, not prompt_embeds.")
        wanted = self.vocabulary.encode(str(prompt))
        unwanted = self.vocabulary.encode(negative, negative=True) if negative else []
        return self._conditioning(wanted, unwanted)

    def is_one_subject(self, text: str) -> bool:
        reading = self.vocabulary.read(text)
        loose = set(reading.terms) & set(self.config.terms.words)  # any two of these combine
        return bool(reading.terms) and len(loose) < 2 and not (reading.unused or reading.strangers)

    def meanings(self) -> object:
        return [self.config.terms.names, dataclasses.asdict(self.config.terms)]

    def load_tokenizer(self) -> ImageTokenizer:
        with torch.device("meta"):
            tokenizer = PatchTokenizer(**self.config.tokenizer)
        return self._companion(TOKENIZER_FILE).fill(tokenizer)

    def _companion(self, name: str) -> Checkpoint:
        """Another run's file may have the same shapes. Earlier releases stamped none."""
        file = open_checkpoint(self.shared.file(name))
        pairs = zip(self._stamp, _stamps(file), strict=True)
        other_run, other_words = (a and b and a != b for a, b in pairs)
        if other_run:
            raise VargenError(
                f"{file.source} and the transformer of {self.name} are from different runs, with "
                "other codes or terms. Use the files that one `vargen train` wrote, or load the "
                "model again if it has been replaced."
            )
        if other_words and name == WORDS_FILE:
            raise VargenError(
                f"{file.source} is from another step of training than the transformer of "
                f"{self.name}. Keep a snapshot as a copy of the whole folder; if a run was killed "
                "while saving, resume it."
            )
        return file

    def _table_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "codes": (self.core.vocab_size + (self.config.kind == "queries"), self.core.width),
            "positions": (self.config.grid**2, self.core.width),
        }

    def _conditioning(self, wanted: list[int], unwanted: list[int]) -> Conditioning:
        return Conditioning(1, lambda: (self._prefix(wanted), self._prefix(unwanted)))

    def _prefix(self, words: list[int]) -> Prefix:
        cells = self.sketcher.sketch(words)
        first = self.tables["positions"][:1] + cells[:1]
        return Prefix(first, torch.zeros(1, dtype=torch.int64), 0, cells.roll(-self.lag, 0))


class MiniQueryModel(QueryModel, MiniModel):
    """One that was trained to answer position queries."""


def open_folder(origin: Origin, _: Settings) -> MiniModel:
    """Open what `save_folder` wrote. A bundled model with no words of its own has `mini`'s."""
    folder = origin.folder
    config = MiniConfig.read(folder.file(CONFIG_FILE))
    borrows = Path(folder.place).resolve().parent == BUNDLED and not folder.at_hand(WORDS_FILE)
    checkpoint = origin.unpack(open_checkpoint(folder.file(origin.file or WEIGHTS_FILE)))[1]
    shared = Folder(MINI_FOLDER) if borrows else folder
    # Training goes on to the other networks after the transformer, so its file alone tells little.
    others = (WORDS_FILE, TOKENIZER_FILE, *[REFINER_FILE] * bool(config.refiner_layers))
    if checkpoint.files:  # weights that the int8 cache must not know have none
        checkpoint.files = [*checkpoint.files, *filter(None, map(shared.optional, others))]
    if config.refiner_layers:
        from vargen.models.families.mini_ctf import MiniCoarseModel

        return MiniCoarseModel(checkpoint, origin.name, shared, config)
    kind = MiniQueryModel if config.kind == "queries" else MiniModel
    return kind(checkpoint, origin.name, shared, config)
