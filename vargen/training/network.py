"""The generator in the form that learns fastest, and its export to the form that runs."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.core import CoreConfig, Transformer
from vargen.models.rotary import grid_rotations
from vargen.models.sketcher import Sketcher
from vargen.training.recipe import HEAD_SIZE, Recipe


def core_config(recipe: Recipe) -> CoreConfig:
    """The transformer that a recipe asks for."""
    heads = recipe.width // HEAD_SIZE
    return CoreConfig(
        width=recipe.width,
        layers=recipe.layers,
        heads=heads,
        kv_heads=heads,
        head_size=HEAD_SIZE,
        ffn_width=recipe.width * 8 // 3,
        vocab_size=recipe.codes,
        head_bias=True,
    )


class Generator(nn.Module):
    """The core with embeddings for codes, positions and words.

    A code's input and output vectors each include a linear map of its patch, so what is learned
    about one code carries over to those that look like it. `export` folds the maps away.
    """

    looks: Tensor
    rotation: Tensor

    def __init__(self, recipe: Recipe, codebook: Tensor, terms: int) -> None:
        super().__init__()
        width, grid = recipe.width, recipe.grid
        self.core = Transformer(core_config(recipe))
        self.codes = nn.Parameter(0.1 * torch.randn(recipe.codes, width))
        self.positions = nn.Parameter(0.3 * torch.randn(grid * grid, width))
        self.sketcher = Sketcher(terms, width, grid, recipe.map_channels)
        # With the squared length among the features, logits can express distance to a patch.
        looks = torch.cat((codebook, codebook.square().sum(1, keepdim=True) / 8), dim=1)
        self.register_buffer("looks", looks - looks.mean(0), persistent=False)
        self.look_in = nn.Linear(looks.shape[1], width, bias=False)
        self.look_out = nn.Linear(looks.shape[1], width, bias=False)
        # The first input is the prompt alone, which takes the first cell's rotation.
        cells = grid_rotations(grid, grid, HEAD_SIZE)
        self.register_buffer("rotation", torch.cat((cells[:1], cells[:-1]))[None], persistent=False)
        for name, parameter in self.named_parameters():
            if name.endswith(("out.weight", "down.weight", "head.weight", "head.bias")):
                nn.init.zeros_(parameter)

    def _code_table(self) -> Tensor:
        return self.codes + self.look_in(self.looks)

    def _head(self) -> Tensor:
        return self.core.head.weight + 0.25 * self.look_out(self.looks)

    def logits(self, words: Tensor, codes: Tensor) -> Tensor:
        """Term ids [batch, words] (-1 pads) and codes [batch, cells] -> [batch, cells, vocab]."""
        previous = F.pad(F.embedding(codes[:, :-1], self._code_table()), (0, 0, 1, 0))
        hidden = self.core.hidden(previous + self.positions + self.sketcher(words), self.rotation)
        return F.linear(hidden, self._head(), self.core.head.bias)

    def forward(self, words: Tensor, inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The mean cross-entropy against soft targets; see `Batch` for the shapes."""
        logits = self.logits(words, inputs)
        return (logits.logsumexp(-1) - (logits.gather(-1, targets) * weights).sum(-1)).mean()

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """The weights of a model folder."""
        return self.core.state_dict() | {
            "head.weight": self._head(),
            "codes": self._code_table(),
            "positions": self.positions.data,
        }
