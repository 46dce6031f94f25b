"""The quality side of a benchmark: everything that looks at the finished images."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from vargen import metrics
from vargen.benchmark.folder import RunStore
from vargen.benchmark.plan import NO_FEATURES, Plan
from vargen.metrics.features import Progress
from vargen.utils.errors import VargenWarning

OWN_REFERENCE = "ar at other seeds"
OWN_REFERENCE_NOTE = (
    "The reference is ar at other seeds, so the ar row is the noise floor: the distance between "
    "two samples of one distribution. The sets share their prompts, so the kernel distance leaves "
    "out the pairs that match, and precision and recall, which those would push to 1, are omitted."
)
UNLIKE_REFERENCES_NOTE = (
    "Each model or sampling value has its own ar as reference, so distances do not compare between "
    "them: the less varied the images, the lower the distance. To compare them, pass --reference."
)


class Evaluator:
    """Loads its networks and reads the reference at once, so that a run fails before it draws."""

    def __init__(self, plan: Plan, device: torch.device, progress: Progress) -> None:
        self._notes: list[str] = []
        self._progress = progress
        self._scorer = self._reference = None
        self._judges: list[metrics.PromptScorer] = []
        if plan.reference is not None:
            metrics.check_source(plan.reference)
        if plan.features not in (None, NO_FEATURES):
            try:
                network = metrics.load_extractor(str(plan.features), plan.features_weights, device)
            except metrics.UnavailableError as error:
                raise metrics.UnavailableError(
                    f"{error} With --features none, only speed and fidelity to the model are "
                    "measured. Nothing has been drawn."
                ) from error
            self._scorer = metrics.Scorer(network, plan.crop, progress, bool(plan.sfid))
        if plan.hps or plan.hps_weights:
            self._judges.append(metrics.Hps(plan.hps_weights or "v2", device))
        if self._scorer and plan.reference is not None:
            self._reference = self._scorer.read(plan.reference)
            if warning := metrics.copied_images_warning(self._reference):
                self._note(warning)
        if plan.clip and self._scorer:
            try:
                clip = metrics.Clip(plan.clip_model, plan.clip_weights, plan.clip_prefix, device)
                self._judges.append(clip)
            except metrics.UnavailableError as error:
                self._note(f"CLIP score is not measured. {error}")

    def score(
        self, stores: Sequence[RunStore], own_reference: RunStore | None, prompts: Sequence[str]
    ) -> None:
        """Write the metrics of stores that share their seeds and sampling into their records."""
        scorer, reference = self._scorer, self._reference
        protocol: dict[str, Any] = {}
        if scorer is not None:
            if own_reference is not None:
                reference = replace(scorer.describe(own_reference.images()), name=OWN_REFERENCE)
            assert reference is not None
            protocol = scorer.provenance(len(prompts), reference)
            if own_reference is None:  # tells two of one name apart; a digest would follow rounding
                protocol["reference_variance"] = float((reference.gaussian.root**2).sum())
            if warning := metrics.small_sample_warning(len(prompts), reference.count):
                self._note(warning)
        for judge in self._judges:
            protocol |= judge.provenance
        for store in stores:
            scores = {}
            if scorer is not None and reference is not None:
                sample = scorer.describe(store.images())
                if own_reference is not None:
                    scores = scorer.compare_paired(sample, reference)
                else:
                    scores = scorer.compare(sample, reference)
                    for check in (metrics.shared_prompts_warning, metrics.shared_images_warning):
                        if warning := check(sample, reference):
                            self._note(warning)
            for judge in self._judges:
                each = judge.scores(store.images(), prompts, self._progress)
                scores[judge.key] = metrics.Estimate.mean_of(each)
            # With each image's influence, a report can pair any two methods later.
            stored = {
                key: [score.value, None if score.influence is None else score.influence.tolist()]
                for key, score in scores.items()
            }
            notes = self._notes + [OWN_REFERENCE_NOTE] * (own_reference is not None)
            about = {"count": store.count, "protocol": protocol, "notes": notes}
            store.write("scores", about | {"scores": stored})

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            warnings.warn(text, VargenWarning, stacklevel=2)
