"""Locality-aware Parallel Decoding: the official groups and orders, and the decoder."""

import json
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from step_kit import finish
from test_static_step import offences

from vargen import VargenError, VargenPipeline
from vargen.acceleration import parse_method
from vargen.acceleration.decoder import Job
from vargen.acceleration.schedules.lpd_orders import ORDERS, draw_order, lpd_sizes, next_group
from vargen.benchmark.audit import tally, verdict
from vargen.engine import noise
from vargen.engine.step import Setup
from vargen.models.catalog import BUNDLED
from vargen.training.network import QueryGenerator
from vargen.training.recipe import Recipe

OFFICIAL = Path(__file__).parents[1] / "conformance" / "lpd_orders"
# name: side, steps, repulsion
SAMPLES = {
    "res256_steps20_repulsion2": (16, 20, 2),
    "res256_steps20_repulsion3": (16, 20, 3),
    "res256_steps32_repulsion2": (16, 32, 2),
    "res512_steps48_repulsion4": (32, 48, 4),
}


@pytest.fixture(scope="module")
def lpd():
    return VargenPipeline.from_pretrained("mini-lpd", device="cpu")


def split(order, sizes):
    return [list(order[start:end]) for start, end in pairwise([0, *accumulate(sizes)])]


def spacing(orders, side, sizes):
    """The mean distance from a cell to the nearest other cell of its group."""
    gaps = []
    for group in (g for order in orders for g in split(order, sizes) if len(g) > 1):
        points = np.stack(np.divmod(group, side), axis=1)
        gaps += np.sort(np.linalg.norm(points[:, None] - points, axis=-1))[:, 1].tolist()
    return np.mean(gaps)


def test_every_published_table_of_group_sizes_is_used():
    tables = json.loads(OFFICIAL.with_suffix(".json").read_text())["group_sizes"]
    assert len(tables) == 23
    for sizes in tables.values():
        assert list(lpd_sizes(sum(sizes), len(sizes))) == sizes


@pytest.mark.parametrize("name", SAMPLES)
def test_the_rule_gives_the_official_orders(name):
    side, steps, repulsion = SAMPLES[name]
    official, sizes = np.load(OFFICIAL.with_suffix(".npz"))[name], lpd_sizes(side**2, steps)
    for order in official:
        decoded, ties = np.zeros((side, side), bool), np.argsort(order).astype(float)
        for group in split(order, sizes):
            assert next_group(decoded, len(group), repulsion, ties) == group
            decoded.ravel()[group] = True
    ours = [draw_order("locality", (side, side), sizes, repulsion, seed) for seed in range(16)]
    assert spacing(ours, side, sizes) == pytest.approx(spacing(official, side, sizes), rel=0.05)
    assert len({order[0] for order in ours}) > 8


@given(
    st.sampled_from(ORDERS),
    st.integers(1, 7),
    st.integers(2, 7),
    st.integers(0, 8),
    st.integers(0, 2**63 - 1),
    st.data(),
)
def test_any_steps_give_every_cell_once(kind, rows, columns, repulsion, seed, data):
    steps = data.draw(st.integers(2, rows * columns))
    sizes = lpd_sizes(rows * columns, steps)
    assert (len(sizes), sizes[0], min(sizes)) == (steps, 1, 1)
    order = draw_order(kind, (rows, columns), sizes, repulsion, seed)
    assert sorted(order) == list(range(rows * columns))


@pytest.mark.parametrize("method", ["locality:steps=11", "locality:order=random", "ar"])
@torch.no_grad()
def test_greedy_tokens_are_those_of_the_training_pass(method):
    pipe = VargenPipeline.from_pretrained("mini-lpd", device="cpu", precision="fp32")
    model = pipe.model
    out = pipe("fox", method=method, seed=3, temperature=0, guidance_scale=3)
    codes, groups = out.tokens.view(1, -1), out.settled.view(1, -1)
    trainer = QueryGenerator(Recipe(), model.tokenizer.codebook, len(model.config.terms.names))
    trainer.start_from(model)
    words = model.vocabulary.encode("fox")
    words = torch.tensor([words, [-1] * len(words)])
    own, other = trainer.logits(words, codes.expand(2, -1), groups.expand(2, -1))
    kind = parse_method(method).options.get("order", "raster")
    order = draw_order(kind, (16, 16), groups[0].bincount()[1:].tolist(), 2, 3)
    guided = other + (1 + 2 * torch.tensor(order).argsort() / 256)[:, None] * (own - other)
    assert (guided.amax(1) - guided.gather(1, codes.T)[:, 0]).max() < 1e-3


def test_locality_is_the_default_and_an_image_does_not_depend_on_its_batch(lpd):
    prompts = ["fox", "rocket", "pizza"]
    together, apart = (lpd(prompts, seed=0, batch_size=size) for size in (2, 1))
    assert torch.equal(together.tokens, apart.tokens)
    assert [stats.steps for stats in together.stats] == [20] * 3
    assert together.settled[0].flatten().bincount()[1:].tolist() == list(lpd_sizes(256, 20))
    assert not torch.equal(together.settled[0], together.settled[1])


def test_the_audit_passes_plain_sampling_and_fails_large_groups(lpd):
    def audited(method):
        out = lpd(lpd.model.examples[::80], method=method, seed=0, top_k=50, output_type="tokens")
        pairs = zip(out.settings, out.tokens, strict=True)
        return verdict(tally(lpd, s.prompt, tokens, s.seed, top_k=50) for s, tokens in pairs)

    assert audited("ar").passed
    assert not audited("locality:steps=4,order=raster").passed


def test_methods_and_orders_that_do_not_suit_are_refused(lpd, mini):
    with pytest.raises(VargenError, match=r"does not suit mini-lpd\. Choose from: ar, locality"):
        lpd("fox", method="exact")
    with pytest.raises(VargenError, match="needs a model that was trained with position queries"):
        mini("fox", method="locality:order=random")
    with pytest.raises(VargenError, match="nearest valid value is 256"):
        lpd("fox", method="locality:steps=300")


@torch.inference_mode()
def test_its_step_is_static_and_compiles_whole(monkeypatch):
    monkeypatch.setattr(noise, "load_kernel", lambda: None)
    pipe = VargenPipeline.from_pretrained("mini-lpd", device="cpu", precision="fp32")
    model, layout = pipe.model, pipe.model.layout()

    def start():
        setup = Setup(pipe.loaded_model, layout, model.defaults, 1, 1)
        decoder = parse_method("locality:steps=8").decoder(setup)
        decoder.admit(0, Job(model.condition("fox", None, layout), 0))
        return decoder

    eager, traced = start(), start()
    assert offences(eager.step) == []
    step = torch.compile(traced.step, fullgraph=True, backend="eager")
    assert torch.equal(finish(eager, eager.step), finish(traced, step))


def test_the_bundle_is_small_and_draws_its_subjects(lpd):
    assert sum(file.stat().st_size for file in (BUNDLED / "mini-lpd").iterdir()) <= 8e6
    for prompt, channel in (("red apple", 0), ("evergreen tree", 1), ("droplet", 2)):
        for image in lpd(prompt, seed=0, num_images_per_prompt=2, output_type="np").images:
            assert image[28:44, 24:40].mean((0, 1)).argmax() == channel
