"""A real transformer with random weights, small enough that its pictures can be enumerated."""

from dataclasses import replace

import torch

from vargen import VargenPipeline
from vargen.models.base import Conditioning, Embedder, Model, Prefix
from vargen.models.layout import Layout
from vargen.models.transformer.core import CoreConfig, Transformer
from vargen.models.transformer.rotary import sequence_rotations
from vargen.tokenizers.patches import PatchTokenizer
from vargen.utils.sampling import Sampling


class Toy(Model):
    """A prompt has one token for each character, and its unconditional row is shorter."""

    name, examples, scale = "toy", ("a", "bcd"), 2

    def __init__(self, rows=2, columns=3, vocab=3, end_of_line=False, seed=0, sharp=0.5, **shape):
        sizes = {
            "width": 16,
            "layers": 2,
            "heads": 2,
            "kv_heads": 1,
            "head_size": 8,
            "ffn_width": 24,
        }
        self.core = CoreConfig(vocab_size=vocab, **sizes | shape)
        self.grid, self.end_of_line = (rows, columns), end_of_line
        self.defaults = Sampling(guidance_scale=2.0, temperature=1.3)
        generator = torch.Generator().manual_seed(seed)
        self.weights = {}
        for name, size in self.core.shapes().items():
            values = torch.randn(size, generator=generator)
            self.weights[name] = values / size[1] ** 0.5 if len(size) > 1 else 1 + values / 10
        self.weights["head.weight"] *= 2 * sharp
        self.table = torch.randn(vocab + 129, self.core.width, generator=generator)
        self.codes, self.letters, self.newline = self.table.split([vocab, 128, 1])

    def core_weights(self):
        return iter(self.weights.items())

    def layout(self, height=None, width=None):
        return Layout(*self.grid, self.end_of_line)

    def embedder(self, layout):
        return Embedder(
            layout, self.codes, end_of_line=self.newline[0] if self.end_of_line else None
        )

    def rotations(self, layout, prefix_length):
        return sequence_rotations(prefix_length + layout.length, self.core.head_size, 100.0)

    def prefix(self, text):
        letters = self.letters[list(text.encode())]
        return Prefix(letters, torch.arange(len(text)), len(text), condition=letters[0])

    def condition(self, prompt, negative, layout):
        return Conditioning(len(prompt), lambda: (self.prefix(prompt), self.prefix("_")))

    def load_tokenizer(self):
        tokenizer = PatchTokenizer(self.core.vocab_size, self.scale, 4, 1)
        tokenizer.codebook.normal_(generator=torch.Generator().manual_seed(0))
        return tokenizer

    def plain_core(self):
        """The same core as a module, to be run with no engine and no cache."""
        core = Transformer(self.core)
        core.load_state_dict(self.weights)
        return core.requires_grad_(False)


class Laden(Toy):
    """Its inputs have every part that a family may add to a code's embedding."""

    prompts_every_position = True

    def __init__(self, **options):
        super().__init__(**{"modulation": "own", "end_of_line": True} | options)

    def embedder(self, layout):
        return Embedder(layout, self.codes.half(), self.letters[32:], self.newline[0])

    def condition_offsets(self):
        return self.letters / 4

    def prefix(self, text):
        vectors = self.letters[len(text) :][: self.layout().length]
        return replace(super().prefix(text), vectors=vectors)


def toy_pipeline(precision="fp32", **options):
    return VargenPipeline(Toy(**options), device="cpu", precision=precision)
