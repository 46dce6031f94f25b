"""Small models of every family, and digests of what they give the CPU kernel.

As a script it prints the digests of the models that a JSON file lists, so that a test can take
them under another environment.
"""

import hashlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from conformance import synthetic
from family_kit import save_adapter, save_case, save_small_vq, save_text_tokenizer
from PIL import Image
from safetensors.torch import save_file
from small_families import narrow, save_family
from video_kit import save_generator

from vargen import VargenPipeline
from vargen.checkpoints.config_file import Settings
from vargen.engine.backends.cpu.quantisation import quantise_model
from vargen.kernels.cpu.binding import load_kernel
from vargen.models.families import emu3, janus, mar
from vargen.models.families.backbones import Backbone
from vargen.models.families.cosmos import clip_rotations
from vargen.models.transformer.rotary import sequence_rotations
from vargen.tokenizers import kl
from vargen.tokenizers.vqgan import VQShape
from vargen.training.recipe import Recipe
from vargen.training.run import TrainingRun

LANGUAGE = {"vocab_size": 340, "hidden_size": 64, "intermediate_size": 64}
LANGUAGE |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
PHOTOS = Path(__file__).parent / "released" / "44bc734" / "photos"


def _save_llama(folder, config, shapes, special):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(synthetic.state_dict(shapes), folder / "model.safetensors")
    save_text_tokenizer(folder, special)
    return folder


def _save_janus(folder):
    backbone = Backbone(Settings(LANGUAGE, "janus"))
    shapes = janus.generator_shapes(backbone, 256, 8, 32)
    vq = VQShape(widths=(32, 32), blocks=1, latent=16, codes=256)
    shapes |= {f"vq.{key}": shape for key, shape in vq.shapes().items()}
    for ours, stored in (
        ("aligner.0", "gen_aligner.layers.0"),
        ("aligner.1", "gen_aligner.layers.2"),
    ):
        shapes |= {f"{stored}.{x}": shapes.pop(f"{ours}.{x}") for x in ("weight", "bias")}
    config = {"model_type": "janus", "text_config": LANGUAGE}
    config |= {"vision_config": {"num_image_tokens": 36}}
    special = ["<|User|>", "<｜begin▁of▁sentence｜>", "<｜▁pad▁｜>", "<begin_of_image>"]
    return _save_llama(folder, config, shapes, special)


def _save_emu3(folder):
    shapes = emu3.generator_shapes(Backbone(Settings(LANGUAGE, "emu3"), emu3.EMU3_DEFAULTS))
    words = {f"<|visual token {code:06}|>": 270 + code for code in range(64)}
    config = {"model_type": "emu3", "text_config": LANGUAGE, "vocabulary_map": words}
    config |= {"vq_config": {"codebook_size": 64}}
    special = ["<|extra_203|>", "<|extra_200|>", "<|image start|>", "<|image token|>"]
    return _save_llama(folder, config, shapes, special)


def _save_mar(folder, channels, salt=""):
    shapes = mar.stored_shapes(mar.core_config(32, 1, 2, 64), 16, 4, channels, 10, 2, 32)
    weights = synthetic.state_dict(shapes, salt)
    torch.save({"model_ema": weights}, folder / "checkpoint-last.pth")
    autoencoder = synthetic.state_dict(kl.stored_shapes(channels, narrow(16)))
    torch.save({"model": autoencoder}, folder / "kl16.ckpt")
    return folder / "checkpoint-last.pth"


def _save_ctf(folder):
    sizes = {"size": 16, "codes": 16, "width": 48, "layers": 1, "batch_size": 2, "steps": 2}
    sizes |= {"map_channels": 1, "decoder_width": 4, "decoder_blocks": 1, "decoder_steps": 1}
    recipe = Recipe(objective="ctf", cluster_size=4, refiner_layers=1, refiner_steps=2, **sizes)
    TrainingRun(PHOTOS, folder, recipe, torch.device("cpu")).train(lambda *_: None)
    return folder


def save_models(root):
    """By name: the source, the options that open it, and those of a call."""

    def folder(name):
        (root / name).mkdir()
        return root / name

    models = {name: (name, {}, {}) for name in ("mini", "mini-photo", "mini-lpd")}
    save_adapter(root / "lora", "layers.0.out", (192, 192), lora_alpha=0.3)
    models["mini-lora"] = ("mini", {"lora": root / "lora", "precision": "int4"}, {})
    models["ctf"] = (_save_ctf(folder("ctf")), {}, {})
    for name in ("lpd", "rar", "var", "open-magvit2", "lumina", "lumina-2"):
        models[name] = (*save_family(name, folder(name)), {})
    models["rar"][2]["guidance_power"] = 2.75
    for name, size in (("c2i", 96), ("t2i", 80)):
        save_small_vq(folder(name) / f"vq_ds16_{name}.pt")
        path = save_case(f"llamagen_{name}_tiny", root / name / "tiny.pt")
        models[f"llamagen-{name}"] = (path, {"size": size, "heads": 2}, {})
    models["janus"] = (_save_janus(folder("janus")), {}, {})
    models["emu3"] = (_save_emu3(folder("emu3")), {}, {"height": 40, "width": 48})
    models["cosmos"] = (save_generator(folder("cosmos") / "model.pt"), {}, {})
    steps = "steps=6,denoising_steps=4"
    path = _save_mar(folder("mar"), 16)
    models["mar"] = (path, {}, {"method": f"ar:{steps}"})
    other = _save_mar(folder("mar-draft"), 16, "draft")
    models["cspd"] = (path, {}, {"method": f"cspd:{steps},gamma=2,draft={other}"})
    # The kernel's head takes only multiples of 16 channels.
    models["mar-8"] = (_save_mar(folder("mar-8"), 8), *models["mar"][1:])
    return models


def _digest(*tensors):
    arrays = (x.detach().contiguous().numpy() for x in tensors if x is not None and x.numel())
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:16]


def draw(name, pipe, count, **options):
    """That many images' tokens."""
    model, options = pipe.model, {"seed": 0, "output_type": "tokens"} | options
    if name == "cosmos":
        known = torch.arange(count * 24, device="cpu").view(count, 2, 3, 4) * 37
        known[:, 1:] = -1
        return pipe(known_tokens=known, **options).tokens
    if name == "llamagen-t2i":
        return pipe(prompt_embeds=synthetic.noise("caption", [count, 5, 32]), **options).tokens
    return pipe([model.examples[i % len(model.examples)] for i in range(count)], **options).tokens


def tables(name, pipe, tokens):
    """Digests of the kernel's inputs. Most last bits of these would not show in a few images."""
    model, network = pipe.model, pipe.loaded_model
    layout = model.layout(**({"height": 40, "width": 48} if name == "emu3" else {}))
    prompt = synthetic.noise("caption", [50, 32]) if "t2i" in name else None
    with torch.no_grad(), network.computing():
        prompt = (model.examples or [""])[0] if prompt is None else prompt
        prefixes = model.condition(prompt, None, layout).encode()
        embedder = network.embedder(layout)
        found = {
            "prefixes": _digest(*(x for p in prefixes for x in (p.embeddings, p.vectors))),
            "rotations": _digest(model.rotations(layout, 2000)),
            "guidance": _digest(model.guidance_weights(layout, 7.3, 2.75)),
            "embeddings": _digest(embedder.codes.float()),
        }
        for bits in (8, 4):
            found[f"int{bits}"] = _digest(*quantise_model(load_kernel(), model, bits).values())
        if name == "cosmos":  # heads as wide as the published ones have rates that round otherwise
            wide = clip_rotations((2, 40, 64), 128, True), sequence_rotations(9000, 128, 1e6)
            found["published rotations"] = _digest(*wide)
        if name == "var":
            last = torch.arange(layout.starts[-2], layout.length)[None]
            found["embeddings"] = _digest(embedder(tokens[:1, : layout.starts[-2]], last))
        if name in ("janus", "llamagen-c2i"):
            found["code vectors"] = _digest(model.tokenizer.code_vectors())
        if name == "mini-photo":
            noise = synthetic.noise("photo", [128, 128, 3]).mul(40).add(128).byte()
            found["encoded"] = _digest(pipe.encode(Image.fromarray(noise.numpy())))
    return found


@mock.patch.dict(mar._PUBLISHED, {32: (2, 3.0)})  # a drafting model cannot be told its heads
def digests(models, count=2):
    """For each model, those of `tables` and of each image's tokens."""
    found = {}
    for name, (source, options, call) in models.items():
        pipe = VargenPipeline.from_pretrained(
            source, device="cpu", **{"precision": "int8"} | options
        )
        tokens = draw(name, pipe, count, **call)
        parts = tables(name, pipe, tokens) | {
            f"image {i}": _digest(x) for i, x in enumerate(tokens)
        }
        found |= {f"{name}: {part}": digest for part, digest in parts.items()}
    return found


if __name__ == "__main__":
    print(json.dumps(digests(json.loads(Path(sys.argv[1]).read_text()))))
