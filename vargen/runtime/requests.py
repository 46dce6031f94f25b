"""Checks the arguments of a call, and works out which images it asks for."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from vargen.engine.loaded_model import LoadedModel, cache_bytes, device_memory
from vargen.engine.noise import MAX_SEED
from vargen.models.base import Model, Prompt
from vargen.models.layout import Layout
from vargen.utils.errors import UnknownArgument, VargenError, nearest, quoted
from vargen.utils.limits import MAX_BATCH, MAX_IMAGES, MAX_PROMPT_CHARACTERS
from vargen.utils.sampling import Sampling, check_number

DEFAULT_BATCH = {"cpu": 8, "mps": 8}
GPU_BATCH = 32
PREFIX_BUCKET = 64
_STEPS = (
    "The steps follow from the image's size and the method. See `vargen methods`. Those of "
    "GLM-Image's decoder are decoder_steps."
)
# For arguments that diffusers and transformers have taught people.
INSTEAD = {
    "num_inference_steps": _STEPS,
    "timesteps": _STEPS,
    "max_new_tokens": "The number of tokens follows from the image's size. Omit it.",
    "do_sample": "Use temperature=0 for greedy decoding.",
    "cfg_scale": "Use guidance_scale.",
    "cfg_weight": "Use guidance_scale.",
    "num_return_sequences": "Use num_images_per_prompt.",
    "latents": "The noise comes from the seed. Use seed.",
    "strength": "Tokens are kept or redrawn, never partly. Omit it.",
    "negative_prompt_embeds": "Use negative_prompt.",
    "callback": "Use callback_on_step_end.",
    "callback_on_step_end_tensor_inputs": "The callback always gets indices, tokens and settled.",
    "device_map": "A model runs on one device. Use device.",
    "variant": "Name the weights file itself as the model.",
    "trust_remote_code": "vargen runs no remote code, and needs none. Omit it.",
    "use_auth_token": "Use token.",
    "return_dict": "Read `.images` from the result, or use VargenDiffusionPipeline.",
}


def _check_text(kind: str, text: Any) -> str:
    if not isinstance(text, str):
        raise VargenError(f"A {kind} must be text, not {type(text).__name__} {quoted(text)}.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise VargenError(
            f"The {kind} {quoted(text, 30)} has {len(text):,} characters, and the limit is "
            f"{MAX_PROMPT_CHARACTERS:,}. Shorten it."
        )
    return text.encode(errors="replace").decode()  # a shell can pass bytes that are not text


def _check_prompt(prompt: Any, examples: Sequence[str]) -> str | int:
    if isinstance(prompt, Integral) and not isinstance(prompt, bool):
        return int(prompt)
    if not (text := _check_text("prompt", prompt)).strip():
        example = "".join(f", such as {one!r}" for one in examples[:1])
        raise VargenError(f"A prompt is empty. Describe a picture{example}.")
    return text


def list_prompts(
    prompt: Any, embeds: Tensor | None, mask: Tensor | None, examples: Sequence[str] = ()
) -> list[Prompt]:
    """The call's prompts. Embeddings [prompts, tokens, features] lose their masked rows."""
    if (prompt is None) == (embeds is None):
        raise VargenError("Pass either prompt or prompt_embeds, but not both.")
    if embeds is None:
        if mask is not None:
            raise VargenError("prompt_attention_mask goes with prompt_embeds. Omit it.")
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        listed = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)
        return [_check_prompt(one, examples) for one in (prompt if listed else [prompt])]
    embeds = torch.as_tensor(embeds, device="cpu").detach()
    mask = embeds.new_ones(embeds.shape[:2]) if mask is None else mask
    mask = torch.as_tensor(mask, device="cpu")
    if embeds.ndim != 3 or mask.shape != embeds.shape[:2]:
        raise VargenError(
            "prompt_embeds must be [prompts, tokens, features] and prompt_attention_mask "
            f"[prompts, tokens], not {list(embeds.shape)} and {list(mask.shape)}."
        )
    rows = [features[kept.bool()].float() for features, kept in zip(embeds, mask, strict=True)]
    if not all(len(row) and row.isfinite().all() for row in rows):
        raise VargenError("Each of prompt_embeds needs an unmasked token, and no NaN or infinity.")
    return list(rows)


def list_negatives(negative: Any, count: int) -> list[str | None]:
    """One negative prompt, or None, for each prompt."""
    listed = list(negative) if isinstance(negative, list | tuple) else [negative]
    listed *= count if len(listed) == 1 else 1
    if len(listed) != count:
        raise VargenError(
            f"There are {len(listed)} negative prompts for {count} prompts. Give one, or one each."
        )
    return [None if one is None else _check_text("negative prompt", one) for one in listed]


def count_images(prompts: int, per_prompt: Any) -> int:
    """How many images the call draws."""
    total = prompts * check_number("num_images_per_prompt", per_prompt, 1, MAX_IMAGES, whole=True)
    if not 1 <= total <= MAX_IMAGES:
        raise VargenError(
            f"That asks for {total:,} images, and one call draws from 1 to {MAX_IMAGES:,}. "
            "Change the prompts or the number of images."
        )
    return total


def list_seeds(seed: Any, generator: Any, count: int, each: int = 1) -> Sequence[int]:
    """Each image's seed: `seed + i`, or the i-th of a list of seeds or generators.

    Args:
        each: Candidates for each image. They take consecutive seeds, and are listed too.
    """
    if seed is not None and generator is not None:
        raise VargenError("Pass either seed or generator, but not both.")
    if generator is not None:
        many = isinstance(generator, list | tuple)
        seed = [_seed_from(one) for one in generator] if many else _seed_from(generator)
    if seed is None:
        seed = secrets.randbelow(2**31)
    if not isinstance(seed, list | tuple | range):
        first = check_number("seed", seed, 0, MAX_SEED - count * each + 1, whole=True)
        return range(first, first + count * each)
    if len(seed) != count:
        raise VargenError(f"There are {len(seed)} seeds for {count} images. Give one each.")
    firsts = [check_number("seed", one, 0, MAX_SEED - each + 1, whole=True) for one in seed]
    return [first + offset for first in firsts for offset in range(each)]


def _seed_from(generator: Any) -> int:
    if not isinstance(generator, torch.Generator):
        raise VargenError(
            f"generator must be a torch.Generator, not {quoted(generator)}. Use seed."
        )
    return int(torch.randint(2**31, (), generator=generator, device=generator.device))


def list_samplings(model: Model, count: int, changes: Mapping[str, Any]) -> list[Sampling]:
    """The settings of each of `count` prompts. A change is one value, or a list of one each."""
    plain = {key: x.tolist() if hasattr(x, "tolist") else x for key, x in changes.items()}
    lists = {key: x for key, x in plain.items() if isinstance(x, list | tuple)}
    for key, values in lists.items():
        if len(values) != count:
            raise VargenError(
                f"{key} has {len(values)} values for {count} prompt{'s' * (count > 1)}. "
                "Give one number, or one for each prompt."
            )
    if not lists:
        return [model.choose_sampling(**plain)] * count
    return [
        model.choose_sampling(**plain | dict(zip(lists, values, strict=True)))
        for values in zip(*lists.values(), strict=True)
    ]


def refuse_unknown(given: Iterable[str], known: Collection[str], where: str) -> None:
    """Refuse an argument that is not `known`, and say what to use."""
    for key in given:
        if key not in known:
            hint = INSTEAD.get(key) or "".join(
                f"Did you mean {name}?" for name in nearest(key, known, cutoff=0.6)
            )
            raise UnknownArgument(
                f"{where} has no argument {quoted(key)}. "
                + (hint or f"Choose from: {', '.join(known)}.")
            )


def check_drafter(model: Model, other: Model, layout: Layout) -> None:
    """Refuse a second model that does not draw the same codes in the same places."""
    fix = "Choose another size of the same family, or omit draft."
    if other.kind != model.kind:
        raise VargenError(f"{other.name} is not the same kind of model as {model.name}. {fix}")
    ours, theirs = (one.tokenizer.code_vectors().cpu() for one in (model, other))
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, atol=1e-2):
        raise VargenError(
            f"{other.name} cannot draft for {model.name}: their tokenizers differ. {fix}"
        )
    if other.layout(**other.size_of(layout)) != layout:
        raise VargenError(f"{other.name} lays out its tokens unlike {model.name}. {fix}")


def prefix_slots(length: int, device: torch.device) -> int:
    """Slots for a prompt. On CUDA they come in buckets, so that most prompts share a graph."""
    return length + -length % PREFIX_BUCKET if device.type == "cuda" else length


def choose_batch(
    batch_size: Any,
    count: int,
    loaded_model: LoadedModel,
    slots: int,
    held: int = 0,
    together: int = 1,
) -> int:
    """Lanes for images in flight. By default their caches take at most half of the free memory.

    On CUDA it is a power of two where it can be, so that most calls share a graph.

    Args:
        held: Bytes that will be freed or reused.
        together: Images that should share a batch by default.
    """
    if batch_size is None and count == 1:  # and reading the free memory costs a step or two
        return 1
    device, image_bytes = (
        loaded_model.device,
        cache_bytes(loaded_model.model, loaded_model.precision, slots),
    )
    free, total = device_memory(device)
    bucketed = device.type == "cuda"
    if bucketed:
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = max(1, (free + held) // 2 // image_bytes)
    lanes = count
    if bucketed:
        lanes, room = 1 << (count - 1).bit_length(), 1 << room.bit_length() - 1
    if batch_size is None:
        return min(max(DEFAULT_BATCH.get(device.type, GPU_BATCH), together), lanes, room)
    asked = check_number("batch_size", batch_size, 1, MAX_BATCH, whole=True)
    batch = min(asked, lanes if lanes <= room else count)
    if batch * image_bytes > total:
        raise VargenError(
            f"A batch of {batch} needs {batch * image_bytes / 1e9:.1f} GB of cache, and "
            f"{device} has {total / 1e9:.1f} GB. Lower or omit batch_size."
        )
    return batch
