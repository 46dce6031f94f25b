"""The generator in the form that learns fastest, and its export to the form that runs."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.models.conditioning.sketcher import Sketcher
from vargen.models.families.mini import MiniModel
from vargen.models.transformer.core import Attend, CoreConfig, Transformer
from vargen.models.transformer.rotary import grid_rotations
from vargen.training.recipe import HEAD_SIZE, Recipe

ATTENTION_BLOCK = 64


def core_config(recipe: Recipe, vocab_size: int) -> CoreConfig:
    """The transformer that a recipe asks for."""
    heads = recipe.width // HEAD_SIZE
    return CoreConfig(
        width=recipe.width,
        layers=recipe.layers,
        heads=heads,
        kv_heads=heads,
        head_size=HEAD_SIZE,
        ffn_width=recipe.width * 8 // 3,
        vocab_size=vocab_size,
        head_bias=True,
    )


def blockwise_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal attention as plain products, each block of queries with the keys up to its end.

    Compiled, in bfloat16 on a CPU, this takes under half the time of torch's fused kernel.
    All are [batch, heads, tokens, size].
    """
    length, mixed = queries.shape[2], []
    places = torch.arange(length, device=queries.device)
    for start in range(0, length, ATTENTION_BLOCK):
        end = start + ATTENTION_BLOCK
        scores = (queries[:, :, start:end] @ keys[:, :, :end].mT).float() * HEAD_SIZE**-0.5
        scores = scores.masked_fill(places[start:end, None] < places[:end], -torch.inf)
        mixed.append(scores.softmax(-1).to(values.dtype) @ values[:, :, :end])
    return torch.cat(mixed, dim=2)


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The mean loss of logits [..., vocab] against codes [..., near] with these probabilities."""
    logits = logits.float()
    return (logits.logsumexp(-1) - (logits.gather(-1, targets) * weights).sum(-1)).mean()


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
        self.core = Transformer(core_config(recipe, len(codebook)))
        self.attend: list[Attend] | None = None
        self.cross_entropy = cross_entropy
        self.codes = nn.Parameter(0.1 * torch.randn(len(codebook), width))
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

    def compile_parts(self, bf16: bool) -> None:
        """Compile the layers, which share one graph, and the loss: far sooner than the whole."""
        # Plain products keep every score for the backward pass, which only a small grid affords.
        if bf16 and self.codes.is_cpu and len(self.positions) <= 4 * ATTENTION_BLOCK:
            self.attend = [blockwise_attention] * len(self.core.layers)
        for layer in self.core.layers:
            layer.compile(dynamic=False)
        self.cross_entropy = torch.compile(cross_entropy, dynamic=False)

    def _code_table(self) -> Tensor:
        return self.codes + self.look_in(self.looks)

    def _head(self) -> Tensor:
        return self.core.head.weight + 0.25 * self.look_out(self.looks)

    def _hidden(self, cells: Tensor, tokens: Tensor, groups: Tensor | None) -> Tensor:
        """What predicts each cell, from the places' and tokens' vectors; [batch, cells, width]."""
        x = cells + F.pad(tokens[:, :-1], (0, 0, 1, 0))
        return self.core.hidden(x, self.rotation, self.attend)

    def logits(self, words: Tensor, codes: Tensor, groups: Tensor | None = None) -> Tensor:
        """Term ids [batch, words] (-1 pads) and codes [batch, cells] -> [batch, cells, vocab]."""
        tokens = F.embedding(codes, self._code_table())
        hidden = self._hidden(self.positions + self.sketcher(words), tokens, groups)
        return F.linear(hidden, self._head(), self.core.head.bias)

    def forward(
        self,
        words: Tensor,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor,
        groups: Tensor | None = None,
    ) -> Tensor:
        """The mean cross-entropy against soft targets; see `Corpus` for the shapes."""
        return self.cross_entropy(self.logits(words, inputs, groups), targets, weights)

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """The weights of a model folder."""
        return self.core.state_dict() | {
            "head.weight": self._head(),
            "codes": self._code_table(),
            "positions": self.positions.data,
        }

    @torch.no_grad()
    def start_from(self, model: MiniModel) -> None:
        """Take a model's weights. With no new word to learn, the two go on sharing their words."""
        self._load(self._inherited(model))
        self._load_words(model.sketcher)
        self.sketcher.requires_grad_(len(self.sketcher.vectors) > len(model.sketcher.vectors))

    def _load_words(self, sketcher: Sketcher) -> None:
        """New terms follow the known ones, and keep their random rows."""
        for name, weight in sketcher.state_dict().items():
            self.sketcher.get_parameter(name)[: len(weight)] = weight

    def _inherited(self, model: MiniModel) -> dict[str, Tensor]:
        weights = {name: weight.float() for name, weight in model.core_weights()} | model.tables
        return weights | {"codes": weights["codes"][: model.core.vocab_size]}

    def _load(self, weights: dict[str, Tensor]) -> None:
        """Undo `export`."""
        self.core.load_state_dict({name: weights[name] for name in self.core.state_dict()})
        self.codes[: len(weights["codes"])] = weights["codes"]
        self.positions.copy_(weights["positions"])
        self.look_in.weight.zero_()


class QueryGenerator(Generator):
    """Learns to answer position queries, as in Locality-aware Parallel Decoding.

    A picture is one sequence: the prompt's slot, every cell's token, then every cell's query.
    """

    def __init__(self, recipe: Recipe, codebook: Tensor, terms: int) -> None:
        super().__init__(recipe, codebook, terms)
        self.query = nn.Parameter(torch.zeros(1, recipe.width))
        cells = grid_rotations(recipe.grid, recipe.grid, HEAD_SIZE)
        self.rotation = torch.cat((cells[:1], cells, cells))[None]

    @torch.no_grad()
    def start_from(self, model: MiniModel) -> None:
        super().start_from(model)
        if model.kind == "queries":
            self.query.copy_(model.tables["codes"][-1:])

    def _hidden(self, cells: Tensor, tokens: Tensor, groups: Tensor | None) -> Tensor:
        assert groups is not None
        known = F.pad(groups, (1, 0), value=-1)
        count, own = known.shape[1], groups[:, None, :, None]
        of_tokens = known[:, None, None] <= known[:, None, :, None]
        of_queries = torch.cat((known[:, None, None] < own, groups[:, None, None] == own), dim=-1)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # Two calls, as no token sees a query: that spares a quarter of the work.
            q, k, v = (x[:, :, :count] for x in (queries, keys, values))
            first = F.scaled_dot_product_attention(q, k, v, of_tokens)
            second = F.scaled_dot_product_attention(queries[:, :, count:], keys, values, of_queries)
            return torch.cat((first, second), dim=2)

        x = torch.cat((cells[:, :1], cells + tokens, cells + self.query), dim=1)
        return self.core.hidden(x, self.rotation, [attend] * len(self.core.layers))[:, count:]

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        return super().export() | {"codes": torch.cat((self._code_table(), self.query))}
