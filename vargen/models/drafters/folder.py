"""A drafter's folder, and the record in it of the model that it was trained for."""

from __future__ import annotations

import hashlib
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vargen.checkpoints.checkpoint import open_checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import Folder
from vargen.models.base import Model
from vargen.models.drafters.corrector import CorrectorConfig, CorrectorNetwork
from vargen.models.drafters.lookup import LookupConfig, LookupNetwork
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import check_version, read_json, write_bytes, write_json

DRAFTER_TYPE = "vargen-drafter"
FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
STATE_FILE = "drafter-state.pt"
SHAPE = ("width", "layers", "heads", "ffn_width", "vocab_size")
MAX_SIZES = {"ffn_width": 2**20, "blocks": 64, "rank": 2**16}

Drafter = CorrectorNetwork | LookupNetwork  # of format 2, and of format 1


def shape_of(model: Model) -> dict[str, int]:
    """The sizes that tell one model from another."""
    return {key: getattr(model.core, key) for key in SHAPE}


def fingerprint(model: Model, prefix: str = "layers.0.") -> str:
    """Names a model by its weights with this prefix, the same in float32 and in bfloat16."""
    digests: dict[str, bytes] = {}
    wanted = {name for name in model.core.shapes() if name.startswith(prefix)}
    for name, weight in model.core_weights():
        if name in wanted:
            bits = weight.bfloat16().contiguous().view(torch.int16).numpy()
            digests[name] = hashlib.sha256(bits.tobytes()).digest()
            if len(digests) == len(wanted):
                break
    return hashlib.sha256(b"".join(digests[name] for name in sorted(wanted))).hexdigest()[:16]


@dataclass(frozen=True)
class Target:
    """The model that a drafter imitates."""

    name: str
    shape: dict[str, int]
    grid: list[int]
    fingerprint: str

    @staticmethod
    def of(model: Model) -> Target:
        """Describe a model. Its name is kept without the folders above it."""
        name = Path(model.name).name if Path(model.name).is_absolute() else model.name
        return Target(name, shape_of(model), list(model.grid), fingerprint(model))

    def is_met_by(self, model: Model) -> bool:
        """Whether a model has these very weights."""
        fits = model.kind == "raster" and shape_of(model) == self.shape
        return fits and fingerprint(model) == self.fingerprint

    def check(self, model: Model, drafter: str) -> None:
        """Refuse another model, and warn about other weights of the same shape."""
        if self.is_met_by(model):
            return
        if shape_of(model) != self.shape or list(model.grid) != self.grid:
            raise self.refusal(model, drafter)
        warn_of_other_weights(drafter, self.name, model.name)

    def refusal(self, model: Model, drafter: str) -> VargenError:
        """For a model of another shape."""
        return VargenError(
            f"{drafter} is a drafter for {self.name}, and {model.name} is another model. "
            "Train one for it with `vargen train-drafter`, or omit draft."
        )


def warn_of_other_weights(drafter: str, trained_for: str, model: str) -> None:
    """Say that a drafter fits a model which it has never seen."""
    warnings.warn(
        f"{drafter} was trained for {trained_for}, and {model} has other weights, so fewer drafts "
        "will be accepted. Train one for it with `vargen train-drafter`.",
        VargenWarning,
        stacklevel=2,
    )


def save_drafter(
    folder: Path, network: CorrectorNetwork, target: Target, training: dict[str, Any], **more: Any
) -> None:
    """Write a drafter, in float16. The config goes last, as it marks the folder as a drafter."""
    limit = torch.finfo(torch.float16).max
    halves = {
        key: weight.detach().cpu().clamp(-limit, limit).half().contiguous()
        for key, weight in network.state_dict().items()
    }
    write_bytes(folder / WEIGHTS_FILE, safetensors.torch.save(halves))
    header = {"model_type": DRAFTER_TYPE, "format_version": FORMAT_VERSION}
    sizes = {key: getattr(network.config, key) for key in (*MAX_SIZES, "reads_prompt")}
    about = {"target": asdict(target), "training": training} | more
    write_json(folder / CONFIG_FILE, header | sizes | about)


def read_config(path: Path) -> tuple[CorrectorConfig | LookupConfig, Target]:
    """Read and check a drafter's config.json."""
    record = read_json(path)
    check_version(record, FORMAT_VERSION, path)
    settings = Settings(record, str(path))
    target = settings.section("target")

    def size(within: Settings, key: str, most: int = 2**20) -> int:
        if within.get(key) is None or within.number(key, 1) > most:
            raise within.invalid(key, f"a whole number from 1 to {most}")
        return within.number(key, 1)

    for key, kind in (("name", str), ("fingerprint", str), ("grid", list)):
        if not isinstance(target.get(key), kind):
            raise target.invalid(key, "text" if kind is str else "a list")
    shape = {key: size(target.section("shape"), key) for key in SHAPE}
    found = Target(target.get("name"), shape, target.get("grid"), target.get("fingerprint"))
    ffn_width, blocks = (size(settings, key, MAX_SIZES[key]) for key in ("ffn_width", "blocks"))
    if record["format_version"] == 1:
        return LookupConfig(shape["width"], ffn_width, blocks), found
    if not isinstance(reads_prompt := settings.get("reads_prompt"), bool):
        raise settings.invalid("reads_prompt", "true or false")
    own = (ffn_width, blocks, size(settings, "rank", MAX_SIZES["rank"]), reads_prompt)
    return CorrectorConfig(shape["width"], shape["vocab_size"], *own), found


def open_drafter(folder: Folder, name: str, model: Model, file: str = "") -> Drafter:
    """Read a drafter of either format, in float32, if it suits the model."""
    if file == STATE_FILE:  # whose weights are for states of unit size
        raise VargenError(f"{name} is the state of a drafter's training. Name its folder instead.")
    config, target = read_config(folder.file(CONFIG_FILE))
    network: Drafter
    with torch.device("meta"):
        if isinstance(config, LookupConfig):
            network = LookupNetwork(config)
        elif config.reads_prompt == model.prompts_every_position:
            network = CorrectorNetwork(config)
        else:
            raise target.refusal(model, name)
    target.check(model, name)
    return open_checkpoint(folder.file(file or WEIGHTS_FILE)).fill(network)
