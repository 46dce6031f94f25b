"""LoRA adapters, against PEFT itself."""

import copy
import itertools

import peft
import pytest
import torch
from family_kit import case_weights, save_adapter, save_text_tokenizer
from safetensors.torch import load_file, save_file
from small_families import save_family
from test_janus import SPECIAL, folders, oracle  # noqa: F401 (fixtures)
from torch import nn

from vargen import VargenError
from vargen.checkpoints import lora
from vargen.checkpoints.lora import read_adapter
from vargen.models.adapters import adapted
from vargen.models.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def train(network, folder, **config):
    """PEFT's model, with random values in all that it would train; saved in `folder`."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        tuned = peft.get_peft_model(network, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
        for weight in (one for one in tuned.parameters() if one.requires_grad):
            weight += 0.2 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned


def assert_same_model(ours, theirs):
    def tensors(model):
        tables = {"codes": model.embedder(model.layout()).codes}
        prefix = model.condition("a", None, model.layout()).encode()[0].embeddings
        pixels = model.tokenizer.decode(torch.tensor([[[1, 2]]]))
        return dict(model.core_weights()) | tables | {"prefix": prefix, "pixels": pixels}

    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear"},  # with the vision tower, which drawing does not use
        {"target_modules": ["q_proj", "embed_tokens", "generation_embeddings"], "use_rslora": True},
        {"target_modules": ["k_proj", "down_proj"], "use_dora": True},
        {"target_modules": ["embed_tokens", "generation_embeddings"], "use_dora": True},
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {r"1\.self_attn\.v_proj": 20},
            "modules_to_save": ["generation_head"],
        },
        {"target_modules": ["vision_head", "conv_out"], "lora_bias": True},
        {"target_modules": ["vision_head"], "bias": "all"},
    ],
    ids=["all", "embeddings", "dora", "dora-tables", "patterns", "convolution", "biases"],
)
def test_merging_gives_the_model_that_peft_merges(oracle, folders, tmp_path, monkeypatch, config):  # noqa: F811
    monkeypatch.setattr(lora, "BLOCK", 200)
    tuned = train(copy.deepcopy(oracle), tmp_path / "lora", **config)
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    save_text_tokenizer(tmp_path / "merged", SPECIAL)
    base, expected = load_model(folders["original"]), load_model(tmp_path / "merged")
    with pytest.raises(AssertionError):  # this also fills all that is lazy
        assert_same_model(base, expected)
    ours = adapted(base, read_adapter(tmp_path / "lora"))
    assert_same_model(ours, expected)
    assert not ours.weight_files  # so the int8 cache cannot hand it the base weights
    assert_same_model(adapted(ours, None), base)


@pytest.mark.parametrize("saved_by_peft", [True, False])
def test_a_module_with_a_buffer_can_be_trained_whole(tmp_path, saved_by_peft):
    weights, network = case_weights("llamagen_t2i_tiny"), torch.nn.Module()
    for key, tensor in weights.items():  # a module under each of LlamaGen's names
        node, (*names, last) = network, key.split(".")
        for name in names:
            if not hasattr(node, name):
                linear = name == names[-1] and last == "weight" and tensor.ndim == 2
                sizes = tensor.shape[::-1]
                node.add_module(name, nn.Linear(*sizes, bias=False) if linear else nn.Module())
            node = getattr(node, name)
        if last == "weight":
            node.weight = nn.Parameter(tensor.clone())
        else:
            node.register_buffer(last, tensor + 1)
    tuned = train(network, tmp_path, target_modules=["wo"], modules_to_save=["cls_embedding"])
    if not saved_by_peft:
        save_file(tuned.state_dict(), tmp_path / lora.WEIGHTS[0])
    torch.save(weights, path := tmp_path / "t2i.pt")
    ours = load_model(path, size=80, heads=2, adapter=read_adapter(tmp_path))
    torch.testing.assert_close(dict(ours.checkpoint), tuned.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True},
        {
            "target_modules": ["vision_head"],
            "bias": "all",
            "modules_to_save": ["generation_aligner"],
        },
    ],
)
def test_an_adapter_that_was_never_trained_is_refused(oracle, folders, tmp_path, config):  # noqa: F811
    peft.get_peft_model(copy.deepcopy(oracle), peft.LoraConfig(**config)).save_pretrained(tmp_path)
    with pytest.raises(VargenError, match="changes nothing"):
        load_model(folders["transformers"], adapter=read_adapter(tmp_path))


def test_an_empty_adapter_is_refused_and_a_scale_of_zero_is_not(tmp_path):
    save_adapter(tmp_path, "layers.0.out", (192, 192))
    load_model("mini", adapter=read_adapter(tmp_path, scale=0))
    flat = {key: torch.zeros(0) for key in load_file(tmp_path / lora.WEIGHTS[0])}
    for tensors, name in itertools.product(({}, flat), lora.WEIGHTS):
        (torch.save if name.endswith("bin") else save_file)(tensors, tmp_path / name)
        with pytest.raises(VargenError, match=r"is empty|an empty one"):
            read_adapter(tmp_path / name)


def test_layers_that_were_trained_whole_and_saved_apart_are_refused(oracle, folders, tmp_path):  # noqa: F811
    tuned = train(copy.deepcopy(oracle), tmp_path, target_modules=["q_proj"])
    base = load_model(folders["transformers"])

    def load(trained):  # as LLaVA's trainer saves them
        apart = {key: x.detach() for key, x in tuned.named_parameters() if trained in key}
        torch.save(apart, tmp_path / "non_lora_trainables.bin")
        adapted(base, read_adapter(tmp_path))

    load("no layer")
    load(".aligner.")  # of the vision tower, which drawing does not use
    with pytest.raises(VargenError, match=r"non_lora_trainables.bin.*generation_head"):
        load("generation_head")


@pytest.mark.slow
def test_an_adapter_of_the_language_model_alone_is_scaled_as_in_peft(oracle, folders, tmp_path):  # noqa: F811
    whole = copy.deepcopy(oracle)
    tuned = train(whole.model.language_model, tmp_path / "lora", target_modules=["q_proj"])
    for layer in tuned.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(0.25)
    tuned.merge_and_unload()
    whole.save_pretrained(tmp_path / "merged")
    save_text_tokenizer(tmp_path / "merged", SPECIAL)
    ours = adapted(load_model(folders["transformers"]), read_adapter(tmp_path / "lora", 0.25))
    assert_same_model(ours, load_model(tmp_path / "merged"))


@pytest.mark.parametrize(
    ("family", "layer", "name"),
    [
        ("lpd", "head", "head.weight"),
        ("rar", "lm_head", "head.weight"),
        ("var", "blocks.0.ffn.fc2", "layers.0.down.weight"),
        ("lumina", "model.layers.1.mlp.down_proj", "layers.1.down.weight"),
        ("open-magvit2", "transformer.factorized_blocks.0.attention.wo", "layers.0.out.weight"),
    ],
)
def test_each_family_takes_its_authors_names(tmp_path, family, layer, name):
    def weight(model):
        return dict(getattr(model, "splitter", model).core_weights())[name]

    path, options = save_family(family, tmp_path)
    base = load_model(path, **options)
    change = save_adapter(tmp_path / "lora", layer, weight(base).shape)
    tuned = adapted(base, read_adapter(tmp_path / "lora"))
    torch.testing.assert_close(weight(tuned), weight(base) + change)


@pytest.mark.parametrize(
    ("layer", "shape", "config", "message"),
    [
        ("layers.99.out", (192, 192), {}, "has no layers.99.out.weight"),
        ("layers.0.out", (192, 64), {"base_model_name_or_path": "a/b"}, r"\[192, 64\].*'a/b'"),
        ("layers.0.out", (192, 192), {"peft_type": "IA3"}, "not a LoRA"),
        ("layers.0.out", (192, 192), {"init_lora_weights": "pissa"}, "pissa.*merge_and_unload"),
        ("layers.0.out", (192, 192), {"alora_invocation_tokens": [1]}, "cannot merge"),
        ("layers.0.out", (192, 192), {"lora_alpha": "x"}, "positive number"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, layer, shape, config, message):
    save_adapter(tmp_path, layer, shape, **config)
    with pytest.raises(VargenError, match=message):
        adapted(load_model("mini"), read_adapter(tmp_path))


def test_the_digest_follows_what_acts_and_the_named_file_is_read(tmp_path):
    save_adapter(tmp_path, "layers.0.out", (192, 192))
    first, tensors = read_adapter(tmp_path).digest, load_file(tmp_path / lora.WEIGHTS[0])
    torch.save(tensors, tmp_path / "same.bin")
    torch.save({key: 2 * x for key, x in tensors.items()}, tmp_path / "later.bin")
    assert read_adapter(tmp_path, weight_name="same.bin").digest == first
    assert read_adapter(tmp_path / "later.bin").digest != first
    save_adapter(tmp_path, "layers.0.out", (192, 192), lora_alpha=4)
    assert read_adapter(tmp_path).digest != first
    (tmp_path / lora.CONFIG).unlink()
    with pytest.raises(VargenError, match=r"no adapter_config\.json"):
        read_adapter(tmp_path)
