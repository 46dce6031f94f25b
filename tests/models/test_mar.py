"""MAR and its decoder against the outputs of their official code; and what CSpD does to it."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from conformance import synthetic
from family_kit import assert_close, read_case, save_weights, stand_in_hub
from safetensors.torch import save
from step_kit import TapeRecorder

from vargen import Scheduler, VargenError, VargenPipeline
from vargen.acceleration import Job, Setup, parse_method
from vargen.acceleration.schedules import cspd
from vargen.acceleration.schedules.masked import known_counts
from vargen.benchmark.plan import Plan
from vargen.benchmark.run import run_benchmark
from vargen.doctor.examination import Examination
from vargen.engine.diffusion import Denoised, cosine_schedule
from vargen.engine.graphs import Execution
from vargen.kernels.cpu.binding import Kernel
from vargen.models.catalog import CATALOG
from vargen.models.families import mar
from vargen.models.layout import Layout
from vargen.models.loading import random_model
from vargen.tokenizers import kl
from vargen.tokenizers.convolutional import Levels

CASE, ARRAYS = read_case("mar_tiny")
CLASSES, ORDER = ARRAYS["classes"].tolist(), ARRAYS["order"].flip(1)
QUICK = "steps=9,denoising_steps=4"


def noise(name, *shape):
    return synthetic.noise(name, list(shape), CASE["salt"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder, weights = (
        tmp_path_factory.mktemp("mar"),
        synthetic.state_dict(CASE["shapes"], CASE["salt"]),
    )
    other = synthetic.state_dict(CASE["shapes"], "other")
    torch.save({"model": other, "model_ema": weights}, folder / "checkpoint-last.pth")
    shapes = kl.stored_shapes(16, Levels((32,) * 5, 1, 16))
    torch.save({"model": synthetic.state_dict(shapes)}, folder / "kl16.ckpt")
    return folder / "checkpoint-last.pth"


def load(path, precision="fp32"):
    return VargenPipeline.from_pretrained(path, device="cpu", precision=precision, heads=2)


def start(pipe, method="ar", **sampling):
    model, layout = pipe.model, pipe.model.layout()
    setup = Setup(pipe.loaded_model, layout, model.defaults.updated(**sampling), 2, 1)
    decoder = parse_method(method).decoder(setup)
    for lane, label in enumerate(CLASSES):
        decoder.admit(lane, Job(model.condition(label, None, layout), lane))
    return decoder


def assert_near(actual, expected, share=CASE["rtol"]):
    assert ((actual - expected).abs() <= share * expected.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("int8", 0.15)])
def test_contexts_under_three_masks(path, precision, error):
    decoder, every = start(load(path, precision)), torch.arange(36).expand(2, -1)
    for count, expected in zip(CASE["known"], ARRAYS["z"], strict=True):
        given = (noise("tokens", 2, 36, 16), ORDER, every < count, every, decoder.running)
        assert_close(decoder.engine.contexts(*given).transpose(0, 1), expected, error)


def test_mar_base_takes_its_autoencoder_from_outside_its_pinned_commit(path, monkeypatch, tmp_path):
    entry = replace(CATALOG["mar-base"], shape=None)  # so that a tiny model may stand in
    monkeypatch.setitem(CATALOG, entry.alias, entry)
    autoencoder = torch.load(path.with_name("kl16.ckpt"), weights_only=True)["model"]
    latents = noise("latents", 1, 2, 2, 16)
    expected = load(path).model.tokenizer.decode(latents)
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.publish(entry.repo, path.parent)
        hub.revisions[entry.revision] = (entry.revision, hub.repos)
        hub.repos = {entry.repo: {"kl16.safetensors": save(autoencoder)}}
        for revision in (None, entry.revision):  # the second as `--from` asks, and offline
            pipe = VargenPipeline.from_pretrained(
                entry.alias, device="cpu", precision="fp32", heads=2, revision=revision
            )
            assert pipe.source["revision"] == entry.revision
            assert pipe.model.tokenizer.decode(latents).equal(expected)
            hub.stop()


def test_the_head_and_its_schedule(path):
    engine = start(load(path)).engine
    conditions = engine.embedder.head_conditions(noise("head_z", 2, 6, 64)[0])
    modulations = engine.head.modulations(conditions + engine.embedder.times(ARRAYS["head_t"]))
    assert_close(engine.head.predict(noise("head_x", 6, 16), modulations), ARRAYS["head_out"])
    assert cosine_schedule(100)[0].equal(ARRAYS["timesteps"])
    for steps, sizes in CASE["group_sizes_of_256"].items():
        assert [b - a for a, b in pairwise(known_counts(Layout(16, 16), int(steps)))] == sizes


def tail(engine, cells=slice(None), head=None):
    (timesteps, schedule), steps = cosine_schedule(100), noise("tail_noise", 6, 50, 16)
    steps[:, 0] = noise("head_x", 6, 16)
    conditions = engine.embedder.head_conditions(noise("head_z", 2, 6, 64)).transpose(0, 1)
    settings = (torch.full((6,), CASE[key])[cells] for key in ("cfg_scale", "temperature"))
    times = engine.embedder.times(timesteps[:50])
    return (head or engine.head)(conditions[cells], times, schedule[:50], *settings, steps[cells])


def test_the_late_steps_in_torch_and_on_the_kernel(path):
    plain, fast = (tail(start(load(path, precision)).engine) for precision in ("fp32", "int8"))
    assert_near(plain[0], ARRAYS["tail"])
    assert_near(fast[0], ARRAYS["tail"], 0.01)
    assert_close(fast[1], plain[1], 0.01)
    assert_close(fast[2], plain[2], 0.1)


def test_the_kernels_head_gives_the_same_bits_alone_and_on_every_instruction_set(path):
    engine = start(load(path, "int8")).engine
    together, kernel = tail(engine)[0], engine.head.kernel
    for name in kernel.instruction_sets:
        head = type(engine.head)(
            Kernel(kernel.path, name), engine.setup.loaded_model.model.head_weights(), 2
        )
        assert tail(engine, slice(3, 4), head)[0].equal(together[3:4]), name


@pytest.mark.parametrize("name", CASE["runs"])
def test_whole_runs_with_the_order_and_noise_given(path, name):
    run = CASE["runs"][name]
    decoder = start(
        load(path),
        f"ar:steps={run['iterations']},denoising_steps={run['denoising_steps']}",
        guidance_scale=run["cfg"],
        temperature=run["temperature"],
        guidance_power=float(run["schedule"] == "linear"),
    )
    given = noise("step_noise", 2, 36, run["denoising_steps"], 16)
    given[:, :, 0] = noise("start_noise", 2, 36, 16)
    decoder.order.copy_(ORDER)
    decoder.noise.normal = lambda cells, _: given.flatten(2).take_along_dim(cells[..., None], 1)
    while decoder.running.any():
        decoder.tune()
        decoder.step()
    assert decoder.steps.tolist() == [run["iterations"]] * 2
    assert_near(decoder.tokens_so_far([0, 1]), ARRAYS[f"latents_{name}"].permute(0, 2, 3, 1))


def test_the_noise_is_normal_and_the_order_is_the_seeds(path):
    decoder = start(load(path))
    values = decoder.noise.normal(ORDER, 1600).flatten()
    moments = [float(values.pow(power).mean()) for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, 3], rel=0.03, abs=0.01)
    assert decoder.order.sort().values.equal(torch.arange(36).expand(2, -1))
    assert not decoder.order[0].equal(decoder.order[1])


@pytest.mark.slow
def test_the_decoder(tmp_path):
    case, arrays = read_case("kl16")
    tokenizer = kl.load_autoencoder(save_weights(case, tmp_path / "kl16.ckpt", "model"))
    for decode in (tokenizer.decode, tokenizer.decode_plainly):
        pixels = decode(arrays["latents"].permute(0, 2, 3, 1))
        assert_close(pixels, arrays["pixels"], case["image_atol"])


@pytest.mark.parametrize("name", ["base", "large", "huge"])
def test_the_published_sizes(name):
    model, published = random_model(f"mar-{name}"), CASE["published"][f"mar_{name}"]
    shapes = mar.stored_shapes(
        model.core, 256, 64, 16, 1000, model.head_blocks, model.head_width
    ).values()
    assert sum(map(math.prod, shapes)) == published["parameters"]
    assert model.core.heads == published["heads"]


@pytest.fixture
def itself(path, monkeypatch):
    """As `draft=itself`; a file of an unpublished width cannot be told its heads there."""
    monkeypatch.setattr(
        "vargen.runtime.loaded_method.load_model", lambda *_, **__: load(path).model
    )


@pytest.mark.parametrize("method", [f"ar:{QUICK}", f"cspd:{QUICK},gamma=3,draft=itself"])
def test_requests_that_join_at_any_pass_draw_what_they_would_alone(path, method, itself):
    pipe = load(path, "int8")
    scheduler, results = Scheduler(pipe, method, batch_size=3), []
    requests = [{"guidance_scale": 1}, {"temperature": 0.5}, {"guidance_power": 0}, {}]
    for seed, request in enumerate(requests):
        scheduler.add(seed, seed=seed, **request)
        results += scheduler.step() + scheduler.step()
    while len(scheduler):
        results += scheduler.step()
    for seed, (request, result) in enumerate(zip(requests, results, strict=True)):
        alone = pipe(seed, seed=seed, method=method, **request)
        assert alone.tokens.shape == (1, 6, 6, 16)
        assert result.tokens.equal(alone.tokens[0])
    assert pipe.decode(alone.tokens)[0].tobytes() == result.image.tobytes()


@pytest.mark.filterwarnings("error")
def test_its_steps_can_be_recorded(path, itself, noise_in_torch):
    pipe, options = load(path), {"method": f"cspd:{QUICK},draft=itself", "seed": 0}
    eager = pipe(CLASSES, **options).tokens
    pipe.loaded_model.execution = Execution(None, TapeRecorder)
    assert all(pipe(CLASSES, **options).tokens.equal(eager) for _ in range(2))


def test_cspd_that_drafts_for_itself_pass_by_pass_is_plain_mar(path, itself):
    pipe = load(path, "int8")
    plain, single, triple = (
        pipe(CLASSES, seed=0, method=method, output_type="tokens")
        for method in (f"ar:{QUICK}", *(f"cspd:{QUICK},gamma={n},draft=itself" for n in (1, 3)))
    )
    assert single.tokens.equal(plain.tokens)
    assert [(x.stats[0].steps, x.stats[0].draft_passes) for x in (plain, triple)] == [
        (9, 0),
        (5, 7),
    ]
    method = parse_method(f"cspd:{QUICK},gamma=3")
    assert method.kind.control(method, pipe.model.layout()) == "ar:steps=5,denoising_steps=4"


def test_cspd_does_not_keep_the_distribution():
    """The model draws a unit Gaussian; the drafter's, with the same noise, lies 0.3 further on."""
    count, sigma, chance = 4000, 0.0063, torch.Generator().manual_seed(0)
    own = torch.randn(count, 2, generator=chance)
    rest = (torch.full_like(own, math.log(sigma)), torch.zeros(count))
    luck = torch.rand(count, 1 + cspd.TRIES, generator=chance)
    tries = torch.randn(count, cspd.TRIES, 2, generator=chance)
    shift = torch.tensor([0.3, 0])
    tokens, kept = cspd.verify(Denoised(own + shift, *rest), Denoised(own, *rest), luck, tries)
    rate = math.exp(-((0.3 / (42 * sigma)) ** 2) / 2)
    assert kept.float().mean() == pytest.approx(rate, abs=0.03)
    assert (tokens - own).mean(0).tolist() == pytest.approx([0.3 * rate, 0], abs=0.01)
    assert parse_method("cspd").guarantee == "lossy"


def test_the_command_line_draws_and_redraws(path, vargen, tmp_path):
    vargen("generate", 3, "-m", path, "--heads", 2, "--method", f"ar:{QUICK}", "-o", "a.png")
    assert "9 steps for 36 tokens" in vargen("generate", "--from", "a.png", "-o", "b.png").err
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 5}, "no meaning"),
        ({"method": "exact"}, "does not suit"),
        ({"method": "ar:steps=37"}, "from 1 to 36"),
        ({"method": "cspd"}, "draft=MODEL"),
        ({"output_logprobs": True}, "draws vectors"),
        ({"best_of": 2}, "draws vectors"),
    ],
)
def test_what_it_cannot_do_is_refused_before_it_draws(path, options, words):
    with pytest.raises(VargenError, match=words):
        load(path).stream(1, **options)


def test_its_options_are_refused_elsewhere(path, mini):
    with pytest.raises(VargenError, match="not for mini"):
        mini("fox", method="ar:steps=4")
    with pytest.raises(VargenError, match="--heads"):
        VargenPipeline.from_pretrained(path)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.cuda)],
)
def test_it_passes_the_doctor(path, device):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    precision = "int8" if device == "cpu" else "auto"
    checks = [*Examination(load(path).model, torch.device(device), "auto", precision).checks()]
    assert [check.check for check in checks if check.status != "passed"] == ["transformers"]


@pytest.mark.slow
def test_a_benchmark_sets_cspd_beside_its_control_and_skips_the_audit(path, itself, tmp_path):
    methods = ["cspd:denoising_steps=4,draft=itself", "ar:denoising_steps=4"]
    plan = Plan(methods, ["steps=9"], [1], features="none", latency_images=0)
    rows = run_benchmark(load(path), plan, tmp_path)["rows"]
    assert [row["method"].partition(":")[0] for row in rows[:3]] == ["ar", "cspd", "ar"]
    assert [row["guarantee"] for row in rows[2:]] == ["lossy"] * (len(rows) - 2)
    assert (rows[-1]["steps"], rows[-1]["audit_z"]) == (9, None)
