"""A training run: from a folder of captioned pictures to a model folder."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vargen.errors import VargenError
from vargen.files import atomic_path, check_version
from vargen.images import read_image
from vargen.tokenizers.patches import PatchTokenizer
from vargen.training.captions import captioned_images
from vargen.training.corpus import Corpus, fit_codebook, views
from vargen.training.network import Generator
from vargen.training.recipe import PATCH, Recipe
from vargen.training.stages import Stage, decoder_stage, generator_stage

STATE_FILE = "training-state.pt"
STATE_VERSION = 1
SAVE_SECONDS = 60.0
MOST_PIXELS = 2**30
# A run may be resumed with other values of these.
EXTENSIBLE = ("steps", "decoder_steps")

# (stage, steps done, steps in all, the last loss)
Report = Callable[[str, int, int, float], None]


class TrainingRun:
    """Trains in `output`, going on from the state saved there if there is one."""

    def __init__(
        self, data: Path, output: Path, recipe: Recipe, device: torch.device, compiled: bool = False
    ) -> None:
        self.output, self.recipe = output, recipe
        saved = self._saved_state()
        pixels, self.captions = _load_pictures(data, recipe)
        digest = hashlib.sha256(pixels.numpy().tobytes() + json.dumps(self.captions).encode())
        self.settings = dataclasses.asdict(recipe) | {"data": digest.hexdigest()[:16]}
        if saved:
            self._check_same_run(saved["settings"])
            codebook = saved["decoder"]["network"]["codebook"]
        else:
            codebook = fit_codebook(
                pixels, recipe.codes, torch.Generator().manual_seed(recipe.seed)
            )
        self.corpus = Corpus(pixels, self.captions, codebook, recipe)
        with torch.random.fork_rng(devices=[]):  # layers draw their first weights globally
            torch.default_generator.manual_seed(recipe.seed)
            self.generator = Generator(recipe, codebook, len(self.corpus.vocabulary)).to(device)
            self.tokenizer = PatchTokenizer(
                recipe.codes, PATCH, recipe.decoder_width, recipe.decoder_blocks
            ).to(device)
        self.tokenizer.codebook.copy_(codebook)
        self.stages = [
            generator_stage(self.generator, self.corpus, compiled),
            decoder_stage(self.tokenizer, self.corpus),
        ]
        for stage in self.stages if saved else []:
            stage.restore(saved[stage.name])

    def train(self, report: Report) -> None:
        """Take the remaining steps, saving every minute and at the end."""
        saved_at = time.monotonic()
        for stage in self.stages:
            while stage.done < stage.steps:
                loss = stage.advance()
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    self.save()
                    saved_at = time.monotonic()
                report(stage.name, stage.done, stage.steps, loss)
        self.save()

    def save(self) -> None:
        """Write the state to resume from, and a model that can already draw."""
        state = {"format_version": STATE_VERSION, "settings": self.settings}
        with atomic_path(self.output / STATE_FILE) as scratch:
            torch.save(state | {stage.name: stage.state() for stage in self.stages}, scratch)

    def _saved_state(self) -> dict[str, Any]:
        path = self.output / STATE_FILE
        if not path.exists():
            return {}
        state = torch.load(path, map_location="cpu", weights_only=True)
        check_version(state, STATE_VERSION, path)
        return state

    def _check_same_run(self, saved: dict[str, Any]) -> None:
        changes = [
            "other pictures or captions" if key == "data" else f"{key}={saved.get(key)}"
            for key, value in self.settings.items()
            if key not in EXTENSIBLE and saved.get(key) != value
        ]
        if changes:
            raise VargenError(
                f"{self.output} holds a run with {', '.join(changes)}. Repeat its settings to "
                "resume it, or choose another --output."
            )


def _load_pictures(folder: Path, recipe: Recipe) -> tuple[Tensor, list[str]]:
    """Every view of every picture, uint8 [views, 3, size, size], and the caption of each."""
    pairs = captioned_images(folder)
    most = MOST_PIXELS // (recipe.size**2 * len(recipe.zooms) * (1 + recipe.mirror))
    if len(pairs) > most:
        raise VargenError(
            f"{folder} has {len(pairs)} pictures, and the limit at this size is {most}. "
            "Use fewer pictures or a smaller --size."
        )
    found = [(view, text) for path, text in pairs for view in views(read_image(path), recipe)]
    return torch.stack([view for view, _ in found]), [text for _, text in found]
