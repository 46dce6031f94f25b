"""`vargen train --from`: new words, and the subjects that the parent had."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from training_support import SMALL, paint

from vargen import VargenPipeline
from vargen.models.conditioning.words import Vocabulary
from vargen.models.loading import load_model
from vargen.training import run as training
from vargen.training.captions import extend_terms, known_captions
from vargen.training.recipe import Recipe
from vargen.training.rehearsal import MAX_DRAWINGS, rehearsal_prompts

CPU = torch.device("cpu")
SHORT = ("--steps", 2, "--batch-size", 4)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Draws "red" and "blue". Its codebook has green too."""
    folder = tmp_path_factory.mktemp("parent")
    for colour in ("red", "blue", "lime"):
        paint(folder / "data" / f"{colour}.png", colour)
    recipe = Recipe(steps=100, **SMALL)
    training.TrainingRun(folder / "data", folder / "model", recipe, CPU).train(lambda *_: None)
    return folder / "model"


def strongest_channels(model, *prompts):
    images = VargenPipeline.from_pretrained(model)(list(prompts), seed=0).images
    return ["RGB"[torch.tensor(image.getpixel((8, 8))).argmax()] for image in images]


def test_a_new_word_is_learnt_and_the_old_ones_are_kept(vargen, parent):
    paint(Path("pets/rex_1.png"), "lime")
    flags = ("--steps", 100, "--decoder-steps", 2, "--batch-size", 4)
    done = vargen("train", "pets", "--from", parent, "-o", "child", *flags)
    assert "New words: 'rex'." in done.err
    assert strongest_channels("child", "rex", "red", "blue") == ["G", "R", "B"]
    assert load_model("child").examples == ["rex", "blue", "lime", "red"]
    assert load_model("child").config.training["done"]["decoder"] == 2


def test_a_fine_tune_with_new_words_resumes_to_the_same_weights(parent, tmp_path):
    paint(tmp_path / "pets" / "rex.png", "lime")

    def start(name):
        recipe = Recipe(steps=6, decoder_steps=2, batch_size=4)
        model = load_model(parent)
        return training.TrainingRun(tmp_path / "pets", tmp_path / name, recipe, CPU, parent=model)

    start("whole").train(lambda *_: None)
    first = start("halves")
    first.train(lambda *_: None, lambda: first.stages[0].done == 3)
    start("halves").train(lambda *_: None)
    for name in ("model.safetensors", "words.safetensors", "tokenizer.safetensors"):
        assert (tmp_path / "halves" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_fine_tune_of_a_release_that_learnt_no_words_resumes_without_them(vargen):
    stored = Path(__file__).parents[1] / "released" / "2aeb560"
    shutil.copytree(stored / "fine-tune", "child")
    paint(Path("pets/moth_rex.png"))
    flags = ("--from", stored / "model", "-o", "child", "--batch-size", 2, "--steps", 3)
    said = " ".join(vargen("train", "pets", *flags).err.split())
    assert "Resuming after step 2" in said
    assert "leave out 'rex'" in said
    assert load_model("child").config.terms == load_model(stored / "model").config.terms


@pytest.mark.parametrize("word", ["bruno", "hot"])  # mini has "hot" as a hint, and in "hot dog"
def test_a_new_word_can_stand_for_the_subject_that_mini_requires(tmp_path, word):
    known = load_model("mini").config.terms
    terms = extend_terms(tmp_path, [word, "fox on blue"], known, "mini")
    assert terms.names == [*known.names, word]
    assert known_captions([word], terms) == [word]
    assert Vocabulary("", terms).read(word).terms == [word]
    assert extend_terms(tmp_path, ["fox on blue"], known, "mini") == known


def test_terms_json_may_add_a_phrase(vargen, parent):
    paint(Path("pets/old_rex.png"))
    Path("pets/terms.json").write_text(json.dumps({"words": ["old rex", "Red"]}))
    paint(Path("pets/reds.png"))
    done = vargen("train", "pets", "--from", parent, "-o", "child", *SHORT, "--decoder-steps", 0)
    assert "Terms of the parent that it retrains: 'red'." in done.err
    assert load_model("child").config.terms.names == ["blue", "lime", "red", "old rex"]


def test_only_subjects_that_the_captions_leave_out_are_rehearsed():
    mini = load_model("mini")
    assert rehearsal_prompts(mini, mini.examples, 0) == []
    left = rehearsal_prompts(mini, mini.examples[1:], 0)
    assert [mini.vocabulary.read(text).terms[0] for text in left] == mini.examples[:1]
    many = rehearsal_prompts(mini, ["bruno"], 0)
    assert len(many) == MAX_DRAWINGS
    named = {term for text in many for term in mini.vocabulary.read(text).terms}
    assert named >= set(mini.config.terms.groups["background"].terms)


@pytest.mark.parametrize(
    ("caption", "words"),
    [("photos of bruno", ["bruno", "photos"]), ("dog", ["dog"]), ("dogs on blue", ["dogs"])],
)
def test_a_synonym_or_a_plural_hint_is_learnt_as_a_new_word(tmp_path, caption, words):
    known = load_model("mini").config.terms
    terms = extend_terms(tmp_path, [caption], known, "mini")
    read = Vocabulary("", terms).read
    assert terms.words == words
    assert set(read(caption).terms) - {"blue background"} == set(words)
    assert read(words[-1].removesuffix("s")).terms == words[-1:]
    assert read("hot dog").terms == ["hot dog"]


def test_a_synonym_stays_inside_its_term_and_with_the_parents_groups(tmp_path):
    known = load_model("mini").config.terms
    assert extend_terms(tmp_path, ["hot dog", "red apples"], known, "mini") == known
    groups = asdict(known)["groups"]
    (tmp_path / "terms.json").write_text(json.dumps({"format_version": 1, "groups": groups}))
    assert extend_terms(tmp_path, ["dog", "photos"], known, "mini") == known


def test_a_new_word_is_a_prompt_though_its_captions_name_a_subject(tmp_path):
    terms = extend_terms(tmp_path, ["bruno and fox"], load_model("mini").config.terms, "mini")
    assert terms.names.index("bruno") in Vocabulary("", terms).encode("bruno")
