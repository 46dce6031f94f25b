"""What each method reduces to, its step counts, and its independence of the batch."""

import math

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import Toy, toy_pipeline

from vargen import VargenError
from vargen.acceleration import Trial, method_names
from vargen.acceleration.proposers.jacobi import COUPLINGS, INITS
from vargen.acceleration.rules.grouped import Grouped
from vargen.acceleration.rules.lantern import Additive, Multiplicative
from vargen.acceleration.schedules.locality_orders import group_sizes, raster_groups
from vargen.acceleration.trees import forked, lantern_tree
from vargen.engine.step import Engine, Setup
from vargen.engine.tree import Tree
from vargen.tokenizers import neighbours

PROMPTS = ["a", "bcd", "ef"]
VARIANTS = [
    "exact:window=9,branches=3,depth=2",
    "mc-sjd:window=12,branches=4,coupling=gumbel",
    "gsd:coupling=maximal",
    "lantern:coupling=gumbel",
    "zipar:window=2,adaptive=true",
    "zip-jacobi:lag=2,window=3,init=repeat-above",
]


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "end-of-line"])
def pipe(request):
    return toy_pipeline("int8", rows=4, columns=5, vocab=24, end_of_line=request.param, sharp=1.0)


def draw(pipe, method, prompts=PROMPTS, seed=3, **options):
    return pipe(prompts, method=method, seed=seed, output_type="tokens", **options)


def steps(out):
    return [stats.steps for stats in out.stats]


@settings(max_examples=40)
@given(
    rows=st.integers(1, 4),
    columns=st.integers(1, 5),
    end_of_line=st.booleans(),
    window=st.integers(1, 40),
    branches=st.integers(1, 5),
    depth=st.integers(1, 4),
    init=st.sampled_from(INITS),
    batch_size=st.integers(1, 3),
    seed=st.integers(0, 2**62),
    top_k=st.sampled_from([0, 1, 4]),
    top_p=st.sampled_from([1.0, 0.8]),
    guidance_scale=st.sampled_from([1.0, 3.0]),
)
def test_exact_returns_the_tokens_of_ar(
    rows, columns, end_of_line, window, branches, depth, init, batch_size, **options
):
    pipe = toy_pipeline("int8", rows=rows, columns=columns, vocab=7, end_of_line=end_of_line)
    method = f"exact:window={window},branches={branches},depth={depth},init={init}"
    exact = draw(pipe, method, batch_size=batch_size, **options)
    assert torch.equal(exact.tokens, draw(pipe, "ar", **options).tokens)
    assert max(steps(exact)) <= pipe.model.layout().length


@pytest.mark.parametrize(
    ("method", "same_as"),
    [
        ("exact", "ar"),
        ("sjd:window=1", "ar"),
        ("mc-sjd:window=1", "ar"),
        ("zipar:window=5", "ar"),
        ("zipar:window=5,adaptive=true", "ar"),
        ("locality:steps=20", "ar"),
        ("mc-sjd:window=16,coupling=independent,init=random,branches=1", "sjd:window=16"),
        ("gsd:group=1,window=6", "sjd:window=6"),
        ("gsd:epsilon=0,window=6", "sjd:window=6"),
        ("gsd:distance=0,window=6", "sjd:window=6"),
        ("lantern:k=0,window=6", "sjd:window=6"),
        ("lantern:delta=0,window=6", "sjd:window=6"),
        ("lantern++:window=paper,k=0", "lantern++:window=paper,lambda=1"),
        ("lantern++:window=3,lambda=1", "sjd:window=3"),
        ("zip-jacobi:lag=2,window=1", "zipar:window=2"),
    ],
)
def test_reductions(pipe, method, same_as):
    assert torch.equal(draw(pipe, method).tokens, draw(pipe, same_as).tokens)


@pytest.mark.parametrize("method", ["gsd:distance=1", "lantern", "lantern++"])
def test_relaxing_changes_the_pictures_and_saves_steps(pipe, method):
    strict = {"gsd": "sjd", "lantern": "sjd", "lantern++": "lantern++:k=0"}[method.split(":")[0]]
    relaxed, plain = (draw(pipe, m, num_images_per_prompt=30) for m in (method, strict))
    assert not torch.equal(relaxed.tokens, plain.tokens)
    assert sum(steps(relaxed)) < sum(steps(plain))


@pytest.mark.parametrize("options", [{"top_k": 1}, {"temperature": 0}])
@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("method", ["sjd:", "mc-sjd:branches=3,", "gsd:", "lantern:delta=0,"])
def test_greedy_tokens_survive_verification(pipe, method, coupling, options):
    greedy = draw(pipe, "ar", **options).tokens
    assert torch.equal(draw(pipe, f"{method}coupling={coupling}", **options).tokens, greedy)


def test_greedy_lantern_accepts_near_misses(pipe):
    greedy = draw(pipe, "ar", temperature=0).tokens
    assert not torch.equal(draw(pipe, "lantern:delta=0.9,k=23", temperature=0).tokens, greedy)


@pytest.mark.parametrize("method", [*method_names(Toy()), *VARIANTS])
def test_an_image_does_not_depend_on_its_batch(pipe, method):
    prompts = [*PROMPTS, "ghijk", "a"]
    together = draw(pipe, method, prompts, batch_size=3, top_k=10, top_p=0.9)
    for index, prompt in enumerate(prompts):
        alone = draw(pipe, method, prompt, seed=3 + index, top_k=10, top_p=0.9)
        assert torch.equal(alone.tokens[0], together.tokens[index])
        assert method == "exact" or steps(alone)[0] == steps(together)[index]
        assert alone.settled.min() == 1
        assert alone.settled.max() == steps(alone)[0]


@pytest.mark.parametrize("lag", [1, 2, 3, 5])
def test_zipar_takes_the_steps_of_the_formula(pipe, lag):
    assert steps(draw(pipe, f"zipar:window={lag}")) == [5 + 3 * lag] * 3
    assert steps(draw(pipe, f"zipar:window={lag},first_row_alone=true")) == [2 * 5 + 2 * lag] * 3
    adaptive = steps(draw(pipe, f"zipar:window={lag},adaptive=true"))
    assert all(5 + 3 * min(5, lag + 1) <= count <= 20 for count in adaptive)


@pytest.mark.parametrize("end_of_line", [False, True])
@pytest.mark.parametrize("lag", [1, 2, 4])
def test_zipar_logits_equal_an_uncached_pass_under_the_same_mask(monkeypatch, lag, end_of_line):
    pipe = toy_pipeline(rows=4, columns=5, vocab=24, end_of_line=end_of_line)
    forward, seen = Engine.forward, {}

    def record(engine, feed):
        raw = forward(engine, feed)
        guided = engine.score(raw, feed.positions + 1).guided
        predicted = (feed.positions[feed.wanted] + 1).tolist()
        seen.update(zip(predicted, guided[feed.wanted], strict=True))
        return raw

    monkeypatch.setattr(Engine, "forward", record)
    draw(pipe, f"zipar:window={lag}", "bcd", temperature=0)
    model = oracle.Oracle(pipe.model, "bcd")
    step, state, done = oracle.staggered_step(model, lag), ((), (), (), ()), None
    while done is None:
        state, done = step(state, lambda p: p.index(max(p)))
    tape = state[0]
    expected = {}
    for (position, _, _), logits in zip(tape, model.guided(tape)[1:], strict=True):
        expected.setdefault(position + 1, logits)  # a later input there only mends the cache
    assert len(seen) == 19
    for position, logits in seen.items():
        torch.testing.assert_close(logits, expected[position], atol=1e-4, rtol=0)


@pytest.mark.parametrize("budget", [2, 3, 7, 13, 19])
def test_locality_takes_exactly_its_steps(pipe, budget):
    assert steps(draw(pipe, f"locality:steps={budget}")) == [budget] * 3


def test_locality_refuses_more_steps_than_cells(pipe):
    with pytest.raises(VargenError, match="nearest valid value is 20"):
        draw(pipe, "locality:steps=21")


@given(rows=st.integers(1, 9), columns=st.integers(2, 9), share=st.floats(0, 1))
def test_groups_grow_and_cover_every_cell_once(rows, columns, share):
    cells = rows * columns
    count = 2 + round(share * (cells - 2))
    groups = raster_groups(rows, columns, count, 1)
    sizes = [len(group) for group in groups]
    assert sizes == group_sizes(cells, count) == sorted(sizes)
    assert groups[0] == [0]
    assert sorted(cell for group in groups for cell in group) == list(range(cells))


def test_a_group_lies_near_decoded_cells_and_mostly_apart():
    decoded, pairs, close = {0}, 0, 0
    for group in raster_groups(16, 16, 64, 1)[1:]:
        for index, cell in enumerate(group):
            assert decoded & {cell - 1, cell - 15, cell - 16, cell - 17}
            for other in group[:index]:
                pairs += 1
                close += math.dist(divmod(cell, 16), divmod(other, 16)) < 2
        decoded |= set(group)
    assert close < 0.1 * pairs


@given(window=st.integers(1, 80), branches=st.integers(1, 16), depth=st.integers(1, 16))
@settings(max_examples=30)
def test_a_tree_has_the_size_of_its_window(window, branches, depth):
    for paths in (forked(window, branches, depth), lantern_tree(window)):
        tree = Tree(paths, torch.device("cpu"))
        assert tree.size == window
        assert (tree.parent[1:] < tree.nodes[1:]).all()
        assert (tree.rank[1:] < tree.children[tree.parent[1:]]).all()


def test_the_published_tree_has_57_drafts_in_5_levels():
    depths = Tree(lantern_tree(58), torch.device("cpu")).depth
    assert depths.bincount().tolist() == [1, 5, 13, 16, 14, 9]


def setup_of(pipe):
    return Setup(pipe.loaded_model, pipe.model.layout(), pipe.model.defaults, 1, 1)


@given(seed=st.integers(0, 1000), k=st.integers(1, 23), bound=st.floats(0.01, 1))
@settings(max_examples=25)
def test_lantern_stays_within_its_bound_at_each_draft(pipe, seed, k, bound):
    p = (3 * torch.randn(24, 24, generator=torch.Generator().manual_seed(seed))).softmax(-1)
    draft = torch.arange(24)[:, None]
    added = Additive(setup_of(pipe), k, bound).relax(p, draft)
    assert ((added - p).abs().sum(-1) / 2 <= bound + 1e-6).all()
    scaled = Multiplicative(setup_of(pipe), k, **{"lambda": 1 + 9 * bound}).relax(p, draft)
    assert (scaled.diagonal() <= (1 + 9 * bound) * p.diagonal() + 1e-6).all()
    for relaxed in (added, scaled):
        torch.testing.assert_close(relaxed.sum(-1), torch.ones(24))
        assert (relaxed >= 0).all()


def test_gsd_groups_by_rank_gap_and_distance(pipe):
    p = torch.zeros(1, 24)
    p[0, :6] = torch.tensor([0.4, 0.2, 0.15, 0.12, 0.08, 0.05])
    q = torch.full((1, 24), 1 / 24)

    def chance(draft, **options):
        rule = Grouped(setup_of(pipe), **{"group": 4, "epsilon": 1.0, "distance": 1.0} | options)
        return float(rule.chance(Trial(torch.tensor([[draft]]), p, q, p))) / 24

    assert chance(2) == pytest.approx((0.2 + 0.15 + 0.12 + 0.08) / 4)  # one above, two below
    assert chance(0) == pytest.approx((0.4 + 0.2 + 0.15) / 3)  # clipped at the top
    assert chance(2, epsilon=0.04) == pytest.approx((0.15 + 0.12) / 2)
    assert chance(2, distance=0.0) == pytest.approx(0.15)
    assert chance(9) == 0


def test_neighbours_are_found_in_blocks(monkeypatch):
    vectors = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    expected = torch.cdist(vectors.double(), vectors.double()).argsort(1)[:, 1:8]
    monkeypatch.setattr(neighbours, "BLOCK_DISTANCES", 350)
    assert torch.equal(neighbours.neighbour_table(vectors, 7).long(), expected)


@pytest.mark.parametrize("method", ["lantern:window=5,delta=0", "lantern++:window=paper,lambda=1"])
def test_a_model_that_drafts_for_itself_is_always_right(pipe, monkeypatch, method):
    """This fails if the drafter's cache falls out of step with the committed tokens."""
    monkeypatch.setattr("vargen.runtime.loaded_method.load_model", lambda *_, **__: pipe.model)
    per_step = 6 if "paper" in method else 5
    expected = 1 + math.ceil((pipe.model.layout().length - 1) / per_step)
    assert steps(draw(pipe, f"{method},draft=itself", batch_size=2)) == [expected] * 3


def test_a_drafter_needs_the_same_tokenizer(pipe, monkeypatch):
    monkeypatch.setattr(
        "vargen.runtime.loaded_method.load_model", lambda *_, **__: Toy(4, 5, vocab=23)
    )
    with pytest.raises(VargenError, match="tokenizers differ"):
        draw(pipe, "lantern:draft=other")
