"""How `exact` picks its window, on simulated machines."""

import random
from types import SimpleNamespace

import pytest
import torch
from toy import Toy

from vargen import Scheduler, VargenPipeline
from vargen.engine.step import Setup
from vargen.runtime.tuning import CPU_WINDOWS, Tuning
from vargen.runtime.window_tuner import WindowTuner

MACHINES = {
    "bound by memory": lambda inputs: 1 + 0.01 * inputs,
    "a knee at 8": lambda inputs: max(1, inputs / 8),
    "bound by arithmetic": lambda inputs: 0.2 + inputs,
}


def gain(window):
    return 1 + 0.6 * (window**0.5 - 1)


def simulate(cost, images=1, disturb=lambda step: 1, steps=600, skip=0, weights=10**9):
    """Tokens a second as a share of the best fixed window's, and each step's window."""
    pipe = VargenPipeline(Toy(), "cpu", "int8")
    setup = Setup(pipe.loaded_model, pipe.model.layout(), pipe.model.defaults, images, 1)
    backend = pipe.loaded_model.backend
    pipe.loaded_model.model = SimpleNamespace(core=SimpleNamespace(parameters=weights))
    decoder = SimpleNamespace(
        setup=setup,
        engine=SimpleNamespace(branches=2, backend=backend),
        device=pipe.device,
        steps=torch.zeros(1),
        settled=torch.zeros(1, 8 * images * steps),
        running=torch.ones(images, dtype=torch.bool),
    )
    tuning, chance, windows = Tuning(decoder, "exact"), random.Random(0), []
    count = seconds = 0
    for step in range(steps):
        windows.append(window := tuning.next_window(seconds))
        seconds = cost(images * window) * disturb(step) * chance.uniform(1, 1.1)
        decoder.steps += images
        count += int(images * gain(window) + chance.random())
        decoder.settled[0, :count] = 1
    rate = sum(map(gain, windows[skip:])) / sum(cost(images * w) for w in windows[skip:])
    return rate / max(gain(w) / cost(images * w) for w in CPU_WINDOWS), windows


@pytest.mark.parametrize("images", [1, 8])
@pytest.mark.parametrize("machine", MACHINES)
def test_it_comes_near_the_best_window(machine, images):
    assert simulate(MACHINES[machine], images, skip=200)[0] > 0.9


def test_a_small_model_is_not_left_at_a_window_that_loses():
    costs = {1: 1, 2: 1.3, 3: 1.7, 4: 2, 6: 3.1}  # of mini-photo: 3 and 4 are about as bad
    assert simulate(lambda inputs: costs.get(inputs, inputs), weights=10**6)[0] > 0.95


def test_a_large_batch_loses_next_to_nothing_to_plain_sampling():
    assert simulate(MACHINES["a knee at 8"], 16, steps=256)[0] > 0.97


@pytest.mark.parametrize("disturbed", range(12))
def test_it_starts_wide_and_one_disturbed_timing_does_not_put_it_to_sleep(disturbed):
    machine = MACHINES["a knee at 8"]
    _, windows = simulate(machine, disturb=lambda step: 1 + 999 * (step == disturbed), steps=60)
    assert min(windows) > 1


def test_it_wakes_when_a_machine_that_misled_it_recovers():
    step = [0]

    def cost(inputs):
        return MACHINES["bound by arithmetic" if step[0] < 150 else "bound by memory"](inputs)

    _, windows = simulate(cost, disturb=lambda now: step.__setitem__(0, now) or 1, steps=900)
    assert sorted(windows[100:150])[25] == 1
    assert min(windows[-50:]) >= 8


def test_an_abort_is_not_taken_for_a_gain(monkeypatch):
    seen = []
    monkeypatch.setattr(WindowTuner, "observe_gain", lambda _, *given: seen.append(given))
    pipe = VargenPipeline(Toy(rows=30, columns=30), "cpu", "int8")
    for steps in range(1, 12):  # one of these is the timed step
        scheduler = Scheduler(pipe, "exact", batch_size=2, output_type="tokens")
        tickets = [scheduler.add("a", seed=seed) for seed in range(2)]
        for _ in range(steps):
            scheduler.step()
        scheduler.abort(tickets[0])
        scheduler.step()
    assert seen
    assert all(steps <= tokens <= window * steps for window, steps, tokens in seen)
