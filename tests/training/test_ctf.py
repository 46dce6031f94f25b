"""Coarse-to-fine prediction: its clusters, its two stages, and drawing with them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chisquare
from support import branch_logits
from training_support import FLAGS, SMALL

from vargen import VargenError, VargenPipeline
from vargen.benchmark.audit import tally, verdict
from vargen.training import clusters
from vargen.training.recipe import Recipe
from vargen.training.run import TrainingRun

CPU = torch.device("cpu")
LABELS, CELLS = 4, 16
CTF = {"objective": "ctf", "cluster_size": 4, "refiner_layers": 1, "refiner_steps": 25}


def trained(data, folder, parent=None, **settings):
    run = TrainingRun(data, folder, Recipe(**SMALL | {"steps": 25} | settings), CPU, parent=parent)
    run.train(lambda *_: None)
    return run


@pytest.fixture(scope="module")
def speckles(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("speckles"), np.random.default_rng(0)
    for index in range(24):
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{('moth', 'fern')[index % 2]}_{index}.png")
    return folder


@pytest.fixture(scope="module")
def run(speckles, tmp_path_factory):
    return trained(speckles, tmp_path_factory.mktemp("ctf"), **CTF)


@pytest.fixture(scope="module")
def pipe(run):
    return VargenPipeline.from_pretrained(run.output, device="cpu")


@pytest.mark.parametrize("most", [1024, 24])
def test_like_codes_share_a_label_and_the_most_central_comes_first(monkeypatch, most):
    monkeypatch.setattr(clusters, "MAX_ASSIGNED", most)
    generator = torch.Generator().manual_seed(0)
    codebook = (100 * torch.arange(3.0).repeat(16) + torch.randn(48, generator=generator))[:, None]
    order = clusters.cluster_order(codebook, 3, generator)
    assert sorted(order.tolist()) == list(range(48))
    members = clusters.by_label(codebook[order, 0], 3)
    gaps = (members - members.mean(0)).abs()
    assert gaps.max() < 5
    assert gaps.equal(gaps.sort(0).values)


def test_an_image_takes_one_pass_more_than_it_has_cells(pipe):
    last = {}

    def watch(progress):
        last.update(zip(progress.indices, progress.tokens, strict=True))

    out = pipe(["moth", "fern"], seed=0, method="ar", on_progress=watch)
    assert [stats.steps for stats in out.stats] == [CELLS + 1] * 2
    assert (out.tokens % LABELS).equal(torch.stack([last[0], last[1]]))
    assert out.tokens.max() >= LABELS
    assert np.array_equal(pipe.decode(out.tokens)[0], out.images[0])


def test_exact_draws_the_same_codes_in_fewer_steps_in_any_batch(pipe):
    plain = pipe(["moth", "fern", "moth"], seed=5, method="ar", batch_size=1)
    fast = pipe(["moth", "fern", "moth"], seed=5, method="exact:window=8", batch_size=2)
    assert fast.tokens.equal(plain.tokens)
    assert max(stats.steps for stats in fast.stats) < CELLS


@pytest.mark.parametrize("method", ["sjd", "mc-sjd", "gsd", "lantern:k=2", "zipar:window=2"])
def test_raster_methods_accelerate_the_first_stage(pipe, method):
    out = pipe("moth", seed=0, method=method)
    assert out.stats[0].steps <= CELLS
    assert LABELS <= out.tokens.max() < SMALL["codes"]


@pytest.mark.parametrize("method", ["ar", "exact:window=4"])
def test_known_codes_stay_and_their_labels_lead_the_rest(pipe, method):
    whole = pipe("moth", seed=2, method="ar").tokens
    known = whole.clone()
    known[:, 1], known[:, 3] = -1, -1
    assert pipe("moth", seed=2, method=method, known_tokens=known).tokens.equal(whole)
    other = pipe("fern", seed=3, method=method, known_tokens=known, best_of=2).tokens
    assert other[:, ::2].equal(whole[:, ::2])


def test_the_audit_judges_the_labels(pipe):
    codes = pipe("moth", seed=0).tokens[0]
    entropies = [verdict([tally(pipe, "moth", x, 0)]).entropy for x in (codes, codes % LABELS)]
    assert 0 < entropies[0] == entropies[1] <= np.log(LABELS)


def test_the_first_stage_is_the_one_that_was_trained(run):
    labels = torch.arange(CELLS) // 3 % LABELS
    expected = run.generator.logits(torch.tensor([[1], [-1]]), labels.expand(2, -1))
    pipe = VargenPipeline.from_pretrained(run.output, device="cpu", precision="fp32")
    found = torch.stack(branch_logits(pipe, "moth", labels.view(4, 4)))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "int8"])
def test_codes_follow_the_trained_second_stage_at_its_own_temperature(run, precision):
    pipe = VargenPipeline.from_pretrained(run.output, device="cpu", precision=precision)
    options = {"temperature": 0, "second_temperature": 1.5, "output_type": "tokens"}
    codes = pipe("moth", seed=0, num_images_per_prompt=150, method="ar", **options).tokens.flatten(
        1
    )
    labels = codes[:1] % LABELS
    assert (codes % LABELS == labels).all()
    with torch.no_grad():
        probs = (run.refiner.member_logits(torch.tensor([[1]]), labels)[0] / 1.5).softmax(-1)
    counts = torch.nn.functional.one_hot(codes // LABELS, 4).sum(0).flatten().double()
    expected = probs.flatten().double() * counts.sum() / probs.double().sum()
    assert chisquare(counts, expected, ddof=CELLS - 1).pvalue > 0.001
    assert chisquare(counts, ddof=CELLS - 1).pvalue < 1e-6  # so the check above could fail


def test_the_first_cells_code_depends_on_the_last_label(run):
    labels = torch.zeros(2, CELLS, dtype=torch.int64)
    labels[1, -1] = 1
    logits = run.refiner.member_logits(torch.tensor([[1], [1]]), labels)
    assert (logits[0, 0] - logits[1, 0]).abs().max() > 1e-4


def test_with_a_label_for_each_code_it_is_plain_sampling(speckles, tmp_path):
    parent = trained(speckles, tmp_path / "plain")
    plain = VargenPipeline.from_pretrained(parent.output, device="cpu", precision="fp32")
    recipe = Recipe(**CTF | {"cluster_size": 1})
    TrainingRun(speckles, tmp_path / "ctf", recipe, CPU, parent=plain.model).save()
    coarse = VargenPipeline.from_pretrained(tmp_path / "ctf", device="cpu", precision="fp32")
    images = [
        one("fern", seed=0, temperature=0, guidance_scale=2).images for one in (plain, coarse)
    ]
    assert np.array_equal(*images)


def test_a_model_can_start_from_a_coarse_one_only_as_a_coarse_one(speckles, tmp_path, pipe):
    TrainingRun(speckles, tmp_path / "a", Recipe("ctf"), CPU, parent=pipe.model).save()
    child = VargenPipeline.from_pretrained(tmp_path / "a", device="cpu")
    assert child("moth", seed=1).tokens.equal(pipe("moth", seed=1).tokens)
    with pytest.raises(VargenError, match="Add --objective ctf"):
        TrainingRun(speckles, tmp_path / "b", Recipe(), CPU, parent=pipe.model)


def test_a_run_stopped_in_its_second_stage_ends_with_the_same_weights(speckles, tmp_path, run):
    stopped = TrainingRun(speckles, tmp_path, run.recipe, CPU)
    stopped.train(lambda *_: None, lambda: stopped.stages[1].done == 7)
    trained(speckles, tmp_path, **CTF)
    for path in run.output.glob("*.safetensors"):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["model", "refiner", "tokenizer"])
def test_parts_of_different_clusterings_are_refused(speckles, tmp_path, run, name):
    other = trained(
        speckles, tmp_path / "other", **CTF | {"seed": 1, "steps": 1, "refiner_steps": 1}
    )
    shutil.copy(run.output / f"{name}.safetensors", other.output)
    with pytest.raises(VargenError, match="Use the files that one"):
        VargenPipeline.from_pretrained(other.output)("moth")


@pytest.mark.slow
def test_the_commands_train_and_draw(vargen, data):
    flags = ("-o", "model", "--steps", 60, *FLAGS)
    assert "--objective ctf" in vargen("train", data, *flags, "--cluster-size", 4, status=2).err
    flags += ("--objective", "ctf", "--refiner-steps", 20)
    assert "must divide" in vargen("train", data, *flags, "--cluster-size", 5, status=2).err
    vargen("train", data, *flags, "--cluster-size", 2)
    [path] = vargen("generate", "blue square", "--model", "model", "--seed", 0).lines
    red, _, blue = Image.open(path).getpixel((8, 8))
    assert blue - red > 150


def test_every_file_of_weights_is_one_that_a_benchmark_watches(run, pipe):
    files = {path.name for path in run.output.glob("*.safetensors")}
    assert {path.name for path in pipe.model.weight_files} == files
