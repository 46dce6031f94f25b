"""Help with `vargen generate`: examples, its options in groups, and a hint at quotes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from typer.core import TyperCommand

from vargen.cli import options
from vargen.cli.console import say
from vargen.models.conditioning.words import ARTICLES

if TYPE_CHECKING:
    from vargen.models.base import Model

MAX_HINTED = 8  # arguments
EXAMPLES = {
    '"red apple"': "one picture",
    "fox rocket -n 4 --seed 7 -o out": "four of each, in a folder",
    "fox --method zipar -o fox.png": "see `vargen methods`",
    "--from fox.png --seed 8": "its settings, another seed",
    '"a fox in snow" -m janus-pro-1b': "see `vargen models`",
}
GROUPS = {
    "Options": [
        "model",
        "num_images",
        "seed",
        "output",
        "scale",
        "method",
        "replay",
        "overwrite",
    ],
    "Editing an image": ["image", "mask", "mask_box", "mask_mode", "keep_original", "image_task"],
    options.SAMPLING_PANEL: [*options.SAMPLING],
    "Many pictures": ["prompts", "column", "batch_size", "best_of", "scorer", "as_json"],
    "Device and speed": ["device", "precision", "backend", "compile"],
    "Video": ["video", "num_frames", "num_input_frames"],
    "Your own checkpoint": options.OPENING,
}


class GenerateCommand(TyperCommand):
    """Other commands share many of these options, and group them in their own way."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        lines = [f"vargen generate {words:<32} # {what}" for words, what in EXAMPLES.items()]
        self.help = "\n".join([self.help or "", "", "\b", *lines])
        titles = {name: title for title, names in GROUPS.items() for name in names}
        order = {name: place for place, name in enumerate(titles)}
        self.params.sort(key=lambda one: order.get(one.name or "", -1))
        for one in self.params:
            if one.name in titles:
                one.rich_help_panel = titles[one.name]  # type: ignore[attr-defined]


def hint_at_quotes(model: Model, prompts: list[str]) -> None:
    """Name the longest run of arguments that was probably meant as one prompt."""
    words = prompts[:MAX_HINTED]
    runs = [words[i : i + n] for n in range(len(words), 1, -1) for i in range(len(words) - n + 1)]
    meant = [run for run in runs if len({*run}) == len(run) and model.is_one_subject(" ".join(run))]
    if not meant and len(words) > 1 and ARTICLES & {*map(str.lower, words)}:  # no one draws "a"
        meant = [prompts]
    if meant:
        say(
            f"Each argument is a prompt, so there are {len(prompts)}. To keep words together, "
            f'put them in quotes: "{" ".join(meant[0])}".',
            "yellow",
        )
