"""The parts of `vargen speed` that are counts and arithmetic, not timings."""

from types import SimpleNamespace

import pytest
import torch

from vargen.benchmark import clock
from vargen.benchmark.clock import seconds_in_turns
from vargen.benchmark.speed import roofline
from vargen.models.transformer.config import CoreConfig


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
    assert roofline.measure_roofline(mini.loaded_model, 0).arithmetic == pytest.approx(
        2e9 * 2048**3
    )
