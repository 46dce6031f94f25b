"""Each release's programs keep working, and the files that it wrote keep opening.

A folder, named for its commit, holds what that release's manual shows and what its code wrote.
"""

import copy
import functools
import hashlib
import inspect
import json
import pkgutil
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import surface
import torch
from PIL import Image

from vargen import Scheduler, VargenDiffusionPipeline, VargenPipeline
from vargen.benchmark.plan import Plan
from vargen.benchmark.run import run_benchmark
from vargen.metrics.statistics import read_statistics
from vargen.png import read_settings
from vargen.training.drafter import DrafterRun
from vargen.training.recipe import Recipe
from vargen.training.run import TrainingRun

RELEASES = FIRST, SECOND = [Path(__file__).with_name(commit) for commit in ("44bc734", "2aeb560")]
PHOTOS = FIRST / "photos"  # what the stored models and statistics were made from
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """With some of MKL's code, the releases' rounding depends on the threads too."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@functools.cache
def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def each(listed):
    """Runs a test for each `item` in `listed(release)`, of each `release`."""
    pairs = [(release, item) for release in RELEASES for item in listed(release)]
    ids = [f"{release.name}-{item}" for release, item in pairs]
    return pytest.mark.parametrize(("release", "item"), pairs, ids=ids)


def pictures(release, pattern):
    return sorted(path.relative_to(release).as_posix() for path in release.glob(pattern))


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def check_redrawn(release, name, again, steps=None):
    """Hold the file `again`, and the steps that it took, to the release's picture `name`.

    These releases round by processor, in torch's square roots and convolutions, and most pictures
    change with that. So `redrawn.json` has what the release itself draws from the same settings
    elsewhere: digests of its `pixels` and, where no clock picks the window, its `steps`. If some
    common processor is missing, `square_roots` tells which are there. The steps of `hole.png` are
    not listed: `exact` now guesses a little differently around known tokens, for the same pixels.
    """
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the releases' pictures are known only for Linux on x86-64")
    known, drawn, key = stored(release, "redrawn"), pixels(again), Path(name).name
    tolerance = 0.5 if name.endswith(".jpg") else 0  # for other versions of libjpeg
    alike = np.abs(drawn.astype(int) - pixels(release / name)).mean() <= tolerance
    alike |= digest(drawn) in {listed.get(key) for listed in known["pixels"].values()}
    counts = {listed[key] for listed in known.get("steps", {}).values() if key in listed}
    as_many = not counts or steps in counts
    roots = digest(torch.arange(1.0, 4097).sqrt().numpy())
    if not (alike and as_many) and roots not in known.get("square_roots", [roots]):
        pytest.skip("the release was not run on a processor that rounds as this one does")
    assert alike
    assert as_many, f"{steps} steps, not {counts}"


@pytest.fixture(scope="module")
def handed(mini):
    """The objects that a program is handed, whose classes the manual does not name."""
    seen = []
    out = mini("fox", seed=0, on_progress=seen.append)
    scheduler = Scheduler(mini)
    scheduler.add("fox", seed=3, guidance_scale=2.0, temperature=0.8)
    scheduler.step()
    return SimpleNamespace(
        pipe=mini,
        diffusers_pipe=VargenDiffusionPipeline.from_pretrained("mini"),
        out=out,
        stats=out.stats[0],
        result=next(mini.stream("fox", seed=0)),
        progress=seen[0],
        scheduler=scheduler,
    )


@every_release
def test_names_and_arguments(release, handed):
    for line in re.findall(r"^\w.*", (release / "names.txt").read_text(), re.M):
        name, called, listed = line.partition("(")
        if name.startswith("vargen."):
            value = pkgutil.resolve_name(name)
        else:
            value = functools.reduce(getattr, name.split("."), handed)
        if called:
            signature, keywords = inspect.signature(value), re.findall(r"(\w+)=", listed)
            assert set(keywords) <= set(signature.parameters), line
            signature.bind(*re.findall(r"\w+[,)]", listed), **dict.fromkeys(keywords))


@functools.cache
def current(part):
    return getattr(surface, part)()


@each(lambda release: stored(release, "surface"))
def test_flags_method_options_and_routes(release, item):
    for name, before in stored(release, "surface")[item].items():
        now = current(item)[name]
        assert set(before) <= set(now), name
        if item == "demo":  # Gradio's client may pass these by position
            assert now[: len(before)] == before


@each(lambda release: pictures(release, "images/*.png") + pictures(release, "*.jpg"))
def test_a_png_redraws_its_own_pixels(vargen, release, item):
    for path in release.iterdir():  # the settings name local models by relative paths
        Path(path.name).symlink_to(path)
    inputs = stored(release, "redrawn").get("inputs", {}).get(item, [])
    again = f"again{Path(item).suffix}"
    reply = vargen("generate", "--from", item, *inputs, "--device", "cpu", "-o", again, "--json")
    check_redrawn(release, item, again, json.loads(reply.out)["steps"])


@every_release
def test_every_method_of_the_bundled_models_has_a_png(release):
    drawn = {read_settings(path).method.partition(":")[0] for path in release.glob("images/*.png")}
    assert drawn == set(stored(release, "surface")["methods"]) - {"code", "cspd"}


@pytest.fixture(scope="module")
def drawn_by_plugins(tmp_path_factory):
    """The folder and steps of what they draw, in a process of its own, as they stay registered."""
    folder = shutil.copytree(SECOND / "examples", tmp_path_factory.mktemp("plugins") / "examples")
    commands = [
        f"--plugin {name}.py generate --from {name}.png -o {name}.png --overwrite"
        for name in ("rule", "proposer", "schedule")
    ] + [
        f"--plugin hooks.py generate fox --seed 0 --temperature 0 --method {method} "
        f"-o {method.partition(':')[0]}.png"
        for method in ("ar", "seeds-own", "inspecting", "exact:window=4,draft=zeros", "masked")
    ]
    program = f"""
import torch
from vargen.cli.app import main
torch.set_num_threads(1)
for command in {commands}:
    try:
        main([*command.split(), "--device", "cpu", "--json"])
    except SystemExit as stop:
        assert not stop.code, command
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    replies = map(json.loads, done.stdout.splitlines())
    return folder, {reply["path"]: reply["steps"] for reply in replies}


@pytest.mark.parametrize("name", ["rule.png", "proposer.png", "schedule.png"])
def test_an_example_plugin_draws_as_it_did(drawn_by_plugins, name):
    folder, steps = drawn_by_plugins
    check_redrawn(SECOND, f"examples/{name}", folder / name, steps[name])


@pytest.mark.parametrize("method", ["seeds-own", "inspecting", "exact", "masked"])
def test_the_other_hooks_of_plugins(drawn_by_plugins, method):
    folder, _ = drawn_by_plugins
    assert np.array_equal(pixels(folder / f"{method}.png"), pixels(folder / "ar.png"))


def test_a_model_folder_of_version_1_draws_as_it_did(tmp_path):
    pipe = VargenPipeline.from_pretrained(FIRST / "model", device="cpu")
    pipe("zebra rocket", seed=1).images[0].save(tmp_path / "again.png")
    check_redrawn(FIRST, "trained.png", tmp_path / "again.png")


@every_release
def test_training_resumes(release, tmp_path):
    folder = shutil.copytree(release / "model", tmp_path / "model")
    sizes = {"size": 16, "codes": 16, "width": 48, "layers": 1, "batch_size": 2}
    sizes |= {"map_channels": 1, "decoder_width": 4, "decoder_blocks": 1}
    recipe, taken = Recipe(steps=5, decoder_steps=1, **sizes), []
    run = TrainingRun(PHOTOS, folder, recipe, torch.device("cpu"))
    run.train(lambda stage, done, *_: taken.append((stage, done)))
    assert taken == [("transformer", 4), ("transformer", 5)]
    assert VargenPipeline.from_pretrained(folder, device="cpu")("moth").tokens.shape == (1, 4, 4)


def test_a_drafters_training_state_opens(vargen):
    """The command that trained it finds its run finished, and does not start again."""
    for name in ("model", "drafter"):
        shutil.copytree(SECOND / name, name)
    arguments = ("--model", "./model", "--output", "drafter", "--device", "cpu")
    vargen("train-drafter", *arguments, "--minutes", 0.05)
    weights = Path("drafter/model.safetensors")
    assert weights.read_bytes() == (SECOND / weights).read_bytes()


def test_a_drafters_run_is_taken_further_and_keeps_the_old_drafter(vargen):
    for name in ("model", "drafter"):
        shutil.copytree(SECOND / name, name)
    pipe = VargenPipeline.from_pretrained("./model", device="cpu")
    run = DrafterRun(pipe, Path("drafter"), None, {}, 60)
    run.train(lambda: None, lambda: run.learner.steps > 1)
    assert json.loads(Path("drafter/config.json").read_text())["format_version"] == 2
    for old in (SECOND / "drafter").iterdir():
        assert Path("drafter/format-1", old.name).read_bytes() == old.read_bytes()
    picture = "images/trained-drafter.png"
    again = ("generate", "--from", SECOND / picture, "--device", "cpu", "--json", "-o", "a.png")
    reply = json.loads(vargen(*again).out)
    assert read_settings(Path("a.png")).method == read_settings(SECOND / picture).method
    check_redrawn(SECOND, picture, "a.png", reply["steps"])


def test_an_older_run_names_the_older_drafter(mini, tmp_path):
    sizes = {"num_images": 1, "latency_images": 0, "audit_images": 0, "features": "none"}
    plan = Plan(methods=["exact:draft=mini-drafter"], **sizes)
    for arithmetic in (1, 2):
        pipe = copy.copy(mini).to(arithmetic=arithmetic)
        row = run_benchmark(pipe, plan, tmp_path / str(arithmetic))["rows"][1]
        assert ("format 1" in row["title"]) == (arithmetic == 1)


@every_release
def test_a_benchmark_run_resumes(vargen, release):
    run = shutil.copytree(release / "run", Path("run"))
    lost = next(run.glob("images/sjd*/000001.png"))
    lost.unlink()
    next(run.glob("records/sjd*/000001.json")).unlink()
    kept = {path: path.stat().st_mtime_ns for path in run.glob("images/*/*.png")}
    arguments = ("--num-images", 3, "--latency-images", 1, "--features", "none")
    vargen("bench", "--method", "sjd", *arguments, "--device", "cpu", "--output", run)
    assert len(kept) == 5 and all(path.stat().st_mtime_ns == at for path, at in kept.items())
    steps = [json.loads(path.read_text())["steps"] for path in run.glob("records/sjd*/0*.json")]
    assert f"{np.mean(steps):.1f}" in (run / "report.md").read_text()
    check_redrawn(release, lost.as_posix(), lost)


@every_release
def test_statistics_open(release):
    statistics, protocol = read_statistics(release / "statistics.npz")
    assert (statistics.count, protocol.features) == (3, "dinov2-small")
    assert np.allclose(statistics.features.mean(0), statistics.gaussian.mean, atol=1e-5)


@pytest.mark.hub
@every_release
def test_statistics_are_a_reference(vargen, release):
    arguments = ("--reference", release / "statistics.npz", "--features", "dinov2-small")
    scores = json.loads(vargen("score", PHOTOS, *arguments, "--no-clip", "--json").out)
    assert abs(scores["frechet_distance"]) < 0.1
