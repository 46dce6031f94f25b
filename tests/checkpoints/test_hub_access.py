"""`revision`, `cache_dir`, `token` and `local_files_only`, and checks before a download."""

import json

import pytest
import safetensors.torch
import torch
from family_kit import save_case, save_small_vq, save_text_tokenizer, stand_in_hub
from huggingface_hub import file_download
from small_families import LUMINA_WORDS, save_lumina

from vargen import VargenError, VargenPipeline
from vargen.checkpoints.access import Access
from vargen.checkpoints.sources import Folder
from vargen.models.catalog import MINI_FOLDER
from vargen.models.loading import load_model

OLD = "a" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`some/mini` has the tag v1, at which its default guidance was 9."""
    with stand_in_hub(monkeypatch, tmp_path / "default") as hub:
        hub.publish("some/mini", MINI_FOLDER)
        config = json.loads(hub.repos["some/mini"]["config.json"])
        config["defaults"]["guidance_scale"] = 9
        old = {"some/mini": hub.repos["some/mini"] | {"config.json": json.dumps(config).encode()}}
        hub.revisions = dict.fromkeys(("v1", OLD), (OLD, old))
        yield hub


def test_a_revision_is_fetched_recorded_and_then_found_offline(hub, tmp_path):
    def load(revision, **options):
        return load_model("some/mini", access=Access(revision, tmp_path / "own", **options))

    with pytest.raises(VargenError, match=r"at revision v1 is not cached in .*local_files_only"):
        load("v1", local_files_only=True)
    assert not hub.requests
    model = load("v1", token="hf_made_up")
    assert model.tokenizer.scale == 4  # what is fetched late is asked for in the same way
    assert (model.defaults.guidance_scale, model.opened_with["revision"]) == (9, OLD)
    assert hub.tokens == {"Bearer hf_made_up"}
    assert "made_up" not in repr(model.shared)
    assert load(None).opened_with["revision"] == hub.commit
    assert not (tmp_path / "default").exists()
    with pytest.raises(VargenError, match="has no revision v2"):
        load("v2")
    hub.stop()
    for revision in ("v1", OLD):
        assert load(revision, local_files_only=True).defaults.guidance_scale == 9


def test_a_revision_is_that_of_one_repository():
    folder = Folder("a/b", Access("v1", "cache", "token"))
    assert folder.other("a/b") == folder
    assert folder.other("c/d").access == Access(None, "cache", "token")
    assert load_model("mini", access=Access("v1")).opened_with["revision"] is None


def test_a_published_file_comes_from_the_models_revision_if_that_holds_it(hub):
    hub.repos["some/mini"]["added.txt"] = b"new"
    hub.repos["some/other"] = {"config.json": b"{}"}
    for offline in (False, True):
        folder = Folder("some/mini", Access("v1", local_files_only=offline))
        assert folder.published("some/mini", "config.json").parent.name == OLD
        assert folder.published("some/mini", "added.txt").parent.name == hub.commit
        assert folder.published("some/other", "config.json").parent.name == hub.commit


@pytest.mark.parametrize("options", [{"revision": "../x"}, {"cache_dir": 3}, {"token": "hf_x\n"}])
def test_wrong_options_are_named_and_a_token_is_not_shown(options):
    with pytest.raises(VargenError, match=next(iter(options))) as error:
        Access(**options)
    assert "hf_x" not in str(error.value)


def test_a_hub_models_memory_is_checked_before_its_weights_are_fetched(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("vargen.engine.loaded_model.device_memory", lambda _: (1000, 1000))
    (tmp_path / "files").mkdir()
    hub.publish("some/lumina", save_lumina(tmp_path / "files", 2))
    for source in ("some/lumina", "janus-pro-7b"):
        with pytest.raises(VargenError, match="needs at least"):
            VargenPipeline.from_pretrained(source, device="cpu")
    assert all(name.endswith(".json") for name in hub.downloads())


def test_an_adapter_beside_weights_on_the_hub_is_refused_offline_too(hub):
    hub.repos["some/mini"]["adapter_config.json"] = b"{}"
    for _ in range(2):
        with pytest.raises(VargenError, match="LoRA adapter lies beside"):
            load_model("some/mini")
        hub.stop()


def test_a_fine_tunes_own_tokenizer_on_the_hub_is_used(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    save_case("llamagen_c2i_tiny", folder / "tuned_256.pt")
    save_small_vq(folder / "vq_ds16_c2i.pt")
    hub.publish("some/tuned", folder)
    model = load_model("some/tuned/tuned_256.pt", heads=2)
    hub.repos["FoundationVision/LlamaGen"] = hub.repos["some/tuned"]
    Folder("FoundationVision/LlamaGen").file("vq_ds16_c2i.pt")  # no stand-in, though it is at hand
    hub.refusals["some/tuned"] = (403, None)
    with pytest.raises(VargenError, match=r"whether .* has its own vq_ds16_c2i"):
        model.load_tokenizer()
    hub.refusals.clear()
    assert len(model.tokenizer.code_vectors()) == 256


@pytest.mark.parametrize("symlinks", [True, False])
def test_files_of_two_commits_are_never_mixed(hub, monkeypatch, symlinks):
    if not symlinks:
        monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: False)
    files = hub.repos["some/mini"]
    (early := Folder("some/mini")).file("config.json")
    files["notes.txt"], hub.commit = b"new", "2" * 40
    assert early.file("notes.txt").read_bytes() == b"new"  # what it has read is unchanged
    files["config.json"], hub.commit = hub.revisions["v1"][1]["some/mini"]["config.json"], "3" * 40
    with pytest.raises(VargenError, match="was updated on the hub"):
        load_model("some/mini")  # its config is cached, but not yet its weights
    assert load_model("some/mini").defaults.guidance_scale == 9


def test_a_file_in_a_subfolder_goes_with_those_beside_it(hub):
    files = hub.repos["some/mini"]
    words = {key: x * 2 for key, x in safetensors.torch.load(files["words.safetensors"]).items()}
    files["v2/words.safetensors"] = safetensors.torch.save(words)
    files["v2/model.safetensors"] = files["model.safetensors"]
    for _ in range(2):
        model = load_model("some/mini/v2/model.safetensors")
        assert torch.equal(model.sketcher.vectors, words["vectors"].float())
        assert model.tokenizer.scale == 4  # from the top, as none lies beside it
        hub.stop()


def test_a_lumina_fine_tunes_own_words_on_the_hub_are_used(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    hub.publish("Alpha-VLLM/Lumina-mGPT-7B-768", save_lumina(folder, 1))
    save_text_tokenizer(folder, [*LUMINA_WORDS, "<my-dog>"])
    hub.publish("some/tuned-512", folder)
    assert load_model("some/tuned-512").text.find("<my-dog>") == len(LUMINA_WORDS)


def test_weights_of_a_later_commit_go_with_an_unchanged_config(hub):
    (folder := Folder("some/mini")).file("config.json")
    hub.commit = "2" * 40
    assert (folder.weights() / "model.safetensors").exists()
