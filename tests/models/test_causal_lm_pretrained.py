"""Real pretrained weights, end to end. They are text models: a range of words stands for codes."""

import pytest
import torch
import transformers
from lm_kit import draw, greedy_codes

from vargen import VargenPipeline
from vargen.benchmark.audit import tally, verdict

pytestmark = [pytest.mark.hub, pytest.mark.slow]
CODES, GRID = range(256, 4352), (4, 8)
PROMPT = "Once upon a time, a red fox"


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def pipe(request):
    templates = {"prompt": "{prompt}", "unconditional": "\n", "sampling": {"guidance_scale": 2}}
    return VargenPipeline.from_transformers(
        request.param, grid=GRID, codes=CODES, device="cpu", **templates
    )


def test_guided_greedy_tokens_are_those_of_transformers(pipe, request):
    name = request.node.callspec.params["pipe"]
    lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)
    expected = greedy_codes(lm, text.encode(PROMPT), text.encode("\n"), CODES, GRID, guidance=2)
    assert len(expected.unique()) > 10
    assert torch.equal(draw(pipe.to(precision="fp32"), PROMPT, temperature=0), expected)


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_exact_equals_ar(pipe, precision):
    pipe.to(precision=precision)
    assert torch.equal(draw(pipe, PROMPT, method="exact:window=4"), draw(pipe, PROMPT, method="ar"))


def test_the_audit_passes_the_lossless_methods_and_finds_a_bias(pipe):
    pipe.to(precision="int8")

    def audit(method, **changes):
        options = {"num_images_per_prompt": 12, "seed": 0, "output_type": "tokens"}
        grids = pipe(PROMPT, method=method, **options, **changes).tokens
        return verdict(tally(pipe, PROMPT, grid, seed) for seed, grid in enumerate(grids))

    for method in ("sjd:window=3", "mc-sjd:window=3"):
        assert (found := audit(method)).passed and found.enough
    assert not audit("ar", temperature=0.7).passed
