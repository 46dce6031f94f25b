"""`generate --from` with `--model`."""

import shutil
from pathlib import Path

from vargen.models.catalog import MINI_FOLDER
from vargen.utils.images import read_image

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
