"""Each image trains on its own caption, and no setting or file is passed over in silence."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from training_support import FLAGS, SMALL, paint

from vargen import VargenError, VargenWarning
from vargen.models.conditioning.words import Group, Terms
from vargen.models.loading import load_model
from vargen.training.captions import captioned_images, known_captions
from vargen.training.corpus import Corpus
from vargen.training.recipe import Recipe

TRAIN = ("-o", "model", "--steps", 1, *FLAGS)


def captions(folder, files):
    for name, text in files.items():
        paint(folder / name) if text is None else (folder / name).write_text(text)
    return [caption for _, caption in captioned_images(folder)]


@pytest.mark.parametrize(
    "written", [{"1.txt": "a tabby"}, {"metadata.csv": "file_name,text\n1.png,a tabby\n"}]
)
def test_captions_are_found_in_a_linked_folder(tmp_path, written):
    captions(tmp_path / "elsewhere", {"1.png": None} | written)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    assert captions(tmp_path / "data", {}) == ["a tabby"]


def test_a_linked_image_takes_the_name_of_the_folder_that_it_is_sorted_into(tmp_path):
    paint(tmp_path / "pool" / "1.png")
    (tmp_path / "data" / "cat").mkdir(parents=True)
    (tmp_path / "data" / "cat" / "1.png").symlink_to(tmp_path / "pool" / "1.png")
    assert captions(tmp_path / "data", {}) == ["cat"]


@pytest.mark.parametrize(
    "written",
    [
        {"aB.txt": "fox", "ab.txt": "owl"},
        {"aB.png.txt": "fox", "aB.txt": "not its own", "ab.txt": "owl"},
        {"metadata.csv": "file_name,text\nab.png,owl\naB.png,fox\n"},
    ],
)
def test_the_closest_name_pairs_a_caption(tmp_path, written):
    paint(tmp_path / "aB.png")
    if (tmp_path / "ab.png").exists():
        pytest.skip("this file system ignores case")
    assert captions(tmp_path, {"ab.png": None} | written) == ["fox", "owl"]


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
@pytest.mark.parametrize("name", ["train.csv", "1.json", "texts/1.txt", "metadata.xlsx"])
def test_a_file_that_may_hold_the_captions_is_mentioned(tmp_path, name):
    assert captions(tmp_path, {"cat/1.png": None, "README.txt": "", "terms.json": ""}) == ["cat"]
    (tmp_path / "texts").mkdir()
    with pytest.warns(VargenWarning, match=f"'{Path(name).name}' is not read"):
        captions(tmp_path, {name: "a tabby"})


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_names_that_are_ids_are_mentioned(tmp_path):
    captions(tmp_path, dict.fromkeys(["red_rose_12.png", "3d car.png", "roses/IMG_1.png"]))
    with pytest.warns(VargenWarning, match="3 of 6 look like ids.* such as '10090 d02c613f m'"):
        names = ["IMG_20200101_1234.jpg", "n0123_45.JPEG", "10090_d02c613f_m.jpg"]
        captions(tmp_path, dict.fromkeys(f"roses/{name}" for name in names))


def test_two_tables_that_disagree_are_mentioned(tmp_path):
    files = {"1.png": None, "captions.csv": "file_name,text\n1.png,owl\n"}
    with pytest.warns(VargenWarning, match=r"captions\.csv and .*metadata\.csv"):
        captions(tmp_path, files | {"metadata.csv": "file_name,text\n1.png,fox\n"})


@pytest.mark.parametrize(
    "table",
    [
        {"metadata.csv": "file_name,caption,text\n1.png,a shop,OPEN\n"},
        {"metadata.jsonl": '{"file_name": "1.png", "prompt": "a shop", "text": "OPEN"}'},
    ],
)
def test_captions_beside_a_column_of_text_are_mentioned(tmp_path, table):
    with pytest.warns(VargenWarning, match=r"Read 'text' .* not '(caption|prompt)'.*rename"):
        assert captions(tmp_path, {"1.png": None} | table) == ["OPEN"]


def test_a_doubt_about_every_row_is_not_repeated_for_each(tmp_path):
    files = dict.fromkeys(f"{n}.png" for n in range(20))
    rows = (json.dumps({"file_name": name, "caption": "a shop", "text": "OPEN"}) for name in files)
    with pytest.warns(VargenWarning) as caught:
        captions(tmp_path, files | {"metadata.jsonl": "\n".join(rows)})
    assert len(caught) == 1


def test_a_long_caption_keeps_its_groups_and_its_first_words():
    words = [f"w{number:03}" for number in range(100)]
    terms, text = Terms({"light": Group({"day": {}})}, words), " ".join([*words[::-1], "day"])
    pixels = torch.zeros(1, 3, 16, 16, dtype=torch.uint8)
    corpus = Corpus(pixels, [text], terms, torch.zeros(16, 48), Recipe(**SMALL))
    assert [terms.names[index] for index in corpus.words[0]] == ["day", *words[-64:]]
    with pytest.warns(VargenWarning, match="first 64"):
        known_captions([text], terms, None)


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
    assert "terms.json is not used" in " ".join(vargen(*child, "b").err.split())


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
    with pytest.raises(VargenError, match=r"words.safetensors.*another step"):
        load_model(snapshot)


@pytest.mark.parametrize("name", ["photo_1.png", "images/1.png"])
def test_names_that_hide_the_classes_folders_are_mentioned(tmp_path, name):
    for path in (tmp_path / "cat" / name, tmp_path / "dog" / name):
        path.parent.mkdir(parents=True)
        paint(path)
    with pytest.warns(VargenWarning, match="the same caption"):
        captioned_images(tmp_path)


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_names_that_count_frames_are_mentioned_and_digits_are_not(tmp_path):
    assert captions(tmp_path, dict.fromkeys(["3/3_001.png", "4/4_001.png"])) == ["3", "4"]
    with pytest.warns(VargenWarning, match="2 of 4 look like ids"):
        captions(tmp_path, dict.fromkeys(["apple/0_100.jpg", "pear/r_12_100.jpg"]))


@pytest.mark.parametrize("name", ["metadata.csv", "1.txt"])
def test_a_captioners_raw_output_is_mentioned(tmp_path, name):
    head = "file_name,text\n1.png," * (name != "1.txt")
    with pytest.warns(VargenWarning, match="generated_text.*as it stands"):
        captions(tmp_path, {"1.png": None, name: head + "[{'generated_text': 'a fox'}]"})


@pytest.mark.parametrize(
    "text",
    [
        "a fox\nNegative prompt: dog\nSteps: 20, Sampler: Euler a, Seed: 1",  # AUTOMATIC1111
        "0 0.5 0.5 0.25 0.31\n1 0.2 0.4 0.1 0.1\n",  # YOLO
    ],
)
def test_a_text_file_of_settings_or_boxes_is_no_caption_unsaid(tmp_path, text):
    with pytest.warns(VargenWarning, match="as it stands"):
        captions(tmp_path, {"1.png": None, "1.txt": text})


def test_a_browsers_default_names_are_mentioned(tmp_path):
    names = [f"{x}/{name}.png" for x in ("apple", "pear") for name in ("download (1)", "images")]
    with pytest.warns(VargenWarning, match="4 of 4 look like ids or defaults"):
        captions(tmp_path, dict.fromkeys(names))


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_a_split_is_no_class_unsaid_but_a_train_is_one(tmp_path):
    names = ["train/1.png", "bus/1.png", "car/1.png"]
    assert captions(tmp_path / "vehicles", dict.fromkeys(names)) == ["bus", "car", "train"]
    with pytest.warns(VargenWarning, match="2 of 2 look like"):
        captions(tmp_path / "animals", dict.fromkeys(["fox/train/1.png", "owl/val/1.png"]))
