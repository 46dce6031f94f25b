"""Open-MAGVIT2 and its lookup-free decoder against the outputs of their official code."""

import pytest
import torch
from family_kit import assert_close, assert_logits, read_case, save_weights

from vargen import VargenError, VargenPipeline
from vargen.engine.step import Setup
from vargen.engine.teacher import teacher_engine, teacher_forced
from vargen.tokenizers.loading import load_tokenizer
from vargen.utils.sampling import Sampling

CASE, ARRAYS = read_case("magvit2_tiny")
LABELS = ARRAYS["labels"].tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_weights(CASE, tmp_path_factory.mktemp("magvit2") / "tiny.ckpt", "state_dict")


def load(path, precision="fp32"):
    return VargenPipeline.from_pretrained(path, device="cpu", precision=precision, heads=2, size=96)


def part_logits(pipe, label, codes, branch):
    """One branch's teacher-forced logits of each sub-token, [cells, values]."""
    layout = pipe.model.layout()
    conditioning = pipe.model.condition(label, None, layout)
    guided, plain = (
        teacher_engine(Setup(pipe.loaded_model, layout, Sampling(scale), 1, 1)) for scale in (2, 1)
    )
    raw = torch.cat([x for x, _ in teacher_forced(guided, conditioning, codes)], dim=2)
    scores = plain.score(raw[:, branch, None], torch.arange(len(codes))[None])
    return [logits[0] for logits, _ in scores.parts(codes[None])]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_logits_of_both_sub_tokens(path, precision):
    pipe, codes = load(path, precision), ARRAYS["tokens_pre"] + 16 * ARRAYS["tokens_post"]
    for row, label in enumerate(LABELS):
        for branch, half in enumerate(("cond", "uncond")):
            parts = part_logits(pipe, label, codes[row], branch)
            for logits, part in zip(parts, ("pre", "post"), strict=True):
                assert_logits(logits, ARRAYS[f"logits_{part}_{half}"][row], precision)


@pytest.mark.parametrize("method", ["ar", "exact:window=4", "zipar:window=6"])
def test_greedy_tokens_with_a_scale_for_each_sub_token(path, method):
    guidance = {"guidance_scale": 1.75, "second_guidance_scale": 2.5}
    out = load(path)(LABELS, method=method, temperature=0, output_type="tokens", **guidance)
    assert torch.equal(out.tokens.flatten(1), ARRAYS["greedy_pre"] + 16 * ARRAYS["greedy_post"])


def test_exact_saves_steps_where_drafts_are_predictable(path):
    out = load(path)(LABELS, method="exact:window=8", temperature=0, output_type="tokens")
    assert max(stats.steps for stats in out.stats) < 36


def test_the_second_temperature_reaches_the_second_sub_token_alone(path):
    pipe, options = load(path), {"method": "ar", "temperature": 0, "output_type": "tokens"}
    firsts = pipe([1] * 8, seed=0, second_temperature=3, **options).tokens[:, 0, 0]
    assert len((firsts % 16).unique()) == 1 < len((firsts // 16).unique())


@pytest.mark.parametrize("method", ["exact:branches=2", "zipar:adaptive=true"])
def test_options_that_need_whole_codes_are_refused(path, method):
    with pytest.raises(VargenError, match="draws each code in two parts"):
        load(path)(1, method=method, output_type="tokens")


def test_the_decoder(tmp_path):
    case, arrays = read_case("magvit2_lfq")
    tokenizer = load_tokenizer(save_weights(case, tmp_path / "lfq.ckpt", "state_dict"))
    codes = (arrays["tokens_pre"] + 64 * arrays["tokens_post"]).view(2, 4, 4)
    assert torch.equal(tokenizer.code_map(codes), arrays["latent"])
    for decode in (tokenizer.decode, tokenizer.decode_plainly):
        assert_close(decode(codes), arrays["image"], case["image_atol"])
