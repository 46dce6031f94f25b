"""vargen.json: writing it, reading it, and the commands on a folder that has it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from family_kit import save_adapter, save_small_vq, save_text_tokenizer, stand_in_hub
from lm_kit import CODES, GRID, SPECIAL, START, draw, greedy_codes, make_lm, make_vq, open_lm
from PIL import Image

from vargen import VargenError, VargenPipeline

PAGE = Path(__file__).parents[2] / "docs" / "transformers.md"
TEMPLATES = {"prompt": [0, "{prompt}<img>"], "unconditional": "<s><img>"}
GREEDY = {"temperature": 0, "guidance_scale": 3}


def reopen(folder, **options):
    return VargenPipeline.from_pretrained(folder, device="cpu", precision="fp32", **options)


def pixels(pipe, prompt="fox"):
    return pipe(prompt, seed=0, output_type="pt").images


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    make_lm(max_position_embeddings=256).save_pretrained(folder)
    save_text_tokenizer(folder, SPECIAL)
    options = {"tokenizer": make_vq(), "sampling": {"guidance_scale": 2}, "end_of_line": "<eol>"}
    open_lm(folder, **TEMPLATES, **options).save_pretrained(folder)
    return folder


def test_the_manuals_example(vargen):
    python, shell, stored = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.S)
    small = {"hidden_size": 16, "head_dim": 8, "tie_word_embeddings": True}
    make_lm(vocab_size=152_960, max_position_embeddings=512, **small).save_pretrained("my-qwen3")
    make_vq(1024).save_pretrained("my-vq")
    save_text_tokenizer(Path("my-qwen3"), ["<image>"])
    exec(python, {})
    assert len(python.splitlines()) <= 10
    assert json.loads(Path("my-qwen3/vargen.json").read_text()) == json.loads(stored)
    shutil.rmtree("my-vq")
    (drawn,) = vargen(*shlex.split(shell)[1:]).lines
    assert Image.open(drawn).tobytes() == Image.open("fox.png").tobytes()


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_a_live_model_is_saved_whole_for_vargen_and_transformers(kind, tmp_path):
    lm, text = make_lm(kind), save_text_tokenizer(tmp_path, SPECIAL)
    pipe = open_lm(lm, **TEMPLATES, text_tokenizer=text, tokenizer=make_vq(), unit_range=True)
    pipe.save_pretrained(tmp_path / "saved")
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    assert torch.equal(pixels(reopen(moved)), pixels(pipe))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(moved)
    ids = text.encode("<s>fox<img>").ids
    assert torch.equal(draw(pipe, **GREEDY), greedy_codes(theirs, ids, [0, START]))


def test_classes_a_tokenizers_file_and_an_adapter_are_saved(tmp_path):
    lm, vq = make_lm("llama"), save_small_vq(tmp_path / "vq.pt", codes=64, levels=2)
    classes = {"prompt": None, "class_ids": range(10, 13), "classes": ["cat", "dog", "owl"]}
    pipe = open_lm(lm, **classes, tokenizer=vq)
    assert torch.equal(draw(pipe, "dog", **GREEDY), greedy_codes(lm, [11], [START]))
    plain = pixels(pipe, "dog")
    save_adapter(tmp_path / "lora", "model.layers.0.self_attn.q_proj", (64, 64))
    pipe.load_lora_weights(tmp_path / "lora")
    pipe.save_pretrained(tmp_path / "saved")
    vq.unlink()
    assert torch.equal(pixels(reopen(tmp_path / "saved"), "dog"), pixels(pipe, 1))
    assert not torch.equal(pixels(pipe, 1), plain)


def test_saving_overwrites_nothing_unasked_and_holds_no_code(described, tmp_path, mini):
    folder = shutil.copytree(described, tmp_path / "copy")

    def files():
        return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}

    before, smaller = files(), VargenPipeline.from_transformers(folder, grid=(2, 2), device="cpu")
    reopen(folder).save_pretrained(folder)
    for pipe, overwrite, message in (
        (smaller, False, "overwrite=True"),
        (open_lm(make_lm(seed=1), prompt=None, class_ids=[3]), True, "never overwritten"),
        (open_lm(folder), True, "holds no code"),
        (mini, True, "from_transformers"),
    ):
        with pytest.raises(VargenError, match=message):
            pipe.save_pretrained(folder, overwrite=overwrite)
    assert files() == before
    smaller.save_pretrained(folder, overwrite=True)
    assert draw(reopen(folder)).shape == (2, 2)


def test_a_folder_without_the_file_is_shown_one_that_works_when_filled_in(vargen):
    make_lm().save_pretrained("bare")
    make_vq().save_pretrained("bare/vq")
    save_text_tokenizer(Path("bare"), SPECIAL)
    error = vargen("generate", "fox", "--model", "bare", status=2).err
    shown = json.loads(error[error.index("{") : error.rindex("}") + 1])
    own = {"grid": GRID, "codes": {"first": CODES[0], "count": 64}, "tokenizer": ".\\vq"}
    Path("bare/vargen.json").write_text(json.dumps(shown | own), encoding="utf-8-sig")
    (drawn,) = vargen("generate", "fox", "--model", "bare").lines
    assert Image.open(drawn).size == (10, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "newer"),
        ({"format_version": None}, "no valid format_version"),
        ({"gird": [4, 5]}, "Did you mean 'grid'"),
        ({"codes": [270, 333]}, "two ids or the ends of a range"),
        ({"end_of_line": "<newline>"}, "not one token"),
        ({"tokenizer": "./gone"}, "not in that folder"),
        ({"sampling": {"temperature": "hot"}}, "temperature"),
    ],
)
def test_a_mistake_in_the_file_is_named(changes, message, described, tmp_path):
    path = shutil.copytree(described, tmp_path / "copy") / "vargen.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(VargenError, match=message):
        reopen(path.parent)


def test_the_folder_opens_from_the_hub(described, tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        files = (path for path in described.rglob("*") if path.is_file())
        hub.repos["some/lm"] = {x.relative_to(described).as_posix(): x.read_bytes() for x in files}
        expected = pixels(reopen(described))
        assert torch.equal(pixels(reopen("some/lm")), expected)
        pipe = VargenPipeline.from_transformers("some/lm", device="cpu", precision="fp32")
        assert torch.equal(pixels(pipe), expected)


def test_models_describes_the_folder(described, vargen):
    record, pipe = json.loads(vargen("models", described, "--json").out), reopen(described)
    assert (record["family"], record["prompts"]) == ("transformers", "text")
    assert (record["height"], record["width"]) == pixels(pipe).shape[-2:] == (8, 10)
    assert record["memory_bytes"]["fp32"]["weights"] == 4 * pipe.model.core.parameters
    classes = {"prompt": None, "class_ids": range(10, 13), "classes": ["cat", "dog", "owl"]}
    open_lm(make_lm("llama"), **classes, tokenizer=make_vq()).save_pretrained("pets")
    assert re.search(r"Width: +10 px.*int8.* 2  owl", vargen("models", "pets").out, re.S)
    stored = json.loads((file := Path("pets/vargen.json")).read_text())
    file.write_text(json.dumps(stored | {"tokenizer": None}))
    assert "Width" not in vargen("models", "pets").out
    file.unlink()
    assert "no vargen.json" in " ".join(vargen("models", "pets", status=2).err.split())


def test_a_picture_is_redrawn(described, vargen):
    model = ("--model", described, "--device", "cpu")
    (first,) = vargen("generate", "fox", *model, "--method", "sjd").lines
    (again,) = vargen("generate", "--from", first).lines
    assert first != again and Image.open(first).tobytes() == Image.open(again).tobytes()


@pytest.mark.slow
def test_bench_and_train_drafter_take_the_folder(described, vargen):
    model = ("--model", described, "--device", "cpu")
    vargen(
        "bench",
        *model,
        "--method",
        "exact",
        "--num-images",
        2,
        "--features",
        "none",
        "--output",
        "run",
    )
    assert len(list(Path("run/images").rglob("*.png"))) == 4
    vargen("train-drafter", *model, "--output", "drafter", "--minutes", 0.1)
    pipe = VargenPipeline.from_pretrained(described, device="cpu")
    out = pipe("fox", seed=0, method="exact:draft=drafter")
    assert out.stats[0].draft_passes and torch.equal(out.tokens[0], draw(pipe, method="ar"))


def test_the_server_takes_the_folder(described):
    from server_kit import opened, server_thread

    pipe = reopen(described)
    with server_thread({"mine": pipe}) as server:
        reply = server.client.images.generate(model="mine", prompt="fox", extra_body={"seed": 0})
    assert opened(reply.data[0].b64_json).tobytes() == pipe("fox", seed=0).images[0].tobytes()
