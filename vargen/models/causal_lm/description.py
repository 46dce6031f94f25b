"""How a language model draws: the arguments of `from_transformers`, and vargen.json."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from vargen.models.conditioning.class_names import read_class_names
from vargen.utils.errors import VargenError, quoted, unknown
from vargen.utils.files import read_json
from vargen.utils.sampling import Sampling, check_number

FILE = "vargen.json"
FORMAT_VERSION = 1
TEXT, CLASS = "{prompt}", "{class}"
MAX_SIDE, MAX_ID = 4096, 2**24
_SAMPLING = ("guidance_scale", "temperature", "top_k", "top_p", "guidance_interval")
_EXAMPLE = {
    "format_version": FORMAT_VERSION,
    "grid": [32, 32],
    "codes": {"first": 151665, "count": 16384},
    "prompt": f"{TEXT}<image_start>",
    "unconditional": "<image_start>",
    "tokenizer": "path/or/hub-id/of/a/VQModel",
    "sampling": {"guidance_scale": 3.0},
}

# Text and token ids in turn, or a function from a prompt to token ids.
Template = tuple[str | int, ...] | Callable[[Any], Any]


@dataclass(frozen=True)
class Description:
    """Its fields are the keys of vargen.json; see `VargenPipeline.from_transformers`."""

    grid: tuple[int, int]
    codes: Sequence[int]
    prompt: Template
    unconditional: Template | None
    end_of_line: str | int | None
    class_ids: Sequence[int]
    class_names: Sequence[str]
    tokenizer: Any
    unit_range: bool
    text_tokenizer: Any
    sampling: Sampling
    ignore_config: Sequence[str]

    def record(self) -> dict[str, Any]:
        """As vargen.json holds it, without the two tokenizers. A function stands as None."""
        plain = Sampling()
        values = {
            "grid": list(self.grid),
            "codes": _stored_ids(self.codes),
            "prompt": _stored_template(self.prompt),
            "unconditional": _stored_template(self.unconditional),
            "class_ids": self.class_ids and _stored_ids(self.class_ids),
            "class_names": list(self.class_names),
            "unit_range": self.unit_range,
            "sampling": {k: x for k, x in vars(self.sampling).items() if x != getattr(plain, k)},
            "ignore_config": list(self.ignore_config),
        }
        ending = {} if self.end_of_line is None else {"end_of_line": self.end_of_line}
        return {"format_version": FORMAT_VERSION} | {k: x for k, x in values.items() if x} | ending


KEYS = [field.name for field in fields(Description)]


def undescribed(name: str) -> VargenError:
    """The error for a language model without vargen.json."""
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in _EXAMPLE.items())
    return VargenError(
        f"{name} is a language model, and no {FILE} says how it draws. Fill in this one and save "
        f"it beside config.json:\n{{\n{lines}\n}}\nIn Python, VargenPipeline.from_transformers "
        "takes the same as arguments. docs/transformers.md describes both."
    )


def read_record(path: Path) -> dict[str, Any]:
    """The values in a vargen.json."""
    values = read_json(path)
    version = values.pop("format_version", None)
    if type(version) is not int or version < 1:
        raise VargenError(f'{path} has no valid format_version. Add "format_version": 1.')
    if version > FORMAT_VERSION:
        raise VargenError(f"{path} has format version {version}, which is newer. Upgrade vargen.")
    for key in values.keys() - {*KEYS}:
        raise VargenError(f"{path}: {unknown('key', key, KEYS)}")
    return values


def describe(values: Mapping[str, Any], source: object) -> Description:
    """Check values that `source` gave."""
    try:
        return _describe({key: x for key, x in values.items() if x is not None})
    except VargenError as error:
        raise VargenError(f"{source}: {error}") from None


def token_ids(name: str, value: Any, limit: int = MAX_ID) -> list[int]:
    """A list, an array or a tensor of ids below `limit`. One row of a batch counts too."""
    ids = _plain(value)
    if isinstance(ids, list | tuple) and len(ids) == 1 and isinstance(ids[0], list):
        ids = ids[0]
    if not (isinstance(ids, list | tuple | range) and 0 < len(ids) <= MAX_ID):
        raise VargenError(f"{name} must be a list of one or more token ids, not {quoted(value)}.")
    return [check_number(f"An id in {name}", _plain(x), 0, limit - 1, whole=True) for x in ids]


def _describe(values: dict[str, Any]) -> Description:
    classes = _id_range("class_ids", values["class_ids"]) if "class_ids" in values else ()
    if classes:
        values.setdefault("prompt", CLASS)
    for key in ("grid", "codes", "prompt"):
        if key not in values:
            raise VargenError(f"{key} is missing. Give it, as in {json.dumps(_EXAMPLE[key])}.")
    if not (isinstance(grid := _plain(values["grid"]), list | tuple) and len(grid) == 2):
        raise VargenError(f"grid must be rows and columns, such as [32, 32], not {quoted(grid)}.")
    rows, columns = (check_number("A side of grid", x, 1, MAX_SIDE, whole=True) for x in grid)

    slot, other = (CLASS, TEXT) if classes else (TEXT, CLASS)
    prompt, against = _template("prompt", values["prompt"]), values.get("unconditional")
    against = None if against is None else _template("unconditional", against)
    if (classes and callable(prompt)) or not (callable(prompt) or _has(prompt, slot)):
        raise VargenError(
            f"prompt must be a template with {TEXT} in it; or, with class_ids, with {CLASS}."
        )
    for name, template, marks in (("prompt", prompt, ()), ("unconditional", against, (slot,))):
        for mark in (mark for mark in (other, *marks) if _has(template, mark)):
            raise VargenError(f"Nothing fills the {mark} in {name}. Remove it.")
    if "class_names" in values and not (
        classes and isinstance(values["class_names"], list | tuple)
    ):
        raise VargenError("class_names must be a list of names, and goes with class_ids.")

    if not isinstance(ending := _plain(values.get("end_of_line")), str | None):
        ending = check_number("end_of_line", ending, 0, MAX_ID, whole=True)
    ignored = values.get("ignore_config", ())
    if not (isinstance(ignored, list | tuple) and all(isinstance(key, str) for key in ignored)):
        raise VargenError(f"ignore_config must be a list of names, not {quoted(ignored)}.")
    if not isinstance(unit_range := values.get("unit_range", False), bool):
        raise VargenError(f"unit_range must be true or false, not {quoted(unit_range)}.")
    sampling = _sampling(values.get("sampling", {}))
    if sampling.guided and against is None:
        raise VargenError("A guidance_scale above 1 needs unconditional. Give that too.")
    return Description(
        grid=(rows, columns),
        codes=_id_range("codes", values["codes"]),
        prompt=prompt,
        unconditional=against,
        end_of_line=ending,
        class_ids=classes,
        class_names=read_class_names(values["class_names"]) if "class_names" in values else (),
        tokenizer=values.get("tokenizer"),
        unit_range=unit_range,
        text_tokenizer=values.get("text_tokenizer"),
        sampling=sampling,
        ignore_config=tuple(ignored),
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _has(template: Template | None, mark: str) -> bool:
    return isinstance(template, tuple) and any(mark in str(part) for part in template)


def _template(name: str, value: Any) -> Template:
    if callable(value):
        return value
    parts = _plain(value)
    if isinstance(parts, list) and len(parts) == 1 and isinstance(parts[0], list):
        parts = parts[0]
    parts = parts if isinstance(parts, list | tuple | range) else [parts]
    if not any(part != "" for part in parts):
        raise VargenError(f"{name} is empty. Give all that the model reads before the image.")
    return tuple(x if isinstance(x, str) else token_ids(name, [x])[0] for x in parts)


def _id_range(name: str, value: Any) -> Sequence[int]:
    """As a range where it is one, so that equal ids compare equal."""
    if isinstance(value, Mapping):
        if value.keys() != {"first", "count"}:
            raise VargenError(f'{name} must be like {{"first": 1000, "count": 16384}}, or a list.')
        first = check_number(f"The first of {name}", value["first"], 0, MAX_ID, whole=True)
        count = check_number(f"The count of {name}", value["count"], 1, MAX_ID, whole=True)
        return range(first, first + count)
    ids = token_ids(name, value)
    if ids == list(run := range(ids[0], ids[0] + len(ids))):
        return run
    if len(ids) == 2:
        raise VargenError(
            f"{name} is {ids}, which may be two ids or the ends of a range. Give a range, or "
            f'{{"first": {ids[0]}, "count": ...}}.'
        )
    if len({*ids}) < len(ids):
        raise VargenError(f"{name} has the id {Counter(ids).most_common(1)[0][0]} twice.")
    return tuple(ids)


def _sampling(value: Any) -> Sampling:
    if not isinstance(value, Mapping):
        raise VargenError(f'sampling must be like {{"guidance_scale": 3}}, not {quoted(value)}.')
    for key in value.keys() - {*_SAMPLING}:
        raise unknown("setting of sampling", key, _SAMPLING)
    return Sampling().updated(**value)


def _stored_ids(ids: Sequence[int]) -> object:
    return {"first": ids[0], "count": len(ids)} if isinstance(ids, range) else list(ids)


def _stored_template(template: Template | None) -> object:
    if not isinstance(template, tuple):
        return None
    return template[0] if len(template) == 1 and isinstance(template[0], str) else list(template)
