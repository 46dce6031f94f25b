"""What training scripts save opens as it is, and the file that is named is the one loaded."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from family_kit import edit_config, save_adapter, save_small_vq, stand_in_hub
from safetensors.torch import load_file, save_file
from small_families import save_lumina

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.data.images import read_image
from vargen.models.catalog import MINI_FOLDER
from vargen.models.loading import load_model

pytestmark = pytest.mark.filterwarnings("error::vargen.VargenWarning")
LLAMAGEN = Path(__file__).with_name("trainers") / "llamagen-trained"
VAR = LLAMAGEN.with_name("var-trained") / "ar-ckpt-last.pth"
PLAIN = torch.load(LLAMAGEN / "other-wrapper.pt")["model_state_dict"]
EMA = {key: value + 1 for key, value in PLAIN.items()}


def same(model, weights):
    torch.testing.assert_close(dict(model.checkpoint), weights, rtol=0, atol=0)


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.fixture
def opened(tmp_path):
    def run(content, **options):
        torch.save(content, tmp_path / "last.ckpt")
        return load_model(tmp_path / "last.ckpt", **{"size": 96, "heads": 2} | options)

    return run


def test_vars_trainer_file_brings_its_tokenizer():
    out = VargenPipeline.from_pretrained(VAR, device="cpu")(1, seed=0)
    assert (out.images[0].size, out.tokens.shape) == ((48, 48), (1, 14))
    stored = torch.load(VAR)["trainer"]["vae_local"]["quantize.embedding.weight"]
    assert torch.equal(load_model(VAR, tokenizer=VAR).tokenizer.code_vectors(), stored)


@pytest.mark.parametrize("name", ["0000009.pt", "tuned_from_256.pt"])
def test_the_recorded_size_beats_the_name(name):
    assert load_model(LLAMAGEN / name, heads=2).grid == (6, 6)
    with pytest.warns(VargenWarning, match="trained at 96 px, not 64"):
        assert load_model(LLAMAGEN / name, heads=2, size=64).grid == (4, 4)


def test_the_recorded_cell_size_asks_for_its_tokenizer(opened, tmp_path):
    content = {"model": PLAIN, "args": argparse.Namespace(image_size=96, downsample_size=8)}
    model = opened(content, size=None)
    assert model.grid == (12, 12)
    with pytest.raises(VargenError, match="vq_ds8"):
        model.load_tokenizer()
    with pytest.raises(VargenError, match="cells of 8 px"):
        opened(content, tokenizer=save_small_vq(tmp_path / "vq.pt"))


@pytest.mark.parametrize("name", ["0000009.pt", "blocks-compiled.pt", "other-wrapper.pt", "fsdp"])
def test_wrappers_and_optimiser_files_are_passed_over(name):
    same(load_model(LLAMAGEN / name, heads=2, size=96), PLAIN)


@pytest.mark.parametrize(
    "content",
    [
        {"ema": EMA, "model": PLAIN},
        {"model_ema": EMA, "generator": PLAIN, "loss": torch.tensor(0.5)},
        {"model": PLAIN, "ema": {"decay": 0.99, "shadow": under("module.", EMA)}},
        {"state_dict": under("gpt.", PLAIN) | under("ema_gpt._orig_mod.", EMA)},
        {"state_dict": PLAIN | under("ema.", EMA)},
        {"model": PLAIN, "ema": under("module.", EMA) | {"n_averaged": torch.tensor(3)}},
        {
            "state_dict": under("model._forward_module.", PLAIN)
            | {"model_ema." + key.replace(".", ""): x for key, x in EMA.items()}
        },
    ],
)
def test_the_ema_is_taken_only_if_asked_for(opened, content):
    same(opened(content), PLAIN)
    same(averaged := opened(content, ema=True), EMA)
    assert averaged.weight_files != opened(content).weight_files  # these key the int8 cache


def as_lightning(trained):
    return {"current_model_state": trained, "averaging_state": {"n_averaged": torch.tensor(3)}}


def as_mmengine(trained):
    return {"ema_state_dict": {"steps": torch.tensor(3)} | under("module.", trained)}


@pytest.mark.parametrize("aside", [as_lightning, as_mmengine])
@pytest.mark.parametrize("prefix", ["", "gpt."])
def test_a_trainer_may_save_its_average_as_the_model(opened, prefix, aside):
    content = {"state_dict": under(prefix, EMA)} | aside(under(prefix, PLAIN))
    same(trained := opened(content, ema=False), PLAIN)
    assert not trained.weight_files  # or the int8 cache would give it the average
    same(opened(content, ema=True), EMA)
    same(opened(content), EMA)  # as the trainer itself loads it


def test_an_ema_of_the_trained_tensors_alone_is_laid_over_the_rest(opened):
    trained = {"output.weight": EMA["output.weight"]}
    same(opened({"model": PLAIN, "ema": trained}, ema=True), PLAIN | trained)


def test_what_is_missing_or_ambiguous_is_said(opened):
    with pytest.raises(VargenError, match="no EMA weights"):
        opened({"model": PLAIN}, ema=True)
    with pytest.raises(VargenError, match="only EMA weights"):
        opened({"ema": EMA}, ema=False)
    with pytest.raises(VargenError, match=r"several places \(student, teacher\)"):
        opened({"student": PLAIN, "teacher": EMA})
    with pytest.raises(VargenError, match="twice"):
        opened(PLAIN | under("module.", EMA))
    with pytest.warns(VargenWarning, match="state_dict.gpt is used, and not: control"):
        opened({"state_dict": under("gpt.", PLAIN) | {"control.weight": torch.ones(1)}})


@pytest.mark.parametrize("package", ["lightning", "lightning_fabric"])
def test_lightnings_settings_are_read_and_its_tokenizer_used(
    opened, monkeypatch, tmp_path, package
):
    kind = type("AttributeDict", (dict,), {"__module__": f"{package}.data"})
    for name in (package, f"{package}.data"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(AttributeDict=kind))
    vq = torch.load(save_small_vq(tmp_path / "vq.pt"))["model"]
    weights = under("model.", PLAIN) | under("vq_model.", vq)
    model = opened({"state_dict": weights, "hyper_parameters": kind(image_size=80)}, size=None)
    same(model, PLAIN)
    assert (model.grid, len(model.tokenizer.code_vectors())) == ((5, 5), 256)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_whole_file_is_never_called_damaged(tmp_path):
    torch.save({"model": PLAIN}, tmp_path / "a.pt", pickle_protocol=5)
    with pytest.raises(VargenError, match="is whole, but"):
        load_model(tmp_path / "a.pt")


NAMES = ["Zèbre", "red_apple", "10", "moth"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n",
        json.dumps(NAMES),
        json.dumps({name: index for index, name in enumerate(NAMES)}, sort_keys=True),
        json.dumps({name: str(index) for index, name in enumerate(NAMES)}),
        json.dumps({"class_to_idx": {name: index for index, name in enumerate(NAMES)}}),
        json.dumps({"id2label": dict(reversed(list(enumerate(NAMES))))}),
    ],
)
def test_a_fine_tunes_classes_can_be_named(opened, tmp_path, text):
    (tmp_path / "classes").write_bytes(text.encode())
    model = opened(PLAIN, classes=tmp_path / "classes")
    assert [model.describe(x) for x in ("zèbre", "Red Apple", "10", "3")] == NAMES
    wanted, _ = model.condition("moth", None, model.layout()).encode()
    assert torch.equal(wanted.embeddings[0], PLAIN["cls_embedding.embedding_table.weight"][3])
    with pytest.raises(VargenError, match="such as 'moth'"):
        model.describe("mouth")


def test_class_names_come_from_the_training_folder_and_must_fit(opened, tmp_path):
    for name in NAMES:
        (tmp_path / "train" / name).mkdir(parents=True)
    assert opened(PLAIN, classes=tmp_path / "train").examples == [
        "10",
        "Zèbre",
        "moth",
        "red_apple",
    ]
    for names, message in (([*NAMES, "x"], "5 class names"), (["a", " ", "b"], "Class 1")):
        with pytest.raises(VargenError, match=message):
            opened(PLAIN, classes=names)
    with pytest.raises(VargenError, match="no classes"):
        load_model("mini", classes=NAMES)


@pytest.mark.parametrize("name", ["model_step500.safetensors", "pytorch_model.bin", "tuned.pt"])
@pytest.mark.parametrize("family", ["mini", "lumina"])
def test_the_named_file_is_loaded_and_not_its_neighbour(tmp_path, family, name):
    folder = tmp_path / "model-512"
    shutil.copytree(MINI_FOLDER, folder) if family == "mini" else folder.mkdir()
    if family == "lumina":
        save_lumina(folder, 1)
    tuned = {key: x * 2 for key, x in load_file(folder / "model.safetensors").items()}
    (save_file if name.endswith("safetensors") else torch.save)(tuned, folder / name)
    base = dict(load_model(folder).checkpoint)
    same(load_model(folder / name), {key: x * 2 for key, x in base.items()})


def test_a_shard_stands_for_its_own_index_and_a_stale_index_loses(tmp_path):
    folder = shutil.copytree(MINI_FOLDER, tmp_path / "model")
    tuned = {key: x * 2 for key, x in load_file(folder / "model.safetensors").items()}
    shards = {key: f"model-{len(key) % 2}.safetensors" for key in tuned}
    for name in set(shards.values()):
        save_file({key: x for key, x in tuned.items() if shards[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    same(load_model(folder / "model-1.safetensors"), tuned)
    same(load_model(folder), dict(load_model("mini").checkpoint))
    with pytest.raises(VargenError, match="does not fit"):
        load_model(folder / "words.safetensors")


def test_the_weights_that_the_config_names_are_loaded(tmp_path, monkeypatch):
    (folder := tmp_path / "model-512").mkdir()
    save_lumina(folder, 1)
    tuned = {key: x * 2 for key, x in load_model(folder).checkpoint.items()}
    edit_config(folder, lambda config: config.update(transformers_weights="tuned.safetensors"))
    with pytest.raises(VargenError, match=r"lacks 'tuned\.safetensors'"):
        load_model(folder)
    base = load_file(folder / "model.safetensors")
    save_file({key: x * 2 for key, x in base.items()}, folder / "tuned.safetensors")
    same(load_model(folder), tuned)
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("some/lumina-512", folder)
        same(load_model("some/lumina-512"), tuned)


@pytest.mark.parametrize("name", ["Janus-Pro-1B", "deepseek-ai/Janus-Pro-1B"])
def test_a_local_copy_beats_the_hub_id_that_it_is_named_after(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(MINI_FOLDER, name)
    assert load_model(name).core == load_model("mini").core
    shutil.copytree(MINI_FOLDER, "mini")
    with pytest.warns(VargenWarning, match=r"write \./mini"):
        load_model("mini")


def test_an_adapter_is_never_taken_for_a_model(tmp_path):
    folder = shutil.copytree(MINI_FOLDER, tmp_path / "model")
    for place in (folder, tmp_path):
        (place / "adapter_config.json").write_text("{}")
        save_file({"a.lora_A.weight": torch.ones(1)}, place / "adapter_model.safetensors")
    for source in (tmp_path, folder / "adapter_model.safetensors"):
        with pytest.raises(VargenError, match="is a LoRA adapter, not a model"):
            load_model(source)


def test_an_adapter_beside_the_weights_is_applied_or_passed_over_only_when_asked(vargen):
    save_adapter(Path(shutil.copytree(MINI_FOLDER, "tuned")), "layers.0.out", (192, 192))
    draw = ("generate", "fox", "--seed", 0, "-m", "tuned")
    assert "--lora none" in " ".join(vargen(*draw, status=2).err.split())
    vargen(*draw, "--lora", "tuned", "-o", "with.png")
    vargen(*draw, "--lora", "none", "-o", "without.png")
    vargen(*draw[:-2], "-o", "base.png")
    assert read_image("with.png") != read_image("without.png")
    assert read_image("without.png").tobytes() == read_image("base.png").tobytes()
    vargen("generate", "--from", "without.png", "-o", "again.png")
    assert Path("again.png").read_bytes() == Path("without.png").read_bytes()


@pytest.mark.parametrize("name", ["adapter_model.bin", "pytorch_lora_weights.safetensors"])
def test_an_adapter_with_no_config_beside_the_weights_is_refused(opened, tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(VargenError, match=f"LoRA adapter lies beside.*{name}"):
        opened({"model": PLAIN})
    same(opened({"model": PLAIN}, adapter=False), PLAIN)


def test_an_adapter_inside_a_trainers_file_is_refused(opened):
    with pytest.raises(VargenError, match=r"never merged.*output.lora_A"):
        opened({"model": PLAIN, "tuning": {"output.lora_A.weight": torch.ones(1)}})


def test_a_tokenizer_with_more_codes_than_the_model_is_refused(opened, tmp_path):
    vq = save_small_vq(tmp_path / "vq_ds16_c2i.pt", codes=512)
    for options in ({}, {"tokenizer": vq}):
        with pytest.raises(VargenError, match="has 512 codes"):
            opened(PLAIN, **options).load_tokenizer()


def test_two_models_in_a_named_file_of_a_folder_are_refused(tmp_path):
    folder = shutil.copytree(MINI_FOLDER, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    torch.save({"teacher": weights, "student": dict(weights)}, folder / "last.pt")
    with pytest.raises(VargenError, match=r"several places \(teacher, student\)"):
        load_model(folder / "last.pt")


def test_an_index_decides_between_shards_that_both_hold_a_key(tmp_path):
    folder = shutil.copytree(MINI_FOLDER, tmp_path / "model")
    base = load_file((folder / "model.safetensors").rename(folder / "old.safetensors"))
    save_file(tuned := {"codes": base["codes"] * 2}, folder / "new.safetensors")
    shards = dict.fromkeys(base, "old.safetensors") | {"codes": "new.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    same(load_model(folder / "new.safetensors"), base | tuned)


def test_a_recorded_tokenizer_of_another_name_must_be_named(opened, tmp_path):
    def trained_with(path):
        return {"model": PLAIN, "args": argparse.Namespace(vq_ckpt=path)}

    vq = save_small_vq(tmp_path / "vq_ds16_c2i.pt")
    opened(trained_with("C:\\weights\\vq_ds16_c2i.pt")).load_tokenizer()
    assert opened(trained_with("runs/vq_birds.pt"), tokenizer=vq).tokenizer.scale == 16
    with pytest.raises(VargenError, match=r"trained with .*vq_birds\.pt"):
        opened(trained_with("runs/vq_birds.pt")).load_tokenizer()


@pytest.mark.parametrize("stray", [".ipynb_checkpoints", "__MACOSX"])
def test_a_stray_folder_does_not_shift_the_classes(opened, tmp_path, stray):
    for name in ("ant", "bee", stray):
        (tmp_path / "train" / name).mkdir(parents=True)
    assert opened(PLAIN, classes=tmp_path / "train").examples == ["ant", "bee"]
    for name in ("ant", "bee", stray):
        (tmp_path / "train" / name / "a.png").touch()  # now torchvision counts it
    assert opened(PLAIN, classes=tmp_path / "train").examples == [stray, "ant", "bee"]


def test_a_class_folder_without_pictures_is_refused(opened, tmp_path):
    for name in ("ant/1/a.JPEG", "logs/run.txt", "moth/a.png"):
        (file := tmp_path / "train" / name).parent.mkdir(parents=True)
        file.touch()
    with pytest.raises(VargenError, match="no picture: 'logs'"):
        opened(PLAIN, classes=tmp_path / "train")


@pytest.mark.parametrize("names", [NAMES, NAMES[:2]])
def test_a_heading_cannot_shift_the_classes(opened, tmp_path, names):
    (tmp_path / "classes.txt").write_text("\n".join(["Birds", *names]))
    with pytest.raises(VargenError, match=r"has 4 classes.*no heading"):
        opened(PLAIN, classes=tmp_path / "classes.txt")
    (tmp_path / "classes.json").write_text(json.dumps(names))
    assert opened(PLAIN, classes=tmp_path / "classes.json").examples == names


def test_lightnings_ema_of_compiled_blocks_is_taken_whole(opened):
    names = {key: key.replace(".0.", ".0._orig_mod.") for key in PLAIN}
    content = {f"model.{name}": PLAIN[key] for key, name in names.items()}
    content |= {f"model_ema.{name.replace('.', '')}": EMA[key] for key, name in names.items()}
    content |= {"model_ema.decay": torch.tensor(0.99), "model_ema.num_updates": torch.tensor(9)}
    same(opened({"state_dict": content}, ema=True), EMA)
    content["model_ema.outputinnerweight"] = content.pop("model_ema.outputweight")
    with pytest.raises(VargenError, match=r"fit none.*outputinnerweight"):
        opened({"state_dict": content}, ema=True)


@pytest.mark.parametrize("key", ["best_model", "swa_model", "state_dict"])
def test_a_second_generator_beside_the_usual_key_is_refused(opened, key):
    with pytest.raises(VargenError, match=rf"several places \(model, {key}\)"):
        opened({"model": PLAIN, key: EMA})
    same(opened({"model": PLAIN, key: dict(PLAIN)}), PLAIN)  # one network under two keys
