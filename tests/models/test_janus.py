"""Janus-Pro against transformers' own classes, on a small random model."""

import json
import re
import shutil

import pytest
import torch
from family_kit import assert_every_method_runs, edit_config, save_text_tokenizer, stand_in_hub
from support import branch_logits
from transformers import JanusConfig, JanusForConditionalGeneration

from vargen import VargenError, VargenPipeline
from vargen.checkpoints.sources import Folder
from vargen.models.loading import load_model

# The configurations name other ids for the first two, as DeepSeek's own do by omission.
SPECIAL = ["<unused>", "<|User|>", "<|Assistant|>"]
SPECIAL += ["<｜begin▁of▁sentence｜>", "<｜▁pad▁｜>", "<begin_of_image>"]
START, PAD, IMAGE = 3, 4, 5
PROMPTS = ["a fox", " a much longer prompt, with a café "]
LANGUAGE = {
    "model_type": "llama",
    "vocab_size": 270,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
ORIGINAL_NAMES = [
    (r"^model\.language_model", "language_model.model"),
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.generation_embeddings", "gen_embed"),
    (r"^model\.generation_aligner\.fc1", "gen_aligner.layers.0"),
    (r"^model\.generation_aligner\.hidden_layers\.0", "gen_aligner.layers.2"),
    (r"^model\.generation_head\.proj_out", "gen_head.output_mlp_projector"),
    (r"^model\.generation_head", "gen_head"),
    (r"^model\.vqmodel", "gen_vision_model"),
    (r"coder\.(?:up|down)\.(\d)\.block", r"coder.conv_blocks.\1.res"),
    (r"coder\.(?:up|down)\.", "coder.conv_blocks."),
    (r"mid\.block_1", "mid.0"),
    (r"mid\.attn_1", "mid.1"),
    (r"mid\.block_2", "mid.2"),
    (r"^model\.", ""),
]


@pytest.fixture(scope="module")
def oracle():
    spread = {"initializer_range": 0.2}
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 2, "num_image_tokens": 16, "projection_dim": 32}
    vq = {"num_embeddings": 64, "latent_channels": 16, "base_channels": 32, "num_res_blocks": 1}
    vq |= {"channel_multiplier": [1, 2], "projection_dim": 32, "image_token_embed_dim": 32}
    config = JanusConfig(
        text_config=LANGUAGE | spread, vision_config=vision, vq_config=vq | spread, **spread
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = JanusForConditionalGeneration(config).eval().requires_grad_(False)
        for weight in model.parameters():
            if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide a mix-up
                weight += 0.1 * torch.randn_like(weight)
    model.generation_config.update(bos_token_id=START, pad_token_id=PAD)
    model.generation_config.generation_kwargs = {"boi_token_id": IMAGE}
    return model


@pytest.fixture(scope="module")
def folders(oracle, tmp_path_factory):
    names = ("transformers", "transformers-sharded", "original", "original-sharded")
    folders = {name: tmp_path_factory.mktemp(name) for name in names}
    oracle.save_pretrained(folders["transformers"])
    oracle.save_pretrained(folders["transformers-sharded"], max_shard_size="500KB")

    weights = {"gen_vision_model.quantize.codebook_used": torch.zeros(65536)}
    for key, weight in oracle.state_dict().items():
        for pattern, replacement in ORIGINAL_NAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = weight
    torch.save(weights, folders["original"] / "pytorch_model.bin")
    shards = {key: f"part-{index % 2}.bin" for index, key in enumerate(weights)}
    for shard in set(shards.values()):
        part = {key: weights[key] for key in weights if shards[key] == shard}
        torch.save(part, folders["original-sharded"] / shard)
    index = folders["original-sharded"] / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    config = {"model_type": "multi_modality", "language_config": LANGUAGE}
    config["vision_config"] = {"params": {"image_size": 8}}
    for name, folder in folders.items():
        save_text_tokenizer(folder, SPECIAL)
        if name.startswith("original"):
            (folder / "config.json").write_text(json.dumps(config))
    return folders


@pytest.fixture(scope="module")
def prompt_ids(tmp_path_factory):
    tokenizer = save_text_tokenizer(tmp_path_factory.mktemp("text"), SPECIAL)
    template = "<｜begin▁of▁sentence｜><|User|>: {}\n\n<|Assistant|>:<begin_of_image>"
    return lambda prompt: tokenizer.encode(template.format(prompt.strip())).ids


def load(folder, precision="fp32"):
    return VargenPipeline.from_pretrained(folder, device="cpu", precision=precision)


def oracle_logits(oracle, ids, tokens):
    image = oracle.prepare_embeddings_for_image_generation(tokens.flatten()[:-1])
    embeddings = torch.cat((oracle.get_input_embeddings()(torch.tensor(ids)), image))
    hidden = oracle.model.language_model(inputs_embeds=embeddings[None]).last_hidden_state
    return oracle.model.generation_head(hidden[0, len(ids) - 1 :])


@pytest.mark.parametrize("layout", ["transformers", "original"])
@pytest.mark.parametrize("negative", [None, "blurry, dull and far longer than the prompt"])
def test_logits(oracle, folders, prompt_ids, layout, negative):
    tokens = torch.randint(64, (4, 4), generator=torch.Generator().manual_seed(0))
    wanted = prompt_ids(PROMPTS[0])
    against = prompt_ids(negative) if negative else [START, *[PAD] * (len(wanted) - 2), IMAGE]
    branches = branch_logits(load(folders[layout]), PROMPTS[0], tokens, negative_prompt=negative)
    for logits, ids in zip(branches, (wanted, against), strict=True):
        torch.testing.assert_close(logits, oracle_logits(oracle, ids, tokens), rtol=0, atol=1e-4)


def test_greedy_tokens_and_pixels_of_a_mixed_batch(oracle, folders, prompt_ids):
    rows = [prompt_ids(prompt) for prompt in PROMPTS]
    ids = torch.tensor([[PAD] * (len(rows[1]) - len(row)) + row for row in rows])
    tokens = oracle.generate(
        ids, attention_mask=(ids != PAD).long(), generation_mode="image", guidance_scale=5.0
    )
    assert len(tokens.unique()) > 8
    pixels = ((oracle.decode_image_tokens(tokens) + 1) / 2).clamp(0, 1).permute(0, 3, 1, 2)
    for folder in folders.values():
        out = load(folder)(PROMPTS, temperature=0, batch_size=2, output_type="pt")
        assert torch.equal(out.tokens.flatten(1), tokens)
        torch.testing.assert_close(out.images, pixels, rtol=0, atol=2e-4)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_method_runs(folders, precision):
    assert_every_method_runs(load(folders["original"], precision), PROMPTS)


def test_a_hub_id_loads_and_then_works_offline(folders, monkeypatch, tmp_path):
    expected = load(folders["original"])("a fox", seed=1, output_type="pt").images
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.publish("someone/tuned-janus", folders["original-sharded"])
        load("someone/tuned-janus")
    assert torch.equal(
        load("someone/tuned-janus")("a fox", seed=1, output_type="pt").images, expected
    )


def test_what_it_cannot_draw_is_refused(folders):
    pipe = load(folders["transformers"])
    with pytest.raises(VargenError, match="only 8x8"):
        pipe("a fox", height=16)
    with pytest.raises(VargenError, match="room for 2033"):
        pipe("x" * 3000)
    with pytest.raises(VargenError, match="not the class id"):
        pipe(3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, r"unexpected: layers\.1\."),
        ({"intermediate_size": 48}, r"wrong shape: .* is \[64, 32\], not \[48, 32\]"),
        ({"hidden_size": "wide"}, "hidden_size to 'wide'"),
        ({"num_key_value_heads": 3}, "a divisor of 4"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type .* 'dynamic'"),
        ({"hidden_act": "gelu"}, "needs silu"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folders, tmp_path, change, message):
    folder = shutil.copytree(folders["original"], tmp_path / "model")
    edit_config(folder, lambda config: config["language_config"].update(change))
    with pytest.raises(VargenError, match=message):
        load_model(folder)


def test_a_missing_or_foreign_text_tokenizer_is_named(folders, tmp_path):
    folder = shutil.copytree(folders["original"], tmp_path / "model")
    save_text_tokenizer(folder, SPECIAL[:-1])
    with pytest.raises(VargenError, match="has no <begin_of_image>"):
        load_model(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(VargenError, match=r"has no tokenizer\.json"):
        load_model(folder / "pytorch_model.bin")


def test_roles_that_only_the_special_tokens_map_lists_are_single_tokens(folders, tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = shutil.copytree(folders["original"], tmp_path / "model")
    save_text_tokenizer(folder, SPECIAL[3:])
    listed = {"additional_special_tokens": ["<|ref|>", "<begin_of_image>", *SPECIAL[1:3]]}
    (folder / "special_tokens_map.json").write_text(json.dumps(listed))
    turn = "<|User|>: a\n\n<|Assistant|>:"
    expected = PreTrainedTokenizerFast.from_pretrained(folder).encode(turn)
    assert len(expected) == 8
    assert load_model(folder).text.encode(turn) == expected


def test_a_failed_fetch_of_the_special_tokens_map_is_noticed(folders, monkeypatch, tmp_path):
    folder = shutil.copytree(folders["original"], tmp_path / "model")
    save_text_tokenizer(folder, SPECIAL[3:])
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("some/janus", folder)
        for name in hub.repos["some/janus"]:
            Folder("some/janus").file(name)
        hub.refusals["some/janus"] = (503, None)
        with pytest.raises(VargenError, match="503 for special_tokens_map"):
            load_model("some/janus")
        hub.refusals.clear()
        for _ in range(2):  # that there is no such file is remembered
            with pytest.raises(VargenError, match="Copy special_tokens_map"):
                load_model("some/janus")
            hub.stop()


@pytest.mark.parametrize("layout", ["transformers", "original"])
def test_the_doctors_reference_is_transformers_own(oracle, folders, prompt_ids, layout):
    codes = torch.tensor([5, 60, 7, 21])
    logits = load_model(folders[layout]).reference_logits(PROMPTS[0], codes)
    torch.testing.assert_close(logits, oracle_logits(oracle, prompt_ids(PROMPTS[0]), codes))
