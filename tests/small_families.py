"""A small model of each family, with its tokenizer beside it under the published name."""

import json

import torch
from conformance import synthetic
from family_kit import read_case, save_case, save_small_vq, save_text_tokenizer, save_weights
from safetensors.torch import save_file

from vargen.tokenizers import lookup_free, maskgit, multi_scale, taming
from vargen.tokenizers.convolutional import Levels

LUMINA_WORDS = ["<s>", "<|endoftext|>", "<racm3:break>", "<image>", "<reserved08706>"]
LUMINA_WORDS += [f"<reserved{number:05}>" for number in range(8799, 8840)]


def narrow(latent, levels=5):
    return Levels((32,) * levels, 1, latent)


def save_lumina(folder, version, **changes):
    """Real ids for the codes, in the layout of Lumina-mGPT's repositories."""
    words = 8200 if version == 1 else 171384
    config = {"model_type": "chameleon", "vocab_size": words, "hidden_size": 32}
    config |= {"intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 4, "model_parallel_size": 1} | changes
    (folder / "config.json").write_text(json.dumps(config))
    keys, norm = 8 * config["num_key_value_heads"], (config["model_parallel_size"], 8)
    layer = {f"self_attn.{x}_proj.weight": (32 if x in "qo" else keys, 32) for x in "qkvo"}
    layer |= {f"self_attn.{x}_norm.{kind}": norm for x in "qk" for kind in ("weight", "bias")}
    layer |= {"mlp.gate_proj.weight": (48, 32), "mlp.up_proj.weight": (48, 32)}
    layer |= {"mlp.down_proj.weight": (32, 48)}
    layer |= {f"{x}_layernorm.weight": (32,) for x in ("input", "post_attention")}
    shapes = {f"model.layers.{i}.{key}": shape for key, shape in layer.items() for i in range(2)}
    shapes |= {"model.embed_tokens.weight": (words, 32), "lm_head.weight": (words, 32)}
    shapes |= {"model.norm.weight": (32,), "model.vqmodel.quant_conv.bias": (4,)}
    weights = synthetic.state_dict(shapes)
    for key in (key for key in weights if key.endswith(("q_norm.weight", "k_norm.weight"))):
        weights[key] += 1
    save_file(weights, folder / "model.safetensors")
    save_text_tokenizer(folder, LUMINA_WORDS)
    if version == 1:
        vq, name = taming.stored_shapes(narrow(16), 8192, spatial=False), "vqgan.ckpt"
    else:
        vq, name = taming.stored_shapes(narrow(4, 4), 16384, spatial=True), "movqgan_270M.ckpt"
        special = {"bos_token": None, "eos_token": {"content": "<|endoftext|>"}}
        (folder / "tokenizer_config.json").write_text(json.dumps(special))
    torch.save({"state_dict": synthetic.state_dict(vq)}, folder / name)
    return folder


def save_family(family, folder):
    """Returns the model's path, and the options that open it."""
    if family.startswith("lumina"):
        return save_lumina(folder, 1 + family.endswith("2")), {
            "size": 64 if family == "lumina" else 32
        }
    if family == "lpd":
        save_small_vq(folder / "vq_ds16_c2i.pt")
        return save_case("lpd_tiny", folder / "tiny.pth"), {}
    if family == "rar":
        vq = synthetic.state_dict(maskgit.stored_shapes(narrow(16), 64))
        torch.save(vq, folder / "maskgit-vqgan-imagenet-f16-256.bin")
        return save_weights(read_case("rar_tiny")[0], folder / "tiny.bin"), {}
    if family == "var":
        vq = synthetic.state_dict(multi_scale.stored_shapes(narrow(8), 32))
        torch.save(vq, folder / "vae_ch160v4096z32.pth")
        for name, file in (("code_tiny", "var_d16.pth"), ("var_tiny", "tiny.pth")):
            shapes = read_case(name)[0]["shapes"]
            width, sides = shapes["pos_start"][-1], torch.tensor([1, 2, 2, 3, 3, 4, 4, 5, 6])
            levels = torch.repeat_interleave(sides.square())[None]
            shapes |= {"pos_1LC": (*levels.shape, width), "lvl_embed.weight": (len(sides), width)}
            torch.save(synthetic.state_dict(shapes) | {"lvl_1L": levels}, folder / file)
        return folder / "tiny.pth", {}
    parts = {
        "transformer": read_case("magvit2_tiny")[0]["shapes"],
        "first_stage_model": lookup_free.stored_shapes(narrow(11)),
    }
    shapes = {f"{part}.{key}": shape for part in parts for key, shape in parts[part].items()}
    torch.save({"state_dict": synthetic.state_dict(shapes)}, folder / "tiny.ckpt")
    return folder / "tiny.ckpt", {"size": 96, "heads": 2}
