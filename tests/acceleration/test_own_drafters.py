"""Our own drafters: they never change `exact`, the kernel agrees with torch, and their folders."""

import json
import random
from itertools import product

import pytest
import torch
from drafter_kit import DRAFTERS as UNTRAINED
from drafter_kit import drafting, name_the_drafters, proposed, save_untrained
from toy import Toy

from vargen import Scheduler, VargenPipeline
from vargen.engine.backends.operations import REFERENCE
from vargen.engine.state import State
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
    for draft, keys in product(UNTRAINED, shapes):
        method = f"exact:draft={draft},{keys}"
        assert draw(pipe, method, **options).tokens.equal(expected), method


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_drafter_that_overflows_only_loses_its_drafts(precision, tmp_path):
    pipe = VargenPipeline(Toy(4, 5, vocab=9), "cpu", precision)
    draft = save_untrained(tmp_path, pipe.model, size=1e5)
    assert draw(pipe, f"exact:window=16,draft={draft}").tokens.equal(draw(pipe, "ar").tokens)
    assert draw(pipe, f"sjd:window=16,draft={draft}").tokens.max() < 9


@pytest.mark.parametrize("name", ["plain", "line ends", "two-layer head", "mini"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("lookup", "branches=2,depth=2"),
        ("corrector", "branches=2,depth=3"),
        ("corrector", "sweeps=2"),
        ("corrector", "sweeps=8"),
    ],
)
@torch.inference_mode()
def test_the_kernel_drafts_what_the_tensor_code_does(name, kind, shape, mini):
    shapes = {"line ends": {"end_of_line": True}, "two-layer head": {"head_width": 24}}
    toy = Toy(6, 4, vocab=30, width=20, **shapes.get(name, {}))
    pipe = mini if name == "mini" else VargenPipeline(toy, "cpu", "int8")
    decoder = drafting(pipe, f"mc-sjd:window=9,{shape}", kind)
    drafts, same = decoder.drafts, []
    assert drafts.fused is not None
    drafts.module = drafts.drafter.module
    for _ in range(4):
        ours, theirs = (proposed(decoder, x) for x in (drafts.propose, drafts.propose_in_torch))
        assert ours.offered.equal(theirs.offered)
        agree = (ours.candidates == theirs.candidates) | ~ours.offered
        agree = agree.all(-1)[:, None, decoder.tree.parent]
        followed = (agree >= decoder.tree.ancestors).all(-1) & ours.drawn
        close = (ours.q - theirs.q).abs().sum(-1) < 0.05
        same += (followed & close)[ours.drawn].tolist()
        decoder.step()
    assert sum(same) > 0.85 * len(same)


@pytest.mark.parametrize("keys", ["window=5", "window=9,branches=3", "tree=dynamic"])
@torch.inference_mode()
def test_the_kernel_remembers_what_the_tensor_code_does(keys):
    decoder = drafting(VargenPipeline(Toy(5, 4, vocab=3), "cpu", "int8"), f"mc-sjd:{keys}")
    memory, update, steps = decoder.drafts.memory, decoder.drafts.update, []

    def both(step):
        before, found = State(decoder), []
        for operations in (REFERENCE, decoder.setup.loaded_model.operations):
            before.restore()
            decoder.operations = operations
            update(step)
            parts = (memory.states[:, :-1], memory.tokens[:, :-1], memory.fed[:, :-1], memory.last)
            found.append([part.clone() for part in parts])
        steps.append(all(map(torch.equal, *found)))

    decoder.drafts.update = both
    while decoder.running.any():
        decoder.step()
    assert len(steps) > 3 and all(steps)


@pytest.mark.parametrize("precision", ["int8", "fp32"])
@torch.inference_mode()
def test_each_sweep_settles_one_more_draft(precision):
    pipe = VargenPipeline(Toy(6, 4, vocab=30), "cpu", precision)
    decoder, differs = drafting(pipe, "exact:window=8"), False
    for _ in range(4):
        drafts = {}
        for decoder.drafts.sweeps in (1, 3, 7):
            drafts[decoder.drafts.sweeps] = proposed(decoder, decoder.drafts.propose).candidates
        assert all(drafts[k][:, :k].equal(drafts[7][:, :k]) for k in (1, 3))
        differs |= not drafts[1].equal(drafts[7])
        decoder.step()
    assert differs


def test_sweeps_are_recorded_and_are_only_for_a_corrector(monkeypatch):
    name_the_drafters(monkeypatch)
    pipe = VargenPipeline(Toy(4, 5, vocab=9), "cpu", "int8")
    assert "sweeps=4" in draw(pipe, "sjd:draft=corrector").settings[0].method
    for stats in draw(pipe, "exact:window=16,sweeps=2,draft=corrector").stats:
        assert stats.steps < stats.draft_passes <= 2 * (stats.steps - 1)
    with pytest.raises(VargenError, match="lookup drafts one token a pass"):
        draw(pipe, "sjd:draft=lookup,sweeps=2")
    with pytest.raises(VargenError, match="Name one with draft="):
        draw(pipe, "exact:sweeps=2")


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
    assert sum(file.stat().st_size for file in entry.place.iterdir()) < 2_000_000
    styled = ["flat rocket on blue", "bold fox, black background", "pizza"]
    prompts = styled if entry.model == "mini" else list(pipe.model.examples[:3])
    for method in ("exact:window=4", "exact:window=32", "mc-sjd:window=32"):
        jacobi, learned = (draw(pipe, method + x, prompts) for x in ("", f",draft={entry.alias}"))
        assert learned.tokens.equal(jacobi.tokens) == method.startswith("exact")
        assert sum(x.steps for x in learned.stats) < 0.9 * sum(x.steps for x in jacobi.stats)
        assert all(x.draft_passes == 0 for x in jacobi.stats)
        assert all(x.steps < x.draft_passes < 4 * x.steps for x in learned.stats)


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
        ({"format_version": 3}, "Upgrade vargen"),
        ({"blocks": 10**9}, "from 1 to 64"),
        ({"ffn_width": 21}, "wrong shape"),
        ({"ffn_width": None}, "ffn_width"),
        ({"reads_prompt": "no"}, "true or false"),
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
