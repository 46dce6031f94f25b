"""Each method's pictures against its enumerated distribution, by seeded chi-square tests."""

import dataclasses
import runpy
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import oracle
import pytest
import torch
from drafter_kit import name_the_drafters
from scipy.stats import chi2
from torch.utils._pytree import tree_map_only
from toy import Toy, toy_pipeline

from vargen.acceleration import registry
from vargen.acceleration.proposers.corrector import CorrectorProposer
from vargen.acceleration.proposers.jacobi import JacobiProposer
from vargen.engine.backends.cpu.operations import CpuOperations
from vargen.engine.backends.operations import Operations
from vargen.engine.step import Engine, Setup
from vargen.engine.teacher import teacher_forced
from vargen.utils.sampling import Sampling

FILTERS = Sampling(guidance_scale=2.0, temperature=1.3, top_k=3, top_p=0.85)
PROMPTS = ("a", "bcd")
SAMPLES = 1500  # for each prompt
ALARM = 1e-3
MAXIMAL = "mc-sjd:window=5,branches=1,init=random"


def p_value(pipe, method, sampling, expected, samples=SAMPLES):
    """Rows are refilled as they finish, so prompts of both lengths are in flight at all stages."""
    prompts = list(expected) * samples
    options = dataclasses.asdict(sampling)
    out = pipe(prompts, method=method, seed=1, batch_size=700, output_type="tokens", **options)
    pictures = map(tuple, pipe.model.layout().to_sequence(out.tokens).tolist())
    counts = Counter(zip(prompts, pictures, strict=True))
    if any(picture not in expected[prompt] for prompt, picture in counts):
        return 0.0
    statistic, freedom = 0.0, 0
    for prompt, distribution in expected.items():
        bins = [[0, 0.0]]  # neighbours in raster order are pooled until each bin expects enough
        for picture in sorted(distribution):
            if bins[-1][1] >= 20:
                bins.append([0, 0.0])
            bins[-1][0] += counts[prompt, picture]
            bins[-1][1] += samples * distribution[picture]
        last = bins.pop()
        bins[-1] = [a + b for a, b in zip(bins[-1], last, strict=True)]
        statistic += sum((seen - due) ** 2 / due for seen, due in bins)
        freedom += len(bins) - 1
    assert freedom > 20
    return chi2.sf(statistic, freedom)


class Int8Oracle(oracle.Oracle):
    """Takes its logits from the kernel, whose rounding moves some codes across top-p's edge."""

    def __init__(self, pipe, prompt):
        super().__init__(pipe.model, prompt, FILTERS)
        self.engine = Engine(Setup(pipe.loaded_model, self.layout, FILTERS, 1, len(prompt)))

    def guided(self, tape):
        sequence = torch.tensor([token for _, token, _ in tape] + [0])
        conditioning = self.model.condition(self.prompt, None, self.layout)
        blocks = teacher_forced(self.engine, conditioning, sequence)
        conditional, unconditional = torch.cat([raw for raw, _ in blocks], dim=2)[0]
        return unconditional + FILTERS.guidance_scale * (conditional - unconditional)


@cache
def plain(end_of_line=False):
    pipe = toy_pipeline("int8", vocab=4, seed=1, end_of_line=end_of_line)
    return pipe, {prompt: Int8Oracle(pipe, prompt).plain() for prompt in PROMPTS}


@pytest.mark.parametrize(
    "method",
    [
        "ar",
        "exact:window=5,branches=2",
        "sjd:window=4",
        "sjd:window=3,init=repeat-left",
        "sjd:window=3,init=repeat-above",
        "sjd:window=3,init=sample-left",
        "sjd:window=3,init=sample-above",
        MAXIMAL,
        "mc-sjd:window=5,branches=1,coupling=gumbel",
        "mc-sjd:window=9,branches=3,depth=2",
        "mc-sjd:window=9,branches=3,depth=2,coupling=gumbel",
        "lantern++:window=12,lambda=1,coupling=gumbel,init=sample-left",
    ],
)
def test_lossless_methods_follow_the_model(method):
    pipe, expected = plain()
    assert p_value(pipe, method, FILTERS, expected) > ALARM


@pytest.mark.parametrize("method", ["sjd:window=4", "mc-sjd:window=7,branches=2"])
def test_the_example_of_a_sampled_proposer_is_lossless(method, monkeypatch):
    monkeypatch.setattr(registry, "PROPOSERS", {})
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sampled_proposer.py"))
    pipe, expected = plain()
    assert p_value(pipe, f"{method},draft=palette,smoothing=2", FILTERS, expected) > ALARM


def test_lossless_with_forced_tokens():
    pipe, expected = plain(end_of_line=True)
    assert p_value(pipe, "mc-sjd:window=7,branches=2", FILTERS, expected) > ALARM


@pytest.mark.parametrize("method", ["lantern:window=3,delta=0", "lantern++:window=8,lambda=1"])
@pytest.mark.slow
def test_drafts_of_another_model_are_lossless_when_not_relaxed(method, monkeypatch):
    pipe, expected = plain()
    monkeypatch.setattr(
        "vargen.runtime.loaded_method.load_model", lambda *_, **__: Toy(vocab=4, seed=5, layers=1)
    )
    assert p_value(pipe, f"{method},draft=small", FILTERS, expected, 2 * SAMPLES) > ALARM


@pytest.mark.parametrize(
    ("method", "end_of_line"),
    [
        ("sjd:window=5,draft=corrector,sweeps=1", False),
        ("mc-sjd:window=4,draft=corrector,sweeps=2", True),
        ("lantern++:window=8,lambda=1,draft=corrector", False),
        ("sjd:window=6,tree=dynamic,draft=corrector", False),
        pytest.param("sjd:window=3,draft=corrector", False, marks=pytest.mark.slow),
        pytest.param("lantern++:window=8,lambda=1,draft=lookup", True, marks=pytest.mark.slow),
        pytest.param("lantern++:window=8,lambda=1,draft=eagle", False, marks=pytest.mark.slow),
        pytest.param("sjd:window=4,draft=lookup", False, marks=pytest.mark.slow),
        pytest.param(
            "lantern:window=6,delta=0,tree=dynamic,draft=eagle", True, marks=pytest.mark.slow
        ),
    ],
)
def test_learned_drafts_are_lossless_when_not_relaxed(method, end_of_line, monkeypatch):
    pipe, expected = plain(end_of_line)
    name_the_drafters(monkeypatch)
    assert p_value(pipe, method, FILTERS, expected, SAMPLES // 2) > ALARM


def test_the_same_test_catches_the_q_of_an_earlier_sweep(monkeypatch):
    propose = CorrectorProposer.propose

    def mismatched(self, *arguments):
        before, self.sweeps = self.decoder.tokens.clone(), 1
        q = propose(self, *arguments).q
        self.decoder.tokens.copy_(before)
        self.sweeps = 2
        return replace(propose(self, *arguments), q=q)

    name_the_drafters(monkeypatch)
    monkeypatch.setattr(CorrectorProposer, "propose", mismatched)
    pipe, expected = plain()
    assert p_value(pipe, "sjd:window=6,draft=corrector", FILTERS, expected) < 1e-5
    pipe._idle.clear()


def test_the_same_test_catches_a_stale_q(monkeypatch):
    """The research code's bug: a draft that survives coupling keeps its old distribution."""
    propose = JacobiProposer.propose

    def remember(self, *arguments):
        self.proposal = propose(self, *arguments)
        return self.proposal

    def stale(self, step):
        tokens, drafts = step.verdict.unbiased, self.proposal
        kept = drafts.offered & (drafts.candidates == tokens[..., None])
        q = torch.where(kept, drafts.q, step.scores.p)
        self.decoder.operations.redraw(self.jacobi, step.ahead, q, tokens)

    monkeypatch.setattr(JacobiProposer, "propose", remember)
    monkeypatch.setattr(JacobiProposer, "update", stale)
    pipe, expected = plain()
    pipe._idle.clear()  # or a recorded step would stand in for the faulty one
    assert 0 < p_value(pipe, MAXIMAL, FILTERS, expected) < 1e-9
    pipe._idle.clear()


@pytest.fixture(
    params=["c", pytest.param("triton", marks=[pytest.mark.cuda] * torch.cuda.is_available())]
)
def fused_verify(request, monkeypatch):
    """A kernel's `verify` in the C back end's step, which alone is fast enough for so many images.

    Gives the number of its calls, and a factor on the q that it is shown.
    """
    verify, device = CpuOperations.verify, "cpu"
    if request.param == "triton":
        from triton_kit import DEVICE as device

        from vargen.engine.backends.triton.operations import TritonOperations

        verify = TritonOperations.verify
        monkeypatch.setattr(CpuOperations, "whole_step", Operations.whole_step)
    watch = SimpleNamespace(calls=0, factor=1)

    def moved(self, tested, *arguments):
        watch.calls += 1
        if watch.factor != 1:
            tested = tested._replace(q=tested.q * watch.factor)
        *tensors, noise = arguments
        tensors = tree_map_only(torch.Tensor, lambda x: x.to(device), (tested, *tensors))
        noise = SimpleNamespace(keys=noise.keys.to(device), steps=noise.steps.to(device))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, verify(self, *tensors, noise))

    monkeypatch.setattr(CpuOperations, "verify", moved)
    monkeypatch.setattr(Operations, "verify", None)  # so that torch's cannot stand in
    plain()[0]._idle.clear()  # nor a recorded step
    yield watch
    plain()[0]._idle.clear()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on masked values
@pytest.mark.parametrize(
    ("method", "factor"),
    [
        ("sjd:window=4", 1),
        pytest.param("mc-sjd:window=9,branches=3,depth=2", 1, marks=pytest.mark.slow),
        pytest.param("sjd:window=4", 0.7, marks=pytest.mark.slow),
    ],
)
def test_a_fused_verify_is_lossless_and_a_bias_would_show(fused_verify, method, factor):
    fused_verify.factor, (pipe, expected) = factor, plain()
    found = p_value(pipe, method, FILTERS, expected)
    assert fused_verify.calls
    assert found > ALARM if factor == 1 else 0 < found < 1e-6


@pytest.mark.parametrize("method", oracle.LOSSY)
@pytest.mark.slow
def test_lossy_methods_are_lossy_in_the_way_that_their_rules_say(method):
    pipe = toy_pipeline("int8")
    model = oracle.Oracle(pipe.model, "a")
    expected = oracle.LOSSY[method](model)
    assert sum(expected.values()) == pytest.approx(1)
    assert oracle.total_variation(expected, model.plain()) > 0.01
    assert p_value(pipe, method, pipe.model.defaults, {"a": expected}, 2 * SAMPLES) > ALARM
