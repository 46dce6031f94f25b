"""What users type and name must not crash a command, flood it or drive their terminal."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import typer

from vargen import VargenError, VargenWarning
from vargen.cli.app import app
from vargen.cli.checks import checked
from vargen.models.conditioning import words
from vargen.models.conditioning.imagenet import class_names, find_class

BAD = "caf\udce9"  # how Python hands over the Latin-1 byte 0xE9


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help(vargen, command):
    assert "--help" in vargen(*command.split(), "--help").out


@pytest.mark.parametrize(
    "arguments",
    [
        ("generate", BAD),
        ("generate", "fox", "--negative-prompt", BAD),
        ("generate", "fox", f"--model={BAD}"),
        ("compare", "fox", "--method", "ar", "--method", BAD),
        ("bench", "--negative-prompt", BAD, "--output", "run"),
        ("score", ".", "--clip-prefix", BAD),
    ],
)
def test_a_byte_that_is_not_utf8_is_refused(vargen, arguments):
    assert "is not UTF-8" in vargen(*arguments, status=2).err
    assert not list(Path().iterdir())


def test_utf8_in_an_ascii_locale_is_restored():
    seen = {}
    checked(lambda **options: seen.update(options))(prompt=["caf\udcc3\udca9"], size=3)
    assert seen == {"prompt": ["café"], "size": 3}


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
def test_a_name_cannot_drive_the_terminal(vargen, monkeypatch):
    name = "a\x1b]0;title\x07\x9b2J"
    assert (
        r"a\x1b]0;title\x07\x9b2J does not exist" in vargen("score", name, "--clip", status=2).err
    )
    assert Path(vargen("generate", "fox", "--output", name).lines[0]).is_file()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert vargen("generate", "fox", "--output", name).out.startswith(r"a\x1b]0;")


def test_thousands_of_unknown_words_get_a_few_warnings(vargen, monkeypatch):
    searched = []
    monkeypatch.setattr(words, "nearest", lambda word, *_: searched.append(word) or [])
    Path("p.txt").write_text("".join(f"fox zq{n}\n" for n in range(2000)) + "nothing\n")
    err = vargen("generate", "--prompts", "p.txt", status=2).err
    assert err.count("does not know") == 5
    assert len(searched) == 6


def test_the_rest_are_counted(mini):
    def draw():
        for n in [*range(9), 0]:
            mini.model.condition(f"fox zq{n}", None, mini.model.layout())

    with pytest.warns(VargenWarning) as caught:
        checked(draw)()
    assert len(caught) == 6 and "there were 9 prompts" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("n01440764", "tench"),
        ("N02099601 golden retriever", "golden retriever"),
        ("n03126707", "crane"),
        ("n15075141_toilet_tissue", "toilet tissue"),
    ],
)
def test_imagenets_synset_ids_name_their_classes(name, label):
    assert class_names()[find_class(name)][0] == label
    with pytest.raises(VargenError, match="not among ImageNet's"):
        find_class("n00000001")


def test_no_version_that_is_known_to_fail_is_declared():
    script = Path(__file__).parents[2] / "scripts" / "check_minimum_versions.py"
    lowest = runpy.run_path(str(script))["minimum_versions"](["video"])
    assert lowest["typer"].release >= (0, 16)  # 0.15 raises on --help
    assert lowest["diffusers"].release >= (0, 36)  # 0.35 does not import
    assert lowest["av"].release >= (17,)  # 16 shifts a clip's colours
