"""`vargen methods`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vargen.cli import options
from vargen.cli.console import print_json, print_table, show

if TYPE_CHECKING:
    from vargen.acceleration import Option
    from vargen.acceleration.registry import MethodType
    from vargen.models.base import Model

PICKS = {
    "exact": "the picture of plain sampling, in fewer steps",
    "ar": "plain sampling, the baseline",
    "mc-sjd": "few steps at the same quality, on a GPU",
    "zipar": "less time for some quality, also on a CPU",
    "locality": "a fixed number of steps",
    "code": "a large model to hand over to a small one",
    "cspd": "a small model to draft for a large one",
}
MEANINGS = """\
seed-identical  The very tokens of plain sampling.
lossless        The same distribution, but another picture for a seed.
lossy           Another distribution; `vargen bench` measures the cost."""


@options.shared({key: options.MODEL[key] for key in ("model", "size", "heads")})
def methods(as_json: options.Json = False, **arguments: Any) -> None:
    """Say which decoding method to pick for a model, and list each one's options.

    Nothing is downloaded. Without --model, --json lists the methods of every model.
    """
    from vargen.acceleration.registry import METHODS, method_names

    model = None if as_json and not arguments["model"] else options.local_model(arguments)
    kinds = [METHODS[name] for name in method_names(model)]
    if model and not as_json:
        return _explain(arguments["model"] or model.name, model, kinds)
    for kind in kinds:
        about = {"name": kind.name, "label": kind.label, "guarantee": kind.guarantee}
        keys = kind.options_for(model) if model else kind.options
        print_json(about | {"options": {key: _record(kind.options[key]) for key in keys}})


def _explain(name: str, model: Model, kinds: list[MethodType]) -> None:
    from vargen.acceleration.registry import METHODS, PROPOSERS, default_method

    suited, default = {kind.name: kind for kind in kinds}, default_method(model)
    show(f"Which to pick for {name}, whose default is {default}:\n")
    picks = sorted((one for one in PICKS if one in suited), key=lambda one: one != default)
    rows = [(PICKS[one], one, suited[one].guarantee) for one in picks]
    print_table(("You want", "Use", "Guarantee"), rows)
    print(f"\n{MEANINGS}\n\nWrite --method NAME, or --method NAME:key=value,key=value.")
    for kind in kinds:
        accepted = {key: kind.options[key] for key in kind.options_for(model)}
        _show(f"{kind.name}  ({kind.guarantee})  {kind.label}", accepted)
    for one, proposer in PROPOSERS.items() if model.kind == "raster" else ():
        _show(f"draft={one}  (a proposer)", proposer.options)
    others = ", ".join(one for one in METHODS if one not in suited)
    print(f"\nFor other models: {others}. Name one with `vargen methods --model NAME`.")


def _record(option: Option) -> dict[str, Any]:
    """`default` is that of a GPU."""
    defaults = {"default": option.default, "cpu": option.default_on("cpu"), "paper": option.paper}
    return defaults | {"tuned": option.tuned, "values": option.values, "help": option.help}


def _show(title: str, accepted: Mapping[str, Option]) -> None:
    from vargen.acceleration.registry import spell

    print(f"\n{title}")
    for key, option in accepted.items():
        fixed = option.default is not None and not option.follows_machine
        setting = f"{key}={spell(option.default)}" if fixed else key
        print(f"    {setting:<22} {option.help} [{option.values}]")
        values = []
        if option.follows_machine:
            cpu, gpu = (spell(option.default_on(device)) for device in ("cpu", "cuda"))
            values.append(
                f"{'otherwise' if option.tuned else 'default'} {cpu} on a CPU and {gpu} on a GPU"
            )
        if option.paper is not None:
            values.append(f"{key}=paper is {spell(option.paper)}")
        if values:
            print(f"    {'':<22} {'; '.join(values)}")
