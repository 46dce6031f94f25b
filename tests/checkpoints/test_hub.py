import itertools
import shutil
import time
from dataclasses import replace

import pytest
import torch
from family_kit import save_case, save_small_vq, stand_in_hub
from huggingface_hub import constants
from safetensors.torch import save_file

from vargen import VargenError
from vargen.checkpoints import hub as downloads
from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.metrics.weights import UnavailableError, hub_file
from vargen.models.catalog import TOKENIZERS
from vargen.models.loading import load_model
from vargen.utils.files import write_json

REPO = "FoundationVision/LlamaGen"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        folder = tmp_path / "published"
        folder.mkdir()
        save_case("llamagen_c2i_tiny", folder / "tuned_256.pt")
        save_small_vq(folder / "vq_ds16_c2i.pt")
        hub.publish(REPO, folder)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have waited between its retries."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def load():
    return load_model(f"{REPO}/tuned_256.pt", heads=2)


def test_a_download_is_announced_and_then_works_offline(hub, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "LARGE_BYTES", 1_000_000)
    monkeypatch.setitem(
        TOKENIZERS, "llamagen-class", replace(TOKENIZERS["llamagen-class"], codes=256)
    )
    codes = torch.tensor([[[1, 2]]])
    first = load().tokenizer.decode(codes)
    assert hub.downloads() == [f"{REPO}/tuned_256.pt", f"{REPO}/vq_ds16_c2i.pt"]
    notices = capsys.readouterr().err
    assert f"Downloading 3 MB from {REPO}" in notices
    assert "Licence: MIT, https://github.com/FoundationVision/LlamaGen" in notices

    hub.stop()
    assert torch.equal(load().tokenizer.decode(codes), first)
    assert capsys.readouterr().err == ""


def test_no_network(hub, monkeypatch, waits):
    hub.stop()
    with pytest.raises(VargenError, match=r"Cannot reach http://127.0.0.1.*use `mini`"):
        load_model("llamagen-b-256")
    assert not waits
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(VargenError, match="not cached, and HF_HUB_OFFLINE"):
        load_model("janus-pro-1b")


def test_a_broken_download_is_not_kept(hub, waits):
    hub.broken.add("tuned_256.pt")
    with pytest.raises(VargenError, match=r"broke off.*Run the"):
        load()
    hub.broken.clear()
    assert load().core.layers == 3


def test_a_damaged_cached_file_is_mended_by_following_the_message(hub):
    path = downloads.download(REPO, "tuned_256.pt") / "tuned_256.pt"
    blob = path.resolve()
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:1000])
    with pytest.raises(VargenError) as error:
        load()
    assert f"Delete {blob if path.is_symlink() else 'it'} and" in str(error.value)
    blob.unlink()
    assert load().core.layers == 3


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, None, "refused access.*403"),
        (403, "GatedRepo", "accept its licence"),
        (401, "GatedRepo", "accept its licence"),
        (401, "RepoNotFound", "not found on the hub.*hf auth login"),
        (404, "RepoNotFound", "not found on the hub.*404"),
        (404, "EntryNotFound", "config.json was not found in deepseek-ai/Janus-Pro-1B"),
        (503, None, "503.*Try again"),
    ],
)
def test_refusals_are_explained(hub, waits, status, code, message):
    hub.refusals["deepseek-ai/Janus-Pro-1B"] = (status, code)
    with pytest.raises(VargenError, match=message):
        load_model("janus-pro-1b")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("verb", "served"), [("HEAD", 0), ("HEAD", 1), ("GET", 0)])
def test_a_busy_hub_is_waited_for(hub, waits, status, verb, served):
    hub.hiccups[verb, "tuned_256.pt"] = iter([None] * served + [status] * 3)
    assert load().core.layers == 3
    assert len(waits) >= 2


@pytest.mark.parametrize("status", [402, 403, 429])
@pytest.mark.parametrize(("verb", "served"), [("HEAD", 0), ("HEAD", 1), ("GET", 0)])
def test_the_hubs_own_explanation_is_passed_on(hub, waits, status, verb, served):
    hub.explanation = "Your quota is spent. \x1b[2J"
    hub.hiccups[verb, "tuned_256.pt"] = itertools.chain([None] * served, itertools.repeat(status))
    with pytest.raises(VargenError, match=f"HTTP {status}.*Your quota is spent") as error:
        load()
    assert "\x1b" not in str(error.value)
    assert bool(waits) == ("Try again later" in str(error.value)) == (status == 429)


def test_a_busy_hub_does_not_split_files_over_two_commits(hub, waits):
    downloads.download(REPO, "tuned_256.pt")
    hub.commit, hub.hiccups["HEAD", "tuned_256.pt"] = "2" * 40, iter([503])
    folder = downloads.download(REPO, "tuned_256.pt", "vq_ds16_c2i.pt")
    assert sorted(file.name for file in folder.iterdir()) == ["tuned_256.pt", "vq_ds16_c2i.pt"]


def test_the_scoring_networks_are_fetched_in_the_same_way(hub, waits):
    hub.repos["some/clip"], hub.explanation = {"second.bin": b"weights"}, "Your quota is spent."
    hub.hiccups["HEAD", "second.bin"] = iter([402, 503])
    with pytest.raises(UnavailableError, match="Your quota is spent"):
        hub_file("some/clip", "first.bin", "second.bin")
    for _ in range(2):
        assert hub_file("some/clip", "first.bin", "second.bin").read_bytes() == b"weights"
        hub.stop()


def test_a_full_disk_is_reported_before_the_download(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "LARGE_BYTES", 1_000_000)
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(VargenError, match=r"needs 3 MB, but .* has 1 MB free"):
        load()
    assert not hub.downloads()


def test_an_unsupported_model_costs_only_its_config(hub):
    hub.repos["some/text-model"] = {"config.json": b'{"model_type": "mamba"}'}
    with pytest.raises(VargenError, match="unsupported model_type"):
        load_model("some/text-model")
    assert {name for _, name in hub.requests} == {"some/text-model/config.json"}


def test_only_the_needed_shards_are_fetched_and_from_one_revision(hub, tmp_path):
    folder = tmp_path / "sharded"
    folder.mkdir()
    shards = {"encoder.w": "one.safetensors", "decoder.w": "two.safetensors"}
    for key, name in shards.items():
        save_file({key: torch.ones(2)}, folder / name)
    write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
    write_json(folder / "config.json", {})
    torch.save({"other": torch.ones(2)}, folder / "pytorch_model.bin")
    hub.publish("some/t5", folder)

    fetched = downloads.download_weights("some/t5", ["config.json"], ("encoder.",))
    assert list(open_checkpoint(fetched, ("encoder.",))) == ["encoder.w"]
    assert len(hub.downloads()) == 3

    hub.commit = "2" * 40
    fetched = downloads.download_weights("some/t5", ["config.json"])
    assert sorted(open_checkpoint(fetched)) == sorted(shards)
    assert hub.downloads()[3:] == ["some/t5/two.safetensors"]
