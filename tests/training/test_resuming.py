"""What a resumed run and a fine-tune keep, and which changes they refuse."""

import json
import shutil

import pytest
import torch
from training_support import FLAGS, SMALL, paint

from vargen import VargenError, VargenWarning
from vargen.models.conditioning.words import Group, Terms
from vargen.models.loading import load_model
from vargen.training.captions import known_captions
from vargen.training.corpus import Corpus
from vargen.training.recipe import Recipe

TRAIN = ("-o", "model", "--steps", 1, *FLAGS)


def test_a_long_caption_keeps_its_groups_and_its_first_words():
    words = [f"w{number:03}" for number in range(100)]
    terms, text = Terms({"light": Group({"day": {}})}, words), " ".join([*words[::-1], "day"])
    pixels = torch.zeros(1, 3, 16, 16, dtype=torch.uint8)
    corpus = Corpus(pixels, [text], terms, torch.zeros(16, 48), Recipe(**SMALL))
    assert [terms.names[index] for index in corpus.words[0]] == ["day", *words[-64:]]
    with pytest.warns(VargenWarning, match="first 64"):
        known_captions([text], terms)


def write_terms(data, **synonyms):
    terms = {name: {"synonyms": names} for name, names in synonyms.items()}
    (data / "terms.json").write_text(json.dumps({"groups": {"heat": {"terms": terms}}}))


def test_terms_that_read_the_captions_otherwise_do_not_resume(vargen, data):
    write_terms(data, warm=["blue"], cool=["red"])
    vargen("train", data, *TRAIN)
    write_terms(data, warm=["red"], cool=["blue"])
    assert "another terms.json" in " ".join(vargen("train", data, *TRAIN, status=2).err.split())
    write_terms(data, warm=["blue", "azure"], cool=["red"])  # this changes nothing that was learnt
    vargen("train", data, *TRAIN)
    assert load_model("model").vocabulary.read("azure").terms == ["warm"]


def test_what_a_parent_overrules_is_said(vargen, data):
    write_terms(data, warm=["red"])
    vargen("train", data, *TRAIN)
    child = ("train", data, "--from", "model", "--steps", 1, "-o")
    for flag, value in (("--size", Recipe.size), ("--decoder-steps", Recipe.decoder_steps)):
        assert f"settles {flag}" in vargen(*child, "a", flag, value, status=2).err
    assert "terms.json" not in vargen(*child, "a", "--size", SMALL["size"]).err
    write_terms(data, warm=["red"], cool=["icy"])
    assert "terms.json differ" in " ".join(vargen(*child, "b", status=2).err.split())


def test_a_run_that_has_gone_further_than_asked_says_so(vargen, data):
    vargen("train", data, *TRAIN, "--steps", 2)
    said = " ".join(vargen("train", data, *TRAIN).err.split())
    assert "has had 2 steps, more than the 1" in said
    assert "nothing is left to train" in said
    assert "more than" not in vargen("train", data, *TRAIN, "--steps", 2).err


def test_sorted_terms_do_not_resume_and_are_named_as_a_cause(vargen, data):
    write_terms(data, warm=["red"], cool=["blue"])
    vargen("train", data, *TRAIN)
    write_terms(data, cool=["blue"], warm=["red"])
    assert "order of terms" in " ".join(vargen("train", data, *TRAIN, status=2).err.split())


def test_the_files_of_two_runs_are_not_mixed_but_a_fine_tunes_fit(vargen, data):
    vargen("train", data, *TRAIN)
    vargen("train", data, "--from", "model", "--steps", 1, "-o", "child")
    paint(data / "red_square.png", "orange")
    vargen("train", data, *TRAIN, "-o", "other")
    assert load_model(shutil.copy("child/model.safetensors", "model/tuned.safetensors")).tokenizer
    with pytest.raises(VargenError, match="different runs"):
        load_model(shutil.copy("other/model.safetensors", "model/tuned.safetensors"))
    early = load_model("model")
    shutil.copy("other/tokenizer.safetensors", "model")
    with pytest.raises(VargenError, match="different runs"):
        early.load_tokenizer()


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_a_snapshot_beside_the_words_of_a_later_step_is_refused(vargen, data):
    vargen("train", data, *TRAIN)
    snapshot = shutil.copy("model/model.safetensors", "model/early.safetensors")
    vargen("train", data, *TRAIN, "--decoder-steps", 9)  # the words stay
    assert load_model(snapshot).tokenizer
    vargen("train", data, *TRAIN, "--decoder-steps", 9, "--steps", 5)
    vargen("train", data, "--from", "model", "--steps", 2, "-o", "child")
    assert load_model(shutil.copy("child/model.safetensors", "model/tuned.safetensors")).tokenizer
    with pytest.raises(VargenError, match=r"words\.safetensors.*another step"):
        load_model(snapshot)
