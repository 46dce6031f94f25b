"""The C kernel's operations draw what torch's do, in the same steps, replayed or not."""

import gc
import random
import weakref

import pytest
import torch
from step_kit import CASES, SHAPE, finish, start
from toy import Toy

from vargen import VargenPipeline
from vargen.acceleration.methods import register_rule
from vargen.acceleration.registry import Method
from vargen.acceleration.rules.base import RejectionSampling
from vargen.engine.backends.cpu.operations import CpuOperations
from vargen.engine.backends.operations import REFERENCE
from vargen.engine.loaded_model import LoadedModel

METHODS = [
    "ar",
    "exact:window=2",
    "exact:window=40,init=repeat-left",
    "exact:window=7,branches=2,init=sample-above",
    "sjd:window=3",
    "sjd:window=9,coupling=gumbel,init=repeat-above",
    "mc-sjd:window=6",
    "mc-sjd:window=9,branches=3",
    "gsd:window=5,group=4",
    "lantern:window=4,k=3",
    "lantern++:window=9,k=3",
    "zipar:window=2",
    "zipar:window=1,adaptive=true",
    "zip-jacobi:lag=2,window=3",
]


def in_torch(patch):
    patch.setattr(LoadedModel, "operations", REFERENCE)


def three_ways(make, monkeypatch, *arguments, **options):
    def draw():
        out = make()(*arguments, output_type="tokens", **options)
        return out.tokens.tolist(), out.settled.tolist(), [x.tokens_processed for x in out.stats]

    replayed = draw()
    monkeypatch.setattr(CpuOperations, "whole_step", lambda _, step: REFERENCE.whole_step(step))
    assert draw() == replayed
    in_torch(monkeypatch)
    assert draw() == replayed


@pytest.mark.parametrize("seed", range(3 * len(METHODS)))
def test_odd_shapes_and_settings(seed, monkeypatch):
    chance = random.Random(seed)
    shape = {"rows": chance.randint(2, 5), "columns": chance.randint(2, 5), "vocab": 13}
    three_ways(
        lambda: VargenPipeline(Toy(**shape, end_of_line=seed % 3 == 0), "cpu", "int8"),
        monkeypatch,
        ["a", "bcd", "efghi"],
        method=METHODS[seed // 3],
        seed=seed,
        batch_size=2,
        guidance_scale=[1, 2, 5],
        temperature=chance.choice([0, 0.8, 1]),
        top_k=chance.choice([0, 4]),
        top_p=chance.choice([1, 0.7]),
    )


@pytest.mark.parametrize(("method", "end_of_line"), CASES)
def test_every_schedule_and_drafter(method, end_of_line, monkeypatch):
    decoder = start(method, end_of_line, precision="int8")
    fused = finish(decoder, decoder.step)
    in_torch(monkeypatch)
    decoder = start(method, end_of_line, precision="int8")
    assert finish(decoder, decoder.step).equal(fused)


@pytest.mark.parametrize(
    "method", ["ar", "exact", "sjd", "mc-sjd", "gsd", "lantern", "exact:draft=mini-drafter"]
)
def test_a_chain_of_drafts_is_replayed(mini, method):
    assert mini("fox", method=method, seed=0, output_type="tokens").stats[0].replayed


def test_a_rule_with_a_memory_is_asked_at_every_step(monkeypatch):
    class Moody(RejectionSampling):
        calls = 0

        def chance(self, trial):
            self.calls += 1
            return float(self.calls % 2)

    monkeypatch.setattr("vargen.acceleration.registry.METHODS", {})
    register_rule("moody", Moody)
    three_ways(
        lambda: VargenPipeline(Toy(**SHAPE), "cpu", "int8"),
        monkeypatch,
        "a",
        method="moody",
        seed=0,
    )


@pytest.mark.parametrize("method", ["exact", "lantern++", "exact:draft=mini-drafter"])
def test_a_dropped_decoder_is_freed_without_the_garbage_collector(mini, method, monkeypatch):
    caches, make = [], Method.decoder

    def watched(self, setup):
        caches.append(weakref.ref((decoder := make(self, setup)).engine.cache))
        return decoder

    monkeypatch.setattr(Method, "decoder", watched)
    mini._idle.clear()
    gc.disable()
    try:
        mini("fox", method=method, seed=0, output_type="tokens")
        mini._idle.clear()
        assert [cache() for cache in caches] == [None]
    finally:
        gc.enable()


def test_tensors_that_do_not_fit_are_refused():
    decoder = start("ar", precision="int8")
    gained = torch.ones(2, 1, dtype=torch.int64)
    with pytest.raises(TypeError, match="int32"):
        decoder.operations.advance(decoder.count.int(), decoder.running, gained, 12)
    with pytest.raises(IndexError, match="2 images"):
        raw, at = torch.zeros(3, 2, 1, 7), torch.zeros(3, 1, dtype=torch.int64)
        decoder.operations.sample(decoder.engine.sampler, raw, at).probs()


def test_results_say_which_window_was_used(mini):
    tuned, fixed, plain = (mini("fox", method=m).stats[0] for m in ("exact", "sjd:window=5", "ar"))
    assert (fixed.window, plain.window) == (5, None)
    assert 1 <= tuned.window <= 32
