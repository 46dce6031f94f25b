"""`vargen train`: captions, learning, resuming, and the model folder."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import branch_logits
from training_support import FLAGS, SMALL, paint

from vargen import VargenError, VargenPipeline
from vargen.models.catalog import MINI_FOLDER
from vargen.training import run as training
from vargen.training.captions import captioned_images
from vargen.training.recipe import Recipe
from vargen.training.stages import Stage

CPU = torch.device("cpu")


def test_a_trained_model_draws_its_captions(vargen, data):
    assert "loss" in vargen("train", data, "-o", "model", "--steps", 120, *FLAGS).err
    for colour, channel in (("red", 0), ("blue", 2)):
        [path] = vargen("generate", f"{colour} square", "--model", "model", "--seed", 0).lines
        centre = Image.open(path).getpixel((8, 8))
        assert centre[channel] - centre[2 - channel] > 150


def test_the_exported_model_is_the_one_that_was_trained(data, tmp_path):
    run = training.TrainingRun(data, tmp_path / "model", Recipe(steps=30, **SMALL), CPU)
    run.train(lambda *_: None)
    codes = torch.arange(16).flip(0)
    words = torch.tensor([[run.terms.names.index(w) for w in ("red", "square")], [-1, -1]])
    expected = run.generator.logits(words, codes.expand(2, -1))
    pipe = VargenPipeline.from_pretrained(tmp_path / "model", device="cpu", precision="fp32")
    found = torch.stack(branch_logits(pipe, "red square", codes.view(4, 4)))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_an_lpd_model_starts_from_another_and_keeps_its_words_and_tokenizer(vargen, data):
    vargen("train", data, "-o", "first", "--steps", 60, *FLAGS)
    flags = ("--objective", "lpd", "--batch-size", 4, "--steps", 60, "-o", "second")
    vargen("train", data, "--from", "first", *flags)
    for name in ("words.safetensors", "tokenizer.safetensors"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()
    drawn = vargen("generate", "blue square", "--model", "second", "--seed", 0)
    assert "with locality" in drawn.err
    red, _, blue = Image.open(drawn.lines[0]).getpixel((8, 8))
    assert blue - red > 150
    assert "Repeat its settings" in vargen("train", data, *flags, *FLAGS, status=2).err
    assert "settles --size" in vargen("train", data, "--from", "mini", *flags, *FLAGS, status=2).err
    assert "not made by" in vargen("train", data, "--from", "janus-pro-1b", *flags, status=2).err


def test_an_interrupted_run_ends_with_the_same_weights(data, tmp_path, monkeypatch):
    def start(name):
        return training.TrainingRun(data, tmp_path / name, Recipe(steps=8, **SMALL), CPU)

    def interrupt(stage, done, total, loss):
        if done == 5:
            raise KeyboardInterrupt

    start("whole").train(lambda *_: None)
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        start("broken").train(interrupt)
    resumed = start("broken")
    assert resumed.stages[0].done == 5
    resumed.train(lambda *_: None)
    for name in ("model.safetensors", "tokenizer.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_folder_is_resumed_only_by_its_own_run(vargen, data):
    vargen("train", data, "-o", "model", "--steps", 2, *FLAGS)
    assert "Resuming" in vargen("train", data, "-o", "model", "--steps", 3, *FLAGS).err
    assert "seed=0" in vargen("train", data, "-o", "model", *FLAGS, "--seed", 1, status=2).err
    assert "no run to resume" in vargen("train", data, "-o", data, *FLAGS, status=2).err
    assert "multiple of 48" in vargen("train", data, "-o", "new", "--width", 100, status=2).err
    assert "no pictures" in vargen("train", "nowhere", "-o", "new", status=2).err
    paint(data / "green.png", "green")
    assert "other pictures" in vargen("train", data, "-o", "model", *FLAGS, status=2).err
    Path("model/training-state.pt").write_text("broken")
    assert "damaged" in vargen("train", data, "-o", "model", *FLAGS, status=2).err


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_captions_come_from_tables_and_notes_or_else_from_names_and_folders(tmp_path):
    def captions():
        return [caption for _, caption in captioned_images(tmp_path)]

    for name in ("a.png", "sub/b.JPG", "red_apple (2).png", "tabby cat/IMG_001.png"):
        paint(tmp_path / name)
    assert captions() == ["a", "red apple", "b", "tabby cat"]
    (tmp_path / "a.txt").write_text("A café\r\n", encoding="cp1252")
    (tmp_path / "metadata.csv").write_text(
        "File_Name;Text\nsub\\b.jpg;a bee\n", encoding="utf-8-sig"
    )
    with pytest.raises(VargenError, match=r"2 pictures .* but not 'red_apple \(2\)\.png'"):
        captions()
    (tmp_path / "red_apple (2).png").unlink()
    shutil.rmtree(tmp_path / "tabby cat")
    assert captions() == ["A café", "a bee"]
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,a fox\ngone.png,a bee\n")
    with pytest.raises(VargenError, match=r"gone\.png"):
        captioned_images(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "Upgrade vargen"),
        ({"grid": "16"}, "wrong entry"),
        ({"core": {}}, "wrong entry"),
        ({"defaults": {"guidance_scale": None}}, r"config\.json.*guidance_scale"),
        ({"terms": {"words": ["one"]}, "term_order": ["one"]}, "wrong shape"),
    ],
)
def test_a_damaged_model_folder_is_explained(tmp_path, change, message):
    config = shutil.copytree(MINI_FOLDER, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(VargenError, match=message):
        VargenPipeline.from_pretrained(config.parent)


def test_ctrl_c_saves_the_step_that_was_running(vargen, data, monkeypatch):
    advance = Stage.advance

    def interrupted(stage):
        if stage.done == 3:
            signal.raise_signal(signal.SIGINT)
        return advance(stage)

    monkeypatch.setattr(Stage, "advance", interrupted)
    vargen("train", data, "-o", "mini", "--steps", 6, *FLAGS, status=130)
    resumed = vargen("train", data, "-o", "mini", "--steps", 6, *FLAGS).err
    assert "after step 4" in resumed
    assert "--model ./mini" in resumed


def test_linked_folders_are_followed_once(tmp_path):
    paint(tmp_path / "elsewhere" / "cat.png")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")
    assert captioned_images(tmp_path / "data") == [(tmp_path / "data/link/cat.png", "cat")]
