"""Resuming, extending and refusing runs; sweeps, repeats and exports."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from bench_kit import QUICK, files, no_figures  # noqa: F401
from evaluation_kit import isolated, thumbnail_extractor  # noqa: F401
from family_kit import save_case, save_small_vq
from PIL import Image
from safetensors.torch import load_file, save_file

from vargen import VargenPipeline, metrics
from vargen.acceleration import load_plugin, parse_method
from vargen.acceleration.registry import METHODS
from vargen.benchmark import generation
from vargen.benchmark.digest import method_digest
from vargen.benchmark.run import run_benchmark
from vargen.cli.report import print_report
from vargen.engine.graphs import Execution
from vargen.prompts import read_prompts
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import locked_folder
from vargen.utils.png import read_settings

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to compare")
RELEASED_MODEL = Path(__file__).parents[1] / "released" / "files" / "model"
TINY = replace(QUICK, methods=["ar"], num_images=2)
SCORED = replace(QUICK, features="thumbnail", clip=False, num_images=2)
RULE = """
import torch
import my_helper
from vargen.acceleration import RejectionSampling, register_rule
SETTINGS = {"factor": 2}
@torch.no_grad()
def scaled(x):
    return x * SETTINGS["factor"] * my_helper.extra()
class Mine(RejectionSampling):
    def chance(self, trial):
        return scaled(trial.p_draft / trial.q_draft) + 0.0
def unrelated():
    return 1
register_rule("mine", Mine)
"""


@pytest.fixture(autouse=True)
def thumbnails(monkeypatch):
    monkeypatch.setattr(metrics, "load_extractor", lambda *_: thumbnail_extractor())


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Loads an edited rule, as a new process would."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folders = []

    def forget():
        METHODS.pop("mine", None)
        sys.modules.pop("my_helper", None)

    def load(old="", new=""):
        forget()
        folders.append(folder := tmp_path / f"plug-in{len(folders)}")
        folder.mkdir()
        sys.path.insert(0, str(folder))
        (folder / "my_helper.py").write_text("def extra():\n    return 1.5\n".replace(old, new))
        (folder / "rule.py").write_text(RULE.replace(old, new))
        load_plugin(folder / "rule.py")
        return method_digest(parse_method("mine"))

    yield load
    forget()


def test_the_digest_follows_all_that_a_rule_uses_and_nothing_else(plug_in):
    first = plug_in()
    assert plug_in("import torch", "# a comment\nimport torch") == first
    assert plug_in("    return 1\n", "    return 2\n") == first
    edits = [("+ 0.0", "+ 0.1"), ('": 2', '": 3'), ("x * S", "x + S"), ("1.5", "1.6")]
    assert len({first, *(plug_in(*edit) for edit in edits)}) == 5
    assert [method_digest(parse_method(name)) for name in ("ar", "exact", "gsd")] == [None] * 3


@pytest.mark.parametrize(
    "holder",
    [
        "__import__('argparse').Namespace(factor={})",
        "__import__('fractions').Fraction({}, 7)",
        "torch.nn.PReLU(init={})",
        "torch.nn.Sequential(torch.nn.LeakyReLU({}))",
        "{{(1, {})}}",
    ],
)
def test_the_digest_follows_a_setting_inside_a_librarys_object(plug_in, holder):
    two, again, three = (plug_in('": 2', f'": {holder.format(n)}') for n in (2, 2, 3))
    assert two == again != three


@pytest.mark.parametrize(
    "code",
    [
        "import dataclasses as d\n@d.dataclass(slots=True)\nclass C:\n    x: int\nc = C({})",
        "from pydantic import BaseModel\nclass c(BaseModel):\n    x: int = {}",
        "@torch.jit.script\ndef c(x):\n    return x * {}",
        "def c():\n    pass\nc.x = {}",
        "import functools as f\n@f.singledispatch\ndef c(x): ...\nc.register(int, lambda x: {})",
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_digest_follows_what_has_no_dict_or_bytecode(plug_in, monkeypatch, code):
    def digest(n):
        rule = RULE.replace("import torch", f"import torch\n{code.format(n)}", 1)
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "RULE", rule)
            return plug_in('": 2', '": c')

    assert digest(2) == digest(2) != digest(3)


def test_the_digest_follows_a_local_drafter(tmp_path):
    method, found = parse_method(f"exact:draft={tmp_path}"), set()
    frozen_embedding = bytes(2**21)
    for weights in (b"before", b"after!"):
        (tmp_path / "model.safetensors").write_bytes(frozen_embedding + weights)
        found.add(method_digest(method))
    assert len(found) == 2


def test_an_edited_rule_is_refused_until_it_is_redrawn(tmp_path, mini, plug_in):
    root, plan, said = tmp_path / "run", replace(TINY, methods=["mine:window=4"]), []
    plug_in()
    old = run_benchmark(mini, plan, root)
    plug_in('": 2', '": 90')
    with pytest.raises(VargenError, match=r"has changed.*--redraw mine.*--fresh"):
        run_benchmark(mini, plan, root)
    new = run_benchmark(mini, replace(plan, redraw=["mine"]), root, notify=said.append)
    assert new["rows"][1]["steps"] < old["rows"][1]["steps"]
    assert "Reused 2 of 4 images" in said[0]
    assert "Reused 2 of 4 images" in (root / "report.html").read_text(encoding="utf-8")


def test_a_change_that_no_digest_sees_is_noticed_and_fresh_starts_again(tmp_path, mini):
    run_benchmark(mini, TINY, tmp_path)
    record = json.loads((path := tmp_path / "records/ar/000000.json").read_text())
    record["tokens"][3][3] += 1
    path.write_text(json.dumps(record))
    with pytest.warns(VargenWarning, match="no longer draws"):
        assert "stale" in run_benchmark(mini, TINY, tmp_path)["notes"][1]
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(VargenError, match="empty"):  # a mistake deletes nothing
        run_benchmark(mini, replace(TINY, fresh=True, prompts=[" "]), tmp_path)
    assert len(files(tmp_path)) == 2
    report = run_benchmark(mini, replace(TINY, fresh=True, seed=5, num_images=1), tmp_path)
    assert (report["notes"], len(files(tmp_path))) == ([], 1)
    assert read_settings(tmp_path / "images/ar/000000.png").seed == 5
    assert (tmp_path / "notes.txt").exists()


def test_fresh_spares_another_programs_folder(tmp_path, mini):
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    with pytest.raises(VargenError, match="damaged"):
        run_benchmark(mini, replace(TINY, fresh=True), tmp_path)


def test_a_folder_has_one_writer_from_the_first_check_to_the_last_export(
    tmp_path, mini, monkeypatch
):
    stages = set()

    def intrude(what, *_):
        stages.add(what)
        with pytest.raises(VargenError, match="Another vargen command"):
            run_benchmark(mini, replace(TINY, options={"guidance_scale": 3}), tmp_path)

    def load_extractor(*_):  # the folder is still empty, so only a lock can refuse the other
        intrude("Loading")
        return thumbnail_extractor()

    monkeypatch.setattr(metrics, "load_extractor", load_extractor)
    plan = replace(SCORED, methods=["ar"], export_npz=True)
    run_benchmark(mini, plan, tmp_path, intrude)
    assert {"Loading", "Drawing", "Exporting"} <= stages
    with locked_folder(tmp_path):
        pass


@pytest.mark.parametrize("more", [{}, {"RANK": "x"}, {"RANK": "0"}, {"WORLD_SIZE": "two"}])
def test_half_of_torchruns_variables_is_a_message(tmp_path, monkeypatch, mini, more):
    for key, value in ({"WORLD_SIZE": "2"} | more).items():
        monkeypatch.setenv(key, value)
    with pytest.raises(VargenError, match="unset WORLD_SIZE"):
        run_benchmark(mini, TINY, tmp_path)


def test_an_extended_run_equals_one_that_began_so(tmp_path, mini):
    plan = replace(SCORED, export_npz=True)
    run_benchmark(mini, plan, tmp_path / "grown")
    plan = replace(plan, num_images=3, repeats=2)
    grown, whole = (run_benchmark(mini, plan, tmp_path / name) for name in ("grown", "whole"))
    assert files(tmp_path / "grown") == files(tmp_path / "whole")
    assert "Reused 4 of 18" in grown["notes"][0]
    assert (
        len({read_settings(tmp_path / "grown" / p).seed for p in files(tmp_path / "grown")}) == 12
    )
    assert len(np.load(tmp_path / "grown/npz/ar.npz")["arr_0"]) == 3
    row = grown["rows"][1]
    assert row["frechet_distance"] == whole["rows"][1]["frechet_distance"]
    assert row["frechet_distance"] == np.mean(row["frechet_distance_values"])
    assert row["frechet_distance_spread"] == np.std(row["frechet_distance_values"], ddof=1) > 0


def test_a_truncated_npz_is_written_again(tmp_path, mini):
    run_benchmark(mini, plan := replace(TINY, export_npz=True), tmp_path)
    whole = (path := tmp_path / "npz" / "ar.npz").read_bytes()
    path.write_bytes(whole[:-500])
    run_benchmark(mini, plan, tmp_path)
    assert len(np.load(path)["arr_0"]) == 2


def test_the_batch_size_is_the_one_after_a_halving(tmp_path, monkeypatch, mini):
    build = METHODS["ar"].build

    def cramped(setup):
        if setup.batch_size > 1:
            raise MemoryError
        return build(setup)

    monkeypatch.setitem(METHODS, "ar", replace(METHODS["ar"], build=cramped))
    with pytest.warns(VargenWarning, match="Going on with 1"):
        assert run_benchmark(mini, TINY, tmp_path)["rows"][0]["batch_sizes"] == [1]


def test_each_sampling_value_has_its_own_ar_and_baseline(tmp_path, monkeypatch, mini):
    asked, stream = [], mini.stream

    def spy(*prompts, **options):
        asked.append(options["method"])
        return stream(*prompts, **options)

    monkeypatch.setattr(mini, "stream", spy)
    plan = replace(SCORED, methods=["exact:window=4"], sweeps=["guidance-scale=1,3"])
    plan = replace(plan, baseline="zipar:window=2", audit_images=1)
    with pytest.warns(VargenWarning, match="do not compare"):
        rows = run_benchmark(mini, plan, tmp_path)["rows"]
    assert [row["sampling"]["guidance_scale"] for row in rows] == [1, 1, 1, 3, 3, 3]
    for ar, zipar, exact in (rows[:3], rows[3:]):
        assert (exact["identical_to_ar"], exact["frechet_change_from_ar"]) == (1, 0)
        assert (zipar["frechet_change"], zipar["step_reduction_over_baseline"]) == (0, 1)
        assert exact["frechet_change"] == ar["frechet_distance"] - zipar["frechet_distance"]
        assert (exact["window"], len(exact["tested_by_depth"]), ar["acceptance_rate"]) == (
            4,
            3,
            None,
        )
        assert exact["accepted_length"] == pytest.approx(255 / (exact["steps"] - 1))
    assert read_settings(tmp_path / rows[5]["images"] / "000001.png").guidance_scale == 3
    tally = generation.audit.tally(
        mini,
        "red apple",
        mini("red apple", seed=0, guidance_scale=3, method="ar").tokens[0],
        0,
        guidance_scale=3,
    )
    assert rows[3]["audit_z"] == generation.audit.verdict([tally]).z
    assert {one.given["draft"] for one in asked if str(one).startswith("exact")} == {"none"}


def exporting(layout, file, **changes):
    return replace(TINY, export=[layout], prompts=read_prompts(file), prompt_file=file, **changes)


def test_geneval_gets_each_prompts_metadata_and_samples(tmp_path, mini):
    lines = [
        {"tag": "single_object", "include": [{"class": c}], "prompt": c} for c in ("fox", "rocket")
    ]
    file = tmp_path / "evaluation_metadata.jsonl"
    file.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    run_benchmark(mini, exporting("geneval", file, shuffle=True, repeats=2), tmp_path / "run")
    for index, line in enumerate(lines):
        folder = tmp_path / "run" / "geneval" / "ar" / f"{index:05d}"
        assert json.loads((folder / "metadata.jsonl").read_text()) == line
        drawn = [read_settings(folder / "samples" / f"000{n}.png").prompt for n in range(2)]
        assert drawn == [line["prompt"]] * 2


def test_dpg_bench_gets_a_grid_under_each_prompts_name(tmp_path, mini):
    (prompts := tmp_path / "prompts").mkdir()
    (prompts / "midjourney7.txt").write_text("fox")
    run_benchmark(mini, exporting("dpg", prompts, num_images=4), root := tmp_path / "run")
    grid = np.array(Image.open(root / "dpg" / "ar" / "midjourney7.png"))
    assert np.array_equal(grid[64:, :64], Image.open(root / "images" / "ar" / "000002.png"))
    (file := tmp_path / "named.json").write_text('{"../up": {"prompt": "fox"}}')
    with pytest.raises(VargenError, match="by its prompt's name"):
        run_benchmark(mini, exporting("dpg", file), tmp_path / "other")


def test_a_fine_tune_of_one_layer_or_another_tokenizer_is_noticed_on_torch(tmp_path):
    folder, run = shutil.copytree(RELEASED_MODEL, tmp_path / "model"), tmp_path / "run"

    def opened():
        return VargenPipeline.from_pretrained(folder, device="cpu", precision="fp32")

    plan = replace(TINY, prompts=[str(opened().model.examples[0])])
    run_benchmark(opened(), plan, run)
    assert not any("stale" in note for note in run_benchmark(opened(), plan, run)["notes"])
    pipe = opened()
    decode = pipe.model.tokenizer.decode
    pipe.model.tokenizer.decode = lambda codes: -decode(codes)
    with pytest.warns(VargenWarning, match="no longer draws"):
        run_benchmark(pipe, plan, run)
    path = opened().model.weight_files[0]
    weights = {key: x.clone() for key, x in load_file(path).items()}
    weights[next(key for key in weights if key.endswith("ffn_norm.weight"))] *= 2
    save_file(weights, path)
    with pytest.raises(VargenError, match="weight_files differ"):
        run_benchmark(opened(), plan, run)


def test_another_encoding_of_the_prompt_is_noticed_on_torch(tmp_path):
    pipe = VargenPipeline.from_pretrained("mini", device="cpu", precision="fp32")
    plan = replace(TINY, prompts=["red apple"], num_images=1)
    run_benchmark(pipe, plan, tmp_path)
    condition = pipe.model.condition  # as after a change of text encoder, which no digest covers
    pipe.model.condition = lambda _, *rest: condition("fox", *rest)
    with pytest.warns(VargenWarning, match="no longer draws"):
        run_benchmark(pipe, plan, tmp_path)


def test_an_earlier_runs_images_as_reference_give_the_default_kernel_distance(tmp_path, mini):
    plan = replace(SCORED, methods=["ar"], num_images=4)
    (default,) = run_benchmark(mini, plan, tmp_path)["rows"]
    with pytest.warns(VargenWarning, match="same prompts"):
        given = replace(plan, reference=tmp_path / "images" / "ar.reference")
        report = run_benchmark(mini, given, tmp_path)
    assert report["rows"][0]["kid"] == pytest.approx(default["kid"])
    assert report["rows"][0]["precision"] is None
    assert any("same prompts" in note for note in report["notes"])


@pytest.mark.parametrize("switch", ["--eager", "VARGEN_KERNEL"])
def test_timings_under_other_switches_are_not_kept_unsaid(tmp_path, monkeypatch, mini, switch):
    monkeypatch.delenv("VARGEN_KERNEL", raising=False)
    run_benchmark(mini, TINY, tmp_path)
    if switch == "--eager":  # as on CUDA, where a pipeline records graphs unless told not to
        monkeypatch.setattr(Execution, "choose", lambda *_: Execution(recorder=object))
    else:
        monkeypatch.setenv(switch, "portable")
    with pytest.raises(VargenError, match=f"other settings.*{switch}"):
        run_benchmark(mini, TINY, tmp_path)
    older = json.loads((path := tmp_path / "run.json").read_text())
    del older["settings"]["eager"], older["settings"]["kernel"]
    path.write_text(json.dumps(older))
    with pytest.warns(VargenWarning, match=f"does not record.*{switch}"):
        assert "Reused 2 of 2" in run_benchmark(mini, TINY, tmp_path)["notes"][0]


def test_a_run_is_not_resumed_once_its_words_mean_something_else(tmp_path):
    folder = shutil.copytree(
        VargenPipeline.from_pretrained("mini").model.shared.place, tmp_path / "m"
    )
    config = json.loads((folder / "config.json").read_text())
    terms = next(group for group in config["terms"]["groups"].values() if group["required"])[
        "terms"
    ]

    def run(term):
        terms[term].setdefault("synonyms", []).append("gizmo")
        (folder / "config.json").write_text(json.dumps(config))
        terms[term]["synonyms"].pop()
        plan = replace(TINY, prompts=["fox", "gizmo"])
        run_benchmark(VargenPipeline.from_pretrained(folder), plan, tmp_path / "run")

    run("banana")
    with pytest.raises(VargenError, match="class names or terms differ"):
        run("pear")


def test_a_run_is_not_resumed_once_its_classes_are_named_otherwise(tmp_path):
    weights = save_case("llamagen_c2i_tiny", tmp_path / "c2i_64.pt")
    tokenizer = save_small_vq(tmp_path / "vq.pt")

    def run(names):
        (tmp_path / "classes.txt").write_text(names)
        parts = {"tokenizer": tokenizer, "classes": tmp_path / "classes.txt"}
        pipe = VargenPipeline.from_pretrained(weights, size=64, heads=2, **parts)
        run_benchmark(pipe, replace(TINY, prompts=["ant", "bee"]), tmp_path / "run")

    run("ant\nbee\ncat")
    with pytest.raises(VargenError, match="class names or terms differ"):
        run("ant\ncat\nbee")


def test_rows_drawn_at_unlike_batch_sizes_are_said_not_to_compare(tmp_path, capsys):
    pipe = VargenPipeline.from_pretrained("mini")

    def said(batch_size, *methods):
        plan = replace(TINY, methods=methods, num_images=4, batch_size=batch_size)
        report = run_benchmark(pipe, plan, tmp_path / "run")
        print_report(report, tmp_path, as_json=False)
        return " ".join(report["notes"]), " ".join(capsys.readouterr().err.split())

    assert not any("Images/s" in text for text in said(1, "exact"))
    for text in said(4, "exact", "zipar"):
        assert "Images/s does not compare: the rows were drawn at batch sizes 1, 1, 4." in text


@pytest.mark.filterwarnings("error:.*leaves the exports")
@pytest.mark.parametrize("change", [{"num_images": 3}, {"repeats": 2}])
def test_exports_that_an_extended_run_outgrows_are_mentioned(tmp_path, mini, change):
    (file := tmp_path / "p.jsonl").write_text('{"tag": "one", "prompt": "fox"}')
    plain = replace(TINY, prompts=["fox"], prompt_file=file)
    exporting = replace(plain, export_npz=True, export=["geneval"])
    run_benchmark(mini, exporting, root := tmp_path / "run")
    run_benchmark(mini, plain, root)
    with pytest.warns(VargenWarning, match="leaves the exports in npz and geneval"):
        run_benchmark(mini, replace(plain, **change), root)
    run_benchmark(mini, replace(exporting, num_images=4, repeats=2), root)
