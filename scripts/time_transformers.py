"""Time `from_transformers` on the CPU; docs/transformers.md has the figures.

python scripts/time_transformers.py generate   # SmolLM2, beside transformers' generate
python scripts/time_transformers.py roofline   # a step at Qwen2.5-1.5B's shape
"""

import argparse
import statistics
from functools import partial

import torch
import transformers

from vargen import VargenPipeline
from vargen.benchmark.clock import median_seconds, seconds_in_turns
from vargen.benchmark.speed.measure import SpeedPlan, SpeedRun
from vargen.benchmark.speed.roofline import measure_roofline
from vargen.checkpoints.config_file import Settings
from vargen.models.causal_lm.description import describe
from vargen.models.causal_lm.model import CausalLM
from vargen.models.families.backbones import Qwen2, language_config
from vargen.models.family import Shape
from vargen.models.random_models import random_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODES, WORDS, GUIDANCE = range(1000, 17_384), list(range(100, 116)), 3.0
DRAWING = {
    "codes": CODES,
    "prompt": lambda _: WORDS,
    "unconditional": WORDS[-1:],
    "sampling": {"guidance_scale": GUIDANCE},
}


def against_generate(side: int) -> None:
    """Both sides sample `side` squared codes under guidance, in turns."""
    pipe = VargenPipeline.from_transformers(SMOL, grid=(side, side), device="cpu", **DRAWING)
    works = {"vargen, int8": partial(pipe, "a", method="ar", output_type="tokens")}
    for dtype in (torch.float32, torch.bfloat16):
        lm = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
        others = torch.ones(lm.config.vocab_size, dtype=torch.bool)
        others[CODES.start : CODES.stop] = False
        works[f"generate, {dtype}"] = partial(
            lm.generate,
            torch.tensor([WORDS]),
            do_sample=True,
            top_k=0,
            max_new_tokens=side**2,
            guidance_scale=GUIDANCE,
            negative_prompt_ids=torch.tensor([WORDS[-1:]]),
            logits_processor=[lambda _, x, others=others: x.masked_fill(others, -torch.inf)],
        )
    times = [*map(statistics.median, seconds_in_turns([*works.values()], pipe.device, 0))]
    for name, seconds in zip(works, times, strict=True):
        print(f"{name}: {1e3 * seconds / side**2:.1f} ms a token, {seconds / times[0]:.1f}x")


def against_roofline(side: int) -> None:
    """A guided step of `ar` at mid-image, on random weights."""
    sizes = language_config(Shape(28, 1536, 12, 2, 8960)) | {"tie_word_embeddings": True}
    backbone = Qwen2(Settings(sizes, name := "Qwen2.5-1.5B's shape"))
    weights = random_checkpoint(backbone.shapes(), torch.bfloat16)
    model = CausalLM(name, backbone, weights, describe(DRAWING | {"grid": [side] * 2}, name), None)
    pipe = VargenPipeline(model, "cpu", "int8")
    run = SpeedRun(pipe, SpeedPlan((), (), (), 1, False, 1))
    step = run.stepper(1, 1)
    ratios = []
    for _ in range(7):
        floor = run.least_seconds(measure_roofline(pipe.loaded_model, 0.25), 1, 1)
        seconds = median_seconds(step, pipe.device, 1)
        ratios.append(seconds / floor)
        print(f"{1e3 * seconds:.1f} ms, roofline {1e3 * floor:.1f} ms: {ratios[-1]:.2f}x")
    print(f"median: {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=("generate", "roofline"))
    parser.add_argument("--side", type=int, help="of the grid; by default 8, or 32 for roofline")
    given = parser.parse_args()
    if given.against == "generate":
        against_generate(given.side or 8)
    else:
        against_roofline(given.side or 32)
