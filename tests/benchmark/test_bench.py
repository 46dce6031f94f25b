"""Benchmark runs on the bundled model. Nothing here depends on how well it draws."""
# ruff: noqa: F811  (fixtures are imported by name)

import csv
import errno
import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from bench_kit import QUICK, files, no_figures  # noqa: F401
from bs4 import BeautifulSoup
from evaluation_kit import clip_file, inception_file, isolated, pictures, run  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vargen.acceleration.methods import CPU_WINDOW
from vargen.benchmark import folder, generation
from vargen.benchmark.plan import Plan
from vargen.benchmark.ranks import Ranks
from vargen.benchmark.report import plot
from vargen.benchmark.report.summary import pareto_front
from vargen.benchmark.run import run_benchmark
from vargen.benchmark.variants import expand, row_titles
from vargen.engine.graphs import Execution
from vargen.metrics import open_images
from vargen.png import read_settings
from vargen.utils.claims import WRITER_NAME
from vargen.utils.errors import VargenError, VargenWarning


@pytest.fixture(scope="module")
def finished(mini, tmp_path_factory):
    """The folder of an uninterrupted run, and its report."""
    root = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plot, "figures", lambda _: {})
        return root, run_benchmark(mini, replace(QUICK, audit_images=3), root)


def test_one_command_gives_the_whole_table(tmp_path, capsys, mini, inception_file):
    root = tmp_path / "out"
    code, out, err = run(
        capsys,
        *("bench", "--method", "exact", "--method", "lantern:delta=0.9", "--num-images", 4),
        *("--seed", 7, "--features-weights", inception_file, "--latency-images", 1),
        *("--device", "cpu", "--output", root),
    )
    assert code == 0, err
    report = json.loads((root / "report.json").read_text())
    ar, exact, lantern = report["rows"]
    assert (ar["method"], ar["steps"], ar["speedup"]) == ("ar", np.prod(mini.model.grid), 1)
    assert f"window={CPU_WINDOW['exact']}," in exact["method"]
    assert exact["steps"] < ar["steps"] < exact["tokens_processed"]
    assert exact["step_reduction"] == ar["steps"] / exact["steps"]
    assert (exact["identical_to_ar"], exact["frechet_change"], exact["frechet_change_error"]) == (
        1,
        0,
        0,
    )
    assert (ar["pareto_step_reduction"], exact["audit_z"]) == (False, ar["audit_z"])
    assert lantern["identical_to_ar"] < 1
    assert lantern["audit_z"] != ar["audit_z"]
    assert ar["frechet_distance"] > 0
    assert abs(ar["kid"]) < 3 * ar["kid_error"]
    assert (ar["precision"], ar["recall"]) == (None, None)
    assert all(row["peak_memory_mb"] > 0 and row["images_per_second"] > 0 for row in report["rows"])

    assert report["protocol"]["reference"] == "ar at other seeds"
    assert read_settings(root / "images" / "ar.reference" / "000000.png").seed == 11
    alone = mini(mini.model.examples[2], method=lantern["method"], seed=9).images[0]
    assert np.array_equal(Image.open(root / lantern["images"] / "000002.png"), alone)

    page = BeautifulSoup((root / "report.html").read_text(encoding="utf-8"), "html.parser")
    assert [image["src"][:5] for image in page("img")] == ["data:"] * (3 * 4)
    for text in (out, page.text, (root / "report.md").read_text(encoding="utf-8")):
        assert "LANTERN on Jacobi drafts" in text
        assert "not measured" in text  # CLIP's weights are out of reach
    with (root / "report.csv").open(encoding="utf-8") as table:
        assert [float(row["steps"]) for row in csv.DictReader(table)] == [
            r["steps"] for r in report["rows"]
        ]


@pytest.mark.filterwarnings("ignore::vargen.utils.errors.VargenWarning")
def test_users_text_stays_text(tmp_path, monkeypatch, mini, inception_file, clip_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mini.model, "name", "=1+1 <b>|[x](y) {{ 2 }}")
    prompt = f'{mini.model.examples[0]} "><script>alert(1)</script> ../../x'
    plan = replace(
        QUICK,
        methods=[],
        prompts=[prompt],
        num_images=2,
        reference=pictures(Path("@real"), 2),
        features="inception",
        features_weights=inception_file,
        clip_model="tiny-clip",
        clip_weights=str(clip_file),
    )
    assert -1 < run_benchmark(mini, plan, "out")["rows"][0]["clip_score"] < 1
    page = BeautifulSoup(Path("out/report.html").read_text(encoding="utf-8"), "html.parser")
    assert not page(["script", "b"])
    assert mini.model.name in page.h1.text
    assert page.select(".samples img")[0]["alt"] == prompt
    assert r"\<b\>\|\[x\](y)" in Path("out/report.md").read_text(encoding="utf-8")
    row = next(csv.DictReader(Path("out/report.csv").read_text(encoding="utf-8").splitlines()))
    assert (row["model"][:2], row["reference"]) == ("'=", "'@real")


def test_a_full_disk_loses_no_finished_picture(tmp_path, monkeypatch, mini, finished):
    saved, save = [], generation.save_image

    def save_until_full(image, path, *args, **kwargs):
        saved.append(path)
        if len(saved) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(image, path, *args, **kwargs)

    monkeypatch.setattr(generation, "save_image", save_until_full)
    with pytest.raises(OSError, match="No space"):
        run_benchmark(mini, QUICK, tmp_path)
    run_benchmark(mini, replace(QUICK, batch_size=1), tmp_path)
    assert len(saved) == 6 + 1
    assert files(tmp_path) == files(finished[0])

    # A power cut can leave a file empty under its final name.
    saved[3].write_bytes(b"")
    next(tmp_path.glob("records/zipar*/" + saved[4].stem + ".json")).write_bytes(b"")
    run_benchmark(mini, QUICK, tmp_path)
    assert sorted(saved[7:]) == sorted(saved[3:5])
    assert files(tmp_path) == files(finished[0])


@pytest.mark.slow
def test_two_ranks_resume_a_run_of_one_and_draw_the_same_pictures(tmp_path, mini, finished):
    def stop_after_one(_what, done, _total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_benchmark(mini, QUICK, tmp_path, stop_after_one)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    bench = "-m vargen bench --method zipar:window=2 --num-images 3 --features none --device cpu"
    done = subprocess.run(
        [
            sys.executable,
            *f"{torchrun} {bench} --latency-images 0 --json".split(),
            "--output",
            tmp_path,
        ],
        capture_output=True,
        text=True,
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert files(tmp_path) == files(finished[0])
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    for ours, expected in zip(rows, finished[1]["rows"], strict=True):
        assert ours["steps"] == expected["steps"]
        assert ours["audit_z"] == pytest.approx(expected["audit_z"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is '0', not '1'"),
        ({"num_images": 2}, "num_images"),
        ({"options": {"temperature": 0.123}}, "temperature"),
        ({"shuffle": True}, "prompts differ"),
        ({"methods": ["sjd"]}, "includes zipar"),
    ],
)
def test_a_folder_with_other_settings_is_refused_untouched(mini, finished, change, message):
    before = files(finished[0], "**/*.json")
    with pytest.raises(VargenError, match=message):
        run_benchmark(mini, replace(QUICK, **change), finished[0])
    assert files(finished[0], "**/*.json") == before


def test_compiled_timings_do_not_join_a_plain_run(monkeypatch, mini, finished):
    monkeypatch.setattr(mini.loaded_model, "execution", Execution.choose(mini.device, compile=True))
    with pytest.raises(VargenError, match="without --compile"):
        run_benchmark(mini, QUICK, finished[0])


def test_a_preset_needs_no_reference_when_nothing_is_scored():
    assert Plan(preset="imagenet-50k", features="none").checked().export_npz


def test_a_runs_folder_is_not_scored_as_one_set(finished):
    with pytest.raises(VargenError, match="Name one method's folder"):
        open_images(finished[0])
    assert open_images(finished[0] / "images" / "ar").count == 3


@pytest.mark.parametrize("eager", [True, False])
def test_methods_are_timed_in_turns_and_never_while_a_step_is_built(
    tmp_path, monkeypatch, mini, eager
):
    room, calls = generation.Generation(mini, QUICK.checked()), []
    monkeypatch.setattr(Execution, "is_eager", eager)
    monkeypatch.setattr(room, "_warm_up", lambda name, _: calls.append(name.lower()))
    monkeypatch.setattr(room, "_load", lambda *_: None)
    drawn = next(mini.stream("fox", output_type="tokens"))
    monkeypatch.setattr(room, "_stream", lambda name, *_: [calls.append(name) or drawn])
    monkeypatch.setattr(room, "_picture", lambda _: None)
    work = [(name, folder.RunStore(tmp_path, name, 3, 0)) for name in "ABC"]
    for _ in range(2):  # the second time, the times are there
        list(room.time(work[:2], 3))
    assert "".join(calls) == ("aAbBBAAB" if eager else "aAbBbBaAaAbB")
    calls.clear()
    list(room.time(work, 3))  # a new method is not set against yesterday's times
    assert "".join(filter(str.isupper, calls)) == "ABCBCACAB"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": None}, "--features dinov2-small.*--features none"),
        ({"hps": True}, "--hps-weights"),
        ({"export": ["geneval"]}, "--prompts"),
        ({"redraw": ["sjd"]}, "method to redraw"),
        ({"sweeps": ["top_k=1.5"]}, "whole number"),
        ({"sweeps": ["cfg=2,3"], "options": {"guidance_scale": 2}}, "both set and swept"),
        ({"methods": ["sjd"], "sweeps": ["window=2,4"], "baseline": "sjd"}, "could be"),
        ({"features": "inception", "reference": Path("nowhere")}, "does not exist"),
        ({"prompts": ["cat", " "]}, "empty"),
        ({"methods": ["lantern:draft=nothing"]}, "Unknown model"),
        ({"num_images": 10**9}, "num_images"),
        ({"preset": "coco-30k"}, "--prompts"),
        ({"preset": "parti", "prompts": ["cat"], "num_images": None}, "1632"),
    ],
)
@pytest.mark.filterwarnings("ignore::vargen.utils.errors.VargenWarning")
def test_mistakes_are_refused_before_anything_is_written(tmp_path, mini, change, message):
    with pytest.raises(VargenError, match=message):
        run_benchmark(mini, replace(QUICK, **change), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_refused(tmp_path, mini):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(VargenError, match="holds no benchmark run"):
        run_benchmark(mini, QUICK, tmp_path)


@pytest.mark.filterwarnings("ignore:No sFID")  # the stand-in lacks that layer
def test_the_imagenet_preset_resizes_floats_and_exports_adms_file(tmp_path, mini, inception_file):
    np.savez(adm := tmp_path / "adm.npz", np.zeros((2, 8, 8, 3), np.uint8))
    plan = Plan(preset="imagenet-50k", reference=adm).checked()
    counts = np.bincount(plan.prompt_list([]))
    assert (counts.sum(), len(counts), counts.min() < 50) == (50_000, 1000, True)
    balanced = Plan(preset="imagenet-50k-balanced", reference=adm).checked()
    assert (np.bincount(balanced.prompt_list([])).tolist(), balanced.size) == ([50] * 1000, None)

    prompt = mini.model.examples[0]
    small = {"prompts": [prompt], "num_images": 2, "features_weights": inception_file}
    with pytest.warns(VargenWarning, match="too few"):
        plan = replace(plan, methods=[], latency_images=0, audit_images=0, **small)
        report = run_benchmark(mini, plan, tmp_path / "out")
    assert report["protocol"]["features"] == "inception-legacy-tensorflow"
    assert plan.sfid
    floats = mini.model.tokenizer.decode(mini(prompt, seed=1).tokens)
    floats = torch.nn.functional.interpolate(floats, size=256, mode="bicubic")
    expected = (127.5 * floats + 128).clamp(0, 255).byte()[0].permute(1, 2, 0)
    assert np.array_equal(np.load(tmp_path / "out" / "npz" / "ar.npz")["arr_0"][1], expected)


def test_sweeps_cross_the_options_that_a_method_leaves_open():
    methods = expand(["gsd", "sjd:window=3", "ar", "SJD:window=3"], ["window=4,8", "group=2,5"])
    assert row_titles(methods) == [
        "Plain sampling",
        *(f"GSD (window={window}, group={group})" for window in (4, 8) for group in (2, 5)),
        "SJD",
    ]
    assert len({folder.folder_name(str(method)) for method in methods}) == 6
    for sweep, message in [
        ("group=2", "No method"),
        ("window", "Cannot read"),
        ("window=0", "from 1"),
    ]:
        with pytest.raises(VargenError, match=message):
            expand(["sjd"], [sweep])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_the_pareto_front_covers_every_row_and_holds_no_loser(points):
    rows = [{"gain": gain, "cost": cost} for gain, cost in points]
    front = [(row["gain"], row["cost"]) for row in pareto_front(rows, "gain", "cost")]
    assert all(any(g >= gain and c <= cost for g, c in front) for gain, cost in points)
    assert all(a == b or (a[0] < b[0] and a[1] < b[1]) for a, b in pairwise(front))


def test_every_rank_stops_writing_in_a_folder_that_another_run_took(tmp_path, mini, monkeypatch):
    class Follower(Ranks):
        def agree(self, decide):
            return decide()

        def wait(self):
            (tmp_path / WRITER_NAME).write_bytes(b"another's")

    monkeypatch.setattr("vargen.benchmark.run.joined", lambda: nullcontext(Follower(1, 2)))
    # The lock, and the claim that comes with it, belong to the leader's process.
    monkeypatch.setattr("vargen.utils.files.claimed", lambda *_: nullcontext())
    with pytest.raises(VargenError, match="deleted or replaced"):
        run_benchmark(mini, QUICK, tmp_path)
    assert not list(tmp_path.rglob("*.png"))
