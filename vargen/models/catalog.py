"""The families that come with vargen, each with its aliases. Listing them needs no torch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from vargen.checkpoints.licences import Licence
from vargen.models.family import (
    CATALOG,
    TOKENIZERS,
    Entry,
    Family,
    Shape,
    TokenizerFile,
    find_entry,
    register_family,
)

__all__ = ["BUNDLED", "CATALOG", "MINI_FOLDER", "MINI_TYPE", "TOKENIZERS", "Entry", "find_entry"]

BUNDLED = Path(__file__).resolve().parent / "bundled"
MINI_FOLDER = BUNDLED / "mini"
MINI_TYPE = "vargen-mini"

_B = Shape(12, 768, 12, 12, 2048)
_L = Shape(24, 1024, 16, 16, 2816)
_XL = Shape(36, 1280, 20, 20, 3584)
_XXL = Shape(48, 1536, 24, 24, 4096)
_3B = Shape(24, 3200, 32, 32, 8704)
_7B = Shape(32, 4096, 32, 32, 11008)


_MINI = Licence("MIT; credit the emoji sets", "the NOTICE file")
_PHOTO = Licence("MIT; credit CIFAR-10", "the NOTICE file")
register_family(
    Family(
        "mini",
        [
            Entry("mini", "mini", "text", 64, 4_800_000, 0, _MINI),
            Entry("mini-lpd", "mini", "text", 64, 4_800_000, 0, _MINI),
            Entry("mini-photo", "mini", "text", 64, 2_240_000, 0, _PHOTO),
            Entry("mini-photo-2", "mini", "text", 64, 4_010_000, 0, _PHOTO),
        ],
        model_types=(MINI_TYPE,),
        open_folder="vargen.models.families.mini:open_folder",
        layouts=(("codes", "positions", "layers.0.qkv.weight"),),
        companions=("words.safetensors", "tokenizer.safetensors"),
    )
)

_LLAMAGEN = Licence("MIT", "https://github.com/FoundationVision/LlamaGen/blob/main/LICENSE")
_REPOS = {"class": "FoundationVision/LlamaGen", "text": "peizesun/llamagen_t2i"}
_VQ16_BYTES = 288_000_000


def _llamagen(name: str, file: str, shape: Shape, parameters: int) -> Entry:
    prompts = "text" if file.startswith("t2i") else "class"
    # float32 weights, the VQ-16 tokenizer, and the shard of T5 that holds its encoder.
    download = 4 * parameters + _VQ16_BYTES
    download += 9_450_000_000 if prompts == "text" else 0
    size, repo = int(name[-3:]), _REPOS[prompts]
    alias = f"llamagen-{name}"
    return Entry(
        alias, "llamagen", prompts, size, parameters, download, _LLAMAGEN, repo, file, shape
    )


register_family(
    Family(
        "LlamaGen",
        [
            _llamagen("b-256", "c2i_B_256.pt", _B, 110_888_448),
            _llamagen("b-384", "c2i_B_384.pt", _B, 110_888_448),
            _llamagen("l-256", "c2i_L_256.pt", _L, 342_910_976),
            _llamagen("l-384", "c2i_L_384.pt", _L, 342_910_976),
            _llamagen("xl-384", "c2i_XL_384.pt", _XL, 774_699_520),
            _llamagen("xxl-384", "c2i_XXL_384.pt", _XXL, 1_410_972_672),
            _llamagen("3b-384", "c2i_3B_384.pt", _3B, 3_096_659_200),
            _llamagen("xl-t2i-256", "t2i_XL_stage1_256.pt", _XL, 777_678_080),
            _llamagen("xl-t2i-512", "t2i_XL_stage2_512.pt", _XL, 777_678_080),
        ],
        keys=("tok_embeddings.weight",),
        open_file="vargen.models.families.llamagen_files:open_file",
        twin="vargen.models.families.llamagen_files:twin",
        tokenizers={
            "llamagen-class": TokenizerFile(_REPOS["class"], "vq_ds16_c2i.pt", 16384, _VQ16_BYTES),
            "llamagen-text": TokenizerFile(_REPOS["text"], "vq_ds16_t2i.pt", 16384, _VQ16_BYTES),
        },
        reads_text_encoder=True,
    )
)

_DEEPSEEK = Licence(
    "DeepSeek Model License", "https://github.com/deepseek-ai/Janus/blob/main/LICENSE-MODEL"
)


def _janus(name: str, shape: Shape, parameters: int, download: int) -> Entry:
    source = (_DEEPSEEK, f"deepseek-ai/Janus-Pro-{name}", None, shape)
    return Entry(f"janus-pro-{name.lower()}", "janus", "text", 384, parameters, download, *source)


register_family(
    Family(
        "Janus-Pro",
        [
            _janus("1B", Shape(24, 2048, 16, 16, 5632), 1_485_000_000, 4_180_000_000),
            _janus("7B", Shape(30, 4096, 32, 32, 11008), 6_592_000_000, 14_840_000_000),
        ],
        model_types=("janus", "multi_modality"),
        open_folder="vargen.models.families.janus:open_folder",
        twin="vargen.models.families.janus:twin",
        layouts=(
            ("gen_head.", "language_model.model.norm."),
            ("model.generation_head.", "model.language_model.norm."),
        ),
        companions=("tokenizer.json", "special_tokens_map.json"),
    )
)

_EMU3 = (
    Licence("Apache-2.0", "https://huggingface.co/BAAI/Emu3-Gen-hf"),
    "BAAI/Emu3-Gen-hf",
    None,
    Shape(32, 4096, 32, 8, 14336),
)
register_family(
    Family(
        "Emu3",
        [Entry("emu3-gen", "emu3", "text", 720, 8_492_000_000, 35_000_000_000, *_EMU3)],
        model_types=("emu3",),
        open_folder="vargen.models.families.emu3:open_folder",
        twin="vargen.models.families.emu3:twin",
        layouts=(("text_model.model.layers.", "vqmodel."), ("model.text_model.", "model.vqmodel.")),
        companions=("tokenizer.json",),
    )
)

LANGUAGE_MODELS = Family(
    "transformers",
    model_types=("llama", "mistral", "qwen2", "qwen3", "gpt2"),
    open_folder="vargen.models.causal_lm.opening:open_folder",
)
register_family(LANGUAGE_MODELS)

GLM_COMPONENT = "vision_language_encoder"
_GLM = (
    Licence("MIT", "https://huggingface.co/zai-org/GLM-Image"),
    "zai-org/GLM-Image",
    None,
    Shape(40, 4096, 32, 2, 13696),
)
register_family(
    Family(
        "GLM-Image",
        [Entry("glm-image", "glm-image", "text", 1024, 8_914_788_352, 35_000_000_000, *_GLM)],
        model_types=("glm_image",),
        open_folder="vargen.models.families.glm_image:open_folder",
        twin="vargen.models.families.glm_image:twin",
        config=f"{GLM_COMPONENT}/config.json",
    )
)

_LUMINA = Licence("Chameleon, research only", "https://github.com/facebookresearch/chameleon")
_LUMINA_2 = Licence("Apache-2.0", "https://github.com/Alpha-VLLM/Lumina-mGPT-2.0")
_LUMINA_VQS = {
    # Meta hands this file out by request. Anole's authors publish it with their model.
    "lumina": TokenizerFile("GAIR/Anole-7b-v0.1", "tokenizer/vqgan.ckpt", 8192, 280_000_000),
    "lumina-2": TokenizerFile("ai-forever/MoVQGAN", "movqgan_270M.ckpt", 16384, 1_080_000_000),
}


def _lumina(name: str, size: int, shape: Shape, parameters: int) -> Entry:
    family, licence = ("lumina-2", _LUMINA_2) if name.startswith("2.0") else ("lumina", _LUMINA)
    download = 2 * parameters + _LUMINA_VQS[family].download_bytes
    source = (licence, f"Alpha-VLLM/Lumina-mGPT-{name}", None, shape)
    return Entry(f"lumina-mgpt-{name.lower()}", family, "text", size, parameters, download, *source)


register_family(
    Family(
        "Lumina-mGPT",
        [
            _lumina("7B-512", 512, _7B, 7_013_000_000),
            _lumina("7B-768", 768, _7B, 7_013_000_000),
            _lumina("7B-768-Omni", 768, _7B, 7_013_000_000),
            _lumina("7B-1024", 1024, _7B, 7_013_000_000),
            _lumina("34B-512", 512, Shape(48, 8192, 64, 8, 22016), 34_293_000_000),
            _lumina("2.0", 768, _7B, 7_880_000_000),
            _lumina("2.0-Omni", 768, _7B, 7_880_000_000),
        ],
        model_types=("chameleon",),
        open_folder="vargen.models.families.lumina:open_lumina",
        twin="vargen.models.families.lumina:twin",
        tokenizers=_LUMINA_VQS,
        layouts=(("model.layers.0.self_attn.q_norm.bias", "lm_head.weight"),),
        companions=("tokenizer.json", "tokenizer_config.json"),
    )
)

_LPD = Licence("MIT", "https://github.com/mit-han-lab/lpd")


def _lpd(name: str, layers: int, width: int, parameters: int) -> Entry:
    stem = f"lpd_{name}".replace("-", "_")
    download = 4 * parameters + _VQ16_BYTES
    shape = Shape(layers, width, width // 64, width // 64, 4 * width)
    source = (_LPD, f"mit-han-lab/{stem}", f"{stem}.pth", shape)
    return Entry(f"lpd-{name}", "lpd", "class", int(name[-3:]), parameters, download, *source)


register_family(
    Family(
        "LPD",
        [
            _lpd("l-256", 24, 1024, 337_157_120),
            _lpd("xl-256", 36, 1280, 751_947_520),
            _lpd("xxl-256", 48, 1536, 1_412_184_576),
            _lpd("l-512", 24, 1024, 337_943_552),
            _lpd("xl-512", 36, 1280, 752_930_560),
        ],
        keys=("fake_latent",),
        open_file="vargen.models.families.lpd:LPD",
        twin="vargen.models.families.lpd:twin",
    )
)

_RAR = Licence("research only", "https://github.com/bytedance/1d-tokenizer")
_RAR_VQ = TokenizerFile(
    "fun-research/TiTok", "maskgit-vqgan-imagenet-f16-256.bin", 1024, 218_000_000
)


def _rar(name: str, layers: int, width: int, ffn_width: int, parameters: int) -> Entry:
    download = 4 * parameters + _RAR_VQ.download_bytes
    source = (_RAR, "yucornetto/RAR", f"rar_{name}.bin", Shape(layers, width, 16, 16, ffn_width))
    return Entry(f"rar-{name}", "rar", "class", 256, parameters, download, *source)


register_family(
    Family(
        "RAR",
        [
            _rar("b", 24, 768, 3072, 260_923_648),
            _rar("l", 24, 1024, 4096, 461_668_352),
            _rar("xl", 32, 1280, 5120, 955_425_024),
            _rar("xxl", 40, 1408, 6144, 1_498_520_704),
        ],
        keys=("target_aware_pos_embed",),
        open_file="vargen.models.families.rar:RAR",
        twin="vargen.models.families.rar:twin",
        tokenizers={"rar": _RAR_VQ},
    )
)

_MAGVIT2 = Licence("Apache-2.0", "https://github.com/TencentARC/SEED-Voken")
_MAGVIT2_VQ = TokenizerFile(
    "TencentARC/Open-MAGVIT2-Tokenizer-256-resolution", "imagenet_256_L.ckpt", 2**18, 460_000_000
)


def _magvit2(name: str, shape: Shape, parameters: int) -> Entry:
    family, repo = "open-magvit2", f"TencentARC/Open-MAGVIT2-AR-{name}-256-resolution"
    download = 4 * parameters + _MAGVIT2_VQ.download_bytes
    source = (_MAGVIT2, repo, f"AR_256_{name}.ckpt", shape)
    return Entry(f"{family}-{name.lower()}", family, "class", 256, parameters, download, *source)


register_family(
    Family(
        "Open-MAGVIT2",
        [
            _magvit2("B", _L, 343_570_432),
            _magvit2("L", _XL, 804_362_240),
            _magvit2("XL", _XXL, 1_486_679_040),
        ],
        keys=("pre_emb.weight",),
        open_file="vargen.models.families.magvit2:OpenMagvit2",
        twin="vargen.models.families.magvit2:twin",
        tokenizers={"open-magvit2": _MAGVIT2_VQ},
    )
)

_VAR = Licence("MIT", "https://github.com/FoundationVision/VAR")
_VAR_VQ = TokenizerFile("FoundationVision/var", "vae_ch160v4096z32.pth", 4096, 436_000_000)


def _var(depth: int, size: int, parameters: int) -> Entry:
    download = 4 * parameters + _VAR_VQ.download_bytes
    shape = Shape(depth, 64 * depth, depth, depth, 256 * depth)
    source = (_VAR, "FoundationVision/var", f"var_d{depth}.pth", shape)
    return Entry(f"var-d{depth}", "var", "class", size, parameters, download, *source)


register_family(
    Family(
        "VAR",
        [
            _var(16, 256, 310_283_520),
            _var(20, 256, 600_917_136),
            _var(24, 256, 1_033_399_360),
            _var(30, 256, 2_010_020_356),
            _var(36, 512, 2_353_893_904),
        ],
        keys=("pos_1LC",),
        open_file="vargen.models.families.var:VAR",
        twin="vargen.models.families.var:twin",
        tokenizers={"var": _VAR_VQ},
    )
)

_MAR = Licence("MIT", "https://github.com/LTH14/mar")
_KL16 = TokenizerFile("jadechoghari/mar", "kl16.safetensors", 16, 266_000_000)


def _mar(name: str, layers: int, width: int, heads: int, parameters: int) -> Entry:
    download, shape = (
        4 * parameters + _KL16.download_bytes,
        Shape(layers, width, heads, heads, 4 * width),
    )
    source = (_MAR, _KL16.repo, f"mar-{name}.safetensors", shape)
    return Entry(f"mar-{name}", "mar", "class", 256, parameters, download, *source)


register_family(
    Family(
        "MAR",
        [
            # The hub's mar-base.safetensors is reported to lack the EMA weights, which this has.
            replace(
                _mar("base", 12, 768, 12, 207_924_768),
                file="checkpoint-last.pth",
                revision="773c9bdcd98740c7b876ce0d66f684a0e2468990",
                download_bytes=1_660_000_000 + _KL16.download_bytes,
            ),
            _mar("large", 16, 1024, 16, 478_326_304),
            _mar("huge", 20, 1280, 16, 942_403_104),
        ],
        keys=("fake_latent", "diffloss.net."),
        open_file="vargen.models.families.mar:MAR",
        twin="vargen.models.families.mar:twin",
        tokenizers={"mar": _KL16},
        open_tokenizer="vargen.tokenizers.kl:load_autoencoder",
        prefers_ema=True,
    )
)

_NVIDIA = Licence(
    "NVIDIA Open Model License", "https://huggingface.co/nvidia/Cosmos-1.0-Autoregressive-4B"
)
_DV = {
    f"cosmos-{half}": TokenizerFile(
        "nvidia/Cosmos-1.0-Tokenizer-DV8x16x16", f"{half}.jit", 64_000, download
    )
    for half, download in (("encoder", 92_000_000), ("decoder", 130_000_000))
}


def _cosmos(name: str, layers: int, width: int, parameters: int) -> Entry:
    download = 2 * parameters + sum(half.download_bytes for half in _DV.values())
    repo, shape = f"nvidia/Cosmos-1.0-Autoregressive-{name}", Shape(layers, width, 32, 8, 14336)
    source = (_NVIDIA, repo, "model.pt", shape)
    return Entry(f"cosmos-{name.lower()}", "cosmos", "frames", 640, parameters, download, *source)


register_family(
    Family(
        "Cosmos",
        [_cosmos("4B", 16, 4096, 4_014_088_192), _cosmos("12B", 40, 5120, 11_560_975_360)],
        keys=("tok_embeddings.weight", "layers.0.attention.q_norm.weight"),
        open_file="vargen.models.families.cosmos:Cosmos",
        twin="vargen.models.families.cosmos:twin",
        tokenizers=_DV,
        open_tokenizer="vargen.tokenizers.cosmos_dv:load_video_tokenizer",
    )
)
