"""LANTERN's drafters against the outputs of its official code."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conformance import synthetic
from family_kit import case_weights, read_case, stand_in_hub
from safetensors.torch import save_file
from small_families import save_lumina
from toy import Toy

from vargen import VargenError, VargenPipeline
from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.dynamic import grow
from vargen.engine.noise import SharedNoise
from vargen.engine.step import Setup
from vargen.models.base import Conditioning
from vargen.models.families.lumina import FIRST, Lumina
from vargen.models.transformer.rotary import sequence_rotations
from vargen.utils.sampling import Sampling

GREEDY = Sampling(guidance_scale=3.0, temperature=0)
LLAMAGEN, LUMINA = "eagle_llamagen_tiny", "eagle_lumina_tiny"


def save_eagle(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(read_case(name)[0]["config"] | changes))
    torch.save(case_weights(name), folder / "pytorch_model.bin")
    return folder


def llamagen(folder, precision="fp32", classes=False):
    target = read_case(LLAMAGEN)[0]["target"]
    shapes = target["shapes"]
    if classes:
        shapes = {key: shape for key, shape in shapes.items() if "cls_" not in key}
        shapes["cls_embedding.embedding_table.weight"] = [11, 64]
    torch.save({"model": synthetic.state_dict(shapes, target["salt"])}, folder / "model.pt")
    options = {"precision": precision, "size": 384 if classes else 256, "heads": 2}
    return VargenPipeline.from_pretrained(folder / "model.pt", device="cpu", **options)


class StandInLumina(Toy, Lumina):
    """Every word is an image code, as the case applies no mask. The states come from the case."""

    version, backbone = FIRST, SimpleNamespace(words=96, rope=SimpleNamespace(base=1e4))

    code_ids = range(96)

    def __init__(self):
        super().__init__(6, 6, 96, width=64, heads=2, kv_heads=2, head_size=32)
        target = read_case(LUMINA)[0]["target"]
        weights = synthetic.state_dict(target["shapes"], target["salt"])
        self.weights["head.weight"] = weights["lm_head.weight"]

    def rotations(self, layout, prefix_length):
        return sequence_rotations(prefix_length + layout.length, 32, 1e4)


def at_the_root(pipe, method, conditioning, tokens, hidden=None, sampling=GREEDY):
    """A decoder that has committed `tokens`, and its drafter's states there, [2, tokens, width]."""
    loaded, layout = pipe.load_method(method), pipe.model.layout()
    decoder = loaded.method.decoder(
        Setup(pipe.loaded_model, layout, sampling, 1, 1, proposer=loaded.proposer)
    )
    known = torch.full((layout.length,), -1)
    known[: len(tokens) - 1] = tokens[:-1]
    decoder.admit(0, job := Job(conditioning, 0, known=known))
    decoder.tokens[0, len(tokens) - 1] = tokens[-1]
    if hidden is not None:
        decoder.engine.prefilled = replace(decoder.engine.prefilled, hidden=hidden)
    drafts, states = decoder.drafts, []
    feed = drafts._feed_committed
    drafts._feed_committed = lambda *x: states.append(feed(*x))
    drafts.restart(0, job, None)
    del drafts._feed_committed
    return decoder, torch.cat((*states, drafts.estimate_root()), dim=1)


def by_branch(states):
    return states[0].unflatten(-1, (2, -1)).transpose(0, 1)


def assert_logits(decoder, states, expected):
    logits = decoder.drafts.drafter.head(decoder.drafts.guided(states, decoder.count))[0]
    torch.testing.assert_close(logits, expected, rtol=0, atol=5e-4)


def paths(tokens, parents):
    found = [()]
    for token, parent in list(zip(tokens.tolist(), parents.tolist(), strict=True))[1:]:
        found.append((*found[parent], token))
    return set(found)


def assert_dynamic_tree(decoder, arrays):
    levels = decoder.tree.spine - 1
    shared = SharedNoise(decoder.noise, decoder.count + decoder.tree.nodes)
    tree = grow(decoder.drafts, shared, levels, 59)
    expected = paths(arrays["dynamic_tokens"], arrays["dynamic_parents"])
    assert paths(tree.tokens[0], tree.parent[0]) == expected


@torch.inference_mode()
def test_llamagen_with_its_padding_slots(tmp_path):
    pipe, arrays = llamagen(tmp_path), read_case(LLAMAGEN)[1]
    draft, layout = save_eagle(tmp_path / "eagle", LLAMAGEN), pipe.model.layout()
    given = pipe.model.condition(arrays["caption_features"], None, layout), arrays["tokens"].long()
    decoder, states = at_the_root(pipe, f"sjd:window=59,tree=dynamic,draft={draft}", *given)
    torch.testing.assert_close(by_branch(states), arrays["draft_hidden"], rtol=0, atol=1e-4)
    assert_logits(decoder, states, arrays["draft_logits"])
    assert_dynamic_tree(decoder, arrays)

    pipe.model.tokenizer = Toy(vocab=96).tokenizer
    decoder, _ = at_the_root(pipe, f"lantern++:window=paper,draft={draft}", *given)
    tree = decoder.tree
    ahead = decoder.count + tree.nodes[: tree.spine]
    proposal = decoder.drafts.propose(ahead, SharedNoise(decoder.noise, ahead))
    tokens = proposal.candidates[0, tree.parent, tree.rank]
    assert paths(tokens, tree.parent) == paths(arrays["static_tokens"], arrays["static_parents"])

    _, quantised = at_the_root(pipe.to(precision="int8"), f"sjd:draft={draft}", *given)
    assert (quantised - states).norm() < 0.05 * states.norm()


@torch.inference_mode()
def test_llamagen_with_a_class(tmp_path):
    pipe, (case, arrays) = llamagen(tmp_path, classes=True), read_case(LLAMAGEN)
    draft = save_eagle(tmp_path / "eagle", LLAMAGEN, input_type="c2i")
    hidden = synthetic.noise("c2i_hidden", [2, 30, 64], case["salt"])
    conditioning = pipe.model.condition(3, None, pipe.model.layout())
    tokens = arrays["tokens"][:30].long()
    _, states = at_the_root(pipe, f"sjd:draft={draft}", conditioning, tokens, hidden)
    torch.testing.assert_close(by_branch(states), arrays["c2i_draft_hidden"], rtol=0, atol=1e-4)


@torch.inference_mode()
def test_lumina(tmp_path):
    pipe, arrays = VargenPipeline(StandInLumina(), "cpu", "fp32"), read_case(LUMINA)[1]
    ids = arrays["ids"].long()
    prefixes = [
        replace(pipe.model.prefix("a" * len(words)), ids=words.tolist())
        for words in (ids[:9], ids[6:9])
    ]
    padded = torch.nn.functional.pad(arrays["hidden_uncond"], (0, 0, 6, 0))
    hidden = torch.stack((arrays["hidden_cond"], padded))
    method = f"sjd:window=59,tree=dynamic,draft={save_eagle(tmp_path, LUMINA)}"
    decoder, states = at_the_root(pipe, method, Conditioning(9, lambda: prefixes), ids[9:], hidden)
    expected = torch.stack((arrays["draft_hidden_cond"][8:], arrays["draft_hidden_uncond"][2:]))
    torch.testing.assert_close(by_branch(states), expected, rtol=0, atol=1e-4)
    assert_logits(decoder, states, arrays["draft_logits"][2:])
    assert decoder.draft_depth == 6
    assert_dynamic_tree(decoder, arrays)


@pytest.mark.parametrize("tree", ["static", "dynamic"])
@torch.inference_mode()
def test_rounds_leave_the_cache_as_one_pass_over_the_tokens_would(tree, tmp_path):
    pipe, arrays = llamagen(tmp_path), read_case(LLAMAGEN)[1]
    method = f"mc-sjd:window=40,branches=4,tree={tree},draft={save_eagle(tmp_path / 'e', LLAMAGEN)}"
    conditioning = pipe.model.condition(arrays["caption_features"], None, pipe.model.layout())
    hot = GREEDY.updated(temperature=10)  # so that random weights agree now and then
    decoder, _ = at_the_root(pipe, method, conditioning, arrays["tokens"][:3].long(), None, hot)
    for _ in range(12):
        decoder.step()
    assert decoder.count > 3 + 12  # some drafts have stood
    _, expected = at_the_root(pipe, method, conditioning, decoder.tokens[0, : decoder.count])
    torch.testing.assert_close(decoder.drafts.estimate_root(), expected[:, -1:], rtol=0, atol=1e-4)


def test_exact_on_a_real_lumina_prompt(tmp_path):
    (tmp_path / "lumina").mkdir()
    folder = save_lumina(tmp_path / "lumina", 1)
    pipe = VargenPipeline.from_pretrained(folder, device="cpu", precision="int8", size=64)
    sizes = {96: 8200, 64: 32, 128: 64, 32: 8, 160: 48, 1: 1}
    shapes = {
        key: [sizes[x] for x in shape] for key, shape in read_case(LUMINA)[0]["shapes"].items()
    }
    save_file(synthetic.state_dict(shapes), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"num_hidden_layers": 1, "num_attention_heads": 4}')
    plain, drafted = (
        pipe(["a cat", "a red fox in the snow"], method=method, seed=0, output_type="tokens")
        for method in ("ar", f"exact:tree=dynamic,draft={tmp_path}")
    )
    assert drafted.tokens.equal(plain.tokens)
    assert drafted.stats[0].draft_passes > drafted.stats[0].steps


def test_an_alias_is_fetched_from_the_hub(tmp_path, monkeypatch):
    pipe, folder = llamagen(tmp_path), save_eagle(tmp_path / "eagle", LLAMAGEN)
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("jadohu/llamagen_drafter", folder)
        for name in ("llamagen-xl-t2i-256-drafter", "jadohu/llamagen_drafter"):
            assert pipe.load_method(f"lantern:draft={name}").proposer.eagle.core.norm_eps == 1e-6


def test_the_named_file_is_loaded_and_not_its_neighbour(tmp_path):
    pipe, folder = llamagen(tmp_path), save_eagle(tmp_path / "eagle", LLAMAGEN)
    tuned = {key: x * 2 for key, x in case_weights(LLAMAGEN).items()}
    torch.save(tuned, folder / "step500.pt")
    eagle = pipe.load_method(f"exact:draft={folder / 'step500.pt'}").proposer.eagle
    assert torch.equal(eagle.fc()[0], tuned["fc.weight"])


def test_a_drafter_of_another_stage_or_family_is_refused(tmp_path):
    pipe = llamagen(tmp_path)
    with pytest.raises(VargenError, match=r"LlamaGen \(t2i2, 32 by 32 cells\).*another model"):
        pipe.load_method(f"exact:draft={save_eagle(tmp_path / 'a', LLAMAGEN, input_type='t2i2')}")
    with pytest.raises(VargenError, match="drafter for Lumina-mGPT"):
        pipe.load_method(f"exact:draft={save_eagle(tmp_path / 'b', LUMINA)}")
    with pytest.raises(VargenError, match="needs a learned drafter"):
        VargenPipeline(Toy(), "cpu")("a", method="lantern:tree=dynamic")
    with pytest.raises(VargenError, match="mini-drafter"):
        pipe.load_method("exact:draft=mini-drafters")
