"""The models that have an alias. Listing them needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

BUNDLED = Path(__file__).parent / "bundled"
MINI_FOLDER = BUNDLED / "mini"
MINI_TYPE = "vargen-mini"


@dataclass(frozen=True)
class Licence:
    """A licence's name, and where to read it."""

    name: str
    url: str


@dataclass(frozen=True)
class Shape:
    """The size of a published transformer."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int


@dataclass(frozen=True)
class Entry:
    """One alias.

    Attributes:
        prompts: `text` or `class`.
        size: Pixels along the side of its default picture.
        parameters: Of the generator, without tokenizers and text encoders.
        download_bytes: An estimate of all that it fetches; the hub tells the exact sizes.
        repo: Its hub id, or None if it is bundled.
        file: The checkpoint, where the repository holds several.
    """

    alias: str
    family: str
    prompts: str
    size: int
    parameters: int
    download_bytes: int
    licence: Licence
    repo: str | None = None
    file: str | None = None
    shape: Shape | None = None

    @property
    def source(self) -> str:
        """Where it comes from. A published model loads by this name too."""
        return "/".join(part for part in (self.repo, self.file) if part) or "bundled"


LLAMAGEN_REPOS = {"class": "FoundationVision/LlamaGen", "text": "peizesun/llamagen_t2i"}
LLAMAGEN_TOKENIZERS = {"class": "vq_ds16_c2i.pt", "text": "vq_ds16_t2i.pt"}
LLAMAGEN_TEXT_ENCODER = "google/flan-t5-xl"

_MINI = Licence("MIT; credit the emoji sets", "the NOTICE file")
_LLAMAGEN = Licence("MIT", "https://github.com/FoundationVision/LlamaGen/blob/main/LICENSE")
_DEEPSEEK = Licence(
    "DeepSeek Model License", "https://github.com/deepseek-ai/Janus/blob/main/LICENSE-MODEL"
)
_EMU3 = Licence("Apache-2.0", "https://huggingface.co/BAAI/Emu3-Gen-hf")

_B = Shape(12, 768, 12, 12, 2048)
_L = Shape(24, 1024, 16, 16, 2816)
_XL = Shape(36, 1280, 20, 20, 3584)
_XXL = Shape(48, 1536, 24, 24, 4096)
_3B = Shape(24, 3200, 32, 32, 8704)


def _llamagen(name: str, file: str, shape: Shape, parameters: int) -> Entry:
    prompts = "text" if file.startswith("t2i") else "class"
    # float32 weights, the VQ-16 tokenizer, and the shard of T5 that holds its encoder.
    download = 4 * parameters + 288_000_000 + (9_450_000_000 if prompts == "text" else 0)
    size, repo = int(name[-3:]), LLAMAGEN_REPOS[prompts]
    alias = f"llamagen-{name}"
    return Entry(
        alias, "llamagen", prompts, size, parameters, download, _LLAMAGEN, repo, file, shape
    )


_ENTRIES = (
    Entry("mini", "mini", "text", 64, 4_800_000, 0, _MINI),
    Entry("mini-lpd", "mini", "text", 64, 4_800_000, 0, _MINI),
    _llamagen("b-256", "c2i_B_256.pt", _B, 110_888_448),
    _llamagen("b-384", "c2i_B_384.pt", _B, 110_888_448),
    _llamagen("l-256", "c2i_L_256.pt", _L, 342_910_976),
    _llamagen("l-384", "c2i_L_384.pt", _L, 342_910_976),
    _llamagen("xl-384", "c2i_XL_384.pt", _XL, 774_699_520),
    _llamagen("xxl-384", "c2i_XXL_384.pt", _XXL, 1_410_972_672),
    _llamagen("3b-384", "c2i_3B_384.pt", _3B, 3_096_659_200),
    _llamagen("xl-t2i-256", "t2i_XL_stage1_256.pt", _XL, 777_678_080),
    _llamagen("xl-t2i-512", "t2i_XL_stage2_512.pt", _XL, 777_678_080),
    Entry(
        alias="janus-pro-1b",
        family="janus",
        prompts="text",
        size=384,
        parameters=1_485_000_000,
        download_bytes=4_180_000_000,
        licence=_DEEPSEEK,
        repo="deepseek-ai/Janus-Pro-1B",
        shape=Shape(24, 2048, 16, 16, 5632),
    ),
    Entry(
        alias="janus-pro-7b",
        family="janus",
        prompts="text",
        size=384,
        parameters=6_592_000_000,
        download_bytes=14_840_000_000,
        licence=_DEEPSEEK,
        repo="deepseek-ai/Janus-Pro-7B",
        shape=Shape(30, 4096, 32, 32, 11008),
    ),
    Entry(
        alias="emu3-gen",
        family="emu3",
        prompts="text",
        size=720,
        parameters=8_492_000_000,
        download_bytes=35_000_000_000,
        licence=_EMU3,
        repo="BAAI/Emu3-Gen-hf",
        shape=Shape(32, 4096, 32, 8, 14336),
    ),
)
CATALOG = {entry.alias: entry for entry in _ENTRIES}


def find_entry(name: str) -> Entry | None:
    """The entry with that alias or source on the hub, in any letter case."""
    for entry in CATALOG.values():
        if name.lower() == entry.alias or (entry.repo and name.lower() == entry.source.lower()):
            return entry
    return None


def licence_of(repo: str) -> Licence | None:
    """The licence of a hub repository that the catalog knows."""
    return next((entry.licence for entry in CATALOG.values() if entry.repo == repo), None)


def format_bytes(count: float) -> str:
    """A size in decimal megabytes or gigabytes."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
