"""Resuming, extending and refusing runs; sweeps and repeats."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from bench_kit import QUICK, TINY, files, no_figures  # noqa: F401
from evaluation_kit import isolated, thumbnail_extractor  # noqa: F401
from family_kit import case_weights, save_adapter, save_case, save_small_vq
from safetensors.torch import load_file, save_file

from vargen import VargenPipeline, metrics
from vargen.acceleration.registry import METHODS
from vargen.benchmark import generation
from vargen.benchmark.run import run_benchmark
from vargen.cli.report import print_report
from vargen.engine.graphs import Execution
from vargen.png import read_settings
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import locked_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to compare")
RELEASED_MODEL = Path(__file__).parents[1] / "released" / "44bc734" / "model"
SCORED = replace(QUICK, features="thumbnail", clip=False, num_images=2)


@pytest.fixture(autouse=True)
def thumbnails(monkeypatch):
    monkeypatch.setattr(metrics, "load_extractor", lambda *_: thumbnail_extractor())


def test_a_change_that_no_digest_sees_is_noticed_and_fresh_starts_again(tmp_path, mini):
    run_benchmark(mini, TINY, tmp_path)
    record = json.loads((path := tmp_path / "records/ar/000000.json").read_text())
    record["tokens"][3][3] += 1
    path.write_text(json.dumps(record))
    with pytest.raises(VargenError, match=r"no longer draws.*--redraw ar"):
        run_benchmark(mini, TINY, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(VargenError, match="empty"):  # a mistake deletes nothing
        run_benchmark(mini, replace(TINY, fresh=True, prompts=[" "]), tmp_path)
    assert len(files(tmp_path)) == 2
    report = run_benchmark(mini, replace(TINY, fresh=True, seed=5, num_images=1), tmp_path)
    assert (report["notes"], len(files(tmp_path))) == ([], 1)
    assert read_settings(tmp_path / "images/ar/000000.png").seed == 5
    assert (tmp_path / "notes.txt").exists()


def test_a_run_keeps_the_arithmetic_that_began_it(tmp_path, mini):
    def recorded():
        return [read_settings(path).arithmetic for path in tmp_path.glob("images/ar/*.png")]

    first = VargenPipeline.from_pretrained("mini", device="cpu", arithmetic=1)
    run_benchmark(first, replace(TINY, num_images=1), tmp_path)
    held = json.loads((tmp_path / "run.json").read_text())
    del held["settings"]["arithmetic"]
    (tmp_path / "run.json").write_text(json.dumps(held | {"format_version": 2}))
    run_benchmark(mini, replace(TINY, num_images=2), tmp_path)
    assert (recorded(), mini.loaded_model.arithmetic) == ([1, 1], 2)
    run_benchmark(mini, replace(TINY, num_images=1, fresh=True), tmp_path)
    run_benchmark(first, replace(TINY, num_images=2), tmp_path)
    assert recorded() == [2, 2]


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


def test_a_fine_tune_of_one_layer_or_another_tokenizer_is_noticed_on_torch(tmp_path):
    folder, run = shutil.copytree(RELEASED_MODEL, tmp_path / "model"), tmp_path / "run"

    def opened():
        return VargenPipeline.from_pretrained(folder, device="cpu", precision="fp32")

    plan = replace(TINY, prompts=[str(opened().model.examples[0])])
    run_benchmark(opened(), plan, run)
    assert "Reused" in run_benchmark(opened(), plan, run)["notes"][0]
    pipe = opened()
    decode = pipe.model.tokenizer.decode
    pipe.model.tokenizer.decode = lambda codes: -decode(codes)
    with pytest.raises(VargenError, match=r"no longer draws.*--redraw ar"):
        run_benchmark(pipe, plan, run)
    path = opened().model.weight_files[0]
    weights = {key: x.clone() for key, x in load_file(path).items()}
    weights[next(key for key in weights if key.endswith("ffn_norm.weight"))] *= 2
    save_file(weights, path)
    with pytest.raises(VargenError, match="weight_files differ"):
        run_benchmark(opened(), plan, run)


@pytest.mark.parametrize("part", ["ema", "lora"])
def test_other_weight_files_are_refused_under_an_ema_or_an_adapter(tmp_path, part):
    path, run, weights = tmp_path / "last.pt", tmp_path / "run", case_weights("llamagen_c2i_tiny")
    save_small_vq(tmp_path / "vq_ds16_c2i.pt")
    save_adapter(tmp_path / "lora", "layers.1.attention.wo", (128, 128))

    def bench():
        pipe = VargenPipeline.from_pretrained(path, size=64, heads=2, ema=part == "ema" or None)
        if part == "lora":
            pipe.load_lora_weights(tmp_path / "lora")
        return run_benchmark(pipe, replace(TINY, prompts=[1, 2]), run)

    torch.save({"model": weights, "ema": dict(weights)}, path)
    bench()
    held = json.loads((run / "run.json").read_text())
    held["settings"]["weight_files"] = "e3b0c44298fc1c14"  # of no file, as such runs recorded
    (run / "run.json").write_text(json.dumps(held))
    assert "Reused 2 of 2" in bench()["notes"][0]
    weights["cls_embedding.embedding_table.weight"][2] *= -1  # the first image stays the same
    torch.save({"model": weights, "ema": dict(weights)}, path)
    with pytest.raises(VargenError, match="weight_files differ"):
        bench()


def test_a_report_names_a_scale_of_zero_and_no_ema(tmp_path):
    save_adapter(tmp_path / "lora", "layers.0.out", (192, 192))
    pipe = VargenPipeline.from_pretrained(lora=tmp_path / "lora", lora_scale=0, ema=False)
    run_benchmark(pipe, TINY, run := tmp_path / "run")
    assert all(x in (run / "report.md").read_text() for x in ("scale 0.0", "ema False"))
    held = json.loads((run / "run.json").read_text())
    del held["settings"]["parts"]["lora_scale"], held["settings"]["parts"]["ema"]  # an older run
    (run / "run.json").write_text(json.dumps(held))
    assert "Reused 2 of 2" in run_benchmark(pipe, TINY, run)["notes"][0]
    pipe.load_lora_weights(tmp_path / "lora")
    with pytest.raises(VargenError, match="its lora_scale is"):
        run_benchmark(pipe, TINY, run)


def test_another_encoding_of_the_prompt_is_noticed_on_torch(tmp_path):
    pipe = VargenPipeline.from_pretrained("mini", device="cpu", precision="fp32")
    plan = replace(TINY, prompts=["red apple"], num_images=1)
    run_benchmark(pipe, plan, tmp_path)
    condition = pipe.model.condition  # as after a change of text encoder, which no digest covers
    pipe.model.condition = lambda _, *rest: condition("fox", *rest)
    with pytest.raises(VargenError, match=r"no longer draws.*--redraw ar"):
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
def test_timings_under_other_switches_are_refused(tmp_path, monkeypatch, mini, switch):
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
        (tmp_path / "classes.json").write_text(json.dumps(names.split()))
        parts = {"tokenizer": tokenizer, "classes": tmp_path / "classes.json"}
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
