"""Streams pictures through an extractor, never the same picture twice."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vargen.metrics.cache import FeatureCache
from vargen.metrics.records import Records
from vargen.metrics.sources import ImageSet, Loader
from vargen.utils.errors import VargenError

BATCH = 32
BATCH_PIXELS = 2**25  # a batch of large photographs ends early
MAX_CROP = 4096
Progress = Callable[[str, int, int], None]  # what is under way, how much is done, and of how much


@dataclass(frozen=True)
class Extractor:
    """A network with its preprocessing.

    Attributes:
        weights: A digest of the weights.
        distance: What its Fréchet distance may be called. Only the published Inception's is FID.
        prepare: An RGB picture -> float32 [3, height, width].
        embed: [images, 3, height, width] on `device` -> [images, width].
        classifier: For the Inception Score, [classes, width].
        spatial: The same network, read at the layer that sFID uses.
        former_weights: Gives the digests that earlier releases recorded for the same weights.
    """

    name: str
    resize: str
    weights: str
    distance: str
    width: int
    device: torch.device
    prepare: Callable[[Image.Image], Tensor]
    embed: Callable[[Tensor], Tensor]
    classifier: Tensor | None = None
    spatial: Extractor | None = None
    former_weights: Callable[[], set[str]] = lambda: set()


def no_progress(_what: str, _done: int, _total: int) -> None:
    """Report to nobody."""


def crop_square(image: Image.Image, side: int) -> Image.Image:
    """The centre square, resized by Lanczos, as the COCO protocol has it."""
    short = min(image.size)
    left, top = (image.width - short) // 2, (image.height - short) // 2
    square = image.crop((left, top, left + short, top + short))
    return square.resize((side, side), Image.Resampling.LANCZOS)


def extract(
    extractor: Extractor,
    images: ImageSet,
    crop: int | None = None,
    progress: Progress = no_progress,
) -> tuple[np.ndarray, Records]:
    """The pictures' features, float32 [images, features], and what they record."""
    cache = FeatureCache(extractor.weights, re.sub(r"[^\w-]", "_", extractor.name)[:60])
    features = np.empty((images.count, extractor.width), np.float32)
    done, records = 0, images.new_records()
    threads = min(torch.get_num_threads(), 8)
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(images, crop, pool, threads):
            known = cache.read([key for key, _ in batch])
            fresh = _embed(extractor, {k: image for k, image in batch if k not in known}, pool)
            cache.write(fresh)
            known |= fresh
            features[done : done + len(batch)] = [known[key] for key, _ in batch]
            for _, image in batch:
                records.add(image)
            done += len(batch)
            progress(f"{extractor.name} of {images.name}", done, images.count)
    return features, records


def _batches(
    images: ImageSet, crop: int | None, pool: Executor, threads: int
) -> Iterator[list[tuple[bytes, Image.Image]]]:
    def read(load: Loader) -> tuple[bytes, Image.Image]:
        image = crop_square(load(), crop) if crop else load()
        return hashlib.sha256(str(image.size).encode() + image.tobytes()).digest(), image

    loaders = images.loaders()
    batch: list[tuple[bytes, Image.Image]] = []
    while few := [load for _, load in zip(range(threads), loaders, strict=False)]:
        batch += pool.map(read, few)
        if len(batch) >= BATCH or sum(i.width * i.height for _, i in batch) > BATCH_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch


@torch.no_grad()
def _embed(
    extractor: Extractor, pictures: Mapping[bytes, Image.Image], pool: Executor
) -> dict[bytes, np.ndarray]:
    # A network that resizes inside takes one size at a time.
    by_size: dict[torch.Size, dict[bytes, torch.Tensor]] = defaultdict(dict)
    for key, x in zip(pictures, pool.map(extractor.prepare, pictures.values()), strict=True):
        by_size[x.shape][key] = x
    vectors: dict[bytes, np.ndarray] = {}
    for group in by_size.values():
        batch = torch.stack(list(group.values())).to(extractor.device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 moves FID
            embedded = extractor.embed(batch).float().cpu().numpy()
        if not np.isfinite(embedded).all():
            raise VargenError(
                f"{extractor.name} gave features that are not finite. Check its weights."
            )
        vectors.update(zip(group, embedded, strict=True))
    return vectors
