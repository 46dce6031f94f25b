"""`vargen score`: the metrics of a set of pictures."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, progress_bars, say
from vargen.data.prompts import read_captions
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import check_writable


def _option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Scoring")


LOG_SECONDS = 30
FEATURES_HELP = (
    "The extractor: inception (FID), inception-legacy-tensorflow, inception-legacy-pytorch, "
    "dinov2-small or dinov2-large."
)
Reference = Annotated[
    Path | None, _option("Real pictures (a folder, zip or .npz), or saved statistics.")
]
FeaturesWeights = Annotated[Path | None, _option("A local copy of the extractor's weights.")]
Crop = Annotated[
    int | None, _option("First crop both sets square, and resize them to this many pixels.")
]
ClipModel = Annotated[str, _option("The open_clip architecture for CLIP score.")]
ClipWeights = Annotated[str, _option("An open_clip tag, or a local file.")]
ClipPrefix = Annotated[str, _option("The words before each prompt.")]
Sfid = Annotated[bool, _option("Add sFID. It needs an Inception extractor.", "--sfid")]
Hps = Annotated[bool, _option("Add HPS v2, a model of people's preferences.", "--hps")]
HpsWeights = Annotated[str | None, _option("v2 (the default), v2.1, or a local file.")]
# LlamaGen's protocol; repeated from `vargen.metrics.clip`, which loads torch.
CLIP_MODEL, CLIP_WEIGHTS, CLIP_PREFIX = "ViT-B-32-quickgelu", "openai", "A photo depicts "


@contextmanager
def reporting() -> Iterator[Callable[[str, int, int], None]]:
    """A callback that shows the task under way: as a bar, or in a log as a line now and then."""
    with progress_bars() as bars:
        task, current = bars.add_task("", visible=False), None
        began = logged = time.monotonic()

        def report(what: str, done: int, total: int) -> None:
            nonlocal current, began, logged
            now = time.monotonic()
            if what != current:
                current, began = what, now
                bars.reset(task, description=what, total=total, completed=done, visible=True)
            bars.update(task, completed=done)
            if bars.disable and done and now - max(logged, began) > LOG_SECONDS:
                logged, left = now, timedelta(seconds=round((now - began) * (total / done - 1)))
                say(f"{what}: {done:,} of {total:,}, {left} left.")

        yield report


def score(
    images: Annotated[Path, typer.Argument(help="A folder, zip or .npz, or saved statistics.")],
    reference: Reference = None,
    features: Annotated[str | None, _option(f"{FEATURES_HELP} The default is inception.")] = None,
    features_weights: FeaturesWeights = None,
    crop: Crop = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    clip: Annotated[
        bool, _option("Add CLIP score, with the prompts that the pictures record.", "--clip")
    ] = False,
    clip_model: ClipModel = CLIP_MODEL,
    clip_weights: ClipWeights = CLIP_WEIGHTS,
    clip_prefix: ClipPrefix = CLIP_PREFIX,
    save_stats: Annotated[
        Path | None, _option("Save the statistics of IMAGES as an .npz, to use as a reference.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    as_json: options.Json = False,
    sfid: Sfid = False,
    hps: Hps = False,
    hps_weights: HpsWeights = None,
    no_clip: Annotated[bool, _option("Leave out CLIP score, as with --hps.", "--no-clip")] = False,
) -> None:
    """Measure images: FID, sFID, KID, precision and recall; with prompts, CLIP score and HPS."""
    wants_features = reference is not None or save_stats is not None
    wants_clip = (clip or prompts is not None) and not no_clip
    wants_hps = hps or hps_weights is not None
    if not (wants_features or wants_clip or wants_hps):
        raise VargenError(
            "Nothing to measure. Pass --reference, --prompts, --clip, --hps or --save-stats."
        )
    if sfid and not wants_features:
        raise VargenError("sFID compares two sets. Pass --reference or --save-stats.")
    if save_stats is not None:
        if save_stats.exists():
            raise VargenError(f"{save_stats} exists. Choose another name for --save-stats.")
        check_writable(save_stats.parent)
    listed = None if prompts is None else read_captions(prompts, column)

    from vargen import metrics

    # Every mistake that is cheap to find comes before the networks load and run.
    sources = [path for path in (images, reference) if path is not None]
    for path in sources:
        metrics.check_source(path)
    judges: list[metrics.PromptScorer] = []
    if wants_clip or wants_hps or listed:
        every = metrics.open_images(images)
        paired = metrics.caption_images(every, listed)
        say(str(paired))
        captioned = paired.images
    if wants_clip:
        judges.append(metrics.Clip(clip_model, clip_weights, clip_prefix, device))
    if wants_hps:
        judges.append(metrics.Hps(hps_weights or "v2", device))
    scores: dict[str, metrics.Estimate] = {}
    about: dict[str, object] = {}
    with reporting() as progress:
        if wants_features:
            scorer = metrics.load_scorer(sources, features, features_weights, device, crop, sfid)
            scorer = replace(scorer, progress=progress)
            real = None if reference is None else scorer.read(reference)
            sample = scorer.read(images)
            if listed:  # the distances cover the images without a caption too
                sample = sample.with_captions(paired.spread(every))
            if save_stats is not None:
                metrics.save_statistics(sample, scorer.protocol, save_stats)
                say(f"Saved the statistics to {save_stats}.")
            scores, about = scorer.compare(sample, real), scorer.provenance(sample.count, real)
            if real is not None:
                for warning in (
                    metrics.small_sample_warning(sample.count, real.count),
                    metrics.shared_prompts_warning(sample, real),
                    metrics.shared_images_warning(sample, real),
                    *map(metrics.copied_images_warning, (sample, real)),
                ):
                    if warning:
                        warnings.warn(warning, VargenWarning, stacklevel=1)
        for judge in judges:
            each = judge.scores(captioned, paired.prompts, progress)
            scores[judge.key] = metrics.Estimate.mean_of(each)
            about = {"samples": captioned.count} | about | judge.provenance
            if about["samples"] != captioned.count:
                about["captioned_samples"] = captioned.count

    if as_json:
        print_json(metrics.flatten(scores) | about)
        return
    titles = metrics.titles(str(about.get("distance")))
    rows = [(titles[key], metrics.with_error(s.value, s.error)) for key, s in scores.items()]
    about.pop("distance", None)
    rows += [(key.replace("_", " "), str(fact)) for key, fact in about.items() if fact is not None]
    print_table(("Measure", "Value"), rows)
