"""Reports: rebuilt, side by side, from version 1, in LaTeX and as figures."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from bench_kit import QUICK, files, no_figures  # noqa: F401
from bs4 import BeautifulSoup
from evaluation_kit import isolated, pictures, thumbnail_extractor  # noqa: F401
from safetensors.torch import load_file, save_file

from vargen import VargenPipeline, metrics
from vargen.benchmark.report import plot
from vargen.benchmark.report.curves import curves
from vargen.benchmark.report.headline import headline
from vargen.benchmark.report.latex import escaped
from vargen.benchmark.report.plot import figures
from vargen.benchmark.report.writer import FILES, rebuild
from vargen.benchmark.run import run_benchmark
from vargen.models.catalog import BUNDLED
from vargen.utils.errors import VargenError

FIRST = Path(__file__).parents[1] / "released" / "44bc734" / "run"
NASTY = r"[a]_b $x^2$ 50% #1 & {c} ~ \input{z} <é> -- 猫"


@pytest.fixture(scope="module")
def scored(mini, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs") / "new"
    plan = replace(QUICK, methods=["sjd"], sweeps=["window=2,4"], features="thumbnail", clip=False)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="too few"):
        patch.setenv("VARGEN_CACHE", str(root.parent / "cache"))
        patch.setattr(metrics, "load_extractor", lambda *_: thumbnail_extractor())
        patch.setattr(plot, "figures", lambda _: {})
        patch.setattr(mini.model, "name", NASTY)
        run_benchmark(mini, replace(plan, latency_images=2, audit_images=1), root)
    return root


def test_a_report_is_rebuilt_from_the_records_alone(vargen, scored):
    root = shutil.copytree(scored, Path("copy"))
    for name in FILES:
        (root / name).unlink(missing_ok=True)
    assert "Acceptance rate" in vargen("report", root).out
    assert files(root, "*.*") == files(scored, "*.*")
    rows = map(json.loads, vargen("report", root, "--baseline", "sjd:window=4", "--json").lines)
    assert [row["frechet_change"] == 0 for row in rows] == [False, False, True]
    page = BeautifulSoup((root / "report.html").read_text(encoding="utf-8"), "html.parser")
    assert page.select_one("h1 + .headline")
    assert page("h2")[-1].text == "The run"


def test_runs_side_by_side_say_where_they_differ(tmp_path, scored):
    report = rebuild([scored, FIRST], tmp_path / "both")
    assert [row["title"] for row in report["rows"]][2:] == [
        *("new: SJD (window=4)", "run: Plain sampling", "run: SJD (window=16)")
    ]
    assert {"Model", "Features", "Timing"} <= report["differences"].keys()
    assert {"Sampling", "Weights", "Prompts"} <= report["facts"].keys()
    with pytest.raises(VargenError, match="other files"):
        rebuild([scored, FIRST], scored)
    with pytest.raises(VargenError, match="no benchmark run"):
        rebuild([tmp_path / "both"], tmp_path / "again")


def test_runs_side_by_side_notice_weights_that_differ_past_the_first_matrix(tmp_path):
    model = shutil.copytree(BUNDLED / "mini", tmp_path / "model")
    runs = [tmp_path / "before", tmp_path / "after"]
    for run in runs:
        run_benchmark(VargenPipeline.from_pretrained(model), replace(QUICK, methods=["ar"]), run)
        weights = load_file(model / "model.safetensors")
        weights["head.weight"] = 2 * weights["head.weight"]
        save_file(weights, model / "model.safetensors")
    assert list(rebuild(runs, tmp_path / "both")["differences"]) == ["Weight files"]


@pytest.mark.filterwarnings("ignore:.*too few")
def test_runs_side_by_side_notice_another_reference_of_the_same_name(mini, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "load_extractor", lambda *_: thumbnail_extractor())
    plan = replace(QUICK, methods=["ar"], features="thumbnail", clip=False)
    runs = [tmp_path / name for name in ("first", "again", "changed")]
    for run, seed in zip(runs, (0, 0, 1), strict=True):
        run_benchmark(mini, replace(plan, reference=pictures(tmp_path / "real", 4, seed)), run)
    assert not rebuild(runs[:2], tmp_path / "both")["differences"]
    assert list(rebuild(runs, tmp_path / "all")["differences"]) == ["Reference's variance"]


def test_a_run_that_jq_saved_again_differs_in_nothing(tmp_path, scored):
    path = shutil.copytree(scored, tmp_path / "copy") / "run.json"
    record = json.loads(path.read_text(), parse_float=lambda x: json.loads(x.removesuffix(".0")))
    path.write_text(json.dumps(record, sort_keys=True))
    assert not rebuild([scored, path.parent], tmp_path / "both")["differences"]


def test_version_1_shows_what_it_lacks_and_drops_what_it_got_wrong(tmp_path, scored):
    root = shutil.copytree(FIRST, tmp_path / "run")
    old = json.loads((root / "report.json").read_text())
    old["protocol"] = json.loads((scored / "report.json").read_text())["protocol"]
    for row in old["rows"]:
        row |= {"frechet_distance": 812.5, "kid": -11.9, "recall": 1.0, "frechet_change": 0.0}
    (root / "report.json").write_text(json.dumps(old))
    for _ in range(2):
        sjd = rebuild([root], root)["rows"][1]
        assert (sjd["frechet_distance"], sjd["kid"], sjd["recall"]) == (812.5, None, None)
    assert all(sjd[key] == old["rows"][1][key] for key in ("steps", "speedup", "audit_z"))
    assert "| SJD (window=16) | not recorded | not recorded" in (root / "report.md").read_text(
        encoding="utf-8"
    )


def line(*rows):
    keys = ("title", "lossy", "speedup", "frechet_change_from_ar")
    errors = {"method": "m", "speedup_error": 0.1, "frechet_change_from_ar_error": 1.0}
    rows = [dict(zip(keys, row, strict=True)) | errors for row in rows]
    return headline({"rows": rows, "latency_images": 8, "protocol": {"distance": "FID"}})


def test_the_headline_names_only_what_beats_ar_beyond_its_error():
    exact, slow = ("A", False, 1.5, 0), ("B", False, 1.2, 0)
    mild, wild = ("C", True, 2, 1), ("D", True, 3, 9)
    assert line(slow) == "No method beats ar beyond its error."
    assert line(exact, slow, mild, wild) == (
        "Fastest without loss: A, 1.50× ± 0.10 as fast as ar. "
        "Best lossy: C, 2.00× ± 0.10 as fast as ar; FID +1.0 ± 1.0."
    )
    assert "Best lossy: D" in line(slow, wild)
    assert line(wild).startswith("No method without loss")


@pytest.mark.filterwarnings("ignore::vargen.utils.errors.VargenWarning")
def test_distances_to_unlike_references_are_not_ranked(tmp_path, monkeypatch, mini, scored):
    def remarked(report):
        texts = " ".join(report["notes"]), figures(report)["plot"].caption
        return ["its own ar as reference" in text for text in texts]

    monkeypatch.setattr(metrics, "load_extractor", lambda *_: thumbnail_extractor())
    plan = replace(QUICK, methods=["ar"], num_images=2, features="thumbnail", clip=False)
    swept = replace(plan, sweeps=["guidance_scale=1,6"])
    report = run_benchmark(mini, swept, tmp_path / "swept")
    assert all(remarked(report)) and all(row["pareto_step_reduction"] for row in report["rows"])
    given = replace(swept, reference=pictures(tmp_path / "real", 2))
    report = run_benchmark(mini, given, tmp_path / "swept")
    assert not any(remarked(report))
    assert sum(row["pareto_step_reduction"] for row in report["rows"]) == 1
    report = run_benchmark(mini, replace(plan, options={"guidance_scale": 6}), tmp_path / "one")
    assert not any(remarked(report))
    assert all(remarked(rebuild([scored, tmp_path / "one"], tmp_path / "both")))


def test_sweeps_become_curves_with_a_colour_for_each_method():
    rows = [
        {
            "label": name,
            "method": f"{name}:window={w}",
            "sampling": {"top_k": k},
            "guarantee": "lossy",
        }
        for name in "ab"
        for w in (16, 4)
        for k in (1, 2)
    ]
    found = curves(rows)
    assert [(one.name, one.values()) for one in found[:2]] == [
        (f"a (top_k={k})", ["4", "16"]) for k in (1, 2)
    ]
    assert found[0].style["color"] == found[1].style["color"] != found[2].style["color"]
    assert curves(rows, "top_k".__eq__)[0].values() == ["1", "2"]


def test_users_text_stays_text_in_latex(scored):
    assert escaped(NASTY) == (
        r"{[}a{]}\_b \$x\textasciicircum{}2\$ 50\% \#1 \& \{c\} \textasciitilde{} "
        r"\textbackslash{}input\{z\} \textless{}é\textgreater{} -{}- (U+732B)"
    )
    source = (scored / "report.tex").read_text(encoding="utf-8")
    assert escaped(NASTY) in source
    assert r"\input" not in source
    assert "Plain sampling & seed-identical & 256.0 &" in source


@pytest.mark.slow
def test_every_figure_is_written_and_the_latex_compiles(tmp_path, scored):
    rebuild([scored, FIRST], root := tmp_path / "both")
    assert {path.name for path in root.iterdir()} == set(FILES)
    assert b"Type3" not in (root / "plot.pdf").read_bytes()
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex"]
    done = subprocess.run(command, cwd=root, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stdout[-2000:]
