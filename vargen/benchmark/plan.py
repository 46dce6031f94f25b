"""What a benchmark draws and how it is judged: methods, sweeps, prompts and presets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vargen.acceleration import default_method, parse_method
from vargen.benchmark.defaults import Defaults
from vargen.benchmark.manifest import SEED_STRIDE
from vargen.benchmark.variants import Variant, expand, find_baseline
from vargen.engine.noise import MAX_SEED
from vargen.metrics.choice import require_features
from vargen.metrics.clip import MODEL, PREFIX, WEIGHTS
from vargen.metrics.extractors import INCEPTIONS
from vargen.models.base import Model
from vargen.models.conditioning.imagenet import CLASSES
from vargen.utils.errors import VargenError, unknown
from vargen.utils.limits import MAX_IMAGES
from vargen.utils.sampling import check_number

DEFAULT_IMAGES = 256
MAX_REPEATS = 100
NO_FEATURES = "none"


@dataclass(frozen=True)
class Plan:
    """A benchmark. What is None comes from the preset, or else from the model.

    Attributes:
        methods: To set against `ar`. With none, the model's default is.
        sweeps: Each `key=value,value`, applied to the methods that take the key and leave it unset.
            Failing those, the key is a sampling option, and each value gets an `ar` of its own.
        prompts: Image i draws prompt i, wrapping around, with seed `seed + i`.
        options: For every call of the pipeline, such as `guidance_scale`.
        size: Resize the decoder's floats to this side before they become bytes, as ADM's users do.
        reference: Without one, `ar` draws a second set at the next seeds.
        features: An extractor's name, or `none` to measure only speed and the audit.
        repeats: Sets of seeds, each of `num_images`.
        baseline: The method that changes are paired with, in place of `ar`.
        fresh, redraw: Replace the whole run that the folder holds, or the methods of those names.
        export: `geneval` or `dpg`. They read more of `prompt_file`, where `prompts` came from.
    """

    methods: Sequence[str] = ()
    sweeps: Sequence[str] = ()
    prompts: Sequence[str | int] | None = None
    num_images: int | None = None
    shuffle: bool = False
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    batch_size: int | None = None
    latency_images: int = 8
    audit_images: int = 1024
    preset: str | None = None
    size: int | None = None
    export_npz: bool = False
    reference: Path | None = None
    features: str | None = None
    features_weights: Path | None = None
    crop: int | None = None
    clip: bool = True
    clip_model: str = MODEL
    clip_weights: str = WEIGHTS
    clip_prefix: str = PREFIX
    sfid: bool | None = None
    hps: bool = False
    hps_weights: str | None = None
    repeats: int = 1
    baseline: str | None = None
    fresh: bool = False
    redraw: Sequence[str] = ()
    export: Sequence[str] = ()
    prompt_file: Path | None = None
    column: str | None = None

    def checked(self) -> Plan:
        """The plan with its preset filled in. Refuses what is out of range."""
        check_number("repeats", self.repeats, 1, MAX_REPEATS, whole=True)
        check_number("seed", self.seed, 0, MAX_SEED - self.repeats * SEED_STRIDE, whole=True)
        check_number("latency_images", self.latency_images, 0, MAX_IMAGES, whole=True)
        check_number("audit_images", self.audit_images, 0, MAX_IMAGES, whole=True)
        if self.methods:
            self.variants(None, Defaults("cpu"))
        plan = self if self.preset is None else _with_preset(self, self.preset)
        count = plan.num_images
        if count is None:
            count = DEFAULT_IMAGES if plan.prompts is None else len(plan.prompts)
        count = check_number("num_images", count, 1, MAX_IMAGES, whole=True)
        if count < 2 and plan.features != NO_FEATURES:
            raise VargenError("The metrics need two images at least. Raise --num-images.")
        if plan.features == NO_FEATURES and plan.reference is not None:
            raise VargenError("--features none leaves --reference unused. Omit one of them.")
        if plan.features == NO_FEATURES and plan.sfid:
            raise VargenError("sFID needs Inception, not --features none. Omit one of them.")
        if plan.features is None and plan.reference is not None:
            require_features(plan.reference)
        return replace(plan, num_images=count, features=plan.features or "inception")

    def variants(self, model: Model | None, defaults: Defaults) -> tuple[list[Variant], str]:
        """The rows, and the baseline's method string. A baseline that is not listed is added."""
        texts = list(self.methods or ([default_method(model)] if model else []))
        layout = (
            model.layout(self.options.get("height"), self.options.get("width")) if model else None
        )
        wanted = str(parse_method(self.baseline or "ar"))
        variants = expand(texts, self.sweeps, model, layout, defaults.pin)
        if find_baseline(wanted, [str(one.method) for one in variants]) is None:
            variants = expand([wanted, *texts], self.sweeps, model, layout, defaults.pin)
        for key in variants[0].sampling:
            if self.options.get(key) is not None:
                raise VargenError(f"{key} is both set and swept. Omit --{key.replace('_', '-')}.")
        return variants, str(find_baseline(wanted, [str(one.method) for one in variants]))

    def prompt_list(self, examples: Sequence[str]) -> list[str | int]:
        """One prompt an image, for a checked plan."""
        prompts = list(examples if self.prompts is None else self.prompts)
        if not prompts:
            raise VargenError("There are no prompts to draw. Pass --prompts FILE.")
        return [prompts[index] for index in self.prompt_order(len(prompts))]

    def prompt_order(self, count: int) -> list[int]:
        """Which of `count` prompts each image draws."""
        assert self.num_images is not None
        # RandomState's stream is frozen, so a resumed run gets the same order.
        order = np.random.RandomState(0).permutation(count) if self.shuffle else np.arange(count)
        return np.resize(order, self.num_images).tolist()


@dataclass(frozen=True)
class Preset:
    """A published protocol. `prompts` and `reference` name the copies that the user supplies."""

    num_images: int
    prompts: str | None
    reference: str | None
    features: str = "inception"
    balanced: bool = False  # equally many of each class, at the model's own size


_ADM_FEATURES = "inception-legacy-tensorflow"
PRESETS = {
    "imagenet-50k": Preset(50_000, None, "ADM's VIRTUAL_imagenet256_labeled.npz", _ADM_FEATURES),
    "imagenet-50k-balanced": Preset(
        50_000, None, "ADM's ImageNet reference of the model's size", _ADM_FEATURES, True
    ),
    "coco-30k": Preset(30_000, "GigaGAN's coco_captions.csv", "COCO's val2014 folder"),
    "coco-val2017": Preset(5000, "COCO's captions_val2017.json", "COCO's val2017 folder"),
    "parti": Preset(1632, "PartiPrompts.tsv", None),
}
PRESET_SIDE = 256


def _with_preset(plan: Plan, name: str) -> Plan:
    if (preset := PRESETS.get(name.lower())) is None:
        raise unknown("preset", name, PRESETS)
    reference = None if plan.features == NO_FEATURES else preset.reference
    for option, needed in (("prompts", preset.prompts), ("reference", reference)):
        if needed and getattr(plan, option) is None:
            raise VargenError(f"The preset {name} needs your copy of {needed}. Pass --{option}.")
    count = preset.num_images if plan.num_images is None else plan.num_images
    check_number("num_images", count, 1, MAX_IMAGES, whole=True)
    if preset.prompts and plan.num_images is None and len(plan.prompts or ()) < count:
        raise VargenError(
            f"The preset {name} draws {count} prompts, not {len(plan.prompts or ())}. "
            f"Pass {preset.prompts}, or set --num-images."
        )
    plan = replace(plan, num_images=count, features=plan.features or preset.features)
    if preset.prompts:
        return replace(plan, crop=PRESET_SIDE if plan.crop is None else plan.crop)
    sfid = plan.features in INCEPTIONS if plan.sfid is None else plan.sfid
    plan = replace(plan, export_npz=True, clip=False, sfid=sfid)
    if preset.balanced:
        return replace(plan, prompts=plan.prompts or list(range(CLASSES)))
    classes = np.random.RandomState(plan.seed % 2**32).randint(CLASSES, size=count).tolist()
    return replace(plan, prompts=plan.prompts or classes, size=PRESET_SIDE)
