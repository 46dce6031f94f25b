"""The demo's queue, previews and comparisons, without a server."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from held import Held, holding, until
from toy import toy_pipeline

from vargen import VargenError
from vargen.acceleration import parse_method
from vargen.demo import comparison, drawing, racing
from vargen.demo.service import LIMITS, DemoService


@pytest.fixture
def service():
    service = DemoService({"held": Held(toy_pipeline(rows=4, columns=4).model)})
    with holding():
        yield service
        service.worker.close()


def ask(service, seed=0, methods=("ar",)):
    return service.check("a", None, methods, seed)


def halfway(updates):
    return until(lambda: (one := next(updates)).work[0].share == 0.5 and one)


def test_visitors_share_a_batch_and_a_race_runs_alone(service):
    first = service.generate(ask(service, 0))
    halfway(first)
    second = service.generate(ask(service, 1))
    assert halfway(second).state == "running"  # though the first is not done
    race = service.race(ask(service, 2, ["ar", "exact"]))
    assert (update := next(race)).state == "waiting" and update.ahead == 2

    first.close()
    second.close()
    until(lambda: next(race).work)
    third = service.generate(ask(service, 3))
    assert (update := next(third)).state == "waiting" and update.work[0].share == 0
    service.models["held"].pipe.free.set()
    assert [list(one)[-1].state for one in (race, third)] == ["done", "done"]


def test_a_request_replaces_only_its_owners_last(service, monkeypatch):
    monkeypatch.setattr("vargen.demo.service.HANDOVER_SECONDS", 0)
    own, other, new = (service.generate(ask(service), owner) for owner in "aba")
    for updates in (own, other, new):
        next(updates)
    service.models["held"].pipe.free.set()
    assert [list(one)[-1].state for one in (own, other, new)] == ["stopped", "done", "done"]


def test_a_full_queue_refuses_and_an_abandoned_request_makes_room(service):
    request = service.check("a", images=4)
    visitors = [service.generate(request) for _ in range(LIMITS.max_queue // 4)]
    for updates in visitors:
        next(updates)
    with pytest.raises(VargenError, match="64 images is full"):
        next(service.generate(ask(service)))
    visitors.pop(0).close()
    visitors.append(service.generate(ask(service)))
    next(visitors[-1])
    service.models["held"].pipe.free.set()
    assert all(list(updates)[-1].state == "done" for updates in visitors)


def test_a_slow_decoder_gets_a_bounded_share_of_the_time_in_turns():
    """On a made-up clock, a step takes 0.1 s and a preview 1 s."""
    now, previewed, images = [0.0], [], [Future() for _ in range(4)]
    budget = drawing.PreviewBudget(lambda: now[0])
    now[0] += 1000  # an idle server saves nothing up

    for _ in range(400):
        now[0] += 0.1
        for index, image in enumerate(images):

            def decode(index=index):
                now[0] += 1
                previewed.append(index)

            budget.decode(image, decode)
    assert len(previewed) == 1 + drawing.PREVIEW_SHARE * 40  # the first is on credit
    assert previewed[:4] == previewed[4:8] == [0, 1, 2, 3]


@pytest.mark.parametrize(("seconds", "pace"), [(0.2, 20), (7, 1), (200, 0.02)])
def test_a_replay_lasts_a_few_seconds(seconds, pace):
    lanes = [SimpleNamespace(times=[seconds / 3]), SimpleNamespace(times=[seconds])]
    assert racing.replay_pace(lanes) == pytest.approx(pace)


def lane(method, runs=(1.0,), steps=256):
    result = SimpleNamespace(
        stats=SimpleNamespace(steps=steps), settings=SimpleNamespace(method=method)
    )
    return racing.Lane(parse_method(method), result, [], runs)


@pytest.mark.parametrize(
    ("method", "runs", "headline", "winner"),
    [
        ("zipar", (0.4, 0.5, 0.6), "2.00× faster", "left"),
        ("zipar", (1.9, 2.0, 2.1), "2.00× faster", "right"),
        ("zipar", (0.91, 0.92, 0.93), "About the same time", None),
        ("zipar", (0.6, 0.7, 1.5), "No clear winner", None),
        ("ar", (0.4, 0.5, 0.6), "About the same time", None),
    ],
)
def test_a_winner_must_stand_clear_of_the_noise(method, runs, headline, winner):
    found = comparison.by_seconds([lane(method, runs), lane("ar", (0.95, 1.0, 1.05))], "cpu")
    assert (found.headline, found.winner) == (headline, winner)
    if winner:
        assert found.detail == f"with {method if winner == 'left' else 'ar'} on cpu"


def test_one_slow_run_in_seven_does_not_hide_a_winner():
    lanes = [lane("ar", (1.0,) * 6 + (0.9,)), lane("exact", (0.5,) * 6 + (0.95,))]
    assert comparison.by_seconds(lanes, "cpu").winner == "right"


@pytest.mark.parametrize(
    ("method", "steps", "words"),
    [
        ("zipar", 256, "Same steps 256 each"),
        ("zipar", 255, "1 step fewer with zipar"),
        ("zipar", 512, "2.00× fewer steps with exact"),
        ("exact", 128, "2.00× fewer steps with the left exact"),
    ],
)
def test_fewer_steps_are_credited_by_name(method, steps, words):
    found = comparison.by_steps([lane(method, steps=steps), lane("exact")])
    assert f"{found.headline} {found.detail}" == words
