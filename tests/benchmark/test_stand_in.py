"""The stand-in computes what mini-photo does, and `vargen speed` times whole images on it."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch

from vargen import Scheduler, VargenPipeline
from vargen.acceleration import parse_method, ready_methods
from vargen.benchmark.speed import images, stand_in
from vargen.benchmark.speed.stand_in import DRAFTER, Enlargement, StandIn, stand_in_pipeline
from vargen.models.loading import random_model

FP32 = {"device": "cpu", "precision": "fp32"}
TINY = ["speed", "--stand-in", "tiny", "--device", "cpu"]


@pytest.fixture(scope="module", autouse=True)
def tiny_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stand_in.SIZES, "tiny", Enlargement("Tiny-GPT", 2, 5))
        yield


@pytest.fixture(scope="module")
def pair(tiny_size):
    return VargenPipeline.from_pretrained("mini-photo", **FP32), stand_in_pipeline("tiny", **FP32)


def test_it_draws_the_photo_model_s_image_in_as_many_steps(pair):
    small, large = (
        pipe("ship", seed=1, method="exact:window=8", output_logprobs=True, output_type="pt")
        for pipe in pair
    )
    assert large.tokens.equal(small.tokens)
    assert large.images.equal(small.images)
    assert large.stats[0].steps == small.stats[0].steps
    torch.testing.assert_close(large.logprobs, small.logprobs, atol=0.01, rtol=0)


def test_its_drafter_is_accepted_as_the_photo_model_s_is_with_no_warning(pair):
    with warnings.catch_warnings(action="error"):
        small, large = (
            pipe("cat", seed=0, method=f"exact:window=8,draft={draft}", output_type="tokens")
            for pipe, draft in zip(pair, ("mini-photo-drafter", DRAFTER), strict=True)
        )
    assert large.tokens.equal(small.tokens)
    assert large.settled.equal(small.settled)


@pytest.mark.parametrize(("here", "there"), [(1000, 62), (80, 5)])
def test_a_code_s_real_neighbours_are_those_on_the_photo_model(pair, here, there):
    def nearest(pipe, k):
        vectors = pipe.model.tokenizer.code_vectors()
        distances = (vectors[:1024:64, None] - vectors).norm(dim=-1)
        found = distances.topk(k + 1, largest=False).indices
        return [row[row < 1024].tolist() for row in found]

    # At 80, the last place goes to the fifth real neighbour, ahead of its copies.
    assert nearest(pair[1], here) == nearest(pair[0], there)


@pytest.mark.parametrize(
    ("size", "alias"), [("l", "llamagen-l-256"), ("xl", "llamagen-xl-384"), ("1b", "janus-pro-1b")]
)
def test_it_has_as_many_weights_and_codes_as_the_published_model(size, alias):
    ours, published = StandIn(size).core, random_model(alias).core
    assert ours.parameters == pytest.approx(published.parameters, rel=0.03)
    assert ours.vocab_size == published.vocab_size


def test_it_runs_behind_a_scheduler_on_the_cpu_kernel():
    pipe = stand_in_pipeline("tiny", device="cpu", precision="int8")
    scheduler = Scheduler(pipe, f"exact:window=4,draft={DRAFTER}", batch_size=1)
    scheduler.add("frog", seed=2)
    while not (finished := scheduler.step()):
        pass
    [image] = finished
    assert image.tokens.equal(pipe("frog", seed=2, method="ar").tokens[0])
    assert image.stats.steps < 128


def test_by_default_every_method_that_suits_it_is_timed(pair):
    model = pair[1].model
    methods = model.default_methods()
    assert list(map(str, methods[:3])) == ["ar", "exact", f"exact:draft={DRAFTER}"]
    assert {method.name for method in methods} == set(ready_methods(model))


def test_methods_take_turns_on_the_same_seeds_and_the_median_counts(monkeypatch):
    calls, now, costs = [], [0], {"ar": [8, 12, 100], "zipar": [4, 2, 6]}

    class Pipe:
        model = SimpleNamespace(examples=["a"])

        def warm_up(self, **_):
            now[0] += 1000

        def __call__(self, method, seed, **_):
            calls.append((method.name, seed))
            now[0] += costs[method.name][seed // 2]
            return SimpleNamespace(stats=[SimpleNamespace(steps=n, window=3) for n in (2, 4)])

    monkeypatch.setattr(images, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    plain, lossy = images.time_images(Pipe(), [parse_method("zipar")], [2], 3)
    assert calls == [(name, seed) for seed in (0, 2, 4) for name in costs]
    assert (plain["seconds"], plain["speedup"]) == (6, 1)
    keys = ("seconds", "step_seconds", "steps", "speedup", "window", "guarantee")
    assert [lossy[key] for key in keys] == [2, 1, 3, 3, 3, "lossy"]


def test_every_record_says_whose_cost_and_whose_acceptance_it_has(vargen):
    options = ["--method", "zipar:window=4", "--batch", 2, "--rounds", 1, "--json"]
    rows = list(map(json.loads, vargen(*TINY, *options).lines))
    assert [(r["method"], r["batch"], r["steps"]) for r in rows] == [
        ("ar", 2, 256),
        ("zipar:window=4", 2, 76),
    ]
    assert {(r["cost_of"], r["acceptance_of"]) for r in rows} == {("Tiny-GPT", "mini-photo")}


def test_with_wait_a_trial_comes_first_and_the_timing_only_after_a_line(vargen, monkeypatch):
    events = []

    def time_images(pipe, methods, batches, rounds, on_call):
        events.append(rounds)
        yield {"kind": "image", "method": "ar", "rounds": rounds}

    monkeypatch.setattr(images, "time_images", time_images)
    monkeypatch.setattr("sys.stdin", SimpleNamespace(readline=lambda: events.append("line")))
    ready, timed = map(json.loads, vargen(*TINY, "--wait", "--json").lines)
    assert events == [1, "line", 3]
    assert (ready["kind"], timed["rounds"]) == ("ready", 3)


def test_the_table_says_what_cannot_be_compared(vargen):
    out = vargen(*TINY, "--method", "sjd:window=2,init=random", "--rounds", 1).out
    assert "the cost of Tiny-GPT, the acceptance of mini-photo" in out
    row, caveat = (line for line in out.splitlines() if line.startswith("sjd"))
    assert row.split()[1:4] == ["1", "2", "no"]
    assert "random first guess" in caveat


@pytest.mark.parametrize(
    "other", [["--model", "mini"], ["--window", 4], ["--seconds", 0], ["--counts"], ["--size", 64]]
)
def test_options_that_it_would_ignore_are_refused(vargen, other):
    assert f"{other[0]} does not go with --stand-in" in vargen(*TINY, *other, status=2).err


def test_an_unknown_size_is_refused(vargen):
    assert "1b" in vargen("speed", "--stand-in", "7b", status=2).err
