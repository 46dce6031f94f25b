"""`vargen train` beside a second writer, a full disk, too little memory and a damaged state."""

import shutil
from pathlib import Path

import pytest
import torch
from training_support import FLAGS

from vargen.training.stages import Stage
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
    assert "File too large (model/training-state.pt)" in " ".join(said.split())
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
