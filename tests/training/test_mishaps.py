"""`vargen train` beside a second writer, a full disk, too little memory, and hand-written files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from training_support import FLAGS, paint

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.training import captions
from vargen.training.stages import Stage
from vargen.training.terms_file import read_terms
from vargen.utils.files import locked_folder

TRAIN = ("-o", "model", "--steps", 2, *FLAGS)


def test_a_second_run_in_the_folder_is_refused_while_the_first_trains(vargen, data, monkeypatch):
    advance, refusals = Stage.advance, []

    def intrude(stage):
        monkeypatch.setattr(Stage, "advance", advance)
        refusals.append(vargen("train", data, *TRAIN, status=2).err)
        return advance(stage)

    monkeypatch.setattr(Stage, "advance", intrude)
    vargen("train", data, *TRAIN)
    assert "Another vargen command" in refusals[0]
    with locked_folder(Path("model")):
        assert "Another vargen command" in vargen("train", data, *TRAIN, status=2).err


def test_a_run_stops_if_its_folder_was_deleted_and_another_took_it(vargen, data, monkeypatch):
    advance, second = Stage.advance, {}

    def start_again(stage):
        monkeypatch.setattr(Stage, "advance", advance)
        shutil.rmtree("model")
        vargen("train", data, *TRAIN, "--seed", 7)
        second.update({path: path.read_bytes() for path in Path("model").iterdir()})
        return advance(stage)

    monkeypatch.setattr(Stage, "advance", start_again)
    assert "deleted or replaced" in vargen("train", data, *TRAIN, status=2).err
    assert {path: path.read_bytes() for path in Path("model").iterdir()} == second


def test_a_killed_runs_scratch_file_is_removed_but_not_the_users(vargen, data):
    Path("model").mkdir()
    for name in (".0123456789ab.part", ".notes.part"):
        Path("model", name).touch()
    vargen("train", data, *TRAIN)
    assert [path.name for path in Path("model").glob(".*")] == [".notes.part"]


def test_a_full_disk_is_a_message_and_the_last_save_resumes(vargen, data):
    resource = pytest.importorskip("resource")
    vargen("train", data, *TRAIN)
    before = {path: path.read_bytes() for path in Path("model").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Writes then fail inside whichever library makes them, as on a full disk.
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (len(before[Path("model", "training-state.pt")]) // 2, limits[1])
    )
    try:
        said = vargen("train", data, *TRAIN, "--steps", 3, status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in said
    assert {path: path.read_bytes() for path in Path("model").iterdir()} == before
    assert "Resuming" in vargen("train", data, *TRAIN, "--steps", 3).err


def test_too_little_memory_is_a_message(vargen, data, monkeypatch):
    huge = ("--size", 256, "--batch-size", 4096, "--width", 3072, "--layers", 64)
    assert "needs at least" in vargen("train", data, "-o", "model", *huge, status=2).err
    assert not Path("model").exists()
    monkeypatch.setattr(Stage, "advance", lambda _: torch.empty(2**58))
    assert "ran out of memory" in vargen("train", data, *TRAIN, status=2).err


@pytest.mark.parametrize("key", ["settings", "decoder", "transformer"])
def test_a_state_that_lacks_a_part_is_called_damaged(vargen, data, key):
    vargen("train", data, *TRAIN)
    state = torch.load("model/training-state.pt")
    del state[key]
    torch.save(state, "model/training-state.pt")
    assert "is damaged" in vargen("train", data, *TRAIN, status=2).err


def test_words_that_the_parent_does_not_know_are_named(vargen, data):
    vargen("train", data, *TRAIN)
    paint(data / "green_square.png", "green")
    paint(data / "aardvark.png")
    said = vargen("train", data, "--from", "model", "-o", "child", "--steps", 1).err
    said = " ".join(said.split())
    assert "does not know 'aardvark', 'green'" in said
    assert "1 of 4 captions" in said
    assert "aardvark" not in VargenPipeline.from_pretrained("child").model.examples


def test_words_past_the_limit_are_named(vargen, data, monkeypatch):
    monkeypatch.setattr(captions, "MAX_TERMS", 2)
    assert "leaves out 'red'" in " ".join(vargen("train", data, *TRAIN).err.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"words": ["a b",]}', "line 1"),
        ("[" * 100_000, "not valid JSON"),
        ('["day"]', "must be an object"),
        ('{"format_version": "1"}', "unquoted"),
        ('{"format_version": 2}', "Upgrade"),
        ('{"groups": {"light": ["day"]}}', "needs an entry named terms"),
        ('{"groups": {"light": {"terms": {}, "requried": true}}}', "not 'requried'"),
        ('{"groups": {"light": {"terms": {}, "required": true}}}', "has no terms"),
    ],
    ids=range(8),
)
def test_a_mistake_in_terms_json_is_for_its_author_to_correct(tmp_path, text, message):
    (tmp_path / "terms.json").write_text(text)
    with pytest.raises(VargenError, match=message) as caught:
        read_terms(tmp_path / "terms.json")
    assert "Restore" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"group": {}}', "'group', which is ignored"),
        ('{"words": ["one"], "words": ["two"]}', "repeats 'words'"),
        ('{"words": ["Day", "day"]}', "no prompt can name: 'Day'"),
        ('{"groups": {"light": {"terms": {"day": {}}, "required": "false"}}}', "true or false"),
        (
            '{"groups": {"g": {"terms": {"a1": {"synonyms": ["B1"]}, "b1": {}}}}}',
            "several terms: 'B1'",
        ),
    ],
)
def test_what_terms_json_says_in_vain_is_warned_of(tmp_path, text, message):
    (tmp_path / "terms.json").write_text(text)
    with pytest.warns(VargenWarning, match=message):
        read_terms(tmp_path / "terms.json")


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_terms_json_reads_as_editors_save_it(tmp_path, encoding):
    text = json.dumps({"words": ["café au lait"]}, ensure_ascii=False)
    (tmp_path / "terms.json").write_text(text, encoding=encoding)
    assert read_terms(tmp_path / "terms.json").names == ["café au lait"]
