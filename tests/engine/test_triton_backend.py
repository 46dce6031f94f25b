"""`backend="triton"` through the pipeline: the authors' logits, the same images, and its check."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from drafter_kit import drafting, name_the_drafters, proposed
from family_kit import assert_close, read_case, save_case, save_weights
from support import branch_logits
from toy import Laden, Toy
from triton_kit import DEVICE, MARKS, NARROW, ON_CARD, slow

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.acceleration.schedules import queries
from vargen.engine.backends import choice
from vargen.engine.backends.triton import forward as triton_pass
from vargen.engine.backends.triton import verdicts as triton_verdicts
from vargen.engine.step import Engine, Setup
from vargen.engine.teacher import teacher_engine, teacher_forced
from vargen.kernels.triton import matrices
from vargen.utils.sampling import Sampling

pytestmark = [*MARKS, slow]


@pytest.fixture
def load(monkeypatch):
    """The interpreter's time goes by the tile, so it gets large ones. Other tests have the real."""
    real = matrices.choose_tile

    def large(outputs, bits, dtype, head_size):
        tile = replace(real(outputs, bits, dtype, head_size), rows=64, depth=256)
        return tile if head_size else replace(tile, columns=256, span=256)

    if not ON_CARD:
        monkeypatch.setattr(matrices, "choose_tile", large)
    how = {"device": DEVICE, "precision": "fp32", "backend": "triton", "cuda_graphs": False}
    return lambda path, **options: VargenPipeline.from_pretrained(path, **how, **options)


@pytest.mark.parametrize("name", ["llamagen_c2i_tiny", "llamagen_c2i_head100", "llamagen_t2i_tiny"])
def test_llamagen(load, name, tmp_path):
    case, arrays = read_case(name)
    side = case["config"]["grid"]
    pipe = load(save_case(name, tmp_path / "model.pt"), size=16 * side, heads=2)
    if "classes" in arrays:
        row, prompt = 0, int(arrays["classes"][0])
    else:
        row = arrays["caption_lengths"].argmin()
        prompt = arrays["caption_features"][row, : arrays["caption_lengths"][row]]
    kept = arrays["positions"].long()[:, None], arrays["vocab_ids"].long()
    branches = branch_logits(pipe, prompt, arrays["tokens"][row].view(side, side))
    for logits, key in zip(branches, ("cond_logits", "uncond_logits"), strict=True):
        assert_close(logits.cpu()[kept], arrays[key][row])


def test_cosmos(load, tmp_path):
    case, arrays = read_case("cosmos_tiny")
    known = arrays["greedy_from_2"][:1].view(1, 5, 3, 4).clone()
    known[0, -1, -1] = -1
    pipe = load(save_weights(case, tmp_path / "model.pt"))
    out = pipe(known_tokens=known, temperature=0, method="exact:window=4", output_type="tokens")
    assert torch.equal(out.tokens.flatten(), arrays["greedy_from_2"][0])


def forced(pipe, label, sequence, passes):
    layout = pipe.model.layout()
    conditioning = pipe.model.condition(int(label), None, layout)
    engine = teacher_engine(Setup(pipe.loaded_model, layout, Sampling(2), 1, conditioning.length))
    blocks = islice(teacher_forced(engine, conditioning, sequence), passes)
    return torch.cat([raw for raw, _ in blocks], dim=2)


@pytest.mark.parametrize(("name", "passes"), [("rar_tiny", 2), ("var_tiny", 3)])
def test_rar_and_var(load, name, passes, tmp_path):
    case, arrays = read_case(name)
    if "vae" in case:
        save_weights(case["vae"], tmp_path / "vae_ch160v4096z32.pth")
    pipe = load(save_weights(case, tmp_path / "tiny.pth"))
    raw = forced(pipe, arrays["labels"][0], arrays["tokens"][0], passes)[0].cpu()
    for logits, key in zip(raw, ("logits_cond", "logits_uncond"), strict=True):
        expected = arrays[key] if "vae" in case else arrays[key][0]
        assert_close(logits, expected[: len(logits)])


def test_open_magvit2(load, tmp_path):
    case, arrays = read_case("magvit2_tiny")
    pipe = load(save_weights(case, tmp_path / "tiny.ckpt", "state_dict"), heads=2, size=96)
    codes = (arrays["tokens_pre"] + 16 * arrays["tokens_post"])[0].to(DEVICE)
    cells = torch.arange(0, 36, 12, device=DEVICE)
    raw = forced(pipe, arrays["labels"][0], codes, 2)[:, :1, cells]
    plain = teacher_engine(Setup(pipe.loaded_model, pipe.model.layout(), Sampling(), 1, 1))
    parts = plain.score(raw, cells[None]).parts(codes[None, cells])
    for (logits, _), part in zip(parts, ("pre", "post"), strict=True):
        assert_close(logits[0].cpu(), arrays[f"logits_{part}_cond"][0, cells.cpu()])


def test_lpd(load, tmp_path, monkeypatch):
    _, arrays = read_case("lpd_tiny")
    sizes, seen, score = arrays["group_sizes"].tolist(), [], Engine.score

    def recording(engine, raw, *arguments, **options):
        seen.append(raw[0, 0, : sizes[len(seen)]].cpu())
        if len(seen) == 3:
            raise InterruptedError
        return score(engine, raw, *arguments, **options)

    def step(decoder, plain=queries.QueryDecoder.step):
        decoder.tokens[0, :-1] = arrays["tokens"][0]
        plain(decoder)

    monkeypatch.setattr(queries, "lpd_sizes", lambda *_: sizes)
    monkeypatch.setattr(queries, "draw_order", lambda *_: arrays["order"][0].tolist())
    monkeypatch.setattr(queries.QueryDecoder, "step", step)
    monkeypatch.setattr(Engine, "score", recording)
    pipe = load(save_case("lpd_tiny", tmp_path / "tiny.pth"))
    with pytest.raises(InterruptedError):
        pipe(int(arrays["classes"][0]), seed=0, output_type="tokens")
    assert_close(torch.cat(seen), arrays["cond_logits"][0, : sum(sizes[:3])])


def draw(pipe, prompts, method, **options):
    options |= {"seed": [*range(len(prompts))][::-1], "top_k": 6, "top_p": 0.95}
    return pipe(prompts, method=method, output_type="tokens", **options).tokens[-1]


@pytest.mark.parametrize("precision", NARROW)
def test_exact_in_a_batch_draws_the_image_of_ar_alone(precision):
    pipe = VargenPipeline(Toy(vocab=9, layers=1), DEVICE, precision, backend="triton")
    alone = draw(pipe, ["ab"], "ar")
    tree = ",branches=2" if precision == "fp16" else ""
    assert draw(pipe, ["longer", "ab"], f"exact:window=5{tree}").equal(alone)
    assert len(alone.unique()) > 2


@pytest.mark.parametrize("end_of_line", [False, True])
def test_fused_drafts_take_the_steps_of_torchs(end_of_line):
    model = Toy(3, 4, vocab=9, layers=1, end_of_line=end_of_line)
    ours, theirs = (
        VargenPipeline(model, DEVICE, "fp32", backend=name)("ab", method="exact:window=4", seed=0)
        for name in ("triton", "torch")
    )
    assert ours.tokens.equal(theirs.tokens)
    assert ours.stats[0].steps == theirs.stats[0].steps < 12


@pytest.mark.parametrize(
    ("method", "design"),
    [
        ("exact:window=5,sweeps=2", {"end_of_line": True}),
        ("sjd:window=3", {"head_width": 24}),
        ("exact:window=5,branches=2", {}),
    ],
)
def test_the_fused_corrector_takes_the_steps_of_torchs(method, design, monkeypatch):
    name_the_drafters(monkeypatch)
    model = (Toy if "head_width" in design else Laden)(rows=3, vocab=4, layers=1, **design)
    options = {"seed": 0, "guidance_scale": [1, 3], "output_type": "tokens"}
    ours, theirs = (
        VargenPipeline(model, DEVICE, "fp32", backend=name)(
            ["a", "bc"], method=f"{method},draft=corrector", **options
        )
        for name in ("triton", "torch")
    )
    assert ours.tokens.equal(theirs.tokens)
    assert [(x.steps, x.tokens_processed) for x in ours.stats] == [
        (x.steps, x.tokens_processed) for x in theirs.stats
    ]


@torch.inference_mode()
def test_the_fused_corrector_gives_the_q_of_the_tensor_code():
    model = Laden(rows=3, columns=4, vocab=20, layers=1)
    decoder = drafting(
        VargenPipeline(model, DEVICE, "fp32", backend="triton"), "sjd:window=7,sweeps=2"
    )
    drafts = decoder.drafts
    drafts.module = drafts.drafter.module
    for _ in range(3):
        ours, theirs = (proposed(decoder, x) for x in (drafts.propose, drafts.propose_in_torch))
        assert ours.drawn.equal(theirs.drawn) and ours.drawn.any()
        assert ours.candidates[ours.drawn].equal(theirs.candidates[ours.drawn])
        torch.testing.assert_close(ours.q[ours.drawn], theirs.q[ours.drawn], atol=1e-3, rtol=0)
        decoder.step()


def test_zipar_and_the_fused_sampler_draw_what_torch_does():
    model = Toy(vocab=9, layers=1, end_of_line=True)
    pipes = [VargenPipeline(model, DEVICE, "fp32", backend=name) for name in ("triton", "torch")]
    assert torch.equal(*(draw(pipe, ["ab"], "zipar:window=1") for pipe in pipes))


def test_a_logit_that_is_not_finite_is_an_error():
    model = Toy(rows=1, columns=2, layers=1)
    model.codes.fill_(torch.nan)  # which only a step reads, and so only the fused sampler sees
    with pytest.raises(VargenError, match="NaN or infinite"):
        VargenPipeline(model, DEVICE, "fp32", backend="triton")("a", method="ar")


@pytest.mark.parametrize("fault", ["wrong", "no compiler"])
def test_a_fault_at_first_use_raises_and_only_auto_falls_back(monkeypatch, fault):
    def launch(kernel, grid, real=triton_pass.launch, **arguments):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler.")
        real(kernel, grid, **arguments | ({"scale": 0.5} if "scale" in arguments else {}))

    monkeypatch.setattr(triton_pass, "launch", launch)
    monkeypatch.setattr(choice, "CHECKED_DEVICES", (DEVICE.type,))
    monkeypatch.setattr(triton_verdicts, "is_preferred", lambda *_: True)
    model = Toy(vocab=9, layers=1, heads=1)
    cause = "its logits are off" if fault == "wrong" else "C compiler"
    with pytest.raises(VargenError, match=cause):
        VargenPipeline(model, DEVICE, "fp32", backend="triton")("a")
    if fault == "no compiler":
        pipe = VargenPipeline(model, DEVICE, "fp32")
        pipe.loaded_model.backend_name = (
            "triton"  # as on a card; `auto` never takes the interpreter
        )
        with pytest.warns(VargenWarning, match="Running on torch instead"):
            assert next(pipe.stream("a")).settings.backend == "torch"
