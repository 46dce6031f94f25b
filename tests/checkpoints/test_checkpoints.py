import argparse
import json
import os
import sys
import zipfile
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from vargen import VargenError
from vargen.checkpoints.checkpoint import open_checkpoint


@pytest.fixture
def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "table": torch.randn(9, 4, generator=generator),
        "twin": torch.randn(9, 4, generator=generator),
        "half": torch.randn(3, 5, generator=generator).bfloat16(),
        "count": torch.tensor(7),
        "empty": torch.zeros(0),
    }


def assert_holds(checkpoint, weights):
    assert checkpoint.shapes == {key: tuple(value.shape) for key, value in weights.items()}
    torch.testing.assert_close(dict(checkpoint), weights, rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", [None, "model", "module", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_pickles_are_unwrapped(tmp_path, weights, wrapper, prefix):
    content = {prefix + key: value for key, value in weights.items()}
    if wrapper:
        ema = {key: value + 1 for key, value in content.items()}
        content = {"ema": ema, wrapper: content, "args": argparse.Namespace(lr=0.1), "steps": 3}
    torch.save(content, tmp_path / "a.pt")
    assert_holds(open_checkpoint(tmp_path / "a.pt"), weights)
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_views_of_one_storage_keep_their_own_values(tmp_path):
    flat = torch.arange(100.0)
    views = {"a": flat[10:30].view(4, 5), "b": flat[40:70].view(5, 6).T, "c": flat[::3]}
    torch.save(views, tmp_path / "a.pt")
    assert_holds(open_checkpoint(tmp_path / "a.pt"), views)


def test_old_and_recompressed_pickles_load(tmp_path, weights):
    torch.save(weights, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert_holds(open_checkpoint(tmp_path / "old.pt"), weights)
    torch.save(weights, tmp_path / "a.pt")
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with (
            zipfile.ZipFile(tmp_path / "a.pt") as old,
            zipfile.ZipFile(tmp_path / "b.pt", "w", method) as new,
        ):
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
        assert_holds(open_checkpoint(tmp_path / "b.pt"), weights)


@pytest.mark.parametrize(
    ("save", "stem"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")]
)
def test_folders_whole_and_sharded(tmp_path, weights, save, stem):
    save(weights, tmp_path / stem)
    assert_holds(open_checkpoint(tmp_path), weights)
    (tmp_path / stem).unlink()
    for key, value in weights.items():
        save({key: value}, tmp_path / f"{key}-{stem}")
    index = {"weight_map": {key: f"{key}-{stem}" for key in weights}}
    (tmp_path / f"{stem}.index.json").write_text(json.dumps(index))
    assert_holds(open_checkpoint(tmp_path), weights)
    (tmp_path / f"half-{stem}").unlink()
    with pytest.raises(VargenError, match=f"lacks 'half-{stem}"):
        open_checkpoint(tmp_path)
    assert list(open_checkpoint(tmp_path, prefixes=("t",))) == ["table", "twin"]


def test_rows_come_in_the_order_asked(tmp_path, weights):
    save_file(weights, tmp_path / "a.safetensors")
    checkpoint = open_checkpoint(tmp_path / "a.safetensors")
    rows = [8, 2, 3, 4, 4, 0]
    assert torch.equal(checkpoint.rows("table", rows), weights["table"][rows])
    with pytest.raises(VargenError, match="Token 9 is outside"):
        checkpoint.rows("table", [9])


def test_require_names_each_kind_of_mismatch(tmp_path, weights):
    torch.save(weights, tmp_path / "a.pt")
    checkpoint = open_checkpoint(tmp_path / "a.pt")
    checkpoint.require({"table": (9, 4), "twin": (9, 4)}, ignore=("half", "count", "emp"))
    with pytest.raises(VargenError) as error:
        checkpoint.require({"table": (9, 5), "bias": (4,)}, ignore=("half", "count", "emp"))
    assert "missing: bias; unexpected: twin; wrong shape: table is [9, 4]" in str(error.value)


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_every_truncation_is_explained(tmp_path, weights, save):
    path = tmp_path / "weights"
    save(weights, path)
    data = path.read_bytes()
    for length in (0, 3, 20, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(VargenError, match="truncated or damaged"):
            open_checkpoint(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "not a checkpoint"),
        (b'{"size":{"height": 1}}', "not a checkpoint"),
    ],
)
def test_other_kinds_of_file_are_named(tmp_path, data, message):
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(VargenError, match=message):
        open_checkpoint(tmp_path / "a.pt")


def test_archives_and_pickles_without_weights(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("readme.txt", "hello")
    with pytest.raises(VargenError, match="Unpack it"):
        open_checkpoint(tmp_path / "a.zip")
    torch.save([torch.zeros(1)], tmp_path / "a.pt")
    with pytest.raises(VargenError, match="no state dict"):
        open_checkpoint(tmp_path / "a.pt")


def test_pickled_code_is_refused_and_never_runs(tmp_path, weights):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": weights, "extra": MakesFolder()}, tmp_path / "a.pt")
    with pytest.raises(VargenError, match=r"pickled code \(\w+\.mkdir\)"):
        open_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_what_lightning_saves_beside_the_weights_is_skipped(tmp_path, weights, monkeypatch):
    built = []

    class Config:
        def __setstate__(self, state):
            built.append(state)

    Config.__module__, Config.__qualname__ = "omegaconf", "Config"
    monkeypatch.setitem(sys.modules, "omegaconf", SimpleNamespace(Config=Config))
    config = Config()
    config.cache, config.kinds = defaultdict(dict, a={}), (Any, dict, list, int)
    callbacks = {Config: {"best": np.float64(0.5), "path": tmp_path}}
    content = {"state_dict": weights, "hyper_parameters": config, "callbacks": callbacks}
    torch.save(content, tmp_path / "a.ckpt")
    checkpoint = open_checkpoint(tmp_path / "a.ckpt")
    assert all(torch.equal(checkpoint[key], weight) for key, weight in weights.items())
    assert not built


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("key", ["table", "half"])
def test_weights_that_are_not_finite(tmp_path, weights, key, value):
    weights[key][1, 2] = value
    torch.save(weights, tmp_path / "a.pt")
    with pytest.raises(VargenError, match=f"{key} in .* NaN or infinite"):
        open_checkpoint(tmp_path / "a.pt")[key]


def test_a_file_replaced_while_in_use_is_not_misread(tmp_path, weights):
    torch.save(weights, tmp_path / "a.pt")
    checkpoint = open_checkpoint(tmp_path / "a.pt")
    os.utime(tmp_path / "a.pt", (0, 0))
    with pytest.raises(VargenError, match="changed or vanished"):
        checkpoint["table"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of mapped pages")
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_reading_leaves_no_file_pages_resident(tmp_path, save):
    save({str(index): torch.ones(1_000_000) for index in range(25)}, tmp_path / "weights")
    checkpoint = open_checkpoint(tmp_path / "weights")
    before = psutil.Process().memory_info().shared
    assert sum(float(tensor.sum()) for tensor in checkpoint.values()) == 25e6
    assert psutil.Process().memory_info().shared - before < 20e6
