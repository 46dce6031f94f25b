"""In every family, a trainer's wrapping is undone, and a part is never taken for a whole."""

import argparse
import json
import re
import shutil

import pytest
import torch
from conformance import synthetic
from family_kit import case_weights, read_case, save_case, save_small_vq
from safetensors.torch import save_file
from small_families import narrow, save_family, save_lumina
from test_janus import folders, oracle  # noqa: F401 (fixtures)
from video_kit import save_generator

from vargen import VargenError, VargenPipeline
from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.models.catalog import MINI_FOLDER
from vargen.models.drafters.catalog import DRAFTERS
from vargen.models.loading import load_model
from vargen.tokenizers import kl

pytestmark = pytest.mark.filterwarnings("error::vargen.VargenWarning")
BY_KEYS = ["llamagen", "lpd", "rar", "var", "open-magvit2", "mar", "cosmos"]
BY_CONFIG = ["mini", "lumina", "janus", "janus-converted"]


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def doubled(weights):
    return {key: 2 * x if x.is_floating_point() else x for key, x in weights.items()}


def compiled(weights):
    return {re.sub(r"\.(\d+)\.", r".\1._orig_mod.", key): x for key, x in weights.items()}


def save_mar(folder, **changes):
    case, _ = read_case("mar_tiny")
    shapes = kl.stored_shapes(changes.pop("channels", 16), narrow(16))
    torch.save({"model": synthetic.state_dict(shapes)}, folder / "kl16.ckpt")
    torch.save({"model": synthetic.state_dict(case["shapes"])} | changes, folder / "mar.pth")
    return folder / "mar.pth"


@pytest.fixture
def saved(request, tmp_path):
    """A family's generator, any tokenizer that is published apart, and the options to open it."""
    family, folder, options = request.param, tmp_path / "published", {}
    folder.mkdir()
    if family == "llamagen":
        save_small_vq(folder / "vq_ds16_c2i.pt")
        path, options = save_case("llamagen_c2i_tiny", folder / "a.pt"), {"size": 96, "heads": 2}
    elif family == "mar":
        path, options = save_mar(folder), {"heads": 2}
    elif family == "cosmos":
        path = save_generator(folder / "model.pt")
        for half in ("encoder", "decoder"):
            torch.save(case_weights("cosmos_dv"), folder / f"{half}.jit")
    elif family == "mini":
        path = shutil.copytree(MINI_FOLDER, folder, dirs_exist_ok=True)
    elif family.startswith("janus"):
        layout = "original" if family == "janus" else "transformers"
        path = shutil.copytree(
            request.getfixturevalue("folders")[layout], folder, dirs_exist_ok=True
        )
    else:
        path, options = save_family(family, folder)
    weights, vq = dict(open_checkpoint(path)), {}
    if family == "open-magvit2":
        file = open_checkpoint(path)
        weights, vq = dict(file.under("transformer.")), dict(file.under("first_stage_model."))
    model = load_model(path, **options)
    wanted = (dict(model.checkpoint), model.tokenizer.state_dict())
    for file in list(folder.iterdir()):
        if re.match(r"vq|vae|kl16|maskgit|..coder", file.name):
            vq = dict(open_checkpoint(file))
            file.unlink()
    return folder, weights, vq, options, wanted


WRAPPINGS = {
    "lightning": lambda gpt, vq: {"state_dict": under("model.", gpt) | under("vq_model.", vq)},
    "nested": lambda gpt, vq: {"module": under("net.module.", compiled(gpt | under("vae.", vq)))},
    "apart": lambda gpt, vq: {"trainer": {"gpt": gpt, "vae": under("module.net.", compiled(vq))}},
    "peft": lambda gpt, vq: under("base_model.model.", gpt) | under("vq.base_model.model.", vq),
}


@pytest.mark.parametrize("saved", [*BY_KEYS, *BY_CONFIG], indirect=True)
def test_a_generator_and_its_tokenizer_are_unwrapped_alike(saved):
    folder, gpt, vq, options, wanted = saved

    def opened(name, content, **more):
        torch.save(content, folder / f"{name}.ckpt")
        model = load_model(folder / f"{name}.ckpt", **options, **more)
        return dict(model.checkpoint), model.tokenizer.state_dict()

    for name, wrap in WRAPPINGS.items():
        torch.testing.assert_close(opened(name, wrap(gpt, vq)), wanted, rtol=0, atol=0)
    whole = gpt | under("vae.", vq)
    content = {
        "model": under("net.", doubled(gpt) | under("vae.", vq)),
        "ema": under("net.", whole),
    }
    torch.testing.assert_close(opened("ema", content, ema=True), wanted, rtol=0, atol=0)


def test_a_tokenizer_beside_the_model_is_unwrapped(tmp_path):
    path = save_case("llamagen_c2i_tiny", tmp_path / "c2i_256.pt")
    vq = torch.load(file := save_small_vq(tmp_path / "vq_ds16_c2i.pt"))["model"]
    wanted = load_model(path, heads=2).tokenizer.state_dict()
    extras = {"loss.discriminator.weight": torch.ones(1), "model_ema.decay": torch.ones(())}
    torch.save({"state_dict": under("vq.", vq | extras)}, file)
    torch.testing.assert_close(load_model(path, heads=2).tokenizer.state_dict(), wanted)


@pytest.mark.parametrize("saved", BY_KEYS, indirect=True)
def test_shards_without_an_index_are_joined_and_a_ranks_part_is_refused(saved):
    folder, gpt, _, options, (wanted, _) = saved
    last = max(re.findall(r"(?:layers|blocks)\.\d", " ".join(gpt)), key=lambda name: name[-1])
    late = {key: x for key, x in gpt.items() if last[-8:] in key}
    early = {key: x for key, x in gpt.items() if key not in late}  # by itself, a shallower model
    (shards := folder / "shards").mkdir()
    save_file(early, first := shards / "model-00001-of-00002.safetensors")
    with pytest.raises(VargenError, match=r"lacks 'model-00002-of-00002.*only a part"):
        load_model(first, **options)
    save_file(late, second := shards / "model-00002-of-00002.safetensors")
    for source in (first, second, shards):
        torch.testing.assert_close(dict(load_model(source, **options).checkpoint), wanted)

    for name in ("iter_9_model_mp_{}.pt", "mp_rank_0{}/model.pt", "consolidated.0{}.pth"):
        files = [folder / name.format(rank) for rank in range(2)]
        for file in files:
            file.parent.mkdir(exist_ok=True)
            torch.save(gpt, file)
        load_model(files[1], **options)  # equal copies, as in data parallel
        torch.save(doubled(gpt), files[1])
        for file in files:
            with pytest.raises(VargenError, match="one rank's part"):
                load_model(file, **options)


def test_a_rank_of_cosmos_is_told_by_its_shapes(tmp_path):
    def half(key, tensor):
        return (
            tensor if tensor.ndim == 1 else tensor.chunk(2, int(bool(re.search("wo|w2", key))))[0]
        )

    weights = {key: half(key, x).clone() for key, x in case_weights("cosmos_tiny").items()}
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(VargenError, match=r"one rank's part.*only 64 of its width of 128"):
        load_model(tmp_path / "model.pt")


@pytest.mark.parametrize("saved", BY_CONFIG, indirect=True)
def test_bare_weights_ask_for_the_files_that_then_open_them(saved):
    folder, gpt, _, options, (wanted, _) = saved
    (run := folder / "run").mkdir()
    torch.save({"state_dict": under("model.", gpt)}, run / "last.ckpt")
    with pytest.raises(VargenError, match=r"of the (mini|Lumina-mGPT|Janus-Pro) family") as error:
        load_model(run / "last.ckpt", **options)
    for name in str(error.value).rpartition(": ")[2].rstrip(".").split(", "):
        if (folder / name).exists():
            shutil.copy(folder / name, run)
    torch.testing.assert_close(dict(load_model(run / "last.ckpt", **options).checkpoint), wanted)


@pytest.mark.parametrize("saved", ["llamagen", "lumina", "janus"], indirect=True)
def test_a_whole_model_with_an_unmerged_adapter_is_told_to_merge_it(saved):
    folder, gpt, _, options, _ = saved
    layer = next(key for key in gpt if re.search("q_proj|wqkv", key)).removesuffix("weight")
    gpt[f"{layer}base_layer.weight"] = gpt.pop(f"{layer}weight")
    gpt |= {f"{layer}lora_{half}.default.weight": torch.ones(2, 2) for half in "AB"}
    torch.save({"state_dict": under("model.base_model.model.", gpt)}, folder / "last.ckpt")
    with pytest.raises(VargenError, match=r"never merged.*merge_and_unload"):
        load_model(folder / "last.ckpt", **options)


def test_anole_is_named_before_any_option_is_asked_for(tmp_path):
    save_lumina(tmp_path, 1, model_parallel_size=4)  # a norm for each head
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_parallel_size": 1}))
    norm = {"layers.0.attention.q_normalization.weight": torch.ones(8)}  # in Meta's layout
    torch.save(case_weights("llamagen_c2i_tiny") | norm, tmp_path / "consolidated.pth")
    for source in (tmp_path, tmp_path / "consolidated.pth"):
        with pytest.raises(VargenError, match="is Chameleon or Anole"):
            load_model(source)


def test_mars_patch_size_is_named(tmp_path):
    with pytest.raises(VargenError, match="patch size of 2"):
        load_model(save_mar(tmp_path, args=argparse.Namespace(patch_size=2)))
    with pytest.raises(VargenError, match="16 channels, from a patch size of 2"):
        load_model(save_mar(tmp_path, channels=4), heads=2).load_tokenizer()


def test_a_drafter_without_its_config_is_asked_for_that(tmp_path):
    pipe = VargenPipeline.from_pretrained("mini", device="cpu")
    eagle = {"fc.weight": torch.ones(2, 4), "embed_tokens.weight": torch.ones(2, 2)}
    save_file(eagle, tmp_path / "model.safetensors")
    save_file({"weight": torch.ones(2, 2)}, tmp_path / "model_1.safetensors")
    (own := tmp_path / "own").mkdir()
    shutil.copy(DRAFTERS["mini-drafter"].place / "model.safetensors", own)
    for source in (tmp_path, tmp_path / "model.safetensors", own):
        with pytest.raises(VargenError, match=r"a drafter's weights.*no config\.json"):
            pipe("fox", method=f"exact:draft={source}")
