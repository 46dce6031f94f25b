"""Our own drafter: it never changes `exact`, the kernel agrees with torch, and its folder."""

import json
import random
from itertools import product

import pytest
import torch
from drafter_kit import name_the_drafters, save_untrained, untrained
from toy import Toy

from vargen import Scheduler, VargenPipeline
from vargen.acceleration import parse_method
from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.lookup import LookupDrafter, LookupProposer
from vargen.engine.noise import SharedNoise
from vargen.engine.step import Setup
from vargen.models.drafters.catalog import DRAFTERS
from vargen.runtime.drafts import bundled_drafters
from vargen.utils.errors import VargenError, VargenWarning

PROMPTS = ["a", "bcd", "efghi"]


def draw(pipe, method, prompts=PROMPTS, **options):
    return pipe(prompts, method=method, output_type="tokens", **{"seed": 0} | options)


@pytest.mark.parametrize(
    "seed", [0, 3, 5, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 4, 6, 7))]
)
def test_an_untrained_drafter_leaves_exact_as_it_is(seed, monkeypatch):
    chance = random.Random(seed)
    shape = {"rows": chance.randint(1, 5), "columns": chance.randint(1, 5), "vocab": 5}
    shape |= chance.choice([{}, {"head_width": 24, "head_bias": True}, {"modulation": "own"}])
    model = Toy(**shape, end_of_line=seed % 2 == 0, width=chance.choice([16, 20]))
    pipe = VargenPipeline(model, "cpu", "fp32" if seed % 4 == 3 else "int8")
    known = torch.tensor([chance.choice([-1, -1, 2]) for _ in range(25)]).view(5, 5)
    options = {
        "batch_size": 2,
        "guidance_scale": [1, 2, 5],
        "temperature": chance.choice([0, 0.8, 1]),
        "top_k": chance.choice([0, 4]),
        "top_p": chance.choice([1, 0.7]),
        "known_tokens": known[: shape["rows"], : shape["columns"]] if seed % 3 == 0 else None,
    }
    expected = draw(pipe, "ar", **options).tokens
    name_the_drafters(monkeypatch)
    shapes = ("", "window=1", "window=40", "window=9,branches=3", "branches=2", "tree=dynamic")
    for draft, keys in product(("lookup", "eagle"), shapes):
        method = f"exact:draft={draft},{keys}"
        assert draw(pipe, method, **options).tokens.equal(expected), method


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_drafter_that_overflows_only_loses_its_drafts(precision, tmp_path):
    pipe = VargenPipeline(Toy(4, 5, vocab=9), "cpu", precision)
    draft = save_untrained(tmp_path, pipe.model, size=1e5)
    assert draw(pipe, f"exact:window=16,draft={draft}").tokens.equal(draw(pipe, "ar").tokens)
    assert draw(pipe, f"sjd:window=16,draft={draft}").tokens.max() < 9


@pytest.mark.parametrize("name", ["plain", "line ends", "two-layer head", "mini"])
@torch.inference_mode()
def test_the_kernel_drafts_what_the_tensor_code_does(name, mini):
    shapes = {"line ends": {"end_of_line": True}, "two-layer head": {"head_width": 24}}
    toy = Toy(6, 4, vocab=30, width=20, **shapes.get(name, {}))
    pipe = mini if name == "mini" else VargenPipeline(toy, "cpu", "int8")
    model, layout = pipe.model, pipe.model.layout()
    drafter = LookupDrafter(untrained(model), pipe.network)
    setup = Setup(pipe.network, layout, model.defaults, 2, 3, proposer=drafter)
    decoder = parse_method("mc-sjd:window=9,branches=2,depth=2,draft=x").decoder(setup)
    tensor_code = LookupProposer(decoder, drafter)
    tensor_code.fused = None
    for lane, scale in enumerate([1, 3]):
        known = torch.where(torch.arange(layout.length) < 6 * lane, 0, -1)
        conditioning = model.condition(model.examples[lane], None, layout)
        sampling = model.defaults.updated(guidance_scale=scale, top_k=0, top_p=1)
        decoder.admit(lane, job := Job(conditioning, lane, None, sampling, known))
        tensor_code.restart(lane, job, None)
    update = decoder.drafts.update
    decoder.drafts.update = lambda step: (update(step), tensor_code.update(step))
    same = []
    for _ in range(3):
        ahead = decoder.count + torch.arange(decoder.tree.spine)
        shared = SharedNoise(decoder.noise, ahead)
        ours, theirs = (one.propose(ahead, shared) for one in (decoder.drafts, tensor_code))
        assert ours.offered.equal(theirs.offered)
        agree = (ours.candidates == theirs.candidates) | ~ours.offered
        agree = agree.all(-1)[:, None, decoder.tree.parent]
        followed = (agree >= decoder.tree.ancestors).all(-1) & ours.drawn
        assert ((ours.q - theirs.q).abs().sum(-1)[followed] < 0.1).all()
        same += followed[ours.drawn].tolist()
        decoder.step()
    assert sum(same) > 0.7 * len(same)


def test_a_request_drafts_the_same_alone_as_in_a_batch(tmp_path):
    pipe = VargenPipeline(Toy(4, 5, vocab=9), "cpu", "int8")
    method = f"lantern++:window=8,k=3,draft={save_untrained(tmp_path, pipe.model)}"
    scheduler, results = Scheduler(pipe, method, 2, "tokens"), []
    for seed, prompt in enumerate(PROMPTS):
        scheduler.add(prompt, seed=seed, guidance_scale=seed + 1)
        results += scheduler.step()
    while len(scheduler):
        results += scheduler.step()
    for result in results:
        seed = result.index
        alone = draw(pipe, method, PROMPTS[seed], seed=seed, guidance_scale=seed + 1)
        assert result.tokens.equal(alone.tokens[0])
        assert result.stats.draft_passes == alone.stats[0].draft_passes > 0


@pytest.mark.parametrize("entry", [x for x in DRAFTERS.values() if not isinstance(x.place, str)])
def test_a_bundled_drafter_saves_steps(entry):
    pipe = VargenPipeline.from_pretrained(entry.model, device="cpu")
    assert bundled_drafters(pipe.model) == [entry.alias]
    assert sum(file.stat().st_size for file in entry.place.iterdir()) < 1_500_000
    methods = ("exact:window=4", f"exact:window=4,draft={entry.alias}")
    jacobi, learned = (draw(pipe, method, list(pipe.model.examples[:3])) for method in methods)
    assert learned.tokens.equal(jacobi.tokens)
    assert sum(x.steps for x in learned.stats) < 3 * 256 / 2.3
    assert all(x.draft_passes == 0 for x in jacobi.stats)
    assert all(2 * x.steps < x.draft_passes < 3 * x.steps for x in learned.stats)


def test_another_model_is_refused_and_other_weights_are_warned_about(tmp_path, mini):
    method = f"exact:draft={save_untrained(tmp_path, Toy())}"
    with pytest.raises(VargenError, match="is a drafter for toy, and mini is another model"):
        draw(mini, method, "fox")
    with pytest.raises(VargenError, match="another model"):
        draw(VargenPipeline(Toy(rows=3, seed=1), "cpu"), method)
    with pytest.warns(VargenWarning, match="trained for toy, and toy has other weights"):
        draw(VargenPipeline(Toy(seed=1), "cpu"), method)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade vargen"),
        ({"blocks": 10**9}, "from 1 to 64"),
        ({"ffn_width": 21}, "wrong shape"),
        ({"ffn_width": None}, "ffn_width"),
        ({"target": {}}, "name"),
    ],
)
def test_a_damaged_folder_is_refused(change, message, tmp_path):
    path = save_untrained(tmp_path, Toy()) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(VargenError, match=message):
        draw(VargenPipeline(Toy(), "cpu"), f"exact:draft={tmp_path}")


def test_a_named_file_is_the_one_that_drafts(tmp_path):
    pipe = VargenPipeline(Toy(4, 5, vocab=9), "cpu", "fp32")
    folder = save_untrained(tmp_path / "a", pipe.model)
    other = save_untrained(tmp_path / "b", pipe.model, size=3)
    (folder / "best.safetensors").write_bytes((other / "model.safetensors").read_bytes())
    first, named, second, by_config = (
        draw(pipe, f"sjd:window=4,draft={draft}").tokens
        for draft in (folder, folder / "best.safetensors", other, folder / "config.json")
    )
    assert named.equal(second) and by_config.equal(first) and not first.equal(second)


def test_a_folder_that_an_alias_hides_is_mentioned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = VargenPipeline.from_pretrained("mini", device="cpu")
    save_untrained(tmp_path / "mini-drafter", pipe.model)
    with pytest.warns(VargenWarning, match=r"write \./mini-drafter"):
        pipe.stream("fox", method="exact:draft=mini-drafter")
