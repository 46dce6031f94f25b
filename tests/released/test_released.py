"""Release 0.1.0's programs keep working, and the files that it wrote keep opening."""

import hashlib
import json
import pkgutil
import platform
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import surface
import torch
from PIL import Image

from vargen import VargenPipeline
from vargen.metrics.statistics import read_statistics
from vargen.png import read_settings
from vargen.training.recipe import Recipe
from vargen.training.run import TrainingRun

FILES = Path(__file__).with_name("files")
RELEASED = json.loads((FILES / "surface.json").read_text())
IMAGES = sorted((FILES / "images").glob("*.png"))
# The pictures are from an AMD processor. torch's square roots and convolutions round differently on
# others, so these are digests of what the same release draws there from the same settings.
REDRAWN = json.loads((FILES / "redrawn.json").read_text())
# Programs are handed these, but the manual never showed where they are defined.
MOVED = {
    "vargen.acceleration.batching:Stats": "vargen.runtime.progress:Stats",
    "vargen.acceleration.batching:Progress": "vargen.runtime.progress:Progress",
    "vargen.acceleration.acceptance:Proposal": "vargen.acceleration.rules.base:Proposal",
    "vargen.acceleration.acceptance:Verdict": "vargen.acceleration.rules.base:Verdict",
    "vargen.models.core:CoreConfig": "vargen.models.transformer.config:CoreConfig",
    "vargen.sampling:Sampling": "vargen.utils.sampling:Sampling",
    "vargen.outputs:Output": "vargen.runtime.outputs:Output",
    "vargen.outputs:Generated": "vargen.runtime.outputs:Generated",
}
# Each belongs to one kind of model, and the manual never showed it.
NOT_PUBLIC = {"vargen.models.base:Model": {"grouping", "splitter", "companion", "handover"}}


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def drawn_as_released(again, original, tolerance=0):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the release's pictures are known only for Linux on x86-64")
    digest = hashlib.sha256(again.tobytes()).hexdigest()[:16]
    elsewhere = any(digests[original.name] == digest for digests in REDRAWN.values())
    return elsewhere or np.abs(again.astype(int) - pixels(original)).mean() <= tolerance


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names_and_parameters(name):
    now = surface.describe(pkgutil.resolve_name(MOVED.get(name, name)))
    for member, before in RELEASED["names"][name].items():
        if member in NOT_PUBLIC.get(name, ()):
            continue
        after = now[member]
        assert {one[0] for one in before} <= {one[0] for one in after}, member
        places = [[one[0] for one in listed if one[1]] for listed in (before, after)]
        assert places[1][: len(places[0])] == places[0], member
        assert {one[0] for one in after if one[2]} <= {one[0] for one in before if one[2]}, member


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_exports(package):
    before = {name.split(":")[1] for name in RELEASED["names"] if name.split(":")[0] == package}
    assert before <= set(pkgutil.resolve_name(package).__all__)


@pytest.mark.parametrize("part", ["flags", "methods"])
def test_flags_and_method_options(part):
    now = getattr(surface, part)()
    for name, before in RELEASED[part].items():
        assert set(before) <= set(now[name]), name


def test_routes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    now = surface.routes(port)
    for route, before in RELEASED["routes"].items():
        assert now[route][: len(before)] == before


@pytest.mark.parametrize("path", IMAGES, ids=lambda path: path.stem)
def test_a_png_redraws_its_own_pixels(vargen, path):
    vargen("generate", "--from", path, "--device", "cpu", "--output", "again.png")
    assert drawn_as_released(pixels("again.png"), path)


def test_every_method_of_the_bundled_models_has_a_png():
    drawn = {read_settings(path).method.partition(":")[0] for path in IMAGES}
    assert drawn == set(RELEASED["methods"]) - {"code"}


def test_a_jpeg_keeps_its_settings(vargen):
    settings = read_settings(FILES / "fox.jpg")
    assert (settings.prompt, settings.seed, settings.precision) == ("fox", 25, "int8")
    vargen("generate", "--from", FILES / "fox.jpg", "--device", "cpu", "--output", "again.jpg")
    assert drawn_as_released(pixels("again.jpg"), FILES / "fox.jpg", tolerance=0.5)


def test_a_model_folder_draws_as_it_did():
    pipe = VargenPipeline.from_pretrained(FILES / "model", device="cpu")
    assert drawn_as_released(
        np.array(pipe("zebra rocket", seed=1).images[0]), FILES / "trained.png"
    )


def test_training_resumes(tmp_path):
    folder = shutil.copytree(FILES / "model", tmp_path / "model")
    sizes = {"size": 16, "codes": 16, "width": 48, "layers": 1, "batch_size": 2}
    sizes |= {"map_channels": 1, "decoder_width": 4, "decoder_blocks": 1}
    recipe, taken = Recipe(steps=5, decoder_steps=1, **sizes), []
    run = TrainingRun(FILES / "photos", folder, recipe, torch.device("cpu"))
    run.train(lambda stage, done, *_: taken.append((stage, done)))
    assert taken == [("transformer", 4), ("transformer", 5)]
    assert VargenPipeline.from_pretrained(folder, device="cpu")("moth").tokens.shape == (1, 4, 4)


def test_a_benchmark_run_resumes(vargen):
    run = shutil.copytree(FILES / "run", Path("run"))
    lost = next(run.glob("images/sjd*/000001.png"))
    lost.unlink()
    next(run.glob("records/sjd*/000001.json")).unlink()
    kept = {path: path.stat().st_mtime_ns for path in run.glob("images/*/*.png")}
    arguments = ("--num-images", 3, "--latency-images", 1, "--features", "none")
    vargen("bench", "--method", "sjd", *arguments, "--device", "cpu", "--output", run)
    assert len(kept) == 5 and all(path.stat().st_mtime_ns == at for path, at in kept.items())
    steps = [json.loads(path.read_text())["steps"] for path in run.glob("records/sjd*/0*.json")]
    assert f"{np.mean(steps):.1f}" in (run / "report.md").read_text()
    assert drawn_as_released(pixels(lost), FILES / lost)


def test_statistics_open():
    statistics, protocol = read_statistics(FILES / "statistics.npz")
    assert (statistics.count, protocol.features) == (3, "dinov2-small")
    assert np.allclose(statistics.features.mean(0), statistics.gaussian.mean, atol=1e-5)


@pytest.mark.hub
def test_statistics_are_a_reference(vargen):
    arguments = ("--reference", FILES / "statistics.npz", "--features", "dinov2-small")
    scores = json.loads(vargen("score", FILES / "photos", *arguments, "--json").out)
    assert abs(scores["frechet_distance"]) < 0.1
