"""`generate --from` with `--model`."""

import shutil
from pathlib import Path

from family_kit import save_adapter

from vargen.data.images import read_image
from vargen.models.catalog import MINI_FOLDER

OWN = ("--temperature", 0.6, "--negative-prompt", "pear")


def test_another_spelling_of_the_models_path_keeps_every_setting(vargen):
    shutil.copytree(MINI_FOLDER, "tuned")
    vargen("generate", "red apple", "-m", "./tuned", *OWN, "-o", "a.png")
    again = vargen("generate", "--from", "a.png", "-m", Path("tuned").absolute(), "-o", "b.png")
    assert read_image("a.png").tobytes() == read_image("b.png").tobytes()
    assert "a.png" not in again.err


def test_the_settings_that_a_moved_model_drops_are_named(vargen):
    shutil.copytree(MINI_FOLDER, "moved")
    vargen("generate", "red apple", *OWN, "-o", "own.png")
    vargen("generate", "red apple", "-o", "plain.png")
    said = " ".join(vargen("generate", "--from", "own.png", "-m", "./moved").err.split())
    assert "not used: temperature 0.6, negative_prompt 'pear'." in said
    assert "not used" not in vargen("generate", "--from", "own.png", "-m", "./moved", *OWN).err
    assert "not used" not in vargen("generate", "--from", "plain.png", "-m", "./moved").err


def test_an_adapter_keeps_its_scale_on_a_moved_model(vargen):
    shutil.copytree(MINI_FOLDER, "moved")
    save_adapter(Path("lora"), "layers.0.out", (192, 192))
    vargen("generate", "red apple", "--lora", "./lora", "--lora-scale", 0.05, "-o", "a.png")
    again = ("generate", "--from", "a.png", "-m", "./moved")
    assert "give --lora" in " ".join(vargen(*again).err.split())
    vargen(*again, "--lora", "./lora", "-o", "b.png")
    assert read_image("a.png").tobytes() == read_image("b.png").tobytes()
