"""`generate`, `info`, `compare` and `speed`, as a user runs them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from drafter_kit import save_untrained
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file

from vargen.benchmark.sheet import RAMP, step_map
from vargen.benchmark.speed import roofline as speed_floor
from vargen.models.catalog import BUNDLED
from vargen.models.drafters.catalog import DRAFTERS
from vargen.models.transformer.core import CoreConfig
from vargen.png import read_settings, save_image
from vargen.utils.files import slug


def pixels(path):
    return np.asarray(Image.open(path))


def test_generate_writes_a_picture_and_says_what_it_did(vargen):
    run = vargen("generate", "red apple")
    [path] = run.lines
    assert pixels(path).shape == (64, 64, 3)
    assert "mini, the bundled" in run.err
    assert f"seed {read_settings(path).seed}: " in run.err
    assert "steps" in run.err
    assert "seconds" in run.err
    assert "bundled" not in vargen("generate", "fox", "--model", "mini").err


def test_json_lists_images_in_order(vargen):
    Path("p.csv").write_text("id;Caption\r\n1;rocket\r\n", encoding="utf-16")
    run = vargen(
        "generate",
        "fox",
        "--prompts",
        "p.csv",
        "-n",
        2,
        "--seed",
        4,
        "--method",
        "sjd",
        "--json",
        "-o",
        "a/b",
    )
    rows = [json.loads(line) for line in run.lines]
    assert [(r["prompt"], r["seed"]) for r in rows] == [
        ("fox", 4),
        ("fox", 5),
        ("rocket", 6),
        ("rocket", 7),
    ]
    assert all(r["method"] == "sjd" and 0 < r["steps"] < 256 and r["seconds"] > 0 for r in rows)
    assert [Path(r["path"]) for r in rows] == sorted(Path("a/b").iterdir())


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".webp"])
def test_a_picture_replays_from_its_settings(vargen, suffix):
    options = ["--method", "mc-sjd:window=8", "--top-k", 9, "--cfg", 2, "--negative-prompt", "wolf"]
    first = vargen("generate", "house", "fox 狐", *options, "-o", f"a{suffix}").lines[1]
    stored = json.loads(vargen("info", first, "--json").out)
    assert (stored["prompt"], stored["top_k"], stored["format_version"]) == ("fox 狐", 9, 3)
    assert "fox 狐" in vargen("info", first).out
    assert "another picture" not in vargen("generate", "--from", first, "-o", f"b{suffix}").err
    assert Path(f"b{suffix}").read_bytes() == Path(first).read_bytes()
    reseeded = vargen("generate", "--from", first, "--seed", 1, "-o", f"c{suffix}")
    assert not np.array_equal(pixels(f"c{suffix}"), pixels(first))
    assert "another picture" not in reseeded.err


def test_a_replay_blames_a_drafter_that_has_changed(vargen, mini):
    shutil.copytree(DRAFTERS["mini-drafter"].place, "mine")
    vargen("generate", "fox", "--method", "sjd:draft=./mine", "--temperature", 2, "-o", "a.png")
    save_untrained(Path("mine"), mini.model)
    assert "the drafter ./mine has" in " ".join(vargen("generate", "--from", "a.png").err.split())


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_replay_says_when_the_model_has_changed(vargen, name):
    shutil.copytree(BUNDLED / "mini", "mine")
    vargen("generate", "fox", "--model", "mine", "--seed", 0, "-o", name)
    assert "Warning" not in vargen("generate", "--from", name).err
    weights = load_file("mine/model.safetensors")
    save_file({key: x * 0.5 for key, x in weights.items()}, "mine/model.safetensors")
    run = vargen("generate", "--from", name, "-o", name, "--overwrite")
    assert "mine has changed" in " ".join(run.err.split())


def test_a_cut_off_picture_is_drawn_again(vargen):
    vargen("generate", "fox", "-o", "a.png")
    whole = Path("a.png").read_bytes()
    Path("a.png").write_bytes(whole[:-200])
    vargen("generate", "--from", "a.png", "-o", "a.png", "--overwrite")
    assert Path("a.png").read_bytes() == whole


def test_a_picture_from_a_gpu_replays_here_with_a_warning(vargen, mini):
    out = mini("fox", seed=0)
    settings = type(out.settings[0])(
        **vars(out.settings[0]) | {"device": "cuda:63", "precision": "bf16"}
    )
    save_image(out.images[0], "gpu.png", settings)
    assert "may differ" in vargen("generate", "--from", "gpu.png").err


def test_no_file_is_overwritten_unasked(vargen):
    paths = [vargen("generate", "fox", "--seed", 0).lines[0] for _ in range(2)]
    assert paths == ["fox-0.png", "fox-0-2.png"]
    Path("mine.png").write_text("precious")
    assert "--overwrite" in vargen("generate", "fox", "-o", "mine.png", status=2).err
    assert Path("mine.png").read_text() == "precious"
    vargen("generate", "fox", "-o", "mine.png", "--overwrite")
    assert read_settings("mine.png").prompt == "fox"
    assert len(list(Path().iterdir())) == 3


@given(st.text())
def test_any_prompt_makes_a_harmless_file_name(prompt):
    name = slug(prompt)
    assert 0 < len(name.encode()) <= 80
    assert name.replace("-", "").isalnum()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no prompt"),
        (["xyzzy"], "knows no word"),
        (["fox", "--method", "exatc"], "Did you mean 'exact'"),
        (["fox", "--model", "llamagen-b"], "llamagen-b-"),
        (["fox", "--precision", "int88"], "Did you mean 'int8'"),
        (["fox", "--device", "abacus"], "Use auto, cpu"),
        (["fox", "--top-p", "nan"], "top_p"),
        (["fox", "-n", 10**9], "1000000"),
        (["fox", "-o", "file/sub"], "Cannot write"),
        (["fox", "-o", "a.bmp"], ".png"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--from", "file"], "Cannot read"),
    ],
)
def test_mistakes_exit_2_and_write_nothing(vargen, arguments, message):
    Path("file").touch()
    assert message in vargen("generate", *arguments, status=2).err
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no vargen settings"),
        ('{"format_version": 99}', "Upgrade vargen"),
        ('{"format_version": 1, "model": 3}', "setting model"),
    ],
)
def test_info_explains_settings_that_it_cannot_read(vargen, text, message):
    chunks = PngImagePlugin.PngInfo()
    if text:
        chunks.add_text("vargen", text)
    Image.new("RGB", (2, 2)).save("x.png", pnginfo=chunks)
    assert message in vargen("info", "x.png", status=2).err


def test_compare_shows_each_methods_own_picture(vargen, mini):
    run = vargen(
        "compare",
        "fox",
        "--method",
        "ar",
        "--method",
        "zipar:window=2",
        "--seed",
        3,
        "--json",
        "--device",
        "cpu",
    )
    rows = [json.loads(line) for line in run.lines]
    assert [(row["method"], row["steps"]) for row in rows] == [("ar", 256), ("zipar:window=2", 46)]
    sheet = pixels(rows[0]["path"]).tobytes()
    for row in rows:
        enlarged = np.asarray(mini("fox", method=row["method"], seed=3).images[0]).repeat(4, axis=1)
        assert enlarged[40].tobytes() in sheet


def test_the_map_runs_from_the_first_step_to_the_last():
    assert np.array_equal(step_map(torch.tensor([[1, 3, 5]]), 5), RAMP[None, ::2])


def test_speed_reports_every_kind_of_figure(vargen, monkeypatch):
    monkeypatch.setattr(speed_floor, "STREAM_BYTES", 2**22)
    options = ["--window", 4, "--batch", 2, "--method", "zipar", "--seconds", 0, "--device", "cpu"]
    rows = [json.loads(line) for line in vargen("speed", *options, "--json").lines]
    assert {row["kind"] for row in rows} == {
        "load",
        "memory",
        "decoder",
        "floor",
        "step",
        "image",
        "peer",
        "counts",
    }
    assert [(r["batch"], r["window"]) for r in rows if r["kind"] == "step"] == [
        (1, 1),
        (1, 4),
        (2, 1),
    ]
    assert [r["steps"] for r in rows if r["kind"] == "image"] == [256, 136, 256, 136]
    assert all(row.get("seconds", 1) > 0 for row in rows)
    assert next(row["of_ar"] for row in rows if row["kind"] == "step") == 1
    assert "Peak memory" in vargen("speed", *options, "--no-peer").out
    assert "needs --model" in vargen("speed", "--random-weights", status=2).err


def test_the_floor_is_the_slower_of_reading_and_arithmetic():
    core = CoreConfig(768, 12, 12, 12, 64, 2048, 16384)
    floor = speed_floor.Roofline(bandwidth=26e9, arithmetic=100e9, precision="int8")
    assert floor.seconds(core, rows=1, inputs=1, context=0) == pytest.approx(3.75e-3, rel=0.01)
    assert floor.seconds(core, rows=2, inputs=8, context=0) == pytest.approx(31.2e-3, rel=0.01)
