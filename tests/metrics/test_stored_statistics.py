"""Other tools' arrays, and statistics that outlive the libraries that made them."""

import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from evaluation_kit import isolated, pictures, run, thumbnail_extractor  # noqa: F401
from safetensors.torch import load_file, save_file

from vargen.metrics import Scorer, Statistics, dinov2, load_extractor, open_images, save_statistics
from vargen.metrics.statistics import Protocol, read_statistics
from vargen.metrics.weights import fingerprint
from vargen.utils.errors import VargenError, VargenWarning


@pytest.mark.parametrize("key", ["feats", "features", "arr_0", None])
def test_bare_features_give_every_metric(tmp_path, key):
    scorer, path = Scorer(thumbnail_extractor()), tmp_path / ("f.npz" if key else "f.npy")
    sample, real = (scorer.read(pictures(tmp_path / str(seed), 8, seed)) for seed in (0, 1))
    np.savez(path, **{key: real.features}) if key else np.save(path, real.features)
    stored = scorer.read(path)
    assert stored.count == 8
    expected = {name: one.value for name, one in scorer.compare(sample, real).items()}
    assert {name: one.value for name, one in scorer.compare(sample, stored).items()} == expected


def test_a_covariance_is_not_taken_for_features(tmp_path):
    features = np.random.default_rng(0).normal(size=(12, 12))
    np.save(tmp_path / "square.npy", features)
    assert read_statistics(tmp_path / "square.npy")[0].count == 12
    np.save(tmp_path / "sigma.npy", np.cov(features.T))
    with pytest.raises(VargenError, match=r"covariance.*mu=.*sigma="):
        read_statistics(tmp_path / "sigma.npy")


def test_images_under_any_key_or_in_an_npy(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), np.uint8)
    np.savez(tmp_path / "a.npz", samples=pixels, labels=np.arange(4))
    np.save(tmp_path / "a.npy", pixels)
    for name in ("a.npz", "a.npy"):
        assert np.array_equal([load() for load in open_images(tmp_path / name).loaders()], pixels)
    np.savez(tmp_path / "a.npz", real=pixels, fake=pixels)
    with pytest.raises(VargenError, match=r"'real' \(uint8.*'fake'.*arr_0"):
        open_images(tmp_path / "a.npz")


def test_a_zip_names_the_images_that_it_leaves_out(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(pictures(tmp_path, 1) / "0.png", "0.png")
        archive.writestr("1.heic", "other")
    with pytest.warns(VargenWarning, match=r"'1\.heic'"):
        assert open_images(tmp_path / "a.zip").count == 1


def saved(path, shift, *protocol, width=384):
    features = np.random.default_rng(0).normal(size=(6, width)).astype(np.float32) + shift
    save_statistics(Statistics("", 6, features), Protocol(*protocol), path)
    return path


def test_two_files_of_statistics_need_no_weights(tmp_path, capsys):
    resize = "centre crop and Lanczos to 64, then bicubic to 224"
    a = saved(tmp_path / "a.npz", 0, "dinov2-small", "f3b40c6fa8060f41", resize)
    b = saved(tmp_path / "b.npz", 1, "dinov2-small", "b1820a25d8ef5e4c", resize)
    for options in ((), ("--features", "dinov2-small", "--crop", 64)):
        record = json.loads(run(capsys, "score", a, "--reference", b, "--json", *options)[1])
        assert record["frechet_distance"] == pytest.approx(384, rel=1e-4)
        assert (record["distance"], record["resize"]) == ("FD-DINOv2", resize)
    other = saved(tmp_path / "c.npz", 1, "dinov2-small", "0123456789abcdef", resize)
    for options in ((other,), (b, "--features", "dinov2-large"), (b, "--crop", 32)):
        code, _, err = run(capsys, "score", a, "--reference", *options)
        assert (code, "come from" in err) == (2, True)


def test_dinov2s_digest_does_not_follow_key_names(tmp_path, monkeypatch):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_hidden_layers=1, patch_size=56, mlp_ratio=1)
    Dinov2Model(config).save_pretrained(tmp_path)
    network, _ = dinov2._read_dinov2(tmp_path / "config.json", tmp_path, 384)
    scorer = Scorer(load_extractor("dinov2-small", tmp_path, "cpu"))
    released = saved(tmp_path / "a.npz", 0, "dinov2-small", fingerprint(network), "bicubic to 224")
    assert scorer.read(released).count == 6
    with pytest.raises(VargenError, match="come from"):
        Scorer(replace(scorer.extractor, former_weights=set)).read(released)

    state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    monkeypatch.setattr(dinov2, "_read_dinov2", lambda *_: (network, tmp_path))
    save_file({key[::-1]: x for key, x in state.items()}, tmp_path / "model.safetensors")
    assert load_extractor("dinov2-small", tmp_path, "cpu").weights == scorer.extractor.weights
    state["layernorm.bias"][0] = 1
    save_file(state, tmp_path / "model.safetensors")
    assert load_extractor("dinov2-small", tmp_path, "cpu").weights != scorer.extractor.weights


def test_an_adapter_beside_dinov2_makes_it_other_weights(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    peft = pytest.importorskip("peft")  # the check of minimum versions does without it

    def read():
        scorer = Scorer(load_extractor("dinov2-small", tmp_path / "dino", "cpu"))
        return scorer, scorer.read(pictures(tmp_path / "images", 2))

    config = Dinov2Config(hidden_size=384, num_hidden_layers=1, patch_size=56, mlp_ratio=1)
    (network := Dinov2Model(config)).save_pretrained(tmp_path / "dino")
    plain, before = read()
    save_statistics(before, plain.protocol, tmp_path / "plain.npz")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(network, lora).save_pretrained(tmp_path / "dino")
    adapted, after = read()
    assert not np.allclose(before.features, after.features)  # the cache must not answer for both
    with pytest.raises(VargenError, match="come from"):
        adapted.read(tmp_path / "plain.npz")


@pytest.mark.hub
@pytest.mark.slow
def test_the_released_digests_are_those_of_the_published_weights():
    extractor = load_extractor("dinov2-small", device="cpu")
    assert set(dinov2.RELEASED_DIGESTS.values()) == {extractor.weights}
    assert "b1820a25d8ef5e4c" in extractor.former_weights()


def test_statistics_of_unknown_origin_need_features_to_be_named(tmp_path, capsys):
    np.savez(path := tmp_path / "faces_clean_stats.npz", mu=np.zeros(384), sigma=np.eye(384))
    for command in (("score", path), ("bench", "-o", tmp_path / "run")):
        code, _, err = run(capsys, *command, "--reference", path)
        assert (code, "pytorch-fid's" in err) == (2, True)
    out = run(capsys, "score", path, "--reference", path, "--features", "dinov2-small", "--json")[1]
    assert json.loads(out)["frechet_distance"] == pytest.approx(0, abs=1e-6)


def test_the_images_of_several_methods_are_not_scored_as_one_set(tmp_path):
    root = tmp_path / "runs" / "first"
    for method in ("ar", "sjd"):
        pictures(root / "images" / method, 2)
        (root / "records" / method).mkdir(parents=True)
    (root / "run.json").write_text("{}")
    assert open_images(root / "images" / "sjd").count == 2
    for path in (root / "images", root, root.parent):
        with pytest.raises(VargenError, match="benchmark run"):
            open_images(path)


def test_a_sample_inside_its_reference_gets_a_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("vargen.metrics.choice.load_extractor", lambda *_: thumbnail_extractor())
    real, fake = pictures(tmp_path / "real", 4), pictures(tmp_path / "fake", 4, seed=1)
    assert "both sets" not in run(capsys, "score", fake, "--reference", real)[2]
    assert "4 images are in both sets" in run(capsys, "score", fake, "--reference", tmp_path)[2]


@pytest.mark.parametrize("side", ["real", "fake"])
def test_a_set_with_a_copy_for_each_caption_gets_a_warning(tmp_path, capsys, monkeypatch, side):
    monkeypatch.setattr("vargen.metrics.choice.load_extractor", lambda *_: thumbnail_extractor())
    real, fake = pictures(tmp_path / "real", 20), pictures(tmp_path / "fake", 20, seed=1)
    folder = tmp_path / side
    shutil.copy(folder / "0.png", folder / "0_1.png")  # photo collections have a few
    assert "copies" not in run(capsys, "score", fake, "--reference", real)[2]
    for index in range(20):
        shutil.copy(folder / f"{index}.png", folder / f"{index}_1.png")
    warning = f"20 of the 40 images in {folder} are copies"
    assert warning in run(capsys, "score", fake, "--reference", real)[2]
    if side == "real":
        options = "--method ar --num-images 2 --latency-images 0 --audit-images 0 --no-clip"
        monkeypatch.setattr("vargen.metrics.load_extractor", lambda *_: thumbnail_extractor())
        result = run(capsys, "bench", *options.split(), "--reference", real, "-o", tmp_path / "run")
        assert warning in result[2]
