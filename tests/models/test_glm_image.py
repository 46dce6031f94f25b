"""GLM-Image against transformers' and diffusers' own classes, on a small random model."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from family_kit import (
    assert_close,
    assert_every_method_runs,
    edit_config,
    save_adapter,
    save_text_tokenizer,
    stand_in_hub,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from support import branch_logits

from vargen import VargenError, VargenPipeline
from vargen.models.catalog import CATALOG
from vargen.models.loading import load_model, random_model
from vargen.png import read_settings
from vargen.tokenizers import glm_decoder
from vargen.tokenizers.neighbours import neighbour_table

CODES, START, END, PLACEHOLDER, PAD = 64, 64, 65, 68, 69
WORDS = [f"<|dit_token_{code}|>" for code in range(CODES + 2)]
WORDS += ["<sop>", "<eop>", "<|image|>", "<|endoftext|>"]
SIZE = {"height": 96, "width": 160}  # 3 by 5 fine cells, after 12 by 20 coarse ones
COARSE, LENGTH = 240, 255
QUICK = {"decoder_steps": 2, **SIZE}
PROMPTS = ["a fox", 'a sign that says "café"']


def raster_model():
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    text |= {"vocab_size": 330, "vision_vocab_size": 72, "pad_token_id": PAD, "eos_token_id": END}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    config = transformers.GlmImageConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", **rope}},
        vision_config=vision | {"image_size": 32},
        vq_config={"embed_dim": 8, "num_embeddings": CODES, "latent_channels": 16},
        image_token_id=PLACEHOLDER,
        image_start_token_id=START,
        image_end_token_id=END,
    )
    model = transformers.GlmImageForConditionalGeneration(config)
    for weight in model.state_dict().values():
        if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide a mix-up
            weight += 0.3 * torch.randn_like(weight)
    # Its pipeline always samples, so one candidate makes it greedy.
    model.generation_config.update(do_sample=True, top_k=1, suppress_tokens=[*range(CODES, 72)])
    return model.eval()


def processor(folder):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=save_text_tokenizer(folder, WORDS),
        bos_token=WORDS[START],
        pad_token=WORDS[PAD],
        extra_special_tokens={
            "grid_bos_token": "<sop>",
            "grid_eos_token": "<eop>",
            "image_token": WORDS[PLACEHOLDER],
        },
    )
    template = "{{ messages[0].content[0].text }}"
    return transformers.GlmImageProcessor(
        transformers.GlmImageImageProcessor(), tokenizer, template
    )


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """diffusers' whole pipeline, with transformers' raster model in it."""
    t5 = transformers.T5Config(vocab_size=384, d_model=16, d_kv=8, d_ff=16, num_layers=1)
    dit = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
    dit |= {"out_channels": 4, "text_embed_dim": 16, "time_embed_dim": 16, "condition_dim": 8}
    vae = {"block_out_channels": [4] * 4, "norm_num_groups": 2, "latent_channels": 4}
    vae |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "latents_mean": [0.1] * 4}
    vae |= {"up_block_types": ["UpDecoderBlock2D"] * 4, "latents_std": [0.8] * 4}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = diffusers.GlmImagePipeline(
            tokenizer=transformers.ByT5Tokenizer(),
            processor=processor(tmp_path_factory.mktemp("words")),
            text_encoder=transformers.T5EncoderModel(t5).eval(),
            vision_language_encoder=raster_model(),
            vae=diffusers.AutoencoderKL(**vae).eval(),
            transformer=diffusers.GlmImageTransformer2DModel(
                **dit, prior_vq_quantizer_codebook_size=CODES
            ).eval(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    oracle.save_pretrained(folder, max_shard_size="300KB")
    assert (folder / "vision_language_encoder/model.safetensors.index.json").exists()
    return folder


def load(source, precision="fp32", **options):
    return VargenPipeline.from_pretrained(source, device="cpu", precision=precision, **options)


@pytest.fixture(scope="module")
def pipe(folder):
    return load(folder, "int8")


@pytest.fixture(scope="module")
def sampled(oracle):
    """Codes that `generate` drew at random, and its logits for each."""
    inputs = oracle.processor(text=PROMPTS[1:], target_h=96, target_w=160, return_tensors="pt")
    options = {"top_k": 0, "output_logits": True, "return_dict_in_generate": True}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        out = oracle.vision_language_encoder.generate(**inputs, max_new_tokens=LENGTH, **options)
    return out.sequences[0, -LENGTH:], torch.cat(out.logits)[:, :CODES]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_logits_over_both_grids(folder, sampled, precision):
    tokens, expected = sampled
    logits, _ = branch_logits(load(folder, precision), PROMPTS[1], tokens, **SIZE)
    if precision == "fp32":
        assert_close(logits, expected)
    error = logits - expected  # int8 may shift all of a token's logits alike
    assert (error - error.mean(-1, keepdim=True)).std() < 0.07 * expected.std()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take minutes")
def test_triton_gives_them_too(folder, sampled):
    pipe, (tokens, expected) = load(folder).to("cuda", backend="triton"), sampled
    assert_close(branch_logits(pipe, PROMPTS[1], tokens.cuda(), **SIZE)[0].cpu(), expected, 1e-3)


def test_greedy_pictures_of_a_mixed_batch_are_those_of_diffusers(oracle, folder):
    options = {"decoder_guidance_scale": [1.5, 4], "batch_size": 2, "output_type": "pt"}
    out = load(folder)(PROMPTS, seed=7, temperature=0, **options, **QUICK)
    assert out.tokens.shape == (2, LENGTH) and len(out.tokens[1, COARSE:].unique()) > 3
    with torch.random.fork_rng():  # it seeds the process
        expected = oracle(
            PROMPTS[1],
            num_inference_steps=2,
            guidance_scale=4,
            generator=torch.Generator().manual_seed(8),
            output_type="pt",
            **SIZE,
        ).images[0]
    assert_close(out.images[1], expected, 1e-5)


def test_the_decoder_reads_the_fine_codes_the_prompt_and_the_seed(pipe):
    out = pipe(PROMPTS[1], seed=0, output_type="pt", **QUICK)

    def same(tokens=out.tokens, **changes):
        settings = [replace(out.settings[0], **changes)]
        return torch.equal(pipe.decode(tokens, "pt", settings), out.images)

    coarse = torch.arange(LENGTH) < COARSE
    assert same() and same(out.tokens.masked_fill(coarse, 0))
    assert not same(out.tokens.masked_fill(~coarse, 0))
    assert not (same(seed=1) or same(prompt='a sign that says "tea"') or same(decoder_steps=3))
    with pytest.raises(VargenError, match=r"settings=out\.settings"):
        pipe.decode(out.tokens)
    with pytest.raises(VargenError, match="has 260 tokens, not 255"):
        same(height=64, width=64)
    with pytest.raises(VargenError, match="a list with one for each"):
        pipe.decode(out.tokens, settings=out.settings[0])


@pytest.mark.parametrize("size", [(512, 512), (1024, 1024), (1152, 768), (64, 4096), (2048, 1568)])
def test_the_prompt_and_the_grids_are_the_processors(oracle, pipe, size):
    theirs = oracle.processor(text=PROMPTS[1:], target_h=size[0], target_w=size[1])
    layout = pipe.model.layout(*size)
    prefix, _ = pipe.model.condition(PROMPTS[1], None, layout).encode()
    assert list(prefix.ids) == theirs["input_ids"][0]
    grids = [[1, *grid.shape] for _, grid in reversed(layout.grids)]
    assert grids == theirs["image_grid_thw"].tolist()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_every_method_runs(folder, precision):
    assert_every_method_runs(load(folder, precision), PROMPTS, **SIZE)


def test_close_codes_of_its_long_vectors_are_ranked_rightly():
    centre, *gaps = torch.randn(41, 2048, generator=torch.Generator().manual_seed(0))
    vectors = centre + 1e-4 * torch.stack(gaps)  # float32 products would lose the gaps
    distances = (vectors[:, None] - vectors).double().norm(dim=-1)
    assert torch.equal(neighbour_table(vectors, 5).long(), distances.argsort(1)[:, 1:6])


@pytest.mark.parametrize("size", [(96, 160), (128, 1024), (704, 64)])
def test_parallel_methods_finish_the_coarse_grid_first(pipe, size):
    options = {"seed": 0, "height": size[0], "width": size[1], "output_type": "tokens"}
    plain, first = pipe("fox", method="ar", **options), pipe.model.layout(*size).coarse.length
    for method in (
        "zipar:window=2",
        "zipar:window=2,adaptive=true",
        "zip-jacobi:lag=2",
        "locality",
    ):
        (settled,) = pipe("fox", method=method, **options).settled
        assert settled[:first].max() < settled[first:].min(), method
        assert settled.max() < plain.settled.max(), method
    # Rows that wait for the whole row above are plain sampling.
    assert torch.equal(pipe("fox", method="zipar:window=64", **options).tokens, plain.tokens)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidance_scale": 3}, "guidance_scale has no meaning"),
        ({"negative_prompt": "dull"}, "Omit negative_prompt"),
        ({"height": 100}, "multiple of 32, not 100. Use 96"),
        ({"width": 32}, "width must be a whole number from 64"),
        ({"image": Image.new("RGB", (64, 64)), "mask_box": "0,0,9,9"}, "text alone. Omit image"),
        ({"known_tokens": torch.zeros(1280, dtype=torch.int64)}, "Omit known_tokens"),
        ({"decoder_steps": 0}, "decoder_steps must be"),
        ({"num_inference_steps": 30}, "decoder_steps"),
    ],
)
@pytest.mark.filterwarnings("ignore:negative_prompt does nothing")
def test_what_it_cannot_do_is_refused(pipe, options, message):
    with pytest.raises(VargenError, match=message):
        pipe.stream("fox", **options)


def test_other_models_refuse_the_decoders_settings(mini):
    with pytest.raises(VargenError, match="decoder_steps has no meaning for mini"):
        mini("fox", decoder_steps=30)


def test_damaged_and_partial_folders_are_refused(folder, tmp_path):
    with pytest.raises(VargenError, match="Name the whole repository"):
        load_model(folder / "vision_language_encoder")
    copy = shutil.copytree(folder, tmp_path / "model")
    weights = load_file(path := copy / "vae/diffusion_pytorch_model.safetensors")
    del weights["decoder.conv_in.bias"]
    save_file(weights, path)
    with pytest.raises(VargenError, match=r"missing tensors, such as decoder\.conv_in\.bias"):
        load(copy, "int8")("fox", **QUICK)
    shutil.rmtree(copy / "vae")
    with pytest.raises(VargenError, match=r"has no vae/config\.json"):
        load(copy).stream("fox")
    edit_config(
        copy / "vision_language_encoder",
        lambda config: config["text_config"]["rope_parameters"].update(mrope_section=[4, 2, 2]),
    )
    with pytest.raises(VargenError, match=r"mrope_section .* add up to 4"):
        load_model(copy)


@pytest.mark.parametrize("name", ["glm-image", "someone/fine-tune"])
def test_the_decoder_is_fetched_for_the_first_picture(pipe, folder, name, tmp_path, monkeypatch):
    monkeypatch.setattr("vargen.models.loading.published_twin", lambda _: None)  # it would not fit
    files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*.*")}
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.repos = dict.fromkeys(("zai-org/GLM-Image", "someone/fine-tune"), files)
        fetched = load(name, "int8")
        fetched("fox", output_type="tokens", **SIZE)
        assert not any("/transformer/" in file for file in hub.downloads())
        out = fetched("fox", seed=0, **QUICK)
        hub.requests.clear()
        again = load(name, "int8")("fox", seed=0, **QUICK)
        assert not hub.requests
    assert out.settings[0].revision == hub.commit
    assert out.images == again.images == pipe("fox", seed=0, **QUICK).images


def test_a_full_card_offloads_the_decoder_further(pipe, folder, monkeypatch):
    out, tried = pipe("fox", seed=0, output_type="pt", **QUICK), []
    paint = glm_decoder.DiffusionDecoder._paint

    def place(name, *_, **__):
        tried.append(name)
        if name == "to":  # the weights do not fit
            raise torch.OutOfMemoryError

    def paint_when_lean(self, codes, settings):
        if "sequential" not in tried[-1]:  # nor do the activations
            raise torch.OutOfMemoryError
        return paint(self, out.tokens[0, COARSE:].view(3, 5), settings)

    for name in glm_decoder.PLACEMENTS:
        assert callable(getattr(diffusers.GlmImagePipeline, name))
        monkeypatch.setattr(diffusers.GlmImagePipeline, name, lambda *_, x=name, **__: place(x))
    monkeypatch.setattr(glm_decoder.DiffusionDecoder, "_paint", paint_when_lean)
    pixels = load_model(folder).decode(out.tokens[0], torch.device("meta"), out.settings[0])
    assert tried == list(glm_decoder.PLACEMENTS)
    assert_close((pixels + 1) / 2, out.images[0], 1e-6)


def test_an_adapter_changes_the_fused_matrix(folder, tmp_path):
    layer = "model.language_model.layers.1.mlp.gate_up_proj"
    change = save_adapter(tmp_path, layer, (192, 64))
    plain, tuned = (dict(load(folder, lora=x).model.core_weights()) for x in (None, tmp_path))
    key = "layers.1.gate_up.weight"
    assert_close(tuned[key], plain[key] + change, 1e-6)


def test_the_doctors_reference_agrees(folder):
    pipe, tokens = load(folder), torch.arange(1280) * 7 % CODES
    expected = branch_logits(pipe, PROMPTS[0], tokens)[0][:40]
    assert_close(pipe.model.reference_logits(PROMPTS[0], tokens[:40]), expected)


def test_the_commands_take_it(folder, vargen):
    flags = ["--model", folder, "--device", "cpu", "--height", 96, "--width", 160]
    flags += ["--decoder-steps", 2]
    vargen("generate", "fox", "--output", "first.png", *flags)
    assert read_settings("first.png").decoder_steps == 2
    vargen("generate", "--from", "first.png", "--output", "again.png")
    assert Image.open("again.png").tobytes() == Image.open("first.png").tobytes()
    vargen("compare", "fox", "--method", "zipar", "--output", "sheet.png", *flags)
    quick = ["--num-images", 2, "--features", "none", "--latency-images", 0]
    quick += ["--method", "zip-jacobi"]
    for _ in range(2):  # the second run decodes the stored tokens again
        vargen("bench", "--method", "exact:window=4", *quick, "--output", "run", *flags)
    _, *rows = json.loads(Path("run/report.json").read_text())["rows"]
    assert max(row["identical_to_ar"] for row in rows) == 1
    assert [np.shape(row["acceptance_map"]) for row in rows] == [(3, 5)] * 2
    [line] = vargen("audit", "--method", "mc-sjd", "--num-images", 6, "--json", *flags).lines
    assert json.loads(line)["p_value"] > 1e-3


@pytest.mark.slow
def test_speed_leaves_the_decoder_out(folder, vargen):
    few = ["--no-peer", "--seconds", 0.01, "--window", 2, "--batch", 2, "--device", "cpu"]
    assert "Decoder: a diffusion model" in vargen("speed", "--model", folder, *few).out


def test_the_server_streams_no_previews(pipe):
    from server_kit import same, server_thread

    fields = {"seed": 0, "decoder_steps": 2, "method": "locality:steps=40"}
    with server_thread({"glm": pipe}) as server:
        (event,) = server.client.images.generate(
            prompt="fox", size="160x96", stream=True, partial_images=2, extra_body=fields
        )
    assert same(event.b64_json, pipe("fox", **fields, **SIZE).images[0])


def test_the_alias_has_the_shape_of_transformers_defaults():
    with torch.device("meta"):
        theirs = transformers.GlmImageForConditionalGeneration(transformers.GlmImageConfig())
    model = random_model("glm-image")
    shapes = {model.stored_key(key): tuple(x.shape) for key, x in theirs.state_dict().items()}
    del shapes[None]
    assert model.checkpoint.shapes == shapes
    parameters = sum(math.prod(x) for key, x in shapes.items() if "codebook" not in key)
    assert parameters == CATALOG["glm-image"].parameters
    assert model.layout().length == 1280
