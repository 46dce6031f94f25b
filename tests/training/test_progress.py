"""What a run shows as it goes, and how it keeps to `--minutes`. The clock is a fake one."""

import itertools
import types
from pathlib import Path

import pytest
import torch
from PIL import Image
from training_support import FLAGS, SMALL

from vargen.cli import train as command
from vargen.models.loading import load_model
from vargen.training import budget, preview, stages
from vargen.training import run as training
from vargen.training.budget import Budget
from vargen.training.recipe import Recipe

CPU = torch.device("cpu")
SIZES = FLAGS[: FLAGS.index("--decoder-steps")]


@pytest.fixture
def clock(monkeypatch):
    """A pass through a network takes `step` seconds, and nothing else takes any."""
    clock = types.SimpleNamespace(now=0.0, step=2.0)
    clock.monotonic = lambda: clock.now
    gradients = stages.Stage._gradients

    def timed(stage):
        clock.now += clock.step
        return gradients(stage)

    monkeypatch.setattr(stages.Stage, "_gradients", timed)
    monkeypatch.setattr(budget, "_speed", lambda *_: 1e11)
    for module in (command, training, stages, budget):
        monkeypatch.setattr(module, "time", clock)
    return clock


def said(result):
    return " ".join(result.err.split())


def start(data, folder, clock, minutes):
    limit = Budget(minutes, set(SMALL), clock.now)
    return training.TrainingRun(data, folder, Recipe(**SMALL), CPU, budget=limit)


def test_a_run_starts_with_its_images_its_captions_and_an_estimate(vargen, data, clock):
    text = said(vargen("train", data, "-o", "model", "--steps", 20, *FLAGS))
    opening = text[: text.index("step 1 of 20")]
    assert "Images: 2." in opening
    assert "blue_square.png: 'blue square' red_square.png: 'red square'" in opening
    assert "about 46 s. To choose the time, pass --minutes N." in opening
    assert "about 44 s left" in text


def test_estimates_and_previews_leave_the_weights_as_they_would_be(vargen, data, monkeypatch):
    plain = training.TrainingRun(data, Path("plain"), Recipe(steps=3, **SMALL), CPU)
    plain.train(lambda *_: None)
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    vargen("train", data, "-o", "shown", "--steps", 3, *FLAGS, "--device", "cpu")
    for name in ("model.safetensors", "tokenizer.safetensors"):
        assert Path("shown", name).read_bytes() == Path("plain", name).read_bytes()


def test_the_preview_has_a_row_for_each_caption_and_is_no_training_image(vargen, data):
    arguments = ("train", data, "-o", data / "model", "--steps", 70, *FLAGS)
    vargen(*arguments)
    sheet = Image.open(data / "model" / "preview.png")
    for row, column in itertools.product(range(2), range(1 + preview.SAMPLES)):
        place = (sheet.width * (2 * column + 1) // 12, sheet.height * (2 * row + 1) // 4)
        red, _, blue = sheet.getpixel(place)
        assert (blue - red, red - blue)[row] > 100
    assert "Images: 2." in said(vargen(*arguments))


@pytest.mark.parametrize(("cost", "count"), [(0, 4), (10, 2)])
def test_previews_come_with_the_saves_unless_they_are_slow(data, tmp_path, clock, cost, count):
    run, times = start(data, tmp_path / "model", clock, 1), []

    def draw():
        times.append(clock.now)
        clock.now += cost

    run.preview = draw
    run.train(lambda *_: None, previews=True)
    assert (len(times), times[0]) == (count, 16)


@pytest.mark.parametrize("objective", [("raster",), ("ctf", "--cluster-size", 4)])
def test_every_stage_is_trained_within_the_minutes(vargen, data, clock, objective):
    clock.step = 1.0
    vargen("train", data, "-o", "model", "--minutes", 0.5, *SIZES, "--objective", *objective)
    assert 27 <= clock.now <= 30
    assert min(load_model("model").config.training["done"].values()) >= 5


def test_the_schedule_follows_a_machine_that_slows_down(data, tmp_path, clock):
    run, rates = start(data, tmp_path / "model", clock, 2), []

    def report(stage, done, *_):
        clock.step = 1.0 if done < 40 and stage == "transformer" else 4.0
        if stage == "transformer":
            rates.append(run.stages[0].optimisers[0].param_groups[0]["lr"])

    run.train(report)
    assert 117 <= clock.now <= 117 + 2 * clock.step
    assert rates[-1] < max(rates) / 10


def test_a_slow_first_step_does_not_end_the_stage(data, tmp_path, clock):
    run, clock.step = start(data, tmp_path / "model", clock, 1), 35.0  # as under --compile
    run.train(lambda *_: setattr(clock, "step", 1.0))
    assert run.stages[0].done > 10


def test_a_stopped_run_takes_only_the_time_that_was_left(vargen, data, clock, monkeypatch):
    limit = Budget(1, set(SMALL), clock.now)
    run = training.TrainingRun(data, Path("model"), Recipe(**SMALL), CPU, budget=limit)
    run.train(lambda *_: None, lambda: clock.now >= 20)
    monkeypatch.setattr(budget, "_speed", lambda *_: 1e15)  # the sizes stay all the same
    arguments = ("train", data, "-o", "model", *SIZES)
    assert "about 37 s." in said(vargen(*arguments, "--minutes", 1))
    assert clock.now == 58
    assert "nothing is left" in said(vargen(*arguments, "--minutes", 1))
    assert "a run with --minutes 1." in said(vargen(*arguments, status=2))
    vargen(*arguments, "--minutes", 1.5)
    assert 87 <= clock.now <= 90


def test_more_time_buys_a_larger_model_but_for_the_sizes_that_were_given(clock):
    short, long = (Budget(x, {"layers"}).fit(Recipe(layers=7), 40, CPU, None) for x in (2, 600))
    assert short.width < long.width
    assert short.codes < long.codes
    assert short.layers == long.layers == 7


@pytest.mark.parametrize(
    ("flags", "message"),
    [((1, "--steps", 5), "--minutes settles --steps"), ((0,), "minutes"), (("nan",), "minutes")],
)
def test_minutes_are_a_positive_number_and_stand_for_the_steps(vargen, data, flags, message):
    assert message in said(vargen("train", data, "-o", "model", "--minutes", *flags, status=2))
    assert not Path("model").exists()
