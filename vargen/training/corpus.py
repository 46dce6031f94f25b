"""Pictures and captions as tensors, and the random batches drawn from them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vargen.acceleration.schedules.lpd_orders import lpd_sizes
from vargen.models.conditioning.words import Terms, Vocabulary
from vargen.tokenizers.patches import nearest_codes, to_patches
from vargen.training.recipe import PATCH, Recipe

MAX_CAPTION_WORDS = 64
KMEANS_IMAGES = 20_000
KMEANS_PATCHES = 300_000
KMEANS_ROUNDS = 12
SEEDING_PATCHES = 60_000
TARGET_CODES = 8
LPD_STEPS = (8, 12, 16, 20, 24, 32, 64, 128, 256)  # as in the paper


def views(image: Image.Image, recipe: Recipe) -> list[Tensor]:
    """A picture's centre square, and perhaps its mirror image; each uint8 [3, size, size]."""
    square = ImageOps.fit(image, (recipe.size, recipe.size), Image.Resampling.LANCZOS)
    view = torch.from_numpy(np.array(square)).permute(2, 0, 1)
    return [view, view.flip(-1)] if recipe.mirror else [view]


def signed(pixels: Tensor) -> Tensor:
    """Bytes -> floats in [-1, 1]."""
    return pixels / 127.5 - 1


def fit_codebook(pixels: Tensor, codes: int, generator: torch.Generator) -> Tensor:
    """K-means over the patches of uint8 [images, 3, H, W]; returns [codes, patch size]."""
    if len(pixels) > KMEANS_IMAGES:
        pixels = pixels[torch.randperm(len(pixels), generator=generator)[:KMEANS_IMAGES]]
    patches = to_patches(pixels, PATCH).flatten(0, 2)
    patches = signed(patches[torch.randperm(len(patches), generator=generator)[:KMEANS_PATCHES]])
    # k-means++ seeding, or the plain background would take half of the codes.
    some = patches[:SEEDING_PATCHES]
    centres = [some[0]]
    gaps = torch.full((len(some),), torch.inf)
    for _ in range(codes - 1):
        gaps = torch.minimum(gaps, torch.cdist(some, centres[-1][None]).squeeze(1))
        centres.append(some[int(torch.multinomial(gaps + 1e-9, 1, generator=generator))])
    codebook = torch.stack(centres)
    for _ in range(KMEANS_ROUNDS):
        owner = nearest_codes(patches, codebook, 1)[1].squeeze(1)
        counts = torch.bincount(owner, minlength=codes).unsqueeze(1)
        sums = torch.zeros_like(codebook).index_add_(0, owner, patches)
        codebook = torch.where(counts > 0, sums / counts.clamp(min=1), codebook)
    return codebook


@dataclass
class Batch:
    """One step's pictures.

    Attributes:
        pictures: Indices into the corpus, [batch].
        words: Term ids padded with -1, [batch, words]. All -1 is the unconditional prompt.
        inputs: Codes to feed, [batch, cells].
        targets: Each cell's nearest codes, [batch, cells, near].
        weights: Their probabilities, [batch, cells, near].
    """

    pictures: Tensor
    words: Tensor
    inputs: Tensor
    targets: Tensor
    weights: Tensor


class Corpus:
    """The training set. A batch depends on the step alone, so a run can resume.

    Each batch is tokenized as it is drawn. That is a small part of a step, while a large set would
    take minutes and gigabytes at every start.
    """

    def __init__(
        self, pixels: Tensor, captions: list[str], terms: Terms, codebook: Tensor, recipe: Recipe
    ) -> None:
        """`pixels` are uint8 [pictures, 3, size, size], and have a caption each."""
        self.recipe = recipe
        self.pixels, self.codebook = pixels, codebook
        vocabulary, free = Vocabulary("", terms), set(terms.words)
        ids = {}
        for text in set(captions):
            named = vocabulary.read(text).terms
            late = [term for term in named if term in free][MAX_CAPTION_WORDS:]
            ids[text] = vocabulary.complete([*{*named} - {*late}])
        rows = [ids[text] for text in captions]
        # A group that a prompt may leave open is often left open in training too.
        self.dropout = torch.tensor(
            [
                0.0 if group.required or group.default else recipe.group_dropout
                for group in terms.groups.values()
                for _ in group.terms
            ]
            + [recipe.word_dropout] * len(terms.words)
        )
        self.words = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row or [-1]) for row in rows], True, -1
        )

    def batch(self, step: int, corruption: float, softness: float) -> Batch:
        """The batch of one step, with up to `corruption` of each picture's inputs replaced."""
        recipe, count = self.recipe, len(self.pixels)
        size, cells = recipe.batch_size, recipe.grid**2
        pictures = self._pictures(step * size, size)
        generator = torch.Generator().manual_seed(self._seed(0, step))

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator)

        others = torch.randint(count, (size,), generator=generator)
        replaced = uniform(size, cells) < corruption * uniform(size, 1).square()
        patches = self._patches(pictures)
        distances, targets = nearest_codes(patches, self.codebook, TARGET_CODES if softness else 1)
        # A patch that no code fits well is shared by several; a flat one keeps its own.
        misfits = distances / (distances[..., :1] + 0.02)
        weights = (-misfits / softness).softmax(-1) if softness else torch.ones_like(misfits)
        picks = torch.multinomial(weights.flatten(0, 1), 1, generator=generator)
        inputs = targets.gather(-1, picks.view(size, cells, 1)).squeeze(-1)
        if replaced.any():
            strays = self._patches(others)[replaced]
            inputs[replaced] = nearest_codes(strays, self.codebook, 1)[1].squeeze(-1)

        # Dropping words teaches "apple" from "red apple"; one word always stays.
        words = self.words[pictures]
        luck = uniform(*words.shape) * (words >= 0)
        kept = (luck >= self.dropout[words]) & (words >= 0)
        kept |= ~kept.any(1, keepdim=True) & (luck == luck.amax(1, keepdim=True))
        kept &= uniform(size, 1) >= recipe.prompt_dropout
        return Batch(pictures, torch.where(kept, words, -1), inputs, targets, weights)

    def groups(self, step: int) -> Tensor:
        """The group that draws each cell, in a random order and schedule; int64 [batch, cells]."""
        cells = self.recipe.grid**2
        generator = torch.Generator().manual_seed(self._seed(2, step))
        rows = []
        for pick in torch.randint(len(LPD_STEPS), (self.recipe.batch_size,), generator=generator):
            sizes = torch.tensor(lpd_sizes(cells, min(cells, LPD_STEPS[pick])))
            rows.append(torch.repeat_interleave(sizes)[torch.randperm(cells, generator=generator)])
        return torch.stack(rows)

    def _patches(self, pictures: Tensor) -> Tensor:
        """Indices [batch] -> [batch, cells, patch size]."""
        return to_patches(signed(self.pixels[pictures]), PATCH).flatten(1, 2)

    def _pictures(self, start: int, size: int) -> Tensor:
        """A stretch of the endless sequence of shuffled epochs."""
        count = len(self.pixels)
        epochs = [
            torch.randperm(count, generator=torch.Generator().manual_seed(self._seed(1, epoch)))
            for epoch in range(start // count, (start + size - 1) // count + 1)
        ]
        return torch.cat(epochs)[start % count :][:size]

    def _seed(self, stream: int, index: int) -> int:
        return int(np.random.SeedSequence([self.recipe.seed, stream, index]).generate_state(1)[0])
