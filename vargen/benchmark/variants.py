"""The rows of a benchmark: each method at every point of its sweeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from vargen.acceleration import Method, parse_method
from vargen.models.base import Model
from vargen.models.layout import Layout
from vargen.utils.errors import VargenError, quoted
from vargen.utils.sampling import SAMPLING_KEYS, check_setting

MAX_METHODS = 100


@dataclass(frozen=True)
class Variant:
    """A pinned method, and the values of the sampling options that are swept."""

    method: Method
    sampling: Mapping[str, Any] = field(default_factory=dict)

    @property
    def guarantee(self) -> str:
        """Relative to `ar` at its defaults: MAR in other steps samples another distribution."""
        return "lossy" if self.method.name == "ar" and self.method.given else self.method.guarantee

    def __str__(self) -> str:
        swept = ",".join(f"{key}={value}" for key, value in sorted(self.sampling.items()))
        return f"{self.method} at {swept}" if swept else str(self.method)


def without_default_drafter(method: Method) -> Method:
    """The method as it must run in a comparison: with no drafter but the one that it names."""
    if "draft" not in method.kind.options or method.kind.needs_draft:
        return method
    return Method(method.kind, {"draft": "none", **method.given})


def expand(
    texts: Sequence[str],
    sweeps: Sequence[str] = (),
    model: Model | None = None,
    layout: Layout | None = None,
    pin: Callable[[Method], Method] = Method.explicit,
) -> list[Variant]:
    """At each point of the sampling sweeps: `ar`, then each method at every point of its own.

    Without a `model` it only checks what it can. With a `layout`, a method's control follows it.
    `pin` writes out a method's defaults.
    """
    methods = [parse_method(text) for text in texts]
    swept, sampling = _read_sweeps(sweeps, methods, model)
    axes = [
        {key: v for key, v in swept.items() if _leaves_open(m, key, model, unsure=False)}
        for m in methods
    ]
    count = 1 + sum(math.prod(map(len, axis.values())) for axis in axes)
    if (count := count * math.prod(map(len, sampling.values()))) > MAX_METHODS:
        raise VargenError(
            f"That makes {count} methods, and the limit is {MAX_METHODS}. Split the run."
        )
    pinned = [parse_method("ar")]
    for method, axis in zip(methods, axes, strict=True):
        for point in _points(axis):
            given = {k: method.accepted[k].parse(k, x, method.name) for k, x in point.items()}
            one = pin(Method(method.kind, {**method.given, **given}))
            pinned.append(one if model is None else one.fitted(model))
            if one.kind.control and layout:
                pinned.append(pin(parse_method(one.kind.control(pinned[-1], layout))))
    variants = (Variant(method, point) for point in _points(sampling) for method in pinned)
    return list({str(variant): variant for variant in variants}.values())


def _points(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _read_sweeps(
    sweeps: Sequence[str], methods: Sequence[Method], model: Model | None
) -> tuple[dict[str, list[str]], dict[str, list[Any]]]:
    """The values of the methods' options, as text, and those of the sampling options."""
    swept: dict[str, list[str]] = {}
    sampling: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, _, listed = (part.strip() for part in sweep.partition("="))
        key = key.lower().replace("-", "_")
        if not (values := [value.strip() for value in listed.split(",") if value.strip()]):
            raise VargenError(f"Cannot read the sweep {quoted(sweep)}. Write it as window=4,8,16.")
        if any(_leaves_open(method, key, model, unsure=True) for method in methods):
            swept.setdefault(key, []).extend(values)
        elif (key := {"cfg": "guidance_scale"}.get(key, key)) in SAMPLING_KEYS:
            sampling.setdefault(key, []).extend(_sampling_value(key, text) for text in values)
        else:
            raise VargenError(
                f"No method takes the swept option {quoted(key)} and leaves it unset. Add one "
                "with --method (`vargen methods` lists their options), or sweep one of "
                f"{', '.join(SAMPLING_KEYS)}."
            )
    return swept, sampling


def _sampling_value(key: str, text: str) -> Any:
    value: Any = text
    with suppress(ValueError):  # what stays text is refused below
        value = float(text)
        value = int(text)
    return check_setting(key, value)


def _leaves_open(method: Method, key: str, model: Model | None, unsure: bool) -> bool:
    """`unsure` is the answer if it depends on a model that is not known yet."""
    if (option := method.accepted.get(key)) is None or key in method.given:
        return False
    return option.only is None or (unsure if model is None else option.only == model.kind)


def method_options(method: str) -> dict[str, str]:
    """The options of a method string, whether or not its plug-in is loaded."""
    pairs = (pair.partition("=") for pair in method.partition(":")[2].split(",") if pair.strip())
    return {key.strip().lower().replace("-", "_"): value.strip() for key, _, value in pairs}


def as_number(text: object) -> float | None:
    """An option's value, if it is a number."""
    try:
        return float(str(text))
    except ValueError:
        return None


def find_baseline(wanted: str, methods: Sequence[str]) -> str | None:
    """The one of `methods` that has the name and options of `wanted`, or None if none has."""

    def parts(method: str) -> dict[str, object]:
        options = {"": method.partition(":")[0].strip(), **method_options(method)}
        return {k: v.lower() if as_number(v) is None else as_number(v) for k, v in options.items()}

    if wanted in methods:
        return wanted
    found = [one for one in dict.fromkeys(methods) if parts(wanted).items() <= parts(one).items()]
    # What names no drafter means none, if the run has both.
    found = [one for one in found if "draft" not in parts(one)] or found
    if len(found) > 1:
        raise VargenError(
            f"The baseline {quoted(wanted)} could be {found[0]} or {found[1]}. Give its options."
        )
    return found[0] if found else None


def row_titles(variants: Sequence[Variant]) -> list[str]:
    """Each one's label, with the options that tell it from its defaults and from its namesakes."""
    titles = []
    for variant in variants:
        label = variant.method.label
        rivals = [method_options(str(v.method)) for v in variants if v.method.label == label]
        telling = [
            f"{key}={value}"
            for key, value in method_options(str(variant.method)).items()
            if len({options.get(key) for options in rivals}) > 1 or _is_unusual(variant.method, key)
        ]
        telling += [f"{key}={value}" for key, value in variant.sampling.items()]
        titles.append(f"{label} ({', '.join(telling)})" if telling else label)
    return titles


def _is_unusual(method: Method, key: str) -> bool:
    """The window has a column of its own, and the label names the drafter."""
    option = method.accepted[key]
    if key in ("window", "draft") or option.default is None:
        return False
    return method.given[key] not in (option.default, option.cpu)
