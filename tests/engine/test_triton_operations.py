"""Triton's operations draw what torch's do, in the same steps. The forward pass is torch's here."""

from dataclasses import replace

import pytest
import torch
from step_kit import CASES, SHAPE, finish, start
from toy import Laden, Toy
from triton_kit import DEVICE, MARKS, ON_CARD, slow

from vargen import VargenPipeline
from vargen.engine.backends.operations import REFERENCE, Drafts
from vargen.engine.backends.operations import Tested as Open
from vargen.engine.backends.triton import arguments as arguments_module
from vargen.engine.backends.triton import operations as module
from vargen.engine.backends.triton.check import KernelFault, check_operations
from vargen.engine.feed import Feed
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.noise import Noise, SharedNoise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.models.layout import Layout
from vargen.utils.sampling import Sampling

pytestmark = MARKS
FUSED = module.TritonOperations()
# Between them, every option of every kernel. The interpreter is too slow for more.
FEW = [
    ("sjd:window=3,init=sample-above", False),
    ("gsd:window=5,group=4,init=repeat-left", True),
    ("exact:window=5", False),
    ("zip-jacobi:lag=2,window=2", True),
    ("locality:steps=3", True),
    ("lantern:window=8,tree=dynamic,draft=corrector", False),
]


@pytest.fixture
def both(monkeypatch):
    def run(make):
        for operations in (FUSED, REFERENCE):
            monkeypatch.setattr(LoadedModel, "operations", operations)
            yield make()

    return run


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a tiny case has several blocks to a row, and several programs."""
    monkeypatch.setattr(module, "tile", lambda _: {"ROWS": 16, "BLOCK": 8})
    monkeypatch.setattr(module, "BY_INPUT", {"ROWS": 16, "BLOCK": 2})


@slow
@pytest.mark.parametrize(("method", "end_of_line"), FEW + CASES * ON_CARD)
def test_schedules_take_the_same_steps(both, method, end_of_line):
    model = Toy(end_of_line=end_of_line, **SHAPE | ({} if ON_CARD else {"rows": 2}))

    def draw():
        decoder = start(method, end_of_line, DEVICE, model=model)
        return finish(decoder, decoder.step).tolist(), decoder.processed.tolist()

    ours, theirs = both(draw)
    assert ours == theirs


@slow
def test_known_tokens_and_unguided_lanes_of_a_model_with_every_table(both):
    known = torch.tensor([[3, 1, -1], [-1, 2, -1]]).expand(2, -1, -1)
    options = {"known_tokens": known, "guidance_scale": [1, 3], "seed": 0, "output_type": "tokens"}

    def draw():
        pipe = VargenPipeline(Laden(vocab=7, layers=1), DEVICE, "fp32", backend="torch")
        return pipe(["a", "bcd"], method="mc-sjd:window=5,branches=2", **options).tokens

    assert torch.equal(*both(draw))


def test_a_dense_mask_and_a_later_lane_are_embedded_as_torch_does(small_tiles):
    engine = start("ar", device=DEVICE, model=Laden(**SHAPE)).engine
    at = engine.slots[None, 3:6]
    visible = (engine.slots * at[..., None]) % 3 == 0
    feed = Feed(at, at, at < 5, at + 1, visible, at < 4, ancestors=visible[..., :3])
    ours, theirs = (x.embed(engine, feed, None, slice(1, 2)) for x in (FUSED, REFERENCE))
    torch.testing.assert_close(vars(ours), vars(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("wrong", [{"tokens": 7}, {"tokens": -1}, {"slots": 99}])
def test_a_code_or_slot_that_does_not_exist_is_fed_as_nan(wrong):
    engine = start("ar", device=DEVICE).engine
    at = engine.slots[:2].expand(2, -1)
    feed = replace(Feed(at, at, at == 0), **{key: at * 0 + x for key, x in wrong.items()})
    inputs = FUSED.embed(engine, feed, None, EVERY_LANE)
    assert inputs.x.isnan().all(-1).equal(inputs.active)
    assert inputs.slots.max() < engine.cache.tensor.shape[-2]


def test_tensors_that_do_not_fit_are_refused():
    decoder = start("ar", device=DEVICE)
    with pytest.raises(TypeError, match="int32"):
        FUSED.advance(decoder.count.int(), decoder.running, decoder.count, 12)
    raw, at = torch.zeros(3, 2, 1, 7, device=DEVICE), decoder.count[[0, 0, 0]]
    with pytest.raises(IndexError, match="2 images"):
        FUSED.sample(decoder.engine.sampler, raw, at).probs()


@slow
def test_the_self_check_passes_in_blocks(small_tiles):
    check_operations(DEVICE, 13)


@pytest.mark.skipif(not ON_CARD, reason="too slow for the interpreter")
@pytest.mark.parametrize("vocab", [70, 1024, 5000, 16384, 65536])
def test_the_self_check_passes_at_real_sizes(vocab):
    check_operations(DEVICE, vocab)


def test_the_self_check_names_a_wrong_operation(monkeypatch):
    def launch(kernel, grid, real=arguments_module.launch, **arguments):
        real(kernel, grid, **arguments | ({"siblings": 1} if "parents" in arguments else {}))

    monkeypatch.setattr(arguments_module, "launch", launch)
    with pytest.raises(KernelFault, match="operation lay_out"):
        check_operations(DEVICE, 13)


def sampled(operations, lanes, raw, wanted=None):
    """The sampler, the scores and the tokens, for raw logits [lanes, branches, inputs, vocab]."""
    images, _, count, vocab = raw.shape
    sampler = Sampler(vocab, Layout(1, count), images, lanes[0], DEVICE)
    noise = Noise(sampler.top_k * 0, vocab)
    for lane, sampling in enumerate(lanes):
        sampler.configure(lane, sampling)
        noise.seed(lane, lane)
    positions = torch.arange(count, device=DEVICE).expand(images, -1)
    scores = operations.sample(sampler, raw.to(DEVICE), positions, wanted)
    return sampler, scores, scores.pick(SharedNoise(noise, positions), "guided", "logits", "p")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("vocab", "count"), [(1, 1), (37, 8), pytest.param(4200, 1, marks=slow)])
@pytest.mark.parametrize("ties", [False, True])
def test_tokens_and_scores_are_those_of_torch(vocab, count, ties):
    each = [{"top_k": 3}, {"top_p": 0.21}, {"top_k": 30, "top_p": 0.51}, {"temperature": 0}]
    lanes = [Sampling(2, **{"temperature": 3, "guidance_interval": 4} | one) for one in each]
    raw = normal(len(lanes), 2, count, vocab)
    raw = raw.round() if ties else raw
    (_, found, tokens), (_, expected, choice) = (sampled(x, lanes, raw) for x in (FUSED, REFERENCE))
    assert tokens.equal(choice)
    assert found.guided.equal(expected.guided)
    assert found.logits.equal(expected.logits)
    assert torch.allclose(found.p, expected.p, atol=1e-6, rtol=1e-4)


def test_probabilities_are_the_same_bits_in_any_batch_or_window():
    lanes, raw = [Sampling(2, top_k=20), Sampling(3, top_p=0.5)], normal(2, 2, 3, 37)
    alone, among = sampled(FUSED, lanes[:1], raw[:1, :, :1]), sampled(FUSED, lanes, raw)
    assert alone[1].p.equal(among[1].p[:1, :1])


def test_only_a_wanted_logit_that_is_not_finite_is_flagged():
    raw = torch.tensor([[1, 2, 2], [1, torch.nan, 0], [1, -torch.inf, 3], [0, torch.inf, 0]])
    wanted = torch.tensor([[True], [True], [True], [False]], device=DEVICE)
    sampler, _, tokens = sampled(FUSED, [Sampling(1, 0)] * 4, raw[:, None, None], wanted)
    assert tokens.flatten().tolist() == [1, 0, 2, 0]
    assert sampler.non_finite.tolist() == [False, True, True, False]


def test_an_empty_residual_leaves_the_draw_to_p():
    p = torch.tensor([0, 0.25, 0, 0.75, 0], device=DEVICE).expand(1, 64, -1)
    at = torch.arange(64, device=DEVICE)[None]
    drafts = Drafts(at[..., None] * 0 + 1, at[..., None] >= 0, p, at >= 0)
    arguments = (Open(p, p), drafts, 0, p[..., 0], at * 0, at, Noise(at[:, 1], 5))
    ours, theirs = (x.verify(*arguments).token for x in (FUSED, REFERENCE))
    assert ours.equal(theirs)
    assert ours.unique().tolist() == [1, 3]
