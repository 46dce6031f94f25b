"""A pipeline keeps one drafter and one table of neighbours. No figure may depend on which."""

import shutil
import time
from dataclasses import replace

import pytest
from bench_kit import QUICK, no_figures  # noqa: F401
from drafter_kit import save_untrained

from vargen import VargenPipeline
from vargen.acceleration import parse_method
from vargen.acceleration.rules import lantern
from vargen.benchmark.run import run_benchmark
from vargen.benchmark.speed.images import time_images
from vargen.models.drafters.catalog import DRAFTERS
from vargen.utils.errors import VargenError

RIVALS = ["lantern:k=5", "lantern:k=6"]
AGE = 1e6  # seconds, so that no machine's own time comes near it


@pytest.fixture
def slow_tables(monkeypatch):
    """The clock jumps whenever a table is made."""
    made, make, clock = [], lantern.neighbour_table, time.perf_counter
    monkeypatch.setattr(lantern, "neighbour_table", lambda *x: made.append(1) or make(*x))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + AGE * len(made))


def test_bench_charges_no_method_for_what_its_rival_displaced(tmp_path, mini, slow_tables):
    plan = replace(QUICK, methods=RIVALS, num_images=2, latency_images=2)
    rows = run_benchmark(mini, plan, tmp_path)["rows"]
    assert max(row["latency_seconds"] for row in rows) < AGE / 10


def test_nor_does_speed(mini, slow_tables):
    records = time_images(mini, [parse_method(text) for text in RIVALS], [1], 1)
    assert max(record["seconds"] for record in records) < AGE / 10


def retrain(folder):
    shutil.copytree(DRAFTERS["mini-drafter"].place, folder, dirs_exist_ok=True)


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_retrained_drafter_is_read_again(tmp_path, mini, file):
    def steps(pipe):
        method = f"exact:window=4,draft={tmp_path / file}"
        return pipe("fox", method=method, seed=0, output_type="tokens").stats[0].steps

    save_untrained(tmp_path, mini.model)
    before = steps(mini)
    retrain(tmp_path)
    assert steps(mini) == steps(VargenPipeline(mini.model, "cpu")) < before


def test_a_run_whose_drafter_changes_under_it_is_refused(tmp_path, mini):
    folder = save_untrained(tmp_path / "drafter", mini.model)
    plan = replace(QUICK, methods=[f"exact:window=4,draft={folder}"], num_images=2)

    def progress(what, done, _):
        if (what, done) == ("Drawing", 1):
            retrain(folder)

    with pytest.raises(VargenError, match=r"changed while.*--redraw exact"):
        run_benchmark(mini, plan, tmp_path / "run", progress)
