"""The parts of `vargen speed` that are counts and arithmetic, not timings."""

import json
from types import SimpleNamespace

import pytest
import torch

from vargen import VargenPipeline
from vargen.benchmark import clock
from vargen.benchmark.clock import seconds_in_turns
from vargen.benchmark.speed import projection, roofline
from vargen.models.transformer.config import CoreConfig

QUICK = ["--window", 4, "--batch", 1, "--seconds", 0, "--device", "cpu", "--no-peer"]


def test_works_take_turns():
    calls = []
    works = [lambda name=name: calls.append(name) for name in "ab"]
    first, second = seconds_in_turns(works, torch.device("cpu"), 0)
    assert "".join(calls) == "ab" * (len(calls) // 2)
    assert len(first) == len(second) > 1


def test_on_a_gpu_the_wait_is_shared_by_the_queued_calls(monkeypatch):
    now = [0]

    def takes(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    monkeypatch.setattr(clock, "synchronise", takes(4))
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert clock.median_seconds(takes(1), torch.device("cuda"), 0) == 1.5
    assert clock.median_seconds(takes(1), torch.device("cpu"), 0) == 5


def test_four_bits_halve_the_reading():
    core = CoreConfig(768, 12, 12, 12, 64, 2048, 16384)
    wide, narrow = (
        roofline.Roofline(1e9, 1e15, p).seconds(core, 1, 1, 0) for p in ("int8", "int4")
    )
    assert narrow == pytest.approx(wide / 2)


def test_the_limit_on_arithmetic_is_the_library_s_if_that_is_faster(mini, monkeypatch):
    used = []

    def times(works, device, budget):
        used.clear()
        works[0]()
        return [[1e-9 if used else 1.0]]

    monkeypatch.setattr(torch, "_int_mm", lambda a, b: used.append(a))
    monkeypatch.setattr(roofline, "seconds_in_turns", times)
    assert roofline.measure_roofline(mini.network, 0).arithmetic == pytest.approx(2e9 * 2048**3)


@pytest.mark.slow
def test_a_projection_is_labelled_and_uses_the_photo_model_s_steps(vargen, monkeypatch):
    monkeypatch.setattr(projection, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(projection, "IMAGES", 1)
    rows = [json.loads(line) for line in vargen("speed", *QUICK, "--json").lines]
    [projected] = [row for row in rows if row["kind"] == "projection"]
    [step] = [row for row in rows if row["kind"] == "step" and row["window"] == 4]
    photo = VargenPipeline.from_pretrained("mini-photo", device="cpu")
    out = photo(photo.model.examples[0], method="exact:window=4,draft=none", seed=0)
    assert projected["projected_speedup"] == pytest.approx(256 / out.stats[0].steps / step["of_ar"])
    assert "seconds" not in projected
    assert "A projection, not a timing" in vargen("speed", *QUICK).out
