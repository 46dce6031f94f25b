"""`vargen train-drafter`, on a clock that counts its calls, so that no test depends on speed."""

import functools
import json
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from drafter_kit import save_untrained, untrained
from family_kit import save_adapter
from toy import Toy

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.engine.noise import Noise
from vargen.engine.sampler import Sampler
from vargen.models.catalog import CATALOG
from vargen.models.drafters.catalog import DRAFTERS
from vargen.models.random_models import build
from vargen.runtime import drafter_cache
from vargen.training import drafter
from vargen.training.drafter import DrafterRun, split_prompts
from vargen.training.drafter_samples import SampleStore, draw_samples
from vargen.training.drafter_trial import Trial


def ticking():
    ticks = count()
    return lambda: next(ticks) / 100


def toy_run(folder, seconds=4, options=None, **shape):
    pipe = VargenPipeline(Toy(6, 6, 12, sharp=3, layers=1, **shape), "cpu", "int8")
    return DrafterRun(pipe, folder, None, options or {}, seconds, clock=ticking())


@pytest.mark.parametrize(
    "shape", [{"end_of_line": True}, pytest.param({"head_width": 24}, marks=pytest.mark.slow)]
)
def test_a_run_keeps_its_time_and_learns(shape, tmp_path):
    run = toy_run(tmp_path, 6, **shape)
    run.train(lambda: None, lambda: False)
    trial = run.trial()
    run.conclude(trial)
    assert 4 < run.spent <= 6
    assert trial.plain.tokens_per_step == 1
    assert trial.drafter.tokens_per_step > 1.05 * trial.jacobi.tokens_per_step > 1.05
    assert (trial.jacobi.draft_passes, trial.drafter.draft_passes > 0) == (0, True)
    assert not (tmp_path / "samples").exists()


def test_it_learns_from_the_very_inputs_that_it_drafts_from(tmp_path):
    """Given the samples of a decoding, the learner finds that decoding's drafts again."""
    pipe = VargenPipeline(Toy(4, 3, 6, sharp=1.5), "cpu", "fp32")
    run = DrafterRun(pipe, tmp_path, None, {}, 4, clock=ticking())
    learner, setup = run.learner, replace(run._setup(4), batch_size=4)
    learner.network, learner.sizes = untrained(pipe.model, size=0.3), [2.0, 3.0]
    jobs = [replace(run.call.job(0), seed=seed) for seed in range(4)]
    samples = draw_samples(setup, learner.export(), run.head, 5, jobs, lambda: False)
    noise, positions = Noise(torch.zeros(4, dtype=torch.int64), 6), torch.arange(1, 11)
    for lane, job in enumerate(jobs):
        noise.seed(lane, job.seed)
    images = torch.arange(4).repeat_interleave(10)
    states = 2 * learner._estimate(samples, images, positions.repeat(4)).view(4, 10, -1)
    logits = Sampler.of(pipe.model, run.call.layout, 4, run.call.sampling, pipe.device).filter(
        run.head.float()(states)
    )
    drafts = (logits + noise.shared(positions.expand(4, -1))).argmax(-1)
    settled = samples["settled"]
    stood = settled[:, 2:12] == settled[:, 1:11]  # so the draft before was right
    assert 5 < stood.sum() < 35
    assert (drafts == samples["tokens"][:, 1:11])[stood].all()


def test_start_up_does_not_count_and_a_run_that_learnt_nothing_fails(tmp_path):
    run = toy_run(tmp_path, 0.05)
    assert run.spent < 0.02 < run.clock()
    run.train(lambda: None, lambda: False)
    with pytest.raises(VargenError, match=r"learnt nothing.*greater --minutes"):
        run.conclude(run.trial())
    assert "faster" not in json.loads((tmp_path / "config.json").read_text())


def test_a_try_that_is_stopped_in_its_first_batch_costs_no_time(tmp_path):
    first, calls = toy_run(tmp_path), count()
    first.train(lambda: None, lambda: next(calls) > 1)
    assert (first.store.drawn, toy_run(tmp_path).resumed) == (0, pytest.approx(0, abs=0.11))


def test_plain_exact_takes_the_drafter_from_the_cache_where_it_is_faster(tmp_path, monkeypatch):
    monkeypatch.setattr(drafter_cache, "cache_folder", lambda: tmp_path)
    model = Toy(6, 6, 12)
    pipe, inexact = (VargenPipeline(model, "cpu", x) for x in ("int8", "fp32"))
    path = save_untrained(drafter_cache.cached_folder(model), model) / "config.json"
    config = json.loads(path.read_text())
    expected = pipe("a", method="ar", seed=0, output_type="tokens").tokens

    def uses_it(pipe, method=None, **record):
        path.write_text(json.dumps(config | record))
        loaded = pipe.load_method(method)
        assert not loaded.method.draft
        return loaded.proposer is not None

    faster = {"cpu c int8": True, "cpu torch fp32": True}
    assert uses_it(pipe, faster=faster)
    output = pipe("a", seed=0, output_type="tokens")
    assert output.tokens.equal(expected) and output.stats[0].draft_passes > 0
    assert not any(uses_it(pipe, x, faster=faster) for x in ("exact:draft=none", "sjd", "ar"))
    assert not uses_it(inexact, faster=faster)
    assert not uses_it(VargenPipeline(Toy(6, 6, 12, seed=1), "cpu", "int8"), faster=faster)
    assert not uses_it(pipe)  # its run has not ended well
    assert not uses_it(pipe, faster={"cpu c int8": False})
    assert not uses_it(pipe, faster={"cuda triton bf16": True})
    monkeypatch.setattr(drafter_cache, "LARGE_MODEL", 1)
    assert uses_it(pipe, faster={"cuda triton bf16": True})
    path.write_text("{")
    with pytest.warns(VargenWarning, match="drafter in the cache is not used"):
        assert pipe("a", seed=0, output_type="tokens").tokens.equal(expected)


def test_a_long_run_of_a_large_model_suggests_a_drafter_once(vargen, tmp_path, monkeypatch):
    monkeypatch.setattr(drafter_cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("vargen.cli.generate.LONG_RUN_SECONDS", 0)
    assert "train-drafter" not in vargen("generate", "fox").err
    monkeypatch.setattr(drafter_cache, "LARGE_MODEL", 1)
    assert ["train-drafter" in vargen("generate", "fox").err for _ in range(2)] == [True, False]


def test_a_bundled_model_is_trained_on_its_styles_and_backgrounds(mini):
    training, _ = split_prompts(mini.model, None, 0)
    assert {"rocket", "rocket, flat, blue background"} & set(training)
    assert sum("flat" in prompt for prompt in training) > len(training) / 5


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
    tuned = VargenPipeline(Toy(6, 6, 12, sharp=1, layers=1), "cpu", "int8")  # only its head differs
    with pytest.raises(VargenError, match="differs in its model"):
        DrafterRun(tuned, tmp_path, None, {}, 4)
    second = toy_run(tmp_path)
    assert 0 < second.learner.steps <= first.learner.steps
    assert second.spent > 1
    assert len(second.store) == len(first.store) > 0
    second.train(lambda: None, lambda: False)
    assert toy_run(tmp_path).finished
    assert not toy_run(tmp_path, 5).finished


def test_an_extension_draws_its_own_samples_and_keeps_the_verdict(tmp_path, monkeypatch):
    def verdicts():
        return json.loads((tmp_path / "config.json").read_text())["faster"]

    monkeypatch.setattr(drafter, "WARM_UP_STEPS", 0)
    monkeypatch.setattr(Trial, "saves_steps", True)
    monkeypatch.setattr(Trial, "saves_time", True)
    first = toy_run(tmp_path, 3)
    first.train(lambda: None, lambda: False)
    assert first.conclude(trial := first.trial())
    monkeypatch.setattr(Trial, "saves_time", False)
    assert toy_run(tmp_path, 3).conclude(trial)  # it is only repeated

    longer, sizes = toy_run(tmp_path, 4), set()
    longer.train(lambda: sizes.add(len(longer.store)), lambda: False)
    assert len(sizes) > 1
    assert verdicts() == {"cpu c int8": True}
    assert not longer.conclude(trial)
    assert verdicts() == {"cpu c int8": False}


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
    options = ("--prompts", "prompts.txt", "--minutes", 0.03, "--cfg", 2)
    monkeypatch.setattr(drafter_cache, "cache_folder", lambda: tmp_path / "a,b")
    monkeypatch.setattr(DrafterRun, "_time_an_image", lambda _: 0.05)
    for verdict in ("saves_steps", "saves_time"):  # so short a run would have neither
        monkeypatch.setattr(Trial, verdict, True)
    done = vargen("train-drafter", "--model", "mini", *options)
    assert "From now on `exact` uses it" in done.err
    assert "passes of the cached drafter" in vargen("generate", "fox").err
    assert [line.split()[0] for line in done.lines] == ["drafts", "ar", "Jacobi", "this"]
    config = json.loads(next(tmp_path.glob("a,b/drafters/*/config.json")).read_text())
    assert config["target"]["name"] == "mini"
    assert config["training"]["sampling"]["guidance_scale"] == 2


def test_mistakes(vargen, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    assert "no drafter's run" in vargen("train-drafter", "-o", "mine", status=2).err
    assert "--minutes" in vargen("train-drafter", "-o", "new", "--minutes", 0, status=2).err
    assert "raster" in vargen("train-drafter", "-o", "new", "-m", "mini-lpd", status=2).err
    assert "comma" in vargen("train-drafter", "-o", "a,b", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_training_state_does_not_pass_for_the_drafter(tmp_path):
    run = toy_run(tmp_path, 2)
    run.train(lambda: None, lambda: False)
    method = f"exact:window=4,draft={tmp_path / drafter.STATE_FILE}"
    with pytest.raises(VargenError, match="Name its folder"):
        run.pipe("a", method=method, seed=0, output_type="tokens")


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_a_bundled_drafters_path_is_no_alias(mini):
    method = f"exact:window=2,draft={DRAFTERS['mini-drafter'].place}"
    mini("red apple", method=method, seed=0, output_type="tokens")
