"""A row has the window that `generate` would use, and says what its seconds depend on."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from bench_kit import QUICK, no_figures  # noqa: F401
from bs4 import BeautifulSoup
from toy import toy_pipeline

from vargen.acceleration import RejectionSampling, methods, register_rule, registry
from vargen.acceleration.methods import CPU_WINDOW
from vargen.benchmark.report.latex import escaped
from vargen.benchmark.report.tables import RELAXED_STEPS, UNLIKE_STEPS
from vargen.benchmark.run import run_benchmark
from vargen.runtime import loop

RELEASED = Path(__file__).parents[1] / "released"
SMALL = replace(QUICK, num_images=2)
BENCH = ("bench", "--features", "none", "--device", "cpu", "--output", "run")


def shown(root):
    """The text of every form of a report."""
    read = {name: (root / name).read_text("utf-8") for name in ("report.md", "table.tex")}
    return read | {"html": BeautifulSoup((root / "report.html").read_bytes(), "html.parser").text}


def test_rows_have_the_default_windows_and_one_name_everywhere(vargen):
    names = ("exact", "mc-sjd", "zip-jacobi")
    sizes = ("--num-images", 2, "--latency-images", 1, "--audit-images", 0)
    out = vargen(*BENCH, *sizes, *(f"--method={name}" for name in names)).out
    rows = json.loads(Path("run/report.json").read_text())["rows"]
    assert [row["window"] for row in rows] == [None, *(CPU_WINDOW[name] for name in names)]
    assert [row["lossy"] for row in rows] == [False, False, False, True]
    assert rows[3]["title"] == f"Row-parallel Jacobi (window={CPU_WINDOW['zip-jacobi']})"
    texts = shown(Path("run"))
    for row in rows:
        for text in (out, texts["report.md"], texts["table.tex"]):
            line = next(
                line for line in text.splitlines() if line.strip("| ").startswith(row["title"])
            )
            assert row["guarantee"] in line
        assert row["title"] in texts["html"]
    assert "Latency (s)" in texts["table.tex"]
    with Path("run/report.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["window"], last["lossy"]) == (str(rows[3]["window"]), "True")


def test_a_rule_that_fails_the_audit_is_shown_as_lossy(mini, tmp_path, monkeypatch):
    class AcceptsAll(RejectionSampling):
        def chance(self, trial):
            return trial.p_draft * 0 + 1

    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))
    register_rule("boastful", AcceptsAll, guarantee="lossless")
    plan = replace(SMALL, methods=["boastful:window=16"], audit_images=2)
    report = run_benchmark(mini, plan, tmp_path)
    assert report["rows"][1]["lossy"]
    assert report["headline"].startswith("No method without loss")
    assert all("lossy, by the audit" in text for text in shown(tmp_path).values())


@pytest.mark.parametrize("timed", [0, 1])
@pytest.mark.parametrize("unlike", [False, True])
def test_a_report_says_if_python_ran_the_steps_of_only_some_rows(
    unlike, timed, vargen, monkeypatch
):
    def stats(make=loop.Stats, **values):
        return make(**values | {"replayed": not unlike or values["window"] is None})

    monkeypatch.setattr(loop, "Stats", stats)
    sizes = ("--num-images", 1, "--latency-images", timed, "--audit-images", 0)
    out = vargen(*BENCH, *sizes, "--method", "exact").out
    rows = json.loads(Path("run/report.json").read_text())["rows"]
    assert [row["replayed"] for row in rows] == [True, not unlike]
    assert escaped(UNLIKE_STEPS) == UNLIKE_STEPS
    for text in (out, *shown(Path("run")).values(), Path("run/report.tex").read_text("utf-8")):
        assert (UNLIKE_STEPS in text, "in Python" in text) == (unlike, unlike)


@pytest.mark.parametrize(("method", "said"), [("sjd", False), ("gsd:group=4", True)])
def test_a_report_tells_a_relaxed_rules_cost_and_options(method, said, vargen):
    sizes = ("--num-images", 1, "--latency-images", 1, "--audit-images", 0)
    vargen(*BENCH, *sizes, "--method", method)
    table = Path("run/table.tex").read_text("utf-8")
    assert (escaped(RELAXED_STEPS) in table, "group=4" in table) == (said, said)


def test_stats_tell_the_kernels_steps_from_pythons(mini):
    assert mini("fox", method="ar", output_type="tokens").stats[0].replayed
    assert not toy_pipeline("fp32")("a", method="ar").stats[0].replayed


def test_a_run_keeps_its_windows_when_the_defaults_change(mini, tmp_path, monkeypatch):
    def windows(*methods, **changes):
        report = run_benchmark(mini, replace(SMALL, methods=methods, **changes), tmp_path)
        return [row["window"] for row in report["rows"][1:]]

    usual, kind = CPU_WINDOW["exact"], registry.METHODS["exact"]
    assert windows("exact:window=16") == [16]
    assert windows("exact:window=16", "exact") == [16, usual]
    options = {**kind.options, "window": replace(methods.WINDOW, cpu=11)}
    monkeypatch.setitem(registry.METHODS, "exact", replace(kind, options=options))
    assert windows("exact:window=16", "exact") == [16, usual]
    assert windows("exact", fresh=True) == [11]


@pytest.mark.parametrize("release", ["44bc734", "2aeb560"])
def test_a_released_run_keeps_its_windows_and_an_added_method_gets_todays(release, vargen):
    held = json.loads(
        (shutil.copytree(RELEASED / release / "run", Path("run")) / "run.json").read_text()
    )
    sizes = ("--num-images", held["settings"]["num_images"], "--latency-images", 1)
    for _ in range(2):
        lines = vargen(*BENCH, *sizes, "--method=sjd", "--method=exact", "--json").lines
        rows = [json.loads(line) for line in lines]
        assert [row["window"] for row in rows] == [None, 16, CPU_WINDOW["exact"]]
        assert None not in [row["replayed"] for row in rows]
