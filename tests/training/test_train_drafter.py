"""`vargen train-drafter`, on a clock that counts its calls, so that no test depends on speed."""

import functools
import json
from itertools import count
from pathlib import Path

import pytest
import torch
from drafter_kit import save_untrained
from family_kit import save_adapter
from toy import Toy

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.models.catalog import CATALOG
from vargen.models.drafters.catalog import DRAFTERS
from vargen.models.random_models import build
from vargen.training import drafter
from vargen.training.drafter import DrafterRun, split_prompts
from vargen.training.drafter_samples import SampleStore


def ticking():
    ticks = count()
    return lambda: next(ticks) / 100


def toy_run(folder, seconds=4, options=None, **shape):
    pipe = VargenPipeline(Toy(6, 6, 12, sharp=1.5, **shape), "cpu", "int8")
    return DrafterRun(pipe, folder, None, options or {}, seconds, clock=ticking())


@pytest.mark.parametrize(
    "shape", [{"end_of_line": True}, pytest.param({"head_width": 24}, marks=pytest.mark.slow)]
)
def test_a_run_keeps_its_time_and_learns(shape, tmp_path):
    run = toy_run(tmp_path, 6, **shape)
    run.train(lambda: None, lambda: False)
    plain, jacobi, learned = run.trial()
    assert 4 < run.spent <= 6
    assert plain.tokens_per_step == 1 < jacobi.tokens_per_step
    method = f"exact:window=4,draft={save_untrained(tmp_path / 'untrained', run.pipe.model)}"
    stats = run.pipe(["a", "bcd"] * 8, method=method, seed=0, output_type="tokens").stats
    untrained = run.call.layout.length * len(stats) / sum(one.steps for one in stats)
    assert learned.tokens_per_step > 1.1 * untrained
    assert (jacobi.draft_passes, learned.draft_passes > 0) == (0, True)
    assert not (tmp_path / "samples").exists()


def test_a_killed_run_resumes_with_its_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(drafter, "SAVE_SECONDS", 0.5)
    first = toy_run(tmp_path)

    def kill():
        if first.spent > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        first.train(kill, lambda: False)
    with pytest.raises(VargenError, match="differs in its sampling"):
        toy_run(tmp_path, options={"top_k": 3})
    tuned = VargenPipeline(Toy(6, 6, 12, sharp=3), "cpu", "int8")  # only its head differs
    with pytest.raises(VargenError, match="differs in its model"):
        DrafterRun(tuned, tmp_path, None, {}, 4)
    second = toy_run(tmp_path)
    assert 0 < second.learner.steps <= first.learner.steps
    assert second.spent > 1
    assert len(second.store) == len(first.store) > 0
    second.train(lambda: None, lambda: False)
    assert toy_run(tmp_path).finished
    assert not toy_run(tmp_path, 5).finished


def test_a_run_is_not_finished_until_its_last_weights_are_written(tmp_path, monkeypatch):
    run, save = toy_run(tmp_path, 2), drafter.save_drafter

    def fill_the_disk(*arguments):
        if run.finished:
            raise OSError("No space left on device")
        save(*arguments)

    monkeypatch.setattr(drafter, "save_drafter", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        run.train(lambda: None, lambda: False)
    assert not toy_run(tmp_path, 2).finished


def test_a_run_does_not_resume_under_an_adapter_of_the_embeddings(tmp_path):
    trained = Path(__file__).parents[1] / "models/trainers/llamagen-trained/0000009.pt"
    pipe = VargenPipeline.from_pretrained(trained, heads=2, device="cpu")
    DrafterRun(pipe, tmp_path / "run", None, {}, 4, clock=ticking()).train(print, lambda: True)
    shape = pipe.model.checkpoint.shapes["tok_embeddings.weight"]
    save_adapter(tmp_path / "lora", "tok_embeddings", shape)
    pipe.load_lora_weights(tmp_path / "lora")
    with pytest.raises(VargenError, match="differs in its adapter"):
        DrafterRun(pipe, tmp_path / "run", None, {}, 4, clock=ticking())


def test_the_samples_are_bounded_in_memory_and_on_disk(tmp_path):
    store = SampleStore(tmp_path, 5 * 80, torch.device("cpu"), 0)
    for batch in range(20):
        store.add({"tokens": torch.full((2, 10), batch)})
    for one in (store, SampleStore(tmp_path, 5 * 80, torch.device("cpu"), 40)):
        assert sorted(one.tensors["tokens"][:, 0].tolist()) == [17, 18, 18, 19, 19]
    assert len(list(tmp_path.iterdir())) == 3


def test_held_out_prompts_are_never_trained_on():
    prompts = [f"prompt {index % 40}" for index in range(100)]
    training, held_out = split_prompts(Toy(), prompts, 0)
    assert (len(training), len(held_out), len({*training, *held_out})) == (38, 2, 40)


def test_a_model_of_classes_draws_from_all_of_them():
    entry = CATALOG["llamagen-b-256"]
    training, held_out = split_prompts(build(entry, entry.shape), None, 0)
    assert sorted(training + held_out) == list(range(1000))


@pytest.mark.slow
def test_the_command(vargen, tmp_path, monkeypatch):
    monkeypatch.setattr(drafter, "DrafterRun", functools.partial(DrafterRun, clock=ticking()))
    (tmp_path / "prompts.txt").write_text("fox\ncat\n")
    options = ("--prompts", "prompts.txt", "--minutes", 0.02, "--cfg", 2)
    done = vargen("train-drafter", "--model", "mini", "-o", "a,b", *options)
    assert [line.split()[0] for line in done.lines] == ["drafts", "ar", "Jacobi", "this"]
    config = json.loads((tmp_path / "a,b/config.json").read_text())
    assert config["target"]["name"] == "mini"
    assert config["training"]["sampling"]["guidance_scale"] == 2


def test_mistakes(vargen, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    assert "no drafter's run" in vargen("train-drafter", "-o", "mine", status=2).err
    assert "--minutes" in vargen("train-drafter", "-o", "new", "--minutes", 0, status=2).err
    assert "raster" in vargen("train-drafter", "-o", "new", "-m", "mini-lpd", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_training_state_does_not_pass_for_the_drafter(tmp_path):
    run = toy_run(tmp_path, 2)
    run.train(lambda: None, lambda: False)
    method = f"exact:window=4,draft={tmp_path / drafter.STATE_FILE}"
    with pytest.warns(VargenWarning, match="training state"):
        run.pipe("a", method=method, seed=0, output_type="tokens")


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_a_bundled_drafters_path_is_no_alias(mini):
    method = f"exact:window=2,draft={DRAFTERS['mini-drafter'].place}"
    mini("red apple", method=method, seed=0, output_type="tokens")
