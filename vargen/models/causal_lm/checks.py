"""What is checked as a language model loads: its settings by name, and then its logits."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

from vargen import __version__
from vargen.models.causal_lm.description import Description
from vargen.models.causal_lm.model import CausalLM
from vargen.models.families.backbones import Backbone
from vargen.models.layout import Layout
from vargen.models.reference import core_logits, live_network, word_logits
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import cache_folder, write_bytes
from vargen.utils.torch_settings import own_settings

PROMPT_WORDS, CELLS = 8, 24
MAX_ERROR = 1e-3  # of the logits' spread; float32's own rounding makes about 1e-5
MAX_ERROR_OF_CAST = 0.03  # `.half()` and its like round a live model's RoPE rates too
MIN_WEIGHTS_TO_REMEMBER = 20_000_000
# Settings that act only in training, in transformers' own sampling, or not at all.
_HARMLESS = re.compile(
    r"_.*|.*_(token_(ids?|index)|version|dropout|pdrop)|(summary|output|unsloth)_.*|(torch_)?dtype"
    r"|model_type|architectures|transformers\.js_config|is_llama_config|task_specific_params"
    r"|initializer_range|pretraining_tp|gradient_checkpointing|use_cache|return_dict|id2label"
    r"|label2id|tokenizer_class|attn_implementation|max_length|do_sample|temperature|top_[kp]"
)


def check_settings(backbone: Backbone, description: Description, live: bool) -> None:
    """Refuse what the core lacks, and what does not fit the description."""
    config, ignored = backbone.settings, {*description.ignore_config}
    if config.get("quantization_config"):
        raise VargenError(
            f"{config.source} has a quantization_config. Use the float weights: precision='int8' "
            "or 'int4' quantises them while loading."
        )
    # Saving under FSDP puts its name before the class's.
    classes = [str(name).removeprefix("FSDP") for name in config.get("architectures", ())]
    own = {backbone.architecture.lower(), *(name.lower() for name in classes)}
    if not live and len(own) > 1 and "architectures" not in ignored:
        raise VargenError(
            f"{config.source} has the architectures {quoted(', '.join(classes))}, and vargen can "
            f"compare only with {backbone.architecture}. Give the live model to from_transformers, "
            "or if its logits are that class's, list architectures in ignore_config."
        )
    for key in _unread(backbone, ignored):
        raise VargenError(
            f"{config.source} sets {quoted(key)} to {quoted(config.get(key))}, a setting that "
            "vargen lacks. If it does not change the logits, list it in ignore_config."
        )
    for key in ("codes", "class_ids"):
        if (last := max(getattr(description, key), default=0)) >= backbone.words:
            raise VargenError(
                f"{key} reaches the id {last}, but the vocab_size of {config.source} is "
                f"{backbone.words}. Give the ids that the model was trained with."
            )
    length = Layout(*description.grid, description.end_of_line is not None).length
    if length > backbone.context:
        raise VargenError(
            f"{config.source} sets {backbone.context_key} to {backbone.context}, and an image has "
            f"{length} tokens. vargen needs room in it for a prompt and the whole image. Check "
            "grid, or raise that setting if the model was trained on longer sequences."
        )


def _unread(backbone: Backbone, ignored: Collection[str]) -> list[str]:
    """The settings that vargen does not follow, unless they are off or at transformers' default."""
    values = backbone.settings.values
    keys = [
        key
        for key, value in values.items()
        if (value is False if key == "is_causal" else value is not None and value is not False)
        and not (key in backbone.reads or key in ignored or _HARMLESS.fullmatch(key))
    ]
    if not keys:
        return []
    import transformers

    usual = getattr(transformers, backbone.architecture).config_class().to_dict()
    return [key for key in keys if values[key] != usual.get(key)]


def check_logits(model: CausalLM, live: nn.Module | None) -> None:
    """Refuse a model whose logits are not transformers'. Large files are checked only once."""
    mark = _mark(model)
    if mark and mark.exists():
        return
    limit, device = MAX_ERROR, torch.device("cpu")
    if live is not None:
        device = next(live.parameters()).device
        if any(x.is_floating_point() and x.itemsize < 4 for x in live.buffers()):
            limit = MAX_ERROR_OF_CAST

    def theirs(ids: Sequence[int], positions: Tensor) -> Tensor:
        network = model.transformers() if live is None else live_network(live)
        with own_settings(device), network as running:
            return word_logits(running, ids, positions, device)[:, list(model.code_ids)]

    if not (error := _error(model, theirs)) < limit:
        raise VargenError(
            f"The logits of {model.name} differ from transformers' by {error:.2%} of their spread, "
            f"and the limit is {limit:.1%}. So it computes what a {model.backbone.architecture} "
            "in vargen does not. Remove any hook or changed method; otherwise please report this "
            "with its config.json."
        )
    if mark:
        with suppress(OSError):  # a read-only cache only costs time
            write_bytes(mark, b"")


def _error(model: CausalLM, theirs: Callable[[Sequence[int], Tensor], Tensor]) -> float:
    """On seeded words, and then codes from all over the image: slow rotations show only far off."""
    layout, generator = model.layout(), torch.Generator().manual_seed(0)
    length = min(PROMPT_WORDS, model.backbone.context - layout.length + 1)
    ids = torch.randint(model.backbone.words, (length,), generator=generator).tolist()
    cells = torch.linspace(0, max(layout.length - 2, 0), CELLS).long().unique()[: layout.length - 1]
    codes = torch.randint(model.code_count, cells.shape, generator=generator)
    prefix, x = model.prefix(ids, layout), model.embedder(layout)(codes, cells)
    x = torch.cat((prefix.embeddings, x if prefix.vectors is None else x + prefix.vectors[cells]))
    rows = torch.cat((prefix.rotations, prefix.image_rotation + cells))
    ours = core_logits(model, x, model.rotations(layout, length)[rows])
    expected = theirs(
        ids + model.words(codes, cells), torch.cat((torch.arange(length), length + cells))
    )
    spread = (expected - expected.mean(-1, keepdim=True)).square().mean().sqrt()
    return float((ours - expected).square().mean().sqrt() / spread.clamp(min=1e-6))


def _mark(model: CausalLM) -> Path | None:
    """The file in the cache which says that this very model has passed."""
    if not model.weight_files or model.core.parameters < MIN_WEIGHTS_TO_REMEMBER:
        return None
    files = [file.resolve() for file in model.weight_files]
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]
    state = (files, stamps, model.weights_key, model.layout(), __version__, version("transformers"))
    return cache_folder() / "checked" / hashlib.sha256(repr(state).encode()).hexdigest()[:32]
