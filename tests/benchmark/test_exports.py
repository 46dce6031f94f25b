"""A run's images in the layouts of other evaluators."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from bench_kit import TINY, no_figures  # noqa: F401
from evaluation_kit import isolated  # noqa: F401
from PIL import Image, ImageOps

from vargen.benchmark.generation import Generation
from vargen.benchmark.run import run_benchmark
from vargen.data.prompts import read_prompts
from vargen.png import read_settings
from vargen.utils.errors import VargenError

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to compare")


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


@pytest.mark.parametrize("change", [{"num_images": 3}, {"repeats": 2}])
def test_exports_that_an_extended_run_outgrows_are_renewed(tmp_path, mini, change):
    (file := tmp_path / "p.jsonl").write_text('{"tag": "one", "prompt": "fox"}')
    plain = replace(TINY, prompts=["fox"], prompt_file=file)
    exporting = replace(plain, export_npz=True, export=["geneval"])
    run_benchmark(mini, exporting, root := tmp_path / "run")
    run_benchmark(mini, replace(plain, **change), root)
    total = len(list(root.glob("images/ar*/*.png")))
    assert len(list(root.glob("geneval/ar/*/samples/*.png"))) == total > 2
    assert sum(len(np.load(path)["arr_0"]) for path in root.glob("npz/ar*.npz")) == total


def test_a_truncated_npz_is_written_again(tmp_path, mini):
    run_benchmark(mini, plan := replace(TINY, export_npz=True), tmp_path)
    whole = (path := tmp_path / "npz" / "ar.npz").read_bytes()
    path.write_bytes(whole[:-500])
    run_benchmark(mini, plan, tmp_path)
    assert len(np.load(path)["arr_0"]) == 2


def test_a_method_whose_images_were_deleted_is_exported_and_timed_again(
    tmp_path, mini, monkeypatch
):
    run_benchmark(mini, plan := replace(TINY, export_npz=True, latency_images=1), tmp_path)
    npz, latency = tmp_path / "npz" / "ar.npz", tmp_path / "records" / "ar" / "latency.json"
    written, timed = npz.stat().st_mtime_ns, latency.read_text()
    run_benchmark(mini, plan, tmp_path)
    assert (npz.stat().st_mtime_ns, latency.read_text()) == (written, timed)
    shutil.rmtree(tmp_path / "images" / "ar")
    # A change that no digest sees, as in a file that a plug-in reads.
    monkeypatch.setattr(Generation, "_picture", lambda _, result: ImageOps.invert(result.image))
    run_benchmark(mini, replace(plan, export_npz=False), tmp_path)
    assert latency.read_text() != timed
    assert np.array_equal(np.load(npz)["arr_0"][0], Image.open(tmp_path / "images/ar/000000.png"))
