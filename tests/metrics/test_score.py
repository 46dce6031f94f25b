"""What `vargen score` reads, caches, refuses and prints."""
# ruff: noqa: F811  (fixtures are imported by name)

import json
import shutil
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from evaluation_kit import (  # noqa: F401
    clip_file,
    inception_file,
    isolated,
    pictures,
    run,
    thumbnail_extractor,
)
from PIL import Image, PngImagePlugin

from vargen.data.records import Caption
from vargen.metrics import Scorer, caption_images, open_images, save_statistics, write_adm_npz
from vargen.utils.errors import VargenError, VargenWarning


@pytest.fixture
def scorer():
    return Scorer(thumbnail_extractor())


def test_a_folder_a_zip_and_an_npz_give_the_same_features_in_natural_order(tmp_path, scorer):
    folder = pictures(tmp_path / "my [1].zip files", 12)
    archive = shutil.make_archive(tmp_path / "a", "zip", folder)
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/._0.png", "stray")
    arrays = np.stack([Image.open(folder / f"{index}.png") for index in range(12)])
    np.savez_compressed(tmp_path / "a.npz", arrays)
    write_adm_npz(open_images(folder), tmp_path / "ours.npz")
    assert np.array_equal(np.load(tmp_path / "ours.npz")["arr_0"], arrays)
    expected = scorer.read(tmp_path / "a.npz").features
    for path in (folder, tmp_path / "a.zip"):
        assert np.array_equal(scorer.read(path).features, expected)


def test_a_messy_folder_reads_as_a_viewer_shows_it(tmp_path, scorer):
    (nested := tmp_path / "set" / "z").mkdir(parents=True)
    Image.new("L", (9, 5), 51).save(nested.parent / "a.BMP")
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(nested.parent / "b.webp", lossless=True)
    turned, exif = Image.fromarray(np.uint8([[0, 255], [0, 255]])), Image.Exif()
    exif[0x0112] = 6
    turned.save(nested / "c.png", exif=exif)
    (nested / "Thumbs.db").write_text("stray")
    expected = [[0.2] * 12, [1] * 12, [0] * 6 + [1] * 6]
    np.testing.assert_allclose(scorer.read(nested.parent).features, expected)
    (nested / "d.jpg").write_text("not a picture")
    with pytest.raises(VargenError, match=r"d\.jpg"):
        scorer.read(nested.parent)


def test_no_picture_is_extracted_twice(tmp_path):
    seen = []
    scorer = Scorer(thumbnail_extractor(seen))
    first = scorer.read(pictures(tmp_path / "a", 5))
    other = pictures(tmp_path / "b", 6)
    Image.open(other / "5.png").save(other / "6.bmp")
    assert np.array_equal(scorer.read(other).features[:5], first.features)
    assert seen == [5, 1]
    Scorer(replace(scorer.extractor, weights="1")).read(other)
    assert seen == [5, 1, 6]


def test_a_broken_cache_costs_only_time(tmp_path, scorer):
    expected = scorer.read(pictures(tmp_path / "a", 3)).features
    next((tmp_path / "cache").rglob("*.sqlite")).write_text("rot" * 100)
    with pytest.warns(VargenWarning, match="Delete that file"):
        assert np.array_equal(scorer.read(tmp_path / "a").features, expected)


def test_an_npz_is_streamed(tmp_path, scorer):
    np.savez_compressed(tmp_path / "a.npz", np.zeros((600, 128, 128, 3), np.uint8))  # 29 MB
    tracemalloc.start()
    try:
        assert scorer.read(tmp_path / "a.npz").count == 600
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_saved_statistics_score_like_their_pictures_under_the_same_protocol_only(tmp_path, scorer):
    sample, real = (scorer.read(pictures(tmp_path / str(s), 20, s)) for s in (0, 1))
    save_statistics(real, scorer.protocol, path := tmp_path / "real.npz")
    again = scorer.compare(sample, scorer.read(path))
    for name, expected in scorer.compare(sample, real).items():
        assert again[name].value == pytest.approx(expected.value)
    for other in (
        Scorer(replace(scorer.extractor, name="other")),
        Scorer(replace(scorer.extractor, weights="1")),
        Scorer(scorer.extractor, crop=8),
    ):
        with pytest.raises(VargenError, match=r"come from thumbnail.*--crop"):
            other.read(path)
    np.savez(path, **{**np.load(path), "format_version": 2})
    with pytest.raises(VargenError, match="Upgrade"):
        scorer.read(path)


def test_other_tools_statistics(tmp_path, scorer):
    stats = {"mu": np.zeros(12), "sigma": np.eye(12)}
    np.savez(tmp_path / "bare.npz", **stats)
    bare = scorer.read(tmp_path / "bare.npz")
    assert list(scorer.compare(scorer.read(pictures(tmp_path / "a", 5)), bare)) == [
        "frechet_distance"
    ]
    np.savez(tmp_path / "ffhq_clean_train_256.npz", **stats)
    with pytest.raises(VargenError, match="come from inception,"):
        scorer.read(tmp_path / "ffhq_clean_train_256.npz")

    np.savez(adm := tmp_path / "adm.npz", np.ones((5, 4, 4, 3), np.uint8), mu_s=[0.0], **stats)
    with pytest.warns(VargenWarning, match="Using its 5 pictures"):
        assert scorer.read(adm).gaussian.mean.all()
    both = Scorer(replace(scorer.extractor, name="inception-legacy-tensorflow")).read(adm)
    assert not both.gaussian.mean.any()
    assert len(both.features) == 5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": np.zeros((3, 3, 8, 8))}, "uint8"),
        ({"arr_0": np.zeros((1, 8, 8, 3), np.uint8)}, "at least two"),
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, "have 5 features"),
        ({"mu": np.full(12, np.nan), "sigma": np.eye(12)}, "finite"),
        ({"mu": np.array([{}]), "sigma": np.eye(1)}, "Cannot read"),
        ({"other": np.zeros(1)}, r"'other' \(float64 \[1\]\).*arr_0"),
    ],
)
def test_bad_npz_files_name_the_cause(tmp_path, scorer, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(VargenError, match=message):
        scorer.read(tmp_path / "a.npz")


def pair_prompts(images, prompts):
    return caption_images(images, prompts and list(map(Caption, prompts))).prompts


def test_prompts_pair_by_record_or_else_by_place(tmp_path):
    for name, prompt in (("a", "dog"), ("b", "cat"), ("c", "cat")):
        info = PngImagePlugin.PngInfo()
        info.add_itxt("vargen", json.dumps({"prompt": prompt}))
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png", pnginfo=info)
    images = open_images(tmp_path)
    assert (
        pair_prompts(images, None) == pair_prompts(images, ["cat", "dog"]) == ["dog", "cat", "cat"]
    )
    assert pair_prompts(images, ["x", "y", "z"]) == ["x", "y", "z"]
    with pytest.raises(VargenError, match="3 images, but there are 2 prompts"):
        pair_prompts(images, ["x", "y"])


def test_recorded_class_ids_are_not_taken_for_captions(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("vargen", json.dumps({"prompt": 207}))
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png", pnginfo=info)
    with pytest.raises(VargenError, match="class ids"):
        pair_prompts(open_images(tmp_path), None)
    assert pair_prompts(open_images(tmp_path), ["a dog"]) == ["a dog"]


def test_the_command_reports_every_number_with_its_protocol(
    tmp_path, capsys, inception_file, clip_file
):
    a, b = pictures(tmp_path / "a", 5), pictures(tmp_path / "b", 6, seed=1)
    (tmp_path / "p.txt").write_text("cat\n" * 5)
    command = ("score", a, "--reference", b, "--features-weights", inception_file)
    clip = (
        "--prompts",
        tmp_path / "p.txt",
        "--clip-model",
        "tiny-clip",
        "--clip-weights",
        clip_file,
    )
    code, out, err = run(capsys, *command, *clip, "--json")
    record = json.loads(out)
    assert code == 0
    assert "too few to compare" in err
    assert (record["features"], record["samples"], record["reference_samples"]) == (
        "inception",
        5,
        6,
    )
    assert record["frechet_distance"] > record["frechet_distance_error"] > 0
    assert record.keys() >= {
        "kid",
        "precision",
        "recall",
        "inception_score",
        "clip_score",
        "resize",
    }
    assert "FID" in run(capsys, *command)[1]
    code, _, err = run(capsys, *command, "--save-stats", a / "0.png")
    assert (code, "exists" in err) == (2, True)
