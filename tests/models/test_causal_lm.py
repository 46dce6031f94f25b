"""`from_transformers`: transformers' own tokens, and a refusal of whatever would differ."""

import copy

import pytest
import torch
from family_kit import assert_close, assert_every_method_runs, edit_config, save_text_tokenizer
from lm_kit import (
    CODES,
    GRID,
    NEWLINE,
    SPECIAL,
    START,
    draw,
    greedy_codes,
    make_lm,
    make_vq,
    open_lm,
    spell,
)
from support import branch_logits

from vargen import VargenError, VargenPipeline
from vargen.doctor.examination import Examination
from vargen.models.families import backbones
from vargen.models.transformer.rope import Rope

GREEDY = {"temperature": 0, "guidance_scale": 3}
SHORT = {"original_max_position_embeddings": 32, "factor": 4.0, "rope_theta": 100.0}
LLAMA3 = SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SHORT | {"rope_type": "yarn"}
MODELS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3-tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-proportional": (
        "llama",
        {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    ),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3-yarn": (
        "qwen3",
        {
            "head_dim": 32,
            "rope_parameters": YARN
            | {"truncate": False, "beta_fast": 2.0, "mscale": 2.0, "mscale_all_dim": 1.0},
        },
    ),
    "gpt2": ("gpt2", {"n_positions": 23}),
    "gpt2-scaled": (
        "gpt2",
        {
            "scale_attn_by_inverse_layer_idx": True,
            "scale_attn_weights": False,
            "activation_function": "gelu",
            "tie_word_embeddings": False,
            "n_inner": 96,
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_draws_what_transformers_draws(name, tmp_path):
    kind, settings = MODELS[name]
    (lm := make_lm(kind, **copy.deepcopy(settings))).save_pretrained(tmp_path)
    expected = greedy_codes(lm, spell("fox"), [START])
    assert len(expected.unique()) > 3
    for source in (lm, tmp_path):
        assert torch.equal(draw(open_lm(source), **GREEDY), expected)
    for precision in ("int8", "int4"):
        pipe = open_lm(tmp_path, precision=precision, sampling={"guidance_scale": 2})
        assert torch.equal(draw(pipe, method="exact"), draw(pipe, method="ar"))


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@torch.no_grad()
def test_rows_end_in_a_forced_word_and_codes_keep_their_order(kind):
    lm, codes = make_lm(kind), list(CODES)[::-1]
    pipe = open_lm(lm, end_of_line=NEWLINE, codes=codes)
    grid = draw(pipe)
    words = torch.cat((torch.tensor(codes)[grid], torch.full((GRID[0], 1), NEWLINE)), 1).flatten()
    cells = pipe.model.layout().cell_positions().flatten()
    for found, ids in zip(branch_logits(pipe, "fox", grid), (spell("fox"), [START]), strict=True):
        logits = lm(torch.cat((torch.tensor(ids), words))[None]).logits[0, len(ids) - 1 :]
        assert_close(found[cells] if len(found) > len(cells) else found, logits[cells][:, codes])


@pytest.mark.parametrize(("kind", "precision"), [("qwen3", "fp32"), ("gpt2", "int8")])
def test_every_method_and_image_inputs_work(kind, precision):
    vq = make_vq()
    pipe = open_lm(
        make_lm(kind),
        tokenizer=vq,
        precision=precision,
        end_of_line=NEWLINE,
        sampling={"guidance_scale": 2},
    )
    assert_every_method_runs(pipe, ["fox", "a cat"])
    out = pipe("fox", seed=0, output_type="pt")
    latents = vq.quantize.embedding.weight[out.tokens].permute(0, 3, 1, 2)
    assert_close(
        out.images, (vq.decode(latents, force_not_quantize=True).sample / 2 + 0.5).clamp(0, 1)
    )
    mask = torch.zeros(1, 8, 10)
    mask[:, 4:] = 1
    edited = draw(pipe, image=out.images[0], mask_image=mask)
    assert torch.equal(edited[:2], pipe.encode(out.images[0])[0, :2])
    assert all(weight.requires_grad for weight in vq.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gpt2"])
def test_triton_draws_the_same(kind):
    from triton_kit import DEVICE

    lm, grid = make_lm(kind), (2, 2)
    pipe = open_lm(lm, grid=grid, backend="triton", device=DEVICE)
    assert torch.equal(draw(pipe, **GREEDY), greedy_codes(lm, spell("fox"), [START], grid=grid))


def test_an_object_with_decode_is_a_tokenizer():
    class Palette:
        colours = torch.rand(64, 3, generator=torch.Generator().manual_seed(0))

        def decode(self, codes):
            return self.colours[codes].permute(0, 3, 1, 2)

    pipe = open_lm(lm := make_lm(), tokenizer=Palette(), unit_range=True)
    out = pipe("fox", output_type="np")
    assert_close(torch.from_numpy(out.images), Palette.colours[out.tokens])
    with pytest.raises(VargenError, match="tokenizer with code_vectors"):
        pipe("fox", method="lantern")
    Palette.decode = lambda self, codes: self.colours[codes]
    with pytest.raises(VargenError, match=r"gave torch.float32 \[1, 4, 5, 3\]"):
        open_lm(lm, tokenizer=Palette())
    with pytest.raises(VargenError, match='output_type="tokens"'):
        open_lm(lm)("fox")


@pytest.mark.parametrize(
    ("kind", "targets", "whole"),
    [
        ("qwen3", ["q_proj", "v_proj", "lm_head"], ["k_norm"]),
        ("gpt2", ["c_attn", "wte"], ["attn.c_proj"]),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_lora_acts_as_in_peft(kind, targets, whole, tmp_path):
    import peft

    base = make_lm(kind, tie_word_embeddings=True)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, modules_to_save=whole)
    tuned = peft.get_peft_model(copy.deepcopy(base), config).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = greedy_codes(tuned.base_model.model, spell("fox"), [START])
    assert not torch.equal(expected, greedy_codes(base, spell("fox"), [START]))
    assert torch.equal(draw(open_lm(base, lora=tmp_path), **GREEDY), expected)
    with pytest.raises(VargenError, match="merge_and_unload"):
        open_lm(tuned)
    base.save_pretrained(tmp_path)
    with pytest.raises(VargenError, match="adapter lies beside"):
        open_lm(tmp_path)


@pytest.mark.parametrize("live", [True, False])
def test_a_wrong_port_is_refused_and_fails_the_doctor(live, tmp_path, monkeypatch):
    (lm := make_lm("llama", rope_parameters=dict(LLAMA3))).save_pretrained(tmp_path)
    model = open_lm(
        source := lm if live else tmp_path, prompt=lambda text: spell(text[:5]), tokenizer=make_vq()
    ).model

    def status():
        checks = Examination(model, torch.device("cpu"), "torch", "fp32").checks()
        return next(check.status for check in checks if check.check == "transformers")

    assert status() == "passed"
    for owner, name, fault in (
        (backbones, "paired", lambda weight, *_: weight),
        (Rope, "rates", lambda rope: 100.0 ** -torch.arange(0, 1, 1 / 8)),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            with pytest.raises(VargenError, match="differ from transformers'"):
                open_lm(source)
            assert status() == "failed"


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_live_model_is_checked_as_it_is_and_left_so(kind):
    lm = make_lm(kind).bfloat16().train()
    pipe = open_lm(torch.compile(lm))
    assert lm.training and lm.dtype == torch.bfloat16
    lm.lm_head.register_forward_hook(lambda _, __, logits: 5 * torch.tanh(logits / 5))
    with pytest.raises(VargenError, match="differ from transformers'"):
        open_lm(lm)
    draw(pipe)
    with torch.no_grad():
        lm.get_input_embeddings().weight.mul_(2)
    with pytest.raises(VargenError, match="weights have changed"):
        draw(pipe)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("mistral", {"sliding_window": 16}, "sliding_window to 16"),
        (
            "qwen2",
            {
                "use_sliding_window": True,
                "sliding_window": 8,
                "layer_types": None,
                "max_window_layers": 1,
            },
            "sliding_window to 8",
        ),
        ("llama", {"max_position_embeddings": 19}, "max_position_embeddings to 19"),
        ("gpt2", {"n_positions": 19}, "n_positions to 19"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type.*dynamic"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("qwen3", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ("qwen3", {"architectures": ["MyQwen"]}, "architectures 'MyQwen'"),
        ("qwen3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", {"model_type": "gemma"}, "model_type 'gemma'"),
        ("llama", {"attention_bias": True}, "missing: layers.0.self_attn.q_proj.bias"),
        ("llama", {"num_hidden_layers": 1}, "unexpected: layers.1"),
    ],
)
def test_what_the_core_lacks_is_refused_by_name(kind, settings, named, tmp_path):
    make_lm(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(settings))
    with pytest.raises(VargenError, match=named):
        open_lm(tmp_path)


def test_a_note_in_the_config_can_be_ignored_and_a_prompt_must_fit_the_window():
    lm = make_lm("mistral", sliding_window=24, dataset="cats")
    with pytest.raises(VargenError, match=r"'dataset' to 'cats'.*ignore_config"):
        open_lm(lm)
    pipe = open_lm(lm, ignore_config=["dataset"])
    assert torch.equal(draw(pipe, "foxy", **GREEDY), greedy_codes(lm, spell("foxy"), [START]))
    with pytest.raises(VargenError, match=r"room for 5 .* sliding_window"):
        draw(pipe, "foxes")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": 4}, "rows and columns"),
        ({"grid": None}, "grid is missing"),
        ({"codes": range(300, 364)}, "reaches the id 363"),
        ({"codes": (270, 334)}, "two ids or the ends of a range"),
        ({"codes": [5, 6, 5]}, "id 5 twice"),
        ({"prompt": "a {text}"}, "template with {prompt}"),
        ({"prompt": "{prompt}"}, "give text_tokenizer"),
        ({"unconditional": []}, "unconditional is empty"),
        ({"unconditional": [340]}, "from 0 to 339"),
        ({"end_of_line": 340}, "from 0 to 339"),
        ({"unconditional": None, "sampling": {"guidance_scale": 2}}, "needs unconditional"),
        ({"sampling": {"topk": 2}}, "Did you mean 'top_k'"),
        ({"classes": ["cat"]}, "goes with class_ids"),
        ({"tokenizer": make_vq(32)}, "has 32 codes, but codes lists 64"),
        ({"tokenizer": 3}, "has no decode"),
        ({"gird": 3}, "Did you mean grid"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(changes, message):
    with pytest.raises(VargenError, match=message):
        open_lm(make_lm(), **changes)


def test_mistakes_in_a_call_and_the_wrong_door_are_explained(tmp_path):
    lm = make_lm()
    with pytest.raises(VargenError, match="no unconditional prompt"):
        draw(open_lm(lm, unconditional=None), guidance_scale=2)
    with pytest.raises(VargenError, match="What prompt returned must be a list"):
        draw(open_lm(lm, prompt=lambda text: text))
    with pytest.raises(VargenError, match="as text_tokenizer"):
        open_lm(lm, tokenizer=save_text_tokenizer(tmp_path, SPECIAL))
    with pytest.raises(VargenError, match="with its head"):
        open_lm(lm.model)
    for door in (VargenPipeline, VargenPipeline.from_pretrained):
        with pytest.raises(VargenError, match="from_transformers"):
            door(lm)


def test_the_caches_tell_two_ranges_of_codes_apart(tmp_path, monkeypatch):
    from vargen.engine.backends.cpu import weight_cache
    from vargen.models.causal_lm import checks

    make_lm().save_pretrained(tmp_path)
    other = range(100, 164)
    expected = draw(open_lm(tmp_path, codes=other, precision="int8"))
    monkeypatch.setattr(weight_cache, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(checks, "MIN_WEIGHTS_TO_REMEMBER", 0)
    draw(open_lm(tmp_path, precision="int8"))
    assert torch.equal(draw(open_lm(tmp_path, codes=other, precision="int8")), expected)
    monkeypatch.setattr(backbones, "paired", lambda weight, *_: weight)
    open_lm(tmp_path)  # it has passed
    edit_config(tmp_path, lambda config: config.update(rms_norm_eps=1e-5))
    with pytest.raises(VargenError, match="differ from transformers'"):
        open_lm(tmp_path)
