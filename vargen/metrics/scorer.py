"""Compares sets of pictures under one protocol."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vargen.data.text import tidy_prompt
from vargen.metrics.arrays import array_headers, image_key
from vargen.metrics.estimate import Estimate
from vargen.metrics.extractors import INCEPTIONS, Extractor
from vargen.metrics.features import MAX_CROP, Progress, extract, no_progress
from vargen.metrics.frechet import frechet_distance, paired_frechet_distance
from vargen.metrics.inception import SPATIAL_WIDTH
from vargen.metrics.inception_score import inception_score
from vargen.metrics.pairwise import (
    NEIGHBOURS,
    Groups,
    count_twins,
    kernel_distance,
    precision_recall,
    too_alike,
    twin_groups,
)
from vargen.metrics.sources import ImageSet, open_images
from vargen.metrics.statistics import Protocol, Statistics, holds_statistics, read_statistics
from vargen.utils.errors import VargenError, VargenWarning

PUBLISHED_SAMPLES = 5000  # the smallest set that papers use: COCO's val2017
USUAL_COPIES = 0.1  # the share that passes unremarked, as collections of photographs have a few


@dataclass(frozen=True)
class Scorer:
    """An extractor, after an optional centre crop to `crop` pixels.

    Attributes:
        sfid: Also measure sFID, which takes a second, shorter pass through Inception.
    """

    extractor: Extractor
    crop: int | None = None
    progress: Progress = no_progress
    sfid: bool = False

    def __post_init__(self) -> None:
        if self.crop is not None and not 1 <= self.crop <= MAX_CROP:
            raise VargenError(f"crop must be from 1 to {MAX_CROP} pixels, not {self.crop}.")
        if self.sfid and self.extractor.name not in INCEPTIONS:
            raise VargenError(
                f"sFID is defined on Inception, not on {self.extractor.name}. "
                "Use --features inception-legacy-tensorflow, as ADM does, or omit --sfid."
            )

    @property
    def protocol(self) -> Protocol:
        """What makes its numbers comparable with others."""
        first = f"centre crop and Lanczos to {self.crop}, then " if self.crop else ""
        return Protocol(self.extractor.name, self.extractor.weights, first + self.extractor.resize)

    def describe(self, images: ImageSet) -> Statistics:
        """Extract the features of some pictures."""
        features, records = extract(self.extractor, images, self.crop, self.progress)
        spatial, device = None, self.extractor.device
        if self.sfid and self.extractor.spatial is not None:
            spatial = Scorer(self.extractor.spatial, self.crop, self.progress).describe(images)
        return Statistics(
            images.name,
            images.count,
            features,
            device=device,
            spatial=spatial,
            prompts=records.prompts,
            seeds=records.seeds,
        )

    def read(self, path: Path) -> Statistics:
        """The statistics of a folder, a zip, an `.npz` of pictures or a file of statistics."""
        stored, images = self.open(path)
        if images is None:
            assert stored is not None
            return replace(stored, device=self.extractor.device)
        # ADM's reference holds both: its statistics cover more pictures than it contains.
        fresh = self.describe(images)
        if stored is None:
            return fresh
        spatial = stored.spatial or fresh.spatial
        return replace(fresh, count=stored.count, stored=stored.gaussian, spatial=spatial)

    def open(self, path: Path) -> tuple[Statistics | None, ImageSet | None]:
        """A path's usable statistics and its pictures, checked but not yet extracted."""
        if not holds_statistics(path):
            return None, _at_least_two(open_images(path))
        stored, protocol = read_statistics(path, self.sfid)
        images = _at_least_two(open_images(path)) if image_key(array_headers(path)) else None
        if not (conflict := self._conflict(stored, protocol)):
            return stored, images
        if images is None:
            raise VargenError(
                f"{conflict} Give the pictures instead, or the matching --features and --crop."
            )
        _warn(f"{conflict} Using its {images.count} pictures instead.")
        return None, images

    def _conflict(self, stored: Statistics, protocol: Protocol) -> str | None:
        ours, width = self.protocol, len(stored.gaussian.mean)
        if protocol.weights not in ("", ours.weights) and protocol.features == ours.features:
            former = protocol.weights in self.extractor.former_weights()
            protocol = replace(protocol, weights=ours.weights) if former else protocol
        if protocol.features and protocol not in (ours, Protocol(ours.features)):
            return f"The statistics in {stored.name} come from {protocol}, not from {ours}."
        if width != self.extractor.width:
            return (
                f"The statistics in {stored.name} have {width} features, and {ours.features} "
                f"has {self.extractor.width}."
            )
        return None

    def compare(self, sample: Statistics, reference: Statistics | None) -> dict[str, Estimate]:
        """The metrics that can be had from what is known of the two sets.

        A reference drawn from the sample's prompts gives no precision and recall: see
        `shared_prompts_warning`.
        """
        scores = {}
        if reference is not None:
            whole = sample.features is not None and len(sample.features) == sample.count
            scores["frechet_distance"] = frechet_distance(
                sample.gaussian, reference.gaussian, sample.features if whole else None
            )
            if self.sfid:
                scores |= _sfid(sample, reference)
            if sample.cloud is not None and reference.cloud is not None:
                twins = _twins(sample, reference)
                left_out = twins or _seed_twins(sample, reference)
                scores["kid"] = kernel_distance(sample.cloud, reference.cloud, twins=left_out)
                telling = twins is None or reference.captioned
                if telling and min(len(sample.cloud), len(reference.cloud)) > NEIGHBOURS:
                    pair = precision_recall(sample.cloud, reference.cloud)
                    scores["precision"], scores["recall"] = pair
        if sample.features is not None and self.extractor.classifier is not None:
            scores["inception_score"] = inception_score(sample.features, self.extractor.classifier)
        return scores

    def compare_paired(self, sample: Statistics, reference: Statistics) -> dict[str, Estimate]:
        """As `compare`, for two generated sets in which image i has the same prompt.

        Precision and recall are left out: each image has a near twin, so both tend to 1.
        """
        assert sample.cloud is not None and reference.cloud is not None
        scores = {"kid": kernel_distance(sample.cloud, reference.cloud, paired=True)}
        pairs = {
            "frechet_distance": (sample, reference),
            "sfid": (sample.spatial, reference.spatial),
        }
        for key, (ours, theirs) in pairs.items():
            if ours and theirs and ours.features is not None and theirs.features is not None:
                scores[key] = paired_frechet_distance(ours.features, theirs.features)
        return scores | self.compare(sample, None)

    def provenance(self, samples: int | None, reference: Statistics | None) -> dict[str, object]:
        """What must be quoted beside the numbers."""
        return {
            "distance": self.extractor.distance,
            "features": self.protocol.features,
            "weights": self.protocol.weights,
            "resize": self.protocol.resize,
            "samples": samples,
            "reference": reference and reference.name,
            "reference_samples": reference and reference.count,
        }


def _sfid(sample: Statistics, reference: Statistics) -> dict[str, Estimate]:
    ours, theirs = sample.spatial, reference.spatial
    if ours is None or theirs is None:
        lacking = sample.name if ours is None else reference.name
        _warn(f"No sFID: {lacking} has no mu_s and sigma_s. Save it with --sfid, or give images.")
        return {}
    if not len(ours.gaussian.mean) == len(theirs.gaussian.mean) == SPATIAL_WIDTH:
        raise VargenError(
            f"mu_s in {sample.name} and {reference.name} should have {SPATIAL_WIDTH} values. "
            "Make the files again, or omit --sfid."
        )
    return {"sfid": frechet_distance(ours.gaussian, theirs.gaussian, ours.features)}


def titles(distance: str) -> dict[str, str]:
    """What to call each metric, given an extractor's name for its Fréchet distance."""
    return {
        "frechet_distance": distance,
        "sfid": "sFID" if distance == "FID" else f"s{distance}",
        "kid": "KID" if distance == "FID" else distance.replace("FD", "KD", 1),
        "precision": "Precision",
        "recall": "Recall",
        "inception_score": "Inception Score",
        "clip_score": "CLIP score",
        "hps_v2": "HPS v2",
        "hps_v2_1": "HPS v2.1",
    }


def check_source(path: Path) -> None:
    """Refuse a path that holds neither pictures nor statistics, without loading a network."""
    if not holds_statistics(path):
        open_images(path)


def small_sample_warning(*counts: int | None) -> str | None:
    """What to tell the user if a set is too small to compare with published figures."""
    least = min((count for count in counts if count), default=PUBLISHED_SAMPLES)
    if least >= PUBLISHED_SAMPLES:
        return None
    return (
        f"{least} images are too few to compare with published figures, which use 5,000 to 50,000. "
        "The Fréchet distance rises as a sample shrinks: compare only at equal counts."
    )


def shared_prompts_warning(sample: Statistics, reference: Statistics) -> str | None:
    """What to tell the user if both sets are known, or seen, to come from the same prompts."""
    if _twins(sample, reference) is not None:
        if reference.captioned:
            return (
                f"{reference.name} is captioned with the same prompts. The kernel distance leaves "
                "out those pairs. The other figures are too good, unless it holds photographs."
            )
        return (
            f"{reference.name} was drawn from the same prompts, so images have near twins. The "
            "kernel distance leaves out those pairs; precision and recall, which they push to 1, "
            "are omitted; and the Fréchet distance is lower than it would be against other prompts."
        )
    if _seed_twins(sample, reference) is not None:
        return (
            f"{reference.name} was drawn from the same prompt and seeds, so images may have near "
            "twins. The kernel distance leaves out those pairs, but the other figures may be too "
            "good. Draw the reference with another --seed."
        )
    if not (sample.cloud and reference.cloud):
        return None
    if count := count_twins(sample.cloud, reference.cloud):
        sign = f"{count:,} images have a near twin in {reference.name}"
    elif too_alike(sample.cloud, reference.cloud):
        sign = f"The kernel distance to {reference.name} is far below zero"
    else:
        return None
    return (
        f"{sign}, as if both sets came from the same prompts or originals. That makes both "
        "distances, precision and recall too good. Use a reference of other prompts, or give both "
        "sets theirs: pass --prompts, here and when saving the reference with --save-stats."
    )


def shared_images_warning(sample: Statistics, reference: Statistics) -> str | None:
    """What to tell the user if some images are in both sets."""
    if sample.features is None or reference.features is None:
        return None
    theirs = set(_row_hashes(reference.features))
    if not (count := sum(row in theirs for row in _row_hashes(sample.features))):
        return None
    return (
        f"{count:,} images are in both sets, which makes every figure too good. "
        f"Check that {sample.name} and {reference.name} do not overlap."
    )


def copied_images_warning(images: Statistics) -> str | None:
    """What to tell the user if a set repeats its images, as an export of one a caption does."""
    if images.features is None or any(images.seeds):  # `Records` tells copies from like draws
        return None
    total = len(images.features)
    copies = total - len(set(_row_hashes(images.features)))
    if copies <= USUAL_COPIES * total:
        return None
    return (
        f"{copies:,} of the {total:,} images in {images.name} are copies of others, which raises "
        "the kernel distance and lowers precision or recall. Keep one of each, unless the model "
        "drew them so."
    )


def _row_hashes(features: np.ndarray) -> list[int]:
    """Copies of an image have the same features, bit for bit."""
    return [hash(row.tobytes()) for row in features]


def _twins(sample: Statistics, reference: Statistics) -> Groups | None:
    ours, theirs = ([p and tidy_prompt(p) for p in one.prompts] for one in (sample, reference))
    return twin_groups(ours, theirs, (sample.seeds, reference.seeds))


def _seed_twins(sample: Statistics, reference: Statistics) -> Groups | None:
    """Where a single prompt makes no twins, a seed's noise still does."""

    def draws(one: Statistics) -> list[str | None]:
        pairs = zip(one.prompts, one.seeds, strict=False)
        return [prompt and seed and f"{seed} {tidy_prompt(prompt)}" for prompt, seed in pairs]

    return twin_groups(draws(sample), draws(reference))


def _at_least_two(images: ImageSet) -> ImageSet:
    if images.count < 2:
        raise VargenError(f"{images.name} holds one image. A distribution needs at least two.")
    return images


def _warn(message: str) -> None:
    warnings.warn(message, VargenWarning, stacklevel=3)
