"""Models trained for coarse-to-fine prediction (Guo, Zhang and Shieh, 2025); see `CoarseModel`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import Checkpoint, open_checkpoint, shapes_of
from vargen.checkpoints.sources import Folder
from vargen.models.base import Conditioning
from vargen.models.conditioning.sketcher import Sketcher
from vargen.models.families.mini import (
    CONFIG_FILE,
    REFINER_FILE,
    WEIGHTS_FILE,
    MiniConfig,
    MiniModel,
)
from vargen.models.kinds import CoarseConditioning, CoarseModel, Refiner
from vargen.models.transformer.rotary import grid_rotations
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.errors import VargenError

REFINER_MAP_CHANNELS = 1  # the labels already say where things are
WORDS = "words."  # starts the keys of the refiner's own `Sketcher`


def clustering(codebook: Tensor) -> Tensor:
    """Tells one numbering of a codebook from another, whose shapes are all the same; [codes]."""
    return codebook[:, 0].cpu().half().float()


class MiniRefiner(Refiner):
    """A shallower transformer with embeddings of its own for labels, cells and terms."""

    def __init__(self, path: Path, name: str, config: MiniConfig) -> None:
        self.name, self.grid = f"{name}'s refiner", config.grid
        codes, width = config.tokenizer["codes"], config.core.width
        self.core = dataclasses.replace(config.core, layers=config.refiner_layers, vocab_size=codes)
        with torch.device("meta"):
            self.sketcher = Sketcher(
                len(config.terms.names), width, config.grid, REFINER_MAP_CHANNELS
            )
        tables = {
            "codes": (config.core.vocab_size, width),
            "positions": (config.grid**2, width),
            "clustering": (codes,),
        }
        words = shapes_of(self.sketcher)
        self.checkpoint = open_checkpoint(path)
        self.checkpoint.require(
            self.core.shapes() | tables | {WORDS + key: shape for key, shape in words.items()}
        )
        self.tables = {key: self.checkpoint[key].float() for key in tables}
        weights = {key: self.checkpoint[WORDS + key].float() for key in words}
        self.sketcher.load_state_dict(weights, assign=True)
        self.sketcher.requires_grad_(False)

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.checkpoint[name]) for name in self.core.shapes())

    def rotations(self) -> Tensor:
        return grid_rotations(self.grid, self.grid, self.core.head_size)

    def embed(self, words: list[int], labels: Tensor) -> Tensor:
        """Term ids, and labels int64 [cells] -> float32 [cells, width]."""
        return self.tables["positions"] + self.sketcher.sketch(words) + self.tables["codes"][labels]


class MiniCoarseModel(CoarseModel, MiniModel):
    """Its folder has one more file, the refiner's."""

    refiner: MiniRefiner

    def __init__(
        self, checkpoint: Checkpoint, name: str, shared: Folder, config: MiniConfig
    ) -> None:
        if config.kind != "raster" or config.tokenizer["codes"] % config.core.vocab_size:
            raise VargenError(
                f"{shared.file(CONFIG_FILE)} has refiner_layers, but describes no coarse-to-fine "
                "model. Restore the file that `vargen train` wrote."
            )
        super().__init__(checkpoint, name, shared, config)
        path = shared.file(REFINER_FILE)
        self.refiner = MiniRefiner(path, name, config)
        self._check_clustering(self.refiner.tables["clustering"], str(path))

    def load_tokenizer(self) -> ImageTokenizer:
        return self.adopt(super().load_tokenizer(), f"The tokenizer of {self.name}")

    def adopt(self, tokenizer: ImageTokenizer, source: str) -> ImageTokenizer:
        self._check_clustering(clustering(tokenizer.code_vectors()), source)
        return super().adopt(tokenizer, source)

    def _table_shapes(self) -> dict[str, tuple[int, ...]]:
        return super()._table_shapes() | {"clustering": (self.config.tokenizer["codes"],)}

    def _conditioning(self, wanted: list[int], unwanted: list[int]) -> Conditioning:
        plain = super()._conditioning(wanted, unwanted)
        return CoarseConditioning(
            plain.length, plain.encode, lambda labels: self.refiner.embed(wanted, labels)
        )

    def _check_clustering(self, found: Tensor, source: str) -> None:
        if not found.equal(self.tables["clustering"]):
            raise VargenError(
                f"{source} clusters its codes otherwise than the {WEIGHTS_FILE} of {self.name}. "
                "Use the files that one `vargen train` wrote."
            )
