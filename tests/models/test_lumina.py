"""Lumina-mGPT against transformers' Chameleon layers, and its decoders against diffusers'."""

import re
import shutil

import pytest
import torch
from diffusers import VQModel
from family_kit import assert_close, assert_logits, edit_config
from safetensors.torch import load_file, save_file
from small_families import LUMINA_WORDS, save_lumina
from support import branch_logits
from tokenizers import Tokenizer
from transformers import ChameleonConfig, ChameleonModel

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.models.loading import load_model
from vargen.tokenizers.loading import load_tokenizer

SMALL_VQ = {
    "base_channels": 32,
    "channel_multiplier": [1],
    "num_res_blocks": 1,
    "num_embeddings": 4,
}
# By folder: the version, the first code's id, the word that opens a prompt, pixels to a cell.
VARIANTS = {
    "first": (1, 4, "<s>", 16),
    "post-norm": (1, 4, "<s>", 16),
    "second": (2, 155000, "<|endoftext|>", 8),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    like_34b = {"swin_norm": True, "num_key_value_heads": 2, "model_parallel_size": 2}
    return {
        name: save_lumina(
            tmp_path_factory.mktemp(name), version, **like_34b if "post" in name else {}
        )
        for name, (version, *_) in VARIANTS.items()
    }


def oracle_states(folder, rows):
    """The hidden states along each row of word ids, and the head."""
    config = ChameleonConfig.from_pretrained(
        folder, vq_config=SMALL_VQ, vocabulary_map={"<image>": 3}
    )
    model, weights = ChameleonModel(config).eval(), load_file(folder / "model.safetensors")
    state = model.state_dict()
    for key in (key for key in state if not key.startswith("vqmodel")):
        weight = weights[f"model.{key}"]  # transformers stores a norm for each head
        state[key] = weight.repeat_interleave(len(state[key]) // len(weight), dim=0)
    model.load_state_dict(state)
    with torch.no_grad():
        hidden = [model(torch.tensor([ids])).last_hidden_state[0] for ids in rows]
    return hidden, weights["lm_head.weight"]


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_of_both_branches(folders, name):
    _, first_code, start, scale = VARIANTS[name]
    rows, columns = 32 // scale, 128 // scale
    codes = torch.randint(8192, (rows, columns), generator=torch.Generator().manual_seed(0))
    text = Tokenizer.from_file(str(folders[name] / "tokenizer.json"))
    line = torch.full((rows, 1), LUMINA_WORDS.index("<reserved08799>"))
    picture = torch.cat((codes + first_code, line), dim=1).flatten().tolist()
    header = "<racm3:break><reserved08801><reserved08804>"
    request = "Generate an image of 128x32 according to the following prompt:\n{}<reserved08706>"
    prefixes = [start + request.format("a café") + header, header]
    prefixes.append(start + request.format("blur") + header)
    hidden, head = oracle_states(folders[name], [text.encode(p).ids + picture for p in prefixes])
    cells = torch.arange(len(picture)).view(rows, -1)[:, :-1].flatten() - len(picture) - 1
    for precision in ("fp32", "int8"):
        pipe = VargenPipeline.from_pretrained(
            folders[name], device="cpu", precision=precision, size=64
        )
        ours = [*branch_logits(pipe, "a café", codes, None, 32, 128)]
        ours.append(branch_logits(pipe, "a café", codes, "blur", 32, 128)[1])
        for logits, states in zip(ours, hidden, strict=True):
            expected = states[cells] @ head[first_code:][: pipe.model.code_count].T
            assert_logits(logits, expected, precision)


def taming_key(key, levels):
    """diffusers' name for a decoder's weight, in the layout of the published files."""
    key = re.sub(r"up_blocks\.(\d)", lambda found: f"up.{levels - 1 - int(found[1])}", key)
    for old, new in {
        "mid_block.resnets.0": "mid.block_1",
        "mid_block.resnets.1": "mid.block_2",
        "mid_block.attentions.0": "mid.attn_1",
        "resnets": "block",
        "attentions": "attn",
        "upsamplers.0": "upsample",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "to_out.0": "proj_out",
        "to_": "",
        "group_norm": "norm",
        "spatial_norm": "norm",
    }.items():
        key = key.replace(old, new)
    return key


@pytest.mark.parametrize("spatial", [False, True], ids=["vqgan", "movqgan"])
def test_the_decoders(tmp_path, spatial):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        oracle = VQModel(
            down_block_types=["DownEncoderBlock2D"] * 3,
            up_block_types=["Attn" * spatial + "UpDecoderBlock2D", *["UpDecoderBlock2D"] * 2],
            block_out_channels=[32, 32, 64],
            latent_channels=4 if spatial else 16,
            num_vq_embeddings=50,
            norm_type="spatial" if spatial else "group",
        ).requires_grad_(False)
        for weight in oracle.parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim < 3) / weight[0].numel() ** 0.5
        codes = torch.randint(50, (2, 3, 5))
    weights = {
        taming_key(key, 3): x[..., None, None] if ".to_" in key and x.ndim == 2 else x
        for key, x in oracle.state_dict().items()
    }
    torch.save({"state_dict": weights | {"loss.logvar": torch.zeros(1)}}, tmp_path / "vq.ckpt")
    vectors = oracle.quantize.embedding(codes).permute(0, 3, 1, 2)
    expected = oracle.decode(vectors, force_not_quantize=True).sample
    tokenizer = load_tokenizer(tmp_path / "vq.ckpt")
    for decode in (tokenizer.decode, tokenizer.decode_plainly):
        assert_close(decode(codes), expected, 2e-4)


def test_sizes(folders):
    model = load_model(folders["first"], size=768)
    for asked, grid in {
        (None, None): (48, 48),
        (576, None): (36, 64),
        (None, 384): (96, 24),
    }.items():
        assert model.layout(*asked).shape == grid
    with pytest.warns(VargenWarning, match="tuned on another area"):
        assert model.layout(512, 512).shape == (32, 32)
    for height, width in ((784, 768), (32, 768), (2048, 2048), (None, 2**20)):
        with pytest.raises(VargenError, match=r"multiples of 32.*768x768, 864x640"):
            model.layout(height, width)
    assert load_model(folders["second"]).layout().shape == (96, 96)


def test_the_folder_name_or_the_user_tells_the_size(folders, tmp_path):
    with pytest.raises(VargenError, match="Give size"):
        load_model(shutil.copytree(folders["first"], tmp_path / "tuned-5120"))
    (tmp_path / "checkpoint-1024").symlink_to(tmp_path / "tuned-5120")
    with pytest.raises(VargenError, match="Give size"):
        load_model(tmp_path / "checkpoint-1024")
    (tmp_path / "link-512").symlink_to(tmp_path / "tuned-5120")
    assert load_model(tmp_path / "link-512").grid == (32, 32)
    named = (tmp_path / "tuned-5120").rename(tmp_path / "Lumina-mGPT-7B-1024")
    model = load_model(named)
    assert model.grid == (64, 64)
    model.condition("beyond the configured context of 4096", None, model.layout())


def test_plain_chameleon_and_missing_codes_are_refused(folders, tmp_path):
    folder = shutil.copytree(folders["first"], tmp_path / "512")
    edit_config(folder, lambda config: config.update(vocab_size=5000))
    with pytest.raises(VargenError, match=r"wrong shape: embed_tokens"):
        load_model(folder)
    weights = load_file(folders["first"] / "model.safetensors")  # the copy is written over
    short = {key: x[:5000].clone() for key, x in weights.items()}
    save_file(short, folder / "model.safetensors")
    with pytest.raises(VargenError, match="at least 8196, for the image codes"):
        load_model(folder)
    per_head = {key: x.repeat(4, 1) for key, x in weights.items() if re.search("[qk]_norm", key)}
    save_file(weights | per_head, folder / "model.safetensors")
    with pytest.raises(VargenError, match="Chameleon or Anole"):
        load_model(folder)
