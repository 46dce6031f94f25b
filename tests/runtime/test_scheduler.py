"""Requests join and leave a running batch, and none affects another."""

import dataclasses
import random

import pytest
import torch
from step_kit import TapeRecorder
from toy import Toy

from vargen import RequestError, Scheduler, VargenError, VargenPipeline, VargenWarning
from vargen.engine.backends.cpu.backend import CpuBackend
from vargen.engine.graphs import Execution
from vargen.models.layout import Layout

METHODS = [
    "ar",
    "exact",
    "exact:window=6,branches=2",
    "mc-sjd:window=5",
    "gsd:window=4",
    "lantern:window=4",
    "zip-jacobi:lag=2,window=2",
    "locality:steps=6",
]


def toy(precision="int8", **options):
    return VargenPipeline(Toy(rows=4, columns=5, vocab=11, **options), "cpu", precision)


def random_request(chance):
    request = {
        "prompt": "abcdefghij"[: chance.randint(1, 10)],
        "seed": chance.randrange(1000),
        "guidance_scale": chance.choice([1, 2.5, 4]),
        "temperature": chance.choice([0, 0.7, 1, 1]),
        "top_k": chance.choice([0, 0, 3, 6]),
        "top_p": chance.choice([1, 1, 0.8]),
        "guidance_interval": chance.choice([-1, -1, 6]),
    }
    negative = request["guidance_scale"] > 1 and chance.random() < 0.5
    return request | (
        {"negative_prompt": "klmnopqrstuv"[: chance.randint(1, 12)]} if negative else {}
    )


def drain(scheduler):
    results, failed = {}, {}
    while len(scheduler):
        try:
            results |= {result.index: result for result in scheduler.step()}
        except RequestError as error:
            failed |= dict.fromkeys(error.tickets, str(error))
    return results, failed


def churn(pipe, method, count=12):
    """Add and abort at random steps. Returns each surviving request with its result."""
    chance, requests, results = random.Random(method), {}, {}
    scheduler = Scheduler(pipe, method, batch_size=3, output_type="tokens")
    for number in range(count):
        request = random_request(chance)
        requests[scheduler.add(**request)] = request
        for _ in range(chance.randrange(4)):
            results |= {result.index: result for result in scheduler.step()}
        if number % 4 == 3 and scheduler.abort(victim := chance.choice(list(requests))):
            del requests[victim]
    results |= drain(scheduler)[0]
    assert results.keys() == requests.keys()
    return [(requests[ticket], results[ticket]) for ticket in requests]


@pytest.mark.parametrize("method", METHODS)
def test_each_request_draws_what_it_would_alone(method):
    pipe = toy(end_of_line=len(method) % 2 == 0)
    for request, result in churn(pipe, method):
        alone = pipe(**request, method=method, output_type="tokens")
        assert result.tokens.equal(alone.tokens[0]), request
        assert result.settings == alone.settings[0]
        assert method == "exact" or result.stats.steps == alone.stats[0].steps


@pytest.mark.filterwarnings("error")
def test_recorded_steps_follow_new_settings_and_a_grown_cache(noise_in_torch):
    pipe = toy("fp32", layers=1)
    pipe.loaded_model.execution = Execution(None, TapeRecorder)
    eager = churn(toy("fp32", layers=1), "sjd:window=3", 6)
    for (_, one), (_, other) in zip(churn(pipe, "sjd:window=3", 6), eager, strict=True):
        assert one.tokens.equal(other.tokens)


def test_an_unlike_request_joins_at_once():
    scheduler = Scheduler(toy(), "ar", batch_size=2)
    first = scheduler.add("a", guidance_scale=1)
    scheduler.step()
    second = scheduler.add("a much longer prompt", guidance_scale=3, top_k=2)
    third = scheduler.add("b")
    scheduler.step()
    assert scheduler.progress.indices == [first, second]
    assert len(scheduler) == 3
    assert scheduler.abort(first)
    assert not scheduler.abort(first)
    scheduler.step()
    assert sorted(scheduler.progress.indices) == [second, third]
    scheduler.close()
    assert (len(scheduler), scheduler.step()) == (0, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_p": 7}, "top_p must be"),
        ({"prompt": ["a", "b"]}, "one image"),
        ({"method": "ar"}, r"Scheduler\(...\)"),
        ({"num_inference_steps": 20}, "follow from the image"),
        ({"tempreature": 1}, "Did you mean temperature"),
        ({"prompt": " "}, "is empty"),
    ],
)
def test_a_bad_request_is_refused_in_add(options, words):
    scheduler = Scheduler(toy())
    ticket = scheduler.add("a")
    with pytest.raises(VargenError, match=words):
        scheduler.add(**{"prompt": "b"} | options)
    assert list(drain(scheduler)[0]) == [ticket]


@pytest.mark.parametrize("fault", ["raises", "nan"])
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_request_that_fails_later_fails_no_other(fault, precision, monkeypatch):
    pipe = toy(precision)
    condition = pipe.model.condition

    def planted(prompt, *rest):
        sound = condition(prompt, *rest)

        def encode():
            if fault == "raises":
                raise RuntimeError("the text encoder broke")
            return [
                dataclasses.replace(x, embeddings=x.embeddings * torch.nan) for x in sound.encode()
            ]

        return dataclasses.replace(sound, encode=encode) if prompt == "bad" else sound

    monkeypatch.setattr(pipe.model, "condition", planted)
    scheduler = Scheduler(pipe, "sjd:window=3", batch_size=2)
    prompts = ["a", "bad", "b", "c", "d"]
    for prompt in prompts:
        scheduler.add(prompt, seed=1)
    results, failed = drain(scheduler)
    assert list(failed) == [1]
    assert ("encoder broke" if fault == "raises" else "NaN") in failed[1]
    assert sorted(results) == [0, 2, 3, 4]
    for ticket, result in results.items():
        assert result.tokens.equal(pipe(prompts[ticket], seed=1, method="sjd:window=3").tokens[0])


def test_a_call_takes_a_setting_for_each_prompt():
    pipe = toy()
    lists = {
        "guidance_scale": [1, 3, None],
        "temperature": (0, 1, 0.5),
        "top_k": torch.tensor([0, 2, 5]),
    }
    out = pipe(["a", "bc", "def"], seed=0, num_images_per_prompt=2, top_p=0.9, **lists)
    for index, settings in enumerate(out.settings):
        own = {key: values[index // 2] for key, values in lists.items()}
        alone = pipe(settings.prompt, seed=index, top_p=0.9, **own)
        assert (alone.tokens[0].tolist(), alone.settings[0]) == (
            out.tokens[index].tolist(),
            settings,
        )
    with pytest.raises(VargenError, match="2 values for 3 prompts"):
        pipe(["a", "b", "c"], top_p=[0.5, 1])


def test_waiting_prompts_share_one_pass(monkeypatch):
    passes, forward = [], CpuBackend.forward
    monkeypatch.setattr(CpuBackend, "forward", lambda *a: (passes.append(1), forward(*a))[1])
    toy()(["a", "bcd", "ef", "ghijk"], method="zipar", on_progress=lambda _: passes.append(0))
    assert passes.index(0) == 2  # the prefill, and the first step


def test_what_diffusers_users_try_in_a_callback_is_refused():
    def interrupt(pipe, *_):
        pipe._interrupt = True

    def edit(pipe, step, _, state):
        return {"tokens": state["tokens"] + 1}

    for callback, words in ((interrupt, "Scheduler.abort"), (edit, "known_tokens")):
        with pytest.raises(VargenError, match=words):
            toy()("a", callback_on_step_end=callback)
    assert toy()("a", callback_on_step_end=lambda *arguments: arguments[-1]).images
    with pytest.raises(TypeError, match="num_inference_steps"):
        toy()("a", num_inference_steps=4)
    with pytest.warns(VargenWarning, match="negative_prompt does nothing"):
        toy()(["a", "b"], negative_prompt="c", guidance_scale=[1, 2])


def test_an_image_with_more_positions_than_the_noise_has_is_refused(monkeypatch):
    monkeypatch.setattr("vargen.runtime.loaded_method.MAX_POSITIONS", 19)
    with pytest.raises(VargenError, match="20 tokens, and the limit is 19"):
        toy()("a")


def test_another_size_waits_its_turn_and_one_that_the_method_refuses_is_refused_in_add(monkeypatch):
    pipe = toy()
    monkeypatch.setattr(
        pipe.model, "layout", lambda height=None, width=None: Layout(height or 4, 5)
    )
    scheduler = Scheduler(pipe, "locality:steps=12", output_type="tokens")
    with pytest.raises(VargenError, match="steps must be"):
        scheduler.add("a", height=2)
    for height in (4, 3, 4):
        scheduler.add("a", height=height)
    assert [len(result.tokens) for result in drain(scheduler)[0].values()] == [4, 3, 4]


def test_a_step_with_time_to_spare_runs_on_until_an_image_finishes():
    pipe = toy()
    scheduler = Scheduler(pipe, "ar", batch_size=1)
    tickets = [scheduler.add("abc", seed=seed) for seed in range(2)]
    assert scheduler.step() == [] and scheduler.progress.step == 1
    for seed, ticket in enumerate(tickets):
        (result,) = scheduler.step(seconds=float("inf"))
        assert result.index == ticket
        assert result.tokens.equal(pipe("abc", seed=seed, method="ar").tokens[0])
