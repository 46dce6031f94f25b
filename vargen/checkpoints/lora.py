"""LoRA adapters as PEFT saves them (Hu et al., arXiv 2106.09685), merged as weights are read."""

from __future__ import annotations

import hashlib
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import Checkpoint, open_checkpoint
from vargen.checkpoints.config_file import Settings
from vargen.checkpoints.sources import locate
from vargen.checkpoints.weight_files import InMemory, Weight
from vargen.utils.errors import VargenError, quoted, some
from vargen.utils.files import read_json
from vargen.utils.sampling import check_number

CONFIG = "adapter_config.json"
NO_ADAPTER = "none"  # as `lora`
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# With diffusers' names, whose files carry no such config.
ADAPTER_FILES = (*WEIGHTS, "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
APART = "non_lora_trainables.bin"  # where LLaVA's trainer saves the layers that it trained whole
BLOCK = 2**22  # elements merged at a time, in float64
# A layer, and which of its tensors. A state dict that PEFT did not save has the adapter's name too.
_KEY = re.compile(
    r"(?P<layer>.+?)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?"
    r"\.?(?P<kind>weight|bias|)"
)
# In a state dict that PEFT did not save, a module that was trained whole lies beside its original.
_TRAINED_COPY = re.compile(r"^base_model\.model\.|(?<=\.)modules_to_save\.default\.")
# Variants that are no sum of the base weights and a product.
_VARIANTS = re.compile(
    r"alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices"
    r"|use_(?!dora$|rslora$)\w+|(?!eva_|runtime_)\w+_config"
)
_UNGATHERED = "Save it again after training; under FSDP or DeepSpeed, gather its weights first."
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True, eq=False)
class _Merged:
    """`base + up @ down`, each row then brought to its `magnitude` if there is one (DoRA).

    Attributes:
        by_column: The magnitudes are those of the columns, as for a table of embeddings.
    """

    base: Weight
    up: Tensor
    down: Tensor
    magnitude: Tensor | None = None
    by_column: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, start: int, stop: int) -> Tensor:
        width = self.down.shape[1]
        first, last = start // width, -(-stop // width)
        merged = torch.empty(last - first, width, dtype=torch.float32)
        for low, high, rows in self._sums(first, last):
            if self.magnitude is not None and self.by_column:
                rows *= self.magnitude / self.norms
            elif self.magnitude is not None:
                rows *= self.magnitude[low:high, None] / rows.norm(dim=1, keepdim=True)
            merged[low - first : high - first] = rows
        return merged.flatten()[start - first * width : stop - first * width]

    def _sums(self, first: int, last: int) -> Iterator[tuple[int, int, Tensor]]:
        # In float64, so that the rounded result does not depend on how a machine orders its sums.
        down, width = self.down.double(), self.down.shape[1]
        for low in range(first, last, step := max(BLOCK // width, 1)):
            high = min(low + step, last)
            rows = self.base.read(low * width, high * width).view(-1, width).double()
            yield low, high, rows.addmm_(self.up[low:high].double(), down)

    @cached_property
    def norms(self) -> Tensor:
        """Of the sum's rows or columns, whichever have the magnitudes."""
        blocks = (rows for *_, rows in self._sums(0, self.shape[0]))
        if self.by_column:
            return torch.stack([rows.square().sum(0) for rows in blocks]).sum(0).sqrt()
        return torch.cat([rows.norm(dim=1) for rows in blocks])


def _changes(weight: Weight, base: Weight) -> bool:
    """Whether an adapted weight differs from the model's own by more than a trainer's rounding."""
    if isinstance(weight, _Merged):
        if weight.up.any() and weight.down.any():
            return True
        if (magnitude := weight.magnitude) is not None:
            rounding = max(torch.finfo(magnitude.dtype).eps, 1e-5)
            if not magnitude.double().allclose(weight.norms, rtol=rounding):
                return True
        return _changes(weight.base, base)
    if weight is base:
        return False
    new = weight.read(0, count := math.prod(base.shape))
    return not new.equal(base.read(0, count).to(new.dtype))


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's tensors, in memory: a trainer may overwrite its file meanwhile.

    Attributes:
        source: The path or hub id that opens it again.
        digest: Of its tensors and the settings that act on them, whatever the file's format.
        scale: Multiplies each low-rank product.
        apart: The names of the parameters in the `APART` beside it, which cannot be merged.
    """

    source: str
    config: Settings
    tensors: Mapping[str, Tensor]
    digest: str
    scale: float
    apart: Sequence[str] = ()

    def merged(self, base: Checkpoint, stored_key: Callable[[str], str | None]) -> Checkpoint:
        """`base` with this adapter. It has no `files`, so no cache mistakes it for them.

        Args:
            stored_key: From a parameter's name to its key in `base`; None if drawing ignores it.
        """
        weights, used = dict(base.weights), False
        layers: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self.tensors.items():
            if ".original_module." in key:
                continue
            name = _TRAINED_COPY.sub("", key)
            if found := _KEY.fullmatch(name):
                layers.setdefault(found["layer"], {})[found["part"] + found["kind"]] = tensor
            elif "lora_" in name:
                raise self._misfit(f"{key} is no LoRA weight")
            elif (ours := stored_key(name := name.replace(".base_layer.", "."))) is not None:
                # Trained whole: `bias`, or the parameters and buffers of `modules_to_save`.
                if ours not in weights:
                    raise self._misfit(f"the model has no {name}")
                self._check(name, tensor.shape, weights[ours].shape)
                weights[ours], used = InMemory(tuple(tensor.shape), tensor), True
        for layer, parts in layers.items():
            if (ours := stored_key(f"{layer}.weight")) is not None:
                self._merge(weights, ours.removesuffix("weight"), layer, parts)
                used = True
        if not used:
            raise self._misfit("it changes only layers that take no part in drawing")
        if left := [name for name in self.apart if stored_key(name) is not None]:
            raise VargenError(
                f"{APART} beside the adapter {self.source} holds layers that were trained with it: "
                f"{some(left, 3)}. Merge both into the weights, and name that as the model."
            )
        if self.scale and not any(_changes(x, base.weights[key]) for key, x in weights.items()):
            raise VargenError(
                f"The adapter {self.source} changes nothing: its products are all zero, as before "
                f"training. {_UNGATHERED}"
            )
        return Checkpoint(f"{base.source} with {self.source}", weights)

    def _merge(
        self, weights: dict[str, Weight], stem: str, layer: str, parts: dict[str, Tensor]
    ) -> None:
        def stored(kind: str) -> Weight:
            if stem + kind not in weights:
                raise self._misfit(f"the model has no {layer}.{kind}")
            return weights[stem + kind]

        base = stored("weight")
        extras = {key.removesuffix("weight"): tensor for key, tensor in parts.items()}
        if table := extras.keys() - {"magnitude_vector"} == {"embedding_A", "embedding_B"}:
            up, down = extras["embedding_A"].mT, extras["embedding_B"].mT
        elif {"A", "B"} <= extras.keys() <= {"A", "B", "Bbias", "magnitude_vector"}:
            up, down = extras["B"], extras["A"]
        else:
            raise self._misfit(f"{layer} has {', '.join(parts)}, which cannot be merged")
        rank = down.shape[0] if down.ndim > 1 else 0
        self._check(layer, (*up.shape[:1], *down.shape[1:]), base.shape)
        self._check(layer, (up.numel(), rank > 0), (base.shape[0] * rank, True))
        factor = self._factor(layer, rank)
        if (magnitude := extras.get("magnitude_vector")) is not None:
            self._check(layer, (magnitude := magnitude.flatten()).shape, (base.shape[table],))
        up = up.flatten(1).double() * factor
        weights[stem + "weight"] = _Merged(base, up, down.flatten(1), magnitude, table)
        if (bias := extras.get("Bbias")) is not None:
            self._check(layer, bias.shape, stored("bias").shape)
            scale = torch.tensor([[factor]], dtype=torch.float32)
            weights[stem + "bias"] = _Merged(stored("bias"), scale, bias[None])

    def _patterns(self, layer: str) -> list[str]:
        """The keys of `alpha_pattern` that match a layer. The first one counts."""
        keys = self.config.section("alpha_pattern").values
        try:
            return [key for key in keys if re.fullmatch(rf"(.*\.)?({key})", layer)]
        except re.error as error:
            raise self.config.invalid("alpha_pattern", "regular expressions as keys") from error

    def _factor(self, layer: str, rank: int) -> float:
        patterns, own = self.config.section("alpha_pattern"), self._patterns(layer)
        alpha = patterns.number(own[0], 8.0) if own else self.config.number("lora_alpha", 8.0)
        return self.scale * alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _check(self, layer: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if tuple(found) != tuple(wanted):
            raise self._misfit(f"{layer} is {list(found)}, not {list(wanted)}")

    def _misfit(self, reason: str) -> VargenError:
        trained = self.config.get("base_model_name_or_path")
        return VargenError(
            f"The adapter {self.source} does not fit the model: {reason}. Use it with the model "
            f"that it was trained on{f', {quoted(trained, 200)}' if trained else ''}."
        )


def read_adapter(
    source: str | Path,
    scale: float = 1.0,
    weight_name: str | None = None,
    access: Access = DEFAULT_ACCESS,
) -> Adapter:
    """Read PEFT's folder, a weights file in it, or either on the hub."""
    scale = check_number("The adapter's scale", scale, -100, 100)
    source = f"{source}/{weight_name}" if weight_name else str(source)
    folder, file = locate(source, access)
    place = posixpath.dirname(file or "")
    fresh = folder.at_hand(posixpath.join(place, CONFIG)) is None
    path = folder.optional(posixpath.join(place, CONFIG))
    if path is None:
        raise VargenError(
            f"{folder.place} has no {CONFIG}, which tells an adapter's strength. Name the folder "
            "that PEFT's save_pretrained wrote."
        )
    config = Settings(read_json(path), str(path))
    _check_variant(config)
    if file in (None, CONFIG):
        file = next((name for name in WEIGHTS if folder.optional(name)), WEIGHTS[0])
    tensors = dict(open_checkpoint(folder.file(str(file)), adapter=True))
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        held = "tensors of size 0" if tensors else "no tensors"
        raise VargenError(f"The adapter {source} is empty: it has {held}. {_UNGATHERED}")
    apart: list[str] = []
    with suppress(VargenError):  # it may be empty. The hub is asked only with a fresh download.
        if found := (folder.optional if fresh else folder.at_hand)(posixpath.join(place, APART)):
            apart = list(open_checkpoint(found))
    return Adapter(source, config, tensors, _digest(config.values, tensors), scale, apart)


def _check_variant(config: Settings) -> None:
    fix = "Merge it with PEFT's merge_and_unload, save the model, and name that as the model."
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise VargenError(f"{config.source} is of a {quoted(kind)} adapter, not a LoRA. {fix}")
    keys = [key for key, value in config.values.items() if value and _VARIANTS.fullmatch(key)]
    # PiSSA, OLoRA, LoftQ and their like were trained on base weights that they had changed.
    keys += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if keys:
        raise VargenError(
            f"{config.source} sets {keys[0]} to {quoted(config.get(keys[0]))}, a variant that "
            f"vargen cannot merge. {fix}"
        )


def _digest(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    acting = [config.get(key) or None for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
    digest = hashlib.sha256(json.dumps(acting).encode())
    for key in sorted(tensors):
        digest.update(f"{key}{list(tensors[key].shape)}".encode())
        digest.update(tensors[key].float().numpy().tobytes())
    return digest.hexdigest()[:16]
