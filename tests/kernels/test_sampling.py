"""The C kernel guides, filters and chooses as torch does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vargen.engine.backends.cpu.operations import CpuOperations
from vargen.engine.backends.operations import REFERENCE
from vargen.engine.noise import Noise, SharedNoise
from vargen.engine.sampler import Sampler
from vargen.kernels.cpu.binding import Kernel, load_kernel
from vargen.models.layout import Layout
from vargen.utils.sampling import Sampling

LANE = st.builds(
    Sampling,
    guidance_scale=st.floats(1, 10),
    guidance_interval=st.sampled_from([-1, 5]),
    temperature=st.sampled_from([0, 1e-9, 0.3, 1, 1.7, 1000]),
    top_k=st.sampled_from([0, 1, 2, 7, 100, 5000]),
    top_p=st.sampled_from([1, 1, 1e-6, 0.26, 0.51, 0.91]),
)
CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sampled(operations, lanes, raw, wanted=None, layout=None):
    """The sampler, the scores and the tokens, for raw logits [lanes, 2, inputs, vocab]."""
    images, _, count, vocab = raw.shape
    sampler = Sampler(vocab, layout or Layout(1, count), images, lanes[0], CPU)
    noise = Noise(torch.zeros(images, dtype=torch.int64), vocab)
    for lane, sampling in enumerate(lanes):
        sampler.configure(lane, sampling)
        noise.seed(lane, lane)
    positions = torch.arange(count).expand(images, -1)
    scores = operations.sample(sampler, raw, positions, wanted)
    return sampler, scores, scores.pick(SharedNoise(noise, positions))


@pytest.fixture(scope="module")
def fused():
    return CpuOperations(load_kernel())


@settings(max_examples=120)
@given(
    lanes=st.lists(LANE, min_size=1, max_size=3),
    vocab=st.sampled_from([1, 2, 9, 64, 333, 2048]),
    size=st.sampled_from([1e-3, 1, 4, 100]),
    ties=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_tokens_and_scores_are_those_of_torch(fused, lanes, vocab, size, ties, seed):
    raw = normal(len(lanes), 2, 12, vocab, seed=seed)
    raw = (raw.round() if ties else raw) * size
    (_, found, tokens), (_, expected, choice) = (sampled(x, lanes, raw) for x in (fused, REFERENCE))
    assert torch.equal(found.guided, expected.guided)
    kept = found.logits.isfinite()
    # Rounding may move the edge of top-p by one code.
    assert ((kept != expected.logits.isfinite()).sum(-1) <= 1).all()
    same = (kept == expected.logits.isfinite()).all(-1)
    assert same[[lane.top_p == 1 for lane in lanes]].all()
    assert torch.equal(found.logits[same], expected.logits[same])
    assert torch.equal(tokens[same], choice[same])
    assert torch.allclose(found.p[same], expected.p[same], atol=1e-6, rtol=1e-4)


def test_every_instruction_set_gives_the_same_bits():
    lanes, raw = [Sampling(1.5, top_p=0.8, top_k=9000)], normal(1, 2, 20, 16384)
    _, expected, choice = sampled(CpuOperations(load_kernel()), lanes, raw)
    for name in load_kernel().instruction_sets:
        _, found, tokens = sampled(CpuOperations(Kernel(load_kernel().path, name)), lanes, raw)
        assert torch.equal(tokens, choice), name
        assert torch.equal(found.p, expected.p), name


def test_top_p_keeps_the_code_that_reaches_it(fused):
    tokens = sampled(fused, [Sampling(1.5, top_p=0.5)], torch.zeros(1, 2, 64, 4))[2]
    assert set(tokens.flatten().tolist()) == {0, 1, 2}  # exactly half lies above code 2


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_wanted_logit_that_is_not_finite_is_reported(fused, value):
    raw, wanted = normal(2, 2, 3, 21), torch.tensor([[True, True, False], [True, False, False]])
    raw[:, 1, 1:, 20] = value
    sampler, _, tokens = sampled(fused, [Sampling(1.5)] * 2, raw, wanted)
    assert sampler.non_finite.tolist() == [True, False]
    assert 0 <= tokens.min() <= tokens.max() < 21


def test_forced_positions_are_certain(fused):
    layout = Layout(2, 2, end_of_line=True)
    _, scores, tokens = sampled(fused, [Sampling(1.5)], normal(1, 2, 5, 50), layout=layout)
    assert (scores.p[0, :, 0] == 1).tolist() == [False, False, True, False, False]
    assert tokens[0, 2] == 0
