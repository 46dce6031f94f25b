"""The published shapes of LPD, RAR, VAR, Open-MAGVIT2 and Lumina-mGPT, and the manual's tables."""

import fnmatch
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from family_kit import CASES, stand_in_hub
from small_families import save_lumina

from vargen import VargenPipeline
from vargen.acceleration import default_method, method_names
from vargen.models import loading, origin, random_models
from vargen.models.catalog import CATALOG, TOKENIZERS
from vargen.models.loading import load_model, published_twin, random_model
from vargen.models.random_models import random_checkpoint

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
FAMILIES = ("lpd", "rar", "var", "open-magvit2", "lumina", "lumina-2")
ENTRIES = [entry for entry in CATALOG.values() if entry.family in FAMILIES]


def official_shapes():
    """By file name, the keys and shapes that the official classes produce, buffers included."""
    files = json.loads((CASES / "shapes_more.json").read_text())
    del files["about"]
    shapes = {name: file["shapes"] | file["buffers"] for name, file in files.items()}
    for name, file in json.loads((CASES / "published_shapes.json").read_text()).items():
        layers, suffix = range(file["config"].get("layers", 1)), ".pth" if "lpd" in name else ".pt"
        shapes[name + suffix] = {
            k.format(i=i): v for k, v in file["shapes"].items() for i in layers
        }
    return shapes


SHAPES = official_shapes()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It has every published file, and each opens as random weights of its official shapes."""

    def opened(path):
        return random_checkpoint(SHAPES[path.name])

    for module in (loading, origin):
        monkeypatch.setattr(module, "open_checkpoint", opened)
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        for item in (*ENTRIES, *TOKENIZERS.values()):
            hub.repos.setdefault(item.repo, {})[item.file] = f"stands for {item.file}".encode()
        yield hub


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.file in SHAPES], ids=lambda e: e.alias)
def test_the_official_keys_load_strictly_by_alias(hub, entry):
    model = load_model(entry.alias)
    assert model.core == published_twin(entry.alias).core
    assert (model.grid[0] * model.scale, model.classes) == (entry.size, 1000)
    assert hub.downloads() == [entry.source]


@pytest.mark.parametrize(
    ("alias", "tokenizer"),
    [("lpd-l-256", "llamagen-class"), ("rar-b", "rar"), ("var-d16", "var"), ("open-magvit2-b", "")],
)
def test_one_layer_of_the_official_shape_draws_with_the_official_tokenizer(
    hub, monkeypatch, alias, tokenizer
):
    entry = CATALOG[alias]
    shallow = {k: v for k, v in SHAPES[entry.file].items() if not re.search(r"blocks\.[1-9]", k)}
    monkeypatch.setitem(SHAPES, entry.file, shallow)
    pipe = VargenPipeline.from_pretrained(alias, device="cpu")
    method = None if pipe.model.kind in ("queries", "scales") else "zipar:window=1"
    tokens = pipe("otter", method=method, guidance_scale=1, seed=0, output_type="tokens").tokens
    assert len(tokens.unique()) > 100
    if pipe.model.kind == "scales":  # a corner is enough for the decoder, and far cheaper
        pipe.model.tokenizer.use_sides((1, 2))
    pixels = pipe.model.tokenizer.decode(tokens[:, :5] if tokens.ndim == 2 else tokens[:, :2, :2])
    assert pixels.shape == (1, 3, 32, 32)
    assert 0.01 < pixels.std() < 100
    own = [f"{file.repo}/{file.file}" for name, file in TOKENIZERS.items() if name == tokenizer]
    assert hub.downloads() == [entry.source, *own]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.alias)
def test_random_models_have_the_published_size(entry):
    model = random_model(entry.alias)
    parameters = sum(map(math.prod, model.checkpoint.shapes.values()))
    assert parameters == pytest.approx(entry.parameters, rel=1e-4)
    assert model.layout().rows * model.scale == entry.size
    wanted, _ = model.condition(model.examples[0], None, model.layout()).encode()
    assert wanted.embeddings.shape[1] == entry.shape.width


@pytest.mark.parametrize("alias", ["rar-b", "var-d16", "open-magvit2-b"])
def test_random_tokenizers_have_the_official_shapes(alias):
    published, entry = TOKENIZERS[CATALOG[alias].family], CATALOG[alias]
    official = SHAPES.get(published.name) or SHAPES[entry.file]
    official = {key.removeprefix("first_stage_model."): size for key, size in official.items()}
    ours = random_model(alias).origin.tokenizer_checkpoint(published, published.codes).shapes
    assert {key: list(size) for key, size in ours.items()}.items() <= official.items()


def test_each_size_has_its_authors_settings():
    settings = {a: random_model(a) for a in ("lpd-xxl-256", "lpd-l-512", "rar-xl")}
    assert [model.defaults.guidance_scale for model in settings.values()] == [5.9, 7.3, 6.9]
    assert [settings[a].grouping for a in ("lpd-xxl-256", "lpd-l-512")] == [(20, 3), (48, 4)]


def test_a_larger_var_has_the_smallest_as_its_companion(hub, monkeypatch):
    wider = random_models.build(CATALOG["var-d20"], replace(CATALOG["var-d20"].shape, layers=1))
    monkeypatch.setitem(SHAPES, "var_d20.pth", wider.checkpoint.shapes)
    assert load_model("var-d20").companion == "var-d16"
    assert load_model("var-d16").companion is None


def test_lumina_comes_from_the_hub_with_both_tokenizers(monkeypatch, tmp_path):
    (tmp_path / "files").mkdir()
    folder, vq = save_lumina(tmp_path / "files", 1), TOKENIZERS["lumina"]
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("Alpha-VLLM/Lumina-mGPT-7B-512", folder)
        files = hub.repos["Alpha-VLLM/Lumina-mGPT-7B-512"]
        hub.repos["Alpha-VLLM/Lumina-mGPT-7B-768"] = {"tokenizer.json": files.pop("tokenizer.json")}
        hub.repos[vq.repo] = {vq.file: files.pop("vqgan.ckpt")}
        model = load_model("lumina-mgpt-7b-512")
        assert model.grid == (32, 32)
        assert model.tokenizer.decode(torch.tensor([[[1, 8191]]])).shape == (1, 3, 16, 32)


def table(title):
    """The body of the first table under a heading; each cell is the list between its commas."""
    section = MANUAL.partition(f"# {title}\n")[2]
    lines = re.search(r"(^\|.*\n)+", section, re.M)[0].replace("`", "").splitlines()
    return [[cell.strip().split(", ") for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_manual_lists_every_alias_with_its_size():
    rows = table("Models")
    assert [alias for aliases, *_ in rows for alias in aliases] == list(CATALOG)
    for aliases, sizes, *_ in rows:
        assert set(map(int, sizes)) == {CATALOG[alias].size for alias in aliases}, aliases


def test_the_manual_tells_which_methods_suit_each_model():
    covered = []
    for patterns, (default,), others in table("Methods by model"):
        for alias in (alias for pattern in patterns for alias in fnmatch.filter(CATALOG, pattern)):
            model = random_model(alias) if CATALOG[alias].shape else load_model(alias)
            assert default == default_method(model), alias
            assert sorted([default, *others]) == sorted(method_names(model)), alias
            covered.append(alias)
    assert sorted(covered) == sorted(CATALOG)
