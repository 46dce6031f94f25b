"""FID and its relatives, and CLIP score."""

from vargen.metrics.clip import Clip, pair_prompts
from vargen.metrics.estimate import Estimate, flatten, with_error
from vargen.metrics.extractors import Extractor, load_extractor
from vargen.metrics.frechet import Gaussian, frechet_distance
from vargen.metrics.inception_score import inception_score
from vargen.metrics.pairwise import Cloud, kernel_distance, precision_recall
from vargen.metrics.scorer import Scorer, check_source, small_sample_warning, titles
from vargen.metrics.sources import ImageSet, open_images, write_adm_npz
from vargen.metrics.statistics import Statistics, save_statistics
from vargen.metrics.weights import UnavailableError

__all__ = [
    "Clip",
    "Cloud",
    "Estimate",
    "Extractor",
    "Gaussian",
    "ImageSet",
    "Scorer",
    "Statistics",
    "UnavailableError",
    "check_source",
    "flatten",
    "frechet_distance",
    "inception_score",
    "kernel_distance",
    "load_extractor",
    "open_images",
    "pair_prompts",
    "precision_recall",
    "save_statistics",
    "small_sample_warning",
    "titles",
    "with_error",
    "write_adm_npz",
]
