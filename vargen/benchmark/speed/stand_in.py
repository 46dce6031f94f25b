"""The stand-in: a model that computes what `mini-photo` does, at the cost of a published shape.

Every channel, head, neuron and code is repeated, and each matrix is divided by the copies of its
inputs. The added layers write almost nothing, and the added codes are all but impossible. So drafts
pass as they do on `mini-photo`, while a step reads and multiplies as much as the published model's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.acceleration import Method, parse_method, ready_methods
from vargen.checkpoints.sources import Folder
from vargen.models.base import Conditioning, Embedder, Prefix, Prompt
from vargen.models.drafters.catalog import DRAFTERS
from vargen.models.drafters.corrector import STATES, CorrectorConfig, CorrectorNetwork
from vargen.models.drafters.folder import open_drafter
from vargen.models.layout import Layout
from vargen.models.loading import load_model
from vargen.pipeline import VargenPipeline
from vargen.runtime.drafts import SelfDrafting
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.errors import unknown

SOURCE = "mini-photo"
DRAFTER = "stand-in-drafter"
CODES = 16_384
# The scale of an added layer's output. Zeros would save a card power, and so raise its clock.
QUIET = 1e-4
COPY_LOGIT = -30.0  # of an added code, beside its original's; far lower would make denormals
COPY_DISTANCE = 3e-3  # from its original, so that the original comes first among neighbours
# By a fused matrix's name, how many matrices lie one above another in it, and side by side.
FUSED = {"qkv": (3, 1), "gate_up": (2, 1), "context": (1, STATES + 1)}
# The 15 copies of a draft are its nearest codes, so its 5 real neighbours take a k of 5 x 16.
LIKE_SOURCE = {"lantern++": "lantern++:k=80"}


@dataclass(frozen=True)
class Enlargement:
    """The copies of the width, and the layers, that cost what a published model does."""

    cost_of: str
    copies: int
    layers: int


SIZES = {
    "l": Enlargement("LlamaGen-L", 5, 28),
    "xl": Enlargement("LlamaGen-XL", 7, 34),
    "1b": Enlargement("Janus-Pro-1B", 11, 23),
}


def stand_in_pipeline(size: str, **options: Any) -> VargenPipeline:
    """A pipeline of the stand-in `l`, `xl` or `1b`. The options are `VargenPipeline`'s."""
    return VargenPipeline(StandIn(size), **options)


class StandIn(SelfDrafting):
    """It holds only the small model's weights, and enlarges each as a back end reads it.

    Attributes:
        originals: The small model's code for each of its own, int64 [CODES].
    """

    drafter_name = DRAFTER
    prompts_every_position = True

    def __init__(self, size: str) -> None:
        if size not in SIZES:
            raise unknown("stand-in", size, SIZES)
        self.size = SIZES[size]
        self.name = f"stand-in {size} (the cost of {self.size.cost_of}, the acceptance of {SOURCE})"
        small = self.small = load_model(SOURCE)
        self.defaults, self.examples = small.defaults, small.examples
        self.grid, self.scale = small.grid, small.scale
        repeated = ("width", "heads", "kv_heads", "ffn_width")
        wider: dict[str, Any] = {x: getattr(small.core, x) * self.size.copies for x in repeated}
        self.core = replace(small.core, layers=self.size.layers, vocab_size=CODES, **wider)
        # The first codes are the small model's, so a seed gives them the same noise. Each further
        # set is turned, so that a strided sample such as GSD's meets the codes that it would there.
        ids, count = torch.arange(CODES), small.code_count
        self.originals = (ids + 2 * (ids // count)) % count

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        small = {name: weight.float() for name, weight in self.small.core_weights()}
        bias = small["head.bias"][self.originals]
        bias[self.small.code_count :] += COPY_LOGIT
        small |= {"head.weight": small["head.weight"][self.originals], "head.bias": bias}
        for name, shape in self.core.shapes().items():
            weight = small.get(name)
            if weight is None:
                part = name.split(".", 2)[2]
                writes = part in ("out.weight", "down.weight")
                weight = small[f"layers.0.{part}"] * (QUIET if writes else 1)
            yield name, _enlarged(name, weight, shape)

    def drafter(self) -> CorrectorNetwork:
        """The small model's drafter, at the size that `vargen train-drafter` would give this."""
        entry = DRAFTERS[f"{SOURCE}-drafter"]
        small = open_drafter(Folder(entry.place), entry.alias, self.small).state_dict()
        with torch.device("meta"):
            large = CorrectorNetwork(CorrectorConfig.suiting(self))
        weights = {"kinds": self._wide(small.pop("kinds"))}
        weights["codes"] = small.pop("codes")[self.originals]
        for name, weight in small.items():
            weights[name] = _enlarged(name, weight, large.get_parameter(name).shape)
        large.load_state_dict(weights, assign=True)
        return large.eval().requires_grad_(False)

    def embedder(self, layout: Layout) -> Embedder:
        small = self.small.embedder(layout)
        assert small.learned_positions is not None
        codes = self._wide(small.codes[self.originals])
        return Embedder(layout, codes, self._wide(small.learned_positions))

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        return self.small.rotations(layout, prefix_length)

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        small = self.small.condition(prompt, negative, layout)

        def wide(prefix: Prefix) -> Prefix:
            assert prefix.vectors is not None
            embeddings, vectors = self._wide(prefix.embeddings), self._wide(prefix.vectors)
            return replace(prefix, embeddings=embeddings, vectors=vectors)

        def encode() -> tuple[Prefix, Prefix]:
            conditional, unconditional = small.encode()
            return wide(conditional), wide(unconditional)

        return Conditioning(small.length, encode)

    def load_tokenizer(self) -> ImageTokenizer:
        return _RepeatedCodes(self.small.tokenizer, self.originals)

    def default_methods(self) -> list[Method]:
        """Every method that suits it, and `exact` with its drafter too."""
        names = dict.fromkeys(("ar", "exact", f"exact:draft={DRAFTER}", *ready_methods(self)))
        return [parse_method(LIKE_SOURCE.get(name, name)) for name in names]

    def caveat(self, method: Method) -> str | None:
        """Why a method's steps here may differ from those on the small model."""
        notes = []
        copies = CODES // self.small.code_count
        if method.name.startswith("lantern"):
            notes.append(
                f"Each code has {copies - 1} copies, so k neighbours here are k/{copies} of "
                f"{SOURCE}'s. That matches lantern's default, but lantern++'s takes k=80."
            )
        if method.options.get("init") == "random" and not method.draft:
            notes.append(
                f"A random first guess is among {copies} times as many codes as on {SOURCE}, so it "
                "passes less often."
            )
        return " ".join(notes) or None

    def _wide(self, vectors: Tensor) -> Tensor:
        return vectors.repeat(1, self.size.copies)


def _enlarged(name: str, weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A weight of this shape that makes repeated outputs from repeated inputs."""
    rows = shape[0] // len(weight)
    if weight.ndim == 1:
        return weight.repeat(rows)
    columns = shape[1] // weight.shape[1]
    above, beside = FUSED.get(name.split(".")[-2], (1, 1))
    parts = (weight / columns).view(above, 1, len(weight) // above, beside, 1, -1)
    return parts.expand(-1, rows, -1, -1, columns, -1).reshape(shape)


class _RepeatedCodes(ImageTokenizer):
    """Each added code looks like its original, and lies just beside it."""

    originals: Tensor

    def __init__(self, small: ImageTokenizer, originals: Tensor) -> None:
        super().__init__()
        self.small, self.scale = small, small.scale
        self.register_buffer("originals", originals)

    def decode(self, codes: Tensor) -> Tensor:
        return self.small.decode(self.originals[codes])

    def encode(self, pixels: Tensor) -> Tensor:
        return self.small.encode(pixels)

    def code_vectors(self) -> Tensor:
        small = self.small.code_vectors()
        vectors = F.pad(small[self.originals], (0, 1))
        vectors[len(small) :, -1] = COPY_DISTANCE
        return vectors
