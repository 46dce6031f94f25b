"""The prompt that each image of a set is scored against."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from vargen.data.pairing import RECORDED, Images, pair_captions
from vargen.data.records import Caption
from vargen.data.text import tidy_prompt
from vargen.metrics.sources import ImageSet
from vargen.utils.errors import VargenError, quoted, some, warn

_CLASS_ID = re.compile(r"\s*n?\d+\s*")


class Captioned(NamedTuple):
    """The images that have a prompt, their prompts, and what they were paired `by`."""

    images: ImageSet
    prompts: list[str]
    by: str

    def __str__(self) -> str:
        first = quoted(self.images.files[0]) if self.images.files else "the first"
        return (
            f"Paired {self.images.count:,} images with prompts by {self.by}: "
            f"{first} with {quoted(self.prompts[0])}."
        )

    def spread(self, every: ImageSet) -> Sequence[str | None]:
        """A prompt, or None, for every image of the whole set."""
        if self.images.count == every.count:
            return self.prompts
        return list(map(dict(zip(self.images.files, self.prompts, strict=True)).get, every.files))


def caption_images(images: ImageSet, captions: Sequence[Caption] | None) -> Captioned:
    """With no captions, each image gets the prompt that it records."""
    recorded = images.recorded_prompts()
    if captions is not None:
        found = _paired(images, captions, recorded)
    elif recorded is not None:
        found = Captioned(images, recorded, RECORDED)
    else:
        raise VargenError(
            f"Not every image in {images.name} records a prompt. Pass --prompts FILE."
        )
    if all(map(_CLASS_ID.fullmatch, found.prompts)):
        raise VargenError(
            f"The prompts of {images.name} are class ids, such as {quoted(found.prompts[0])}, "
            "which mean nothing to CLIP. Pass one caption an image with --prompts FILE."
        )
    return found


def _paired(images: ImageSet, captions: Sequence[Caption], recorded: list[str] | None) -> Captioned:
    known = Images(images.name, images.count, images.files, images.root, recorded)
    rows, by = pair_captions(known, captions)
    texts = {index: [captions[at].prompt for at in ats] for index, ats in rows.items()}
    used = {at for ats in rows.values() for at in ats}
    if bare := [file for index, file in enumerate(images.files) if index not in rows]:
        warn(f"Left out {len(bare):,} of the images, which no caption names: {some(bare)}.")
    if by == RECORDED:  # a list may repeat a prompt
        drawn = {tidy_prompt(captions[at].prompt) for at in used}
        used = {at for at, one in enumerate(captions) if tidy_prompt(one.prompt) in drawn}
    if idle := [x.names.get(by, x.prompt) for at, x in enumerate(captions) if at not in used]:
        warn(f"Left out {len(idle):,} of the captions, whose images are missing: {some(idle)}.")
    if many := [images.files[index] for index, each in texts.items() if len({*each}) > 1]:
        warn(f"Of several captions for one image, the longest is used: {some(many)}.")
    return Captioned(images.select(list(rows)), [max(each, key=len) for each in texts.values()], by)
