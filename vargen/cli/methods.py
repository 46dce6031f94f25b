"""`vargen methods`."""

from __future__ import annotations

from vargen.cli import options
from vargen.cli.console import print_json

MEANINGS = (
    "seed-identical: the very tokens of plain sampling. lossless: the same distribution, but other "
    "pictures for a seed. lossy: another distribution; `vargen bench` measures the cost."
)


def methods(as_json: options.Json = False) -> None:
    """List the decoding methods, their options and what each guarantees."""
    from vargen.acceleration.registry import METHODS, spell

    for kind in METHODS.values():
        if as_json:
            keys = {
                key: {"default": option.default, "values": option.values, "help": option.help}
                for key, option in kind.options.items()
            }
            print_json(
                {
                    "name": kind.name,
                    "label": kind.label,
                    "guarantee": kind.guarantee,
                    "options": keys,
                }
            )
            continue
        print(f"{kind.name}  ({kind.guarantee})  {kind.label}")
        for key, option in kind.options.items():
            setting = key if option.default is None else f"{key}={spell(option.default)}"
            print(f"    {setting:<22} {option.help} [{option.values}]")
    if not as_json:
        print(f"\nWrite NAME or NAME:key=value,key=value.\n{MEANINGS}")
