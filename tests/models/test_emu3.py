"""Emu3 against transformers' own classes, on a small random model."""

import shutil

import pytest
import torch
from family_kit import assert_every_method_runs, edit_config, save_text_tokenizer
from safetensors.torch import save_file
from support import branch_logits
from transformers import Emu3Config, Emu3ForConditionalGeneration, Emu3Processor

from vargen import VargenError, VargenPipeline
from vargen.models.families.emu3 import NEGATIVE_PROMPT
from vargen.models.loading import load_model, random_model

SPECIAL = ["<|endoftext|>", "<|extra_203|>", "<|extra_204|>", "<|extra_200|>", "<|extra_201|>"]
SPECIAL += ["<|image end|>", "<|image start|>", "<|image token|>", "<image>"]
PAD, START, END, END_OF_LINE, END_OF_FRAME, IMAGE_END = range(6)
FIRST_CODE, CODES, ROWS, COLUMNS = 270, 64, 3, 4
SIZE = {"height": 2 * ROWS, "width": 2 * COLUMNS}
PROMPTS = ["a fox", "a much longer prompt, with a café"]


@pytest.fixture(scope="module")
def oracle():
    language = {"vocab_size": 340, "hidden_size": 32, "intermediate_size": 64}
    language |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    language |= {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
    vq = {"codebook_size": CODES, "base_channels": 32, "channel_multiplier": [1, 1]}
    vq |= {"num_res_blocks": 1, "attn_resolutions": [1], "hidden_size": 32}
    words = {word: index for index, word in enumerate(SPECIAL)}
    words |= {f"<|visual token {code:06}|>": FIRST_CODE + code for code in range(CODES)}
    config = Emu3Config(
        text_config=language | {"initializer_range": 0.2}, vq_config=vq, vocabulary_map=words
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = Emu3ForConditionalGeneration(config).eval().requires_grad_(False)
        for weight in model.state_dict().values():
            if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide a mix-up
                weight += 0.1 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("emu3")
    oracle.save_pretrained(folder, max_shard_size="500KB")
    save_text_tokenizer(folder, SPECIAL)
    return folder


@pytest.fixture(scope="module")
def prompt_ids(tmp_path_factory):
    tokenizer = save_text_tokenizer(tmp_path_factory.mktemp("text"), SPECIAL)
    template = f"<|extra_203|>{{}}<|image start|>{ROWS}*{COLUMNS}<|image token|>"
    return lambda prompt: tokenizer.encode(template.format(prompt)).ids


def load(folder, precision="fp32"):
    return VargenPipeline.from_pretrained(folder, device="cpu", precision=precision)


def oracle_logits(oracle, ids, tokens):
    lines = torch.cat((tokens + FIRST_CODE, torch.full((ROWS, 1), END_OF_LINE)), dim=1)
    sequence = torch.cat((torch.tensor(ids), lines.flatten()[:-1]))
    logits = oracle(sequence[None]).logits[0, len(ids) - 1 :, FIRST_CODE : FIRST_CODE + CODES]
    return logits.view(ROWS, COLUMNS + 1, CODES)[:, :-1].flatten(0, 1)


@pytest.mark.parametrize("negative", [None, "", "dull"])
def test_logits(oracle, folder, prompt_ids, negative):
    tokens = torch.randint(CODES, (ROWS, COLUMNS), generator=torch.Generator().manual_seed(0))
    branches = branch_logits(load(folder), PROMPTS[1], tokens, negative_prompt=negative, **SIZE)
    texts = (PROMPTS[1], NEGATIVE_PROMPT if negative is None else negative)
    for logits, text in zip(branches, texts, strict=True):
        expected = oracle_logits(oracle, prompt_ids(text), tokens)
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_greedy_tokens_and_pixels_of_a_mixed_batch(oracle, folder, prompt_ids, tmp_path):
    rows = [prompt_ids(prompt) for prompt in PROMPTS]
    ids = torch.tensor([[PAD] * (len(rows[1]) - len(row)) + row for row in rows])
    line = [*[list(range(FIRST_CODE, FIRST_CODE + CODES))] * COLUMNS, [END_OF_LINE]]
    allowed = [*line * ROWS, [END_OF_FRAME], [IMAGE_END], [END]]
    words = oracle.generate(
        ids,
        attention_mask=(ids != PAD).long(),
        negative_prompt_ids=torch.tensor([prompt_ids(NEGATIVE_PROMPT)] * 2),
        guidance_scale=3.0,
        max_new_tokens=len(allowed),
        prefix_allowed_tokens_fn=lambda _, row: allowed[len(row) - ids.shape[1]],
    )[:, ids.shape[1] :]
    tokens = words[:, :-3].view(2, ROWS, -1)[..., :-1] - FIRST_CODE
    assert len(tokens.unique()) > 6
    pixels = oracle.decode_image_tokens(image_tokens=words, height=ROWS, width=COLUMNS)

    # The same weights under the keys that transformers uses in memory.
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(folder / name, tmp_path)
    for source in (folder, tmp_path):
        out = load(source)(PROMPTS, temperature=0, batch_size=2, output_type="pt", **SIZE)
        assert torch.equal(out.tokens, tokens)
        torch.testing.assert_close(out.images, ((pixels + 1) / 2).clamp(0, 1), rtol=0, atol=2e-4)


def test_encoding_gives_a_code_for_each_cell(oracle, folder):
    pixels = torch.rand(2, 3, 6, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    expected = oracle.model.vqmodel.encode(pixels, torch.tensor([[6, 8]] * 2)).image_tokens
    assert torch.equal(load_model(folder).tokenizer.encode(pixels), torch.stack(expected))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_method_runs(folder, precision):
    assert_every_method_runs(load(folder, precision), PROMPTS, **SIZE)


def test_the_published_model_draws_its_authors_sizes_only():
    model = random_model("emu3-gen")
    with pytest.raises(VargenError, match="cannot draw width=512, height=512") as error:
        model.layout(512, 512)
    for ratio in ("1:1", "4:3", "3:2", "16:9", "9:16"):
        rows, columns = Emu3Processor.calculate_generate_size(None, ratio, 518400, 8)
        layout = model.layout(8 * rows, 8 * columns)
        assert (layout.rows, layout.columns) == (rows, columns)
        assert f"{8 * columns}x{8 * rows}" in str(error.value)
    assert model.layout(width=960) == model.layout(544, 960)
    for size in ((721, 720), (4, None), (None, 2**20), (8, 64800)):
        with pytest.raises(VargenError, match="cannot draw"):
            model.layout(*size)


def test_a_vocabulary_without_every_code_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    edit_config(copy, lambda config: config["vocabulary_map"].pop("<|visual token 000007|>"))
    with pytest.raises(VargenError, match="lists 63 visual tokens"):
        load_model(copy)


def test_the_doctors_reference_agrees(folder):
    pipe, tokens = load(folder), torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS)
    pipe.model.grid = (ROWS, COLUMNS)
    logits = pipe.model.reference_logits(PROMPTS[0], tokens[0])
    expected = branch_logits(pipe, PROMPTS[0], tokens)[0][:COLUMNS]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
