import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from family_kit import CASES, save_case, save_small_vq, stand_in_hub

from vargen import VargenError
from vargen.checkpoints.checkpoint import Checkpoint
from vargen.cli.app import main
from vargen.models import loading
from vargen.models.catalog import CATALOG
from vargen.models.loading import load_model, published_twin, random_model
from vargen.tokenizers.vqgan import VQShape

PUBLISHED = json.loads((CASES / "published_shapes.json").read_text())
LLAMAGEN = [entry for entry in CATALOG.values() if entry.family == "llamagen"]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    with stand_in_hub(monkeypatch, tmp_path_factory.mktemp("cache")) as hub:
        yield hub


@pytest.fixture
def tiny(tmp_path):
    return save_case("llamagen_c2i_tiny", tmp_path / "tuned.pt")


def unreadable_checkpoint(name):
    """A published file's keys and shapes, with no data behind them."""
    layers = range(PUBLISHED[name]["config"].get("layers", 1))
    shapes = {k.format(i=i): v for k, v in PUBLISHED[name]["shapes"].items() for i in layers}
    return Checkpoint(name, {k: SimpleNamespace(shape=tuple(v)) for k, v in shapes.items()})


@pytest.mark.parametrize("entry", LLAMAGEN, ids=lambda entry: entry.alias)
def test_every_published_generator_fits_its_alias(hub, monkeypatch, entry):
    hub.repos[entry.repo] = {entry.file: b"stands for the file"}
    monkeypatch.setattr(loading, "open_checkpoint", lambda path: unreadable_checkpoint(path.stem))
    model, published = load_model(entry.alias), PUBLISHED[entry.file.removesuffix(".pt")]
    config = published["config"]
    assert (model.core.heads, model.core.layers) == (config["heads"], config["layers"])
    assert model.grid == (config["grid"],) * 2 == (entry.size // 16,) * 2
    assert model.defaults.guidance_scale == {"c2i": 4.0, "t2i": 7.5}[config["kind"]]
    assert model.core == published_twin(entry.alias).core
    assert entry.parameters == published["parameters"]
    assert hub.downloads() == [entry.source]


def test_every_published_generator_has_an_alias():
    files = {f"{name}.pt" for name in PUBLISHED if name.startswith(("c2i", "t2i"))}
    assert files == {entry.file for entry in LLAMAGEN}


@pytest.mark.parametrize("name", ["vq_ds16_c2i", "vq_ds16_t2i", "vq_ds8_c2i"])
def test_every_published_tokenizer_fits(name):
    checkpoint = unreadable_checkpoint(name)
    shape = VQShape.infer(checkpoint)
    checkpoint.require(shape.shapes(), ignore=("quantize.codebook_used",))
    assert (shape.scale, shape == VQShape()) == ((16, True) if "16" in name else (8, False))


@pytest.mark.parametrize(
    "alias", ["llamagen-xl-t2i-512", "janus-pro-1b", "janus-pro-7b", "emu3-gen"]
)
def test_random_models_have_the_published_shape(hub, alias):
    model, entry = random_model(alias), CATALOG[alias]
    layout = model.layout()
    assert layout.rows * model.scale == entry.size
    wanted, _ = model.condition(model.examples[0], None, layout).encode()
    assert wanted.embeddings.shape[1] == entry.shape.width
    stored = model.checkpoint.shapes
    parameters = sum(math.prod(shape) for key, shape in stored.items() if key[:3] != "vq.")
    assert parameters == pytest.approx(entry.parameters, rel=1e-3)
    assert not hub.requests


def test_random_weights_are_repeatable_and_varied():
    model = random_model("llamagen-b-256")
    sums = {}
    for name, weight in model.core_weights():
        assert weight.shape == model.core.shapes()[name]
        sums[name] = float(weight.sum())
    assert len(set(sums.values())) == len(sums) == len(model.core.shapes())
    assert len(weight.unique(dim=0)) == len(weight)
    again = random_model("llamagen-b-256").checkpoint
    assert torch.equal(again.rows("output.weight", [5, 9000]), weight[[5, 9000]])
    assert 0.01 < model.tokenizer.decode(torch.tensor([[[1, 2]]])).std() < 10


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("llamagen-b-265", "Did you mean 'llamagen-b-256'"),
        ("janus-pro", "Did you mean 'janus-pro-"),
        ("", "Unknown model"),
        ("x" * 5000, "Unknown model"),
        ("weights/c2i_B_256.pt", "does not exist"),
        ("./owner/name", "does not exist"),
        ("c2i_B_256.pt", "does not exist"),
        ("FoundationVision/LlamaGen", "several models. Choose from: llamagen-b-256"),
    ],
    ids=lambda value: value[:20],
)
def test_mistyped_sources_never_reach_the_hub(hub, source, message):
    with pytest.raises(VargenError, match=message):
        load_model(source)
    assert not hub.requests


@pytest.mark.parametrize(
    ("alias", "options", "message"),
    [
        ("llamagen-b-256", {"size": 384}, "draws 256 px pictures"),
        ("llamagen-b-256", {"heads": 6}, "has 12 attention heads"),
        ("llamagen-b-256", {"text_encoder": "a/b"}, "no text_encoder"),
        ("llamagen-b-256", {"tokenizer": "missing.pt"}, "does not exist"),
        ("janus-pro-1b", {"heads": 2}, "for checkpoint files only"),
        ("janus-pro-1b", {"size": 512}, "384 px"),
        ("mini", {"text_encoder": "a/b"}, "for checkpoint files only"),
    ],
)
def test_wrong_options_are_refused_before_a_download(hub, alias, options, message):
    with pytest.raises(VargenError, match=message):
        load_model(alias, **options)
    assert not hub.requests


def test_what_the_tensors_cannot_tell_is_asked_for(tiny):
    for options, message in (
        ({"size": 96}, "Give heads"),
        ({"heads": 2}, "Give size"),
        ({"size": 100, "heads": 2}, "multiple of 16, such as 96"),
        ({"size": 96, "heads": 3}, "Use 1, 2, 4, 8"),
    ):
        with pytest.raises(VargenError, match=message):
            load_model(tiny, **options)
    named = tiny.rename(tiny.with_name("birds_384_step2560.pt"))
    assert load_model(named, heads=2).grid == (24, 24)
    assert load_model(named, heads=2, size=96).grid == (6, 6)


@pytest.mark.parametrize(
    "name", ["epoch=3-step=512", "ep256", "512steps", "256k", "bs256", "batch_size_256", "seed_512"]
)
def test_another_count_in_a_name_is_no_size(tiny, name):
    with pytest.raises(VargenError, match="Give size"):
        load_model(tiny.rename(tiny.with_name(f"gpt_{name}.ckpt")), heads=2)


@pytest.mark.parametrize(
    "name", ["384_iter512", "384_step_512", "10epochs_384", "bs256_res384", "sheep_384", "384px"]
)
def test_a_size_is_found_beside_other_counts(tiny, name):
    assert load_model(tiny.rename(tiny.with_name(f"{name}.pt")), heads=2).grid == (24, 24)


def test_what_is_read_late_is_found_from_another_working_directory(tiny, monkeypatch):
    own = torch.load(save_small_vq(tiny.with_name("vq_ds16_c2i.pt")))["model"]
    monkeypatch.chdir(tiny.parent)
    model = load_model(tiny.name, heads=2, size=96)
    (elsewhere := tiny.with_name("elsewhere")).mkdir()
    other = own | {"quantize.embedding.weight": -own["quantize.embedding.weight"]}
    torch.save({"model": other}, elsewhere / "vq_ds16_c2i.pt")
    monkeypatch.chdir(elsewhere)
    wanted = load_model(tiny, heads=2, size=96).tokenizer.code_vectors()
    assert torch.equal(model.tokenizer.code_vectors(), wanted)


def test_a_folder_stands_for_its_one_generator(tiny):
    save_small_vq(tiny.with_name("vq_ds16_c2i.pt"))
    assert load_model(tiny.parent, size=96, heads=2).core.layers == 3
    tiny.with_name("other.pt").touch()
    with pytest.raises(VargenError, match=r"several checkpoints \(other.pt, tuned.pt\)"):
        load_model(tiny.parent)


def test_a_stray_key_is_allowed_only_if_known(tiny):
    weights = torch.load(tiny)["model"]
    torch.save(weights | {"freqs_cis": torch.zeros(3)}, tiny)
    load_model(tiny, size=96, heads=2)
    torch.save(weights | {"layers.0.attention.wo.bias": torch.zeros(128)}, tiny)
    with pytest.raises(VargenError, match=r"unexpected: layers\.0\.attention\.wo\.bias"):
        load_model(tiny, size=96, heads=2)


def test_other_models_are_named_as_such(tmp_path):
    with pytest.raises(VargenError, match="image tokenizer, not a generator"):
        load_model(save_small_vq(tmp_path / "vq.pt"))
    torch.save({"fc.weight": torch.ones(2, 2)}, tmp_path / "resnet.pt")
    with pytest.raises(VargenError, match=r"not a generator of LlamaGen.*fc\.weight"):
        load_model(tmp_path / "resnet.pt")
    messages = {"bert": "unsupported model_type 'bert'", "Emu3": "emu3-gen", None: "no model_type"}
    for model_type, message in messages.items():
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(VargenError, match=message):
            load_model(tmp_path)


def test_each_kind_takes_its_own_tokenizer_from_beside_it(hub, tmp_path):
    for kind in ("c2i", "t2i"):
        save_small_vq(tmp_path / f"vq_ds16_{kind}.pt")
    for kind in ("c2i", "t2i"):
        path = save_case(f"llamagen_{kind}_tiny", tmp_path / f"{kind}.pt")
        stored = torch.load(tmp_path / f"vq_ds16_{kind}.pt")["model"]["quantize.embedding.weight"]
        vectors = load_model(path, size=96, heads=2).tokenizer.code_vectors()
        torch.testing.assert_close(vectors, stored / stored.norm(dim=1, keepdim=True))
    assert not hub.requests


def test_a_named_tokenizer_sets_the_scale_and_must_fit(tiny):
    with pytest.raises(VargenError, match=r"Put vq_ds16_c2i\.pt beside"):
        load_model(tiny, size=96, heads=2).load_tokenizer()
    vq8 = save_small_vq(tiny.with_name("vq8.pt"), levels=4)
    model = load_model(tiny, size=48, heads=2, tokenizer=vq8)
    assert (model.grid, model.scale, model.tokenizer.scale) == ((6, 6), 8, 8)
    with pytest.raises(VargenError, match=r"has 64 codes, but .* draws 256"):
        load_model(tiny, size=96, heads=2, tokenizer=save_small_vq(vq8, codes=64))


def test_a_text_encoder_of_another_width_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "d_model": 512}))
    path = save_case("llamagen_t2i_tiny", tmp_path / "t2i.pt")
    with pytest.raises(VargenError, match="needs a T5 of width 32"):
        load_model(path, size=80, heads=2, text_encoder=tmp_path)


def run_models(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["models", *arguments])
    return stop.value.code, *capsys.readouterr()


def test_models_lists_every_alias(capsys):
    _, table, _ = run_models(capsys)
    assert [line.split()[0] for line in table.splitlines()[1:]] == list(CATALOG)
    records = [json.loads(line) for line in run_models(capsys, "--json")[1].splitlines()]
    assert [record["alias"] for record in records] == list(CATALOG)
    assert records[0]["source"] == "bundled"


def test_models_shows_what_one_model_knows(capsys, tmp_path):
    assert " 207  golden retriever" in run_models(capsys, "llamagen-l-384")[1]
    assert "LICENSE-MODEL" in run_models(capsys, "janus-pro-1b")[1]
    config = {"model_type": "vargen-mini", "examples": ["fern", "moss"], "terms": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "fern, moss" in run_models(capsys, str(tmp_path))[1]
    code, _, error = run_models(capsys, "emu3")
    assert code == 2
    assert "Did you mean 'emu3-gen'?" in error


def imported_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.splitlines()[-1].split())


def test_listing_models_imports_no_torch():
    assert "torch" not in imported_by("from vargen.cli.app import main; main(['models'])")


def test_loading_mini_imports_no_hub_library():
    modules = imported_by("from vargen.models.loading import load_model; load_model('mini')")
    assert not modules & {"transformers", "diffusers", "huggingface_hub"}
