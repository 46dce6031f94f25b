"""Captions in scripts that write vowels and tones as combining marks."""

import json
from pathlib import Path

import pytest
import torch
from training_support import FLAGS, paint

from vargen import VargenWarning
from vargen.models.conditioning.words import split_words
from vargen.models.loading import load_model
from vargen.training import captions, run

TRAIN = ("train", "data", "-o", "model", *FLAGS, "--steps")
CAT, POT = "பூனை", "பானை"


@pytest.mark.parametrize("word", [CAT, "बिल्ली", "ข้าว", "قِطّ", "ẹ̀wà", "狐", "fox2"])
def test_a_word_keeps_its_marks(word):
    assert split_words(f"({word}), red_{word} ❤️") == [word, "red", word]


@pytest.fixture
def tamil(tmp_path):
    for word in (CAT, POT):
        paint(tmp_path / "data" / f"{word}.png")


def test_words_that_differ_in_a_vowel_are_learnt_apart(vargen, tamil):
    vargen(*TRAIN, 1)
    vargen(*TRAIN, 2)
    vocabulary = load_model("model").vocabulary
    assert [vocabulary.read(word).terms for word in (CAT, POT)] == [[CAT], [POT]]


def test_an_earlier_model_reads_as_it_was_trained_and_says_so(vargen, tamil, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run, "list_terms", lambda *given: captions.list_terms(*given[:2], False))
        vargen(*TRAIN, 1)
    config = json.loads(Path("model/config.json").read_text())
    del config["terms"]["whole_words"]
    Path("model/config.json").write_text(json.dumps(config | {"format_version": 2}))
    assert "whole_words" not in torch.load("model/training-state.pt")["settings"]
    for steps in (2, 3):
        vocabulary = load_model("model").vocabulary
        with pytest.warns(VargenWarning, match="Train it anew"):
            assert vocabulary.encode(CAT) == vocabulary.encode(POT) == [0, 1]
        vargen(*TRAIN, steps)
