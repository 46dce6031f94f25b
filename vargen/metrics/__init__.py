"""FID and its relatives, CLIP score and HPS v2."""

from vargen.metrics.choice import load_scorer, require_features
from vargen.metrics.clip import Clip, PromptScorer
from vargen.metrics.estimate import Estimate, flatten, with_error
from vargen.metrics.extractors import Extractor, load_extractor
from vargen.metrics.frechet import Gaussian, frechet_distance
from vargen.metrics.hps import PROMPT_SCORERS, Hps, load_prompt_scorer
from vargen.metrics.inception_score import inception_score
from vargen.metrics.pairing import caption_images
from vargen.metrics.pairwise import Cloud, kernel_distance, precision_recall
from vargen.metrics.scorer import (
    Scorer,
    check_source,
    copied_images_warning,
    shared_images_warning,
    shared_prompts_warning,
    small_sample_warning,
    titles,
)
from vargen.metrics.sources import ImageSet, open_images, write_adm_npz
from vargen.metrics.statistics import Statistics, save_statistics
from vargen.metrics.weights import UnavailableError

__all__ = [
    "PROMPT_SCORERS",
    "Clip",
    "Cloud",
    "Estimate",
    "Extractor",
    "Gaussian",
    "Hps",
    "ImageSet",
    "PromptScorer",
    "Scorer",
    "Statistics",
    "UnavailableError",
    "caption_images",
    "check_source",
    "copied_images_warning",
    "flatten",
    "frechet_distance",
    "inception_score",
    "kernel_distance",
    "load_extractor",
    "load_prompt_scorer",
    "load_scorer",
    "open_images",
    "precision_recall",
    "require_features",
    "save_statistics",
    "shared_images_warning",
    "shared_prompts_warning",
    "small_sample_warning",
    "titles",
    "with_error",
    "write_adm_npz",
]
