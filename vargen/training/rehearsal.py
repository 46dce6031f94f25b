"""A parent's own drawings, mixed into a fine-tune so that it keeps the subjects that it had.

Without them, a hundred steps on one subject turn every other into that one's texture. DreamBooth
(Ruiz et al., arXiv 2208.12242) calls this prior preservation.
"""

from __future__ import annotations

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from vargen.models.families.mini import MiniModel
from vargen.pipeline import VargenPipeline
from vargen.utils.errors import collected_warnings

MAX_DRAWINGS = 128
NAMED_SHARE = 0.4


def rehearsal_prompts(parent: MiniModel, captions: Iterable[str], seed: int) -> list[str]:
    """Some of the parent's subjects that the captions leave out, in its various groups' terms."""
    read, luck = parent.vocabulary.read, random.Random(seed)
    taught = {term for text in set(captions) for term in read(text).terms}
    left = [text for text in parent.examples if not taught.issuperset(read(text).terms)]
    prompts = []
    for text in luck.sample(left, min(len(left), MAX_DRAWINGS)):
        named = set(read(text).terms)
        groups = [group.terms for group in parent.config.terms.groups.values()]
        more = [luck.choice(list(terms)) for terms in groups if terms and named.isdisjoint(terms)]
        # A new subject gets the groups' defaults, so those need the most rehearsal.
        prompts.append(" ".join([text, *(term for term in more if luck.random() < NAMED_SHARE)]))
    return prompts


def with_rehearsal(
    pixels: Tensor, captions: list[str], parent: MiniModel, prompts: list[str], device: torch.device
) -> tuple[Tensor, list[str]]:
    """Images, uint8 [images, 3, size, size], and captions, with a drawing of each prompt added.

    A few images are repeated, so that they make at least half of the whole.
    """
    with collected_warnings([]):
        images = VargenPipeline(parent, device)(prompts, seed=0).images
    drawn = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    repeats = -(-len(prompts) // len(captions))
    return torch.cat([*[pixels] * repeats, drawn]), captions * repeats + prompts
