"""`vargen methods`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vargen.cli import options
from vargen.cli.console import print_json

if TYPE_CHECKING:
    from vargen.acceleration import Option

MEANINGS = (
    "seed-identical: the very tokens of plain sampling. lossless: the same distribution, but other "
    "pictures for a seed. lossy: another distribution; `vargen bench` measures the cost."
)


def methods(as_json: options.Json = False) -> None:
    """List the decoding methods, their options and what each guarantees."""
    from vargen.acceleration.plugins import load_installed
    from vargen.acceleration.registry import METHODS, PROPOSERS

    load_installed()
    for kind in METHODS.values():
        if as_json:
            about = {"name": kind.name, "label": kind.label, "guarantee": kind.guarantee}
            keys = {key: _record(option) for key, option in kind.options.items()}
            print_json(about | {"options": keys})
        else:
            _show(f"{kind.name}  ({kind.guarantee})  {kind.label}", kind.options)
    if not as_json:
        for name, proposer in PROPOSERS.items():
            _show(f"draft={name}  (a proposer)", proposer.options)
        print(f"\nWrite NAME or NAME:key=value,key=value.\n{MEANINGS}")


def _record(option: Option) -> dict[str, Any]:
    """`default` is that of a GPU."""
    defaults = {"default": option.default, "cpu": option.default_on("cpu"), "paper": option.paper}
    return defaults | {"tuned": option.tuned, "values": option.values, "help": option.help}


def _show(title: str, accepted: Mapping[str, Option]) -> None:
    from vargen.acceleration.registry import spell

    print(title)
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
