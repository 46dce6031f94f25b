"""`vargen models`: the aliases, and what one model takes."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, say, show
from vargen.models.catalog import BUNDLED, CATALOG, LANGUAGE_MODELS, MINI_TYPE, Entry, find_entry
from vargen.models.conditioning import imagenet
from vargen.models.conditioning.words import Terms
from vargen.utils.errors import VargenError, unknown
from vargen.utils.files import format_bytes, read_json, user_path

if TYPE_CHECKING:
    from vargen.models.base import Model

# What a process needs beside the transformer, where that is unusual.
BESIDE = {"mini": "about 0.6 GB", "emu3": "about 5.6 GB", "lumina-2": "about 5.6 GB"}
LISTS = ("classes", "terms")


def models(
    name: Annotated[
        str | None,
        typer.Argument(help="An alias, or the folder of a language model or of `vargen train`."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """List the models, or show one: its memory, and the subjects or classes that it knows."""
    records = [_record(entry) for entry in CATALOG.values()] if name is None else [_details(name)]
    if as_json:
        for record in records:
            print_json(record)
    elif name is None:
        columns = ("alias", "prompts", "size", "parameters", "download_bytes", "licence")
        rows = [[_shown(key, record[key]) for key in columns] for record in records]
        print_table([_title(key) for key in columns], rows)
        say("--model also takes a hub id, a folder or a file. `vargen models NAME` tells more.")
    else:
        _print_details(records[0])


def _record(entry: Entry) -> dict[str, Any]:
    return {
        "alias": entry.alias,
        "family": entry.family,
        "source": entry.source,
        "prompts": entry.prompts,
        "size": entry.size,
        "parameters": entry.parameters,
        "download_bytes": entry.download_bytes,
        "licence": entry.licence.name,
        "licence_url": entry.licence.url,
    }


def _details(name: str) -> dict[str, Any]:
    if entry := find_entry(name):
        record = _record(entry)
        if entry.family == "mini":
            record |= _terms(BUNDLED / entry.alias)
        elif entry.prompts == "class":
            record["classes"] = [", ".join(names) for names in imagenet.class_names()]
    else:
        folder = user_path(name)
        if not (name and os.path.exists(folder)):  # noqa: PTH110 (pathlib's, on a long name)
            raise unknown("model", name, CATALOG)
        if _config(folder).get("model_type") in LANGUAGE_MODELS.model_types:
            return _language_model(name)
        record = {"family": "mini", "source": name, "prompts": "text"} | _terms(folder)
    if model := options.peek_model({"model": name}):
        record["memory_bytes"] = _memory(model, record.get("parameters", 0))
    return record


def _language_model(name: str) -> dict[str, Any]:
    """It is opened as in any other command, since only its image tokenizer tells its size."""
    from vargen.models.causal_lm.model import CausalLM
    from vargen.models.conditioning.classes import ClassModel
    from vargen.models.loading import load_model

    model = load_model(name, adapter=False)
    record: dict[str, Any] = {"family": LANGUAGE_MODELS.name, "source": name, "prompts": "text"}
    if isinstance(model, ClassModel):
        record |= {"prompts": "class", "classes": list(map(model.describe, range(model.classes)))}
    if isinstance(model, CausalLM) and model.description.tokenizer is not None:
        record |= model.size_of(model.layout())
    return record | {"memory_bytes": _memory(model, 0)}


def _config(folder: Path) -> dict[str, Any]:
    return read_json(path) if (path := folder / "config.json").exists() else {}


def _memory(model: Model, parameters: int) -> dict[str, dict[str, int]]:
    """At each precision, the bytes of its transformers' weights and of one image's cache."""
    from vargen.engine.backends.choice import BYTES_PER_WEIGHT
    from vargen.engine.loaded_model import cache_bytes
    from vargen.models.base import Stack

    stacks = [model, *(part for part in vars(model).values() if isinstance(part, Stack))]
    count, slots = sum(stack.core.parameters for stack in stacks), model.layout().length
    head = parameters - count if model.kind == "continuous" else 0  # in 16 bits or more
    return {
        precision: {
            "weights": round(count * size + head * max(size, 2)),
            "cache": cache_bytes(model, precision, slots),
        }
        for precision, size in BYTES_PER_WEIGHT.items()
    }


def _terms(folder: Path) -> dict[str, Any]:
    """The terms of each group by its name, or the example captions of a model that has none."""
    path, config = folder / "config.json", _config(folder)
    if config.get("model_type") != MINI_TYPE:
        raise VargenError(
            f"{folder} is not a folder made by `vargen train`, nor a language model's. Name one, "
            "or an alias. Other checkpoints go straight to `vargen generate --model`."
        )
    try:
        groups = Terms.parse(config["terms"]).groups
        lists = {name: list(group.terms) for name, group in groups.items()}
        return {"terms": lists or {"example": [str(text) for text in config["examples"]]}}
    except (AttributeError, KeyError, TypeError) as error:
        raise VargenError(f"{path} has a missing or wrong entry ({error}). Restore it.") from error


def _title(key: str) -> str:
    return {"download_bytes": "Download", "licence_url": "Licence text"}.get(key, key.capitalize())


def _shown(key: str, value: Any) -> str:
    if key == "parameters":
        return f"{value / 1e9:.1f}B" if value >= 1e9 else f"{value / 1e6:.3g}M"
    if key == "download_bytes":
        return f"~{format_bytes(value)}" if value else "none"
    return f"{value} px" if key in ("size", "height", "width") else str(value)


def _print_memory(memory: dict[str, dict[str, int]], family: str, prompts: str) -> None:
    one = "clip" if prompts == "frames" else "image"
    rows = [
        (precision, *map(format_bytes, (sum(parts.values()), *parts.values())))
        for precision, parts in memory.items()
    ]
    show()
    print_table(("Precision", "Memory", "Weights", f"Cache, for each {one} in a batch"), rows)
    rest = BESIDE.get(family, "1.1 to 1.6 GB")
    encoder = ", and 4.9 GB for T5" * ((family, prompts) == ("llamagen", "text"))
    encoder += ", and about 15 GB for the diffusion decoder" * (family == "glm-image")
    show(f"These are computed. Add {rest} for torch, embeddings and the tokenizer{encoder}.")


def _print_details(record: dict[str, Any]) -> None:
    for key, value in sorted(record.items(), key=lambda pair: pair[0] in LISTS):
        if key == "memory_bytes":
            _print_memory(value, record["family"], record["prompts"])
        elif key == "classes":
            show("\nClasses:" + "".join(f"\n{i:4}  {names}" for i, names in enumerate(value)))
        elif key == "terms":
            for group, terms in value.items():
                # Lines break between names only, so that grep finds each.
                text = textwrap.fill(", ".join(term.replace(" ", "\0") for term in terms), 80)
                show(f"\n{_title(group)} ({len(terms)}):\n" + text.replace("\0", " "))
        else:
            show(f"{_title(key) + ':':14}{_shown(key, value)}")
