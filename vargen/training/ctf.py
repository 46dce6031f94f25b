"""The two networks of coarse-to-fine prediction; see `CoarseModel` for how codes are numbered."""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.models.families.mini import MiniModel
from vargen.models.families.mini_ctf import (
    REFINER_MAP_CHANNELS,
    WORDS,
    MiniCoarseModel,
    clustering,
)
from vargen.models.transformer.rotary import grid_rotations
from vargen.training.clusters import by_label
from vargen.training.network import Generator
from vargen.training.recipe import HEAD_SIZE, Recipe


class LabelGenerator(Generator):
    """Stage 1: a raster model that reads and predicts labels. It is trained on batches of codes."""

    def __init__(self, recipe: Recipe, codebook: Tensor, terms: int) -> None:
        super().__init__(recipe, by_label(codebook, recipe.labels).mean(0), terms)
        self.codebook = codebook

    def forward(
        self,
        words: Tensor,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor,
        groups: Tensor | None = None,
    ) -> Tensor:
        labels = len(self.codes)
        return super().forward(words, inputs % labels, targets % labels, weights)

    def export(self) -> dict[str, Tensor]:
        return super().export() | {"clustering": clustering(self.codebook)}

    def _inherited(self, model: MiniModel) -> dict[str, Tensor]:
        weights = super()._inherited(model)
        if isinstance(model, MiniCoarseModel):
            return weights
        # The parent numbers the same codes in another order. A label takes the mean of its rows.
        distances = torch.cdist(
            self.codebook,
            model.tokenizer.code_vectors(),
            compute_mode="donot_use_mm_for_euclid_dist",
        )
        members = by_label(distances.argmin(1), len(self.codes))
        return weights | {
            "codes": weights["codes"][members].mean(0),
            "head.weight": weights["head.weight"][members].mean(0),
            "head.bias": weights["head.bias"][members].logsumexp(0),
        }


class CodeRefiner(Generator):
    """Stage 2: each cell sees every label, and chooses among the codes of its own."""

    def __init__(self, recipe: Recipe, codebook: Tensor, terms: int) -> None:
        own = dataclasses.replace(
            recipe, layers=recipe.refiner_layers, map_channels=REFINER_MAP_CHANNELS
        )
        super().__init__(own, codebook, terms)
        self.labels, self.codebook = recipe.labels, codebook
        self.rotation = grid_rotations(recipe.grid, recipe.grid, HEAD_SIZE)[None]

    def _hidden(self, cells: Tensor, tokens: Tensor, groups: Tensor | None) -> Tensor:
        attend = [F.scaled_dot_product_attention] * len(self.core.layers)
        return self.core.hidden(cells + tokens, self.rotation, attend)

    def member_logits(self, words: Tensor, labels: Tensor) -> Tensor:
        """Term ids [batch, words] and labels [batch, cells] -> [batch, cells, members]."""
        logits = self.logits(words, labels).unflatten(-1, (-1, self.labels))
        return logits.take_along_dim(labels[..., None, None], -1).squeeze(-1)

    def forward(
        self,
        words: Tensor,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor,
        groups: Tensor | None = None,
    ) -> Tensor:
        """The `inputs` are a draw from the soft targets, and so the codes to predict."""
        logits = self.member_logits(words, inputs % self.labels)
        return F.cross_entropy(logits.float().flatten(0, 1), inputs.flatten() // self.labels)

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        words = {WORDS + key: weight for key, weight in self.sketcher.state_dict().items()}
        own = {"codes": self._code_table()[: self.labels], "clustering": clustering(self.codebook)}
        return super().export() | words | own

    @torch.no_grad()
    def start_from(self, model: MiniModel) -> None:
        """Take the weights of a model's refiner, if it has one."""
        if isinstance(model, MiniCoarseModel):
            self._load(dict(model.refiner.core_weights()) | model.refiner.tables)
            self._load_words(model.refiner.sketcher)
