"""A training run: from a folder of captioned pictures to a model folder."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vargen.data.images import read_image
from vargen.models.conditioning.words import Terms
from vargen.models.families.mini import REFINER_FILE, MiniConfig, MiniModel, save_folder
from vargen.tokenizers.patches import PatchTokenizer
from vargen.training.budget import Budget
from vargen.training.captions import (
    captioned_images,
    extend_terms,
    known_captions,
    list_terms,
)
from vargen.training.clusters import cluster_order
from vargen.training.corpus import Corpus, fit_codebook, views
from vargen.training.ctf import CodeRefiner, LabelGenerator
from vargen.training.memory import check_memory
from vargen.training.network import Generator, QueryGenerator
from vargen.training.preview import ROWS, write_preview
from vargen.training.recipe import PATCH, Recipe
from vargen.training.rehearsal import rehearsal_prompts, with_rehearsal
from vargen.training.stages import decoder_stage, generator_stage, refiner_stage
from vargen.training.state import check_same_run, intact, read_state, write_state
from vargen.utils.errors import VargenError, VargenWarning, collected_warnings
from vargen.utils.files import check_writable, remove_scratch_files
from vargen.utils.sampling import Sampling

SAVE_SECONDS = 60.0
LEAST_SAVES = 4
PREVIEW_SHARE = 0.05  # of the time at most, as a large model draws slowly
MAX_PIXELS = 2**30
MAX_SUBJECTS = 2000
GUIDANCE = {"raster": 1.5, "lpd": 2.0, "ctf": 2.0}  # lpd's is the end of a ramp from 1
NETWORKS = {"raster": Generator, "lpd": QueryGenerator, "ctf": LabelGenerator}

# (stage, steps done, steps in all, the last loss)
Report = Callable[[str, int, int, float], None]


class TrainingRun:
    """Trains in `output`, going on from the state saved there if there is one.

    Its owner holds `locked_folder(output)` from before it is made until it has trained.
    """

    def __init__(
        self,
        data: Path,
        output: Path,
        recipe: Recipe,
        device: torch.device,
        compiled: bool = False,
        parent: MiniModel | None = None,
        budget: Budget | None = None,
    ) -> None:
        """A `parent` gives its sizes, tokenizer, first weights and first words."""
        saved = read_state(output)
        before = saved.get("settings")
        self.pairs, self.budget, self.device = captioned_images(data), budget, device
        recipe = recipe if budget is None else budget.fit(recipe, len(self.pairs), device, before)
        captions = [text for _, text in self.pairs]
        self.terms, rehearsed = _choose_terms(data, captions, parent, before, recipe.seed)
        self.new_words = self.terms.names[len(parent.config.terms.names) :] if parent else []
        self.inherited = parent.examples if parent and rehearsed else []
        recipe = recipe if parent is None else inherit(recipe, parent, bool(self.new_words))
        if saved and recipe.guidance_scale is None:
            recipe = dataclasses.replace(recipe, guidance_scale=saved["settings"]["guidance_scale"])
        self.output, self.recipe = output, recipe
        guidance = recipe.guidance_scale
        self.defaults = Sampling(GUIDANCE[recipe.objective] if guidance is None else guidance)
        check_memory(recipe, device)
        check_writable(output)
        pixels, self.captions = _load_pictures(data, self.pairs, recipe)
        self.prompts = known_captions(captions, self.terms)
        texts = json.dumps([self.captions, self.terms.names])
        digest = hashlib.sha256(pixels.numpy().data)
        digest.update(texts.encode())
        self.settings = dataclasses.asdict(recipe) | {"data": digest.hexdigest()[:16]}
        if parent is None and self.terms.whole_words:
            self.settings["whole_words"] = True
        if parent is not None and rehearsed:
            pixels, self.captions = with_rehearsal(pixels, self.captions, parent, rehearsed, device)
        codebook = torch.zeros(recipe.codes, 3 * PATCH**2)
        self.corpus = Corpus(pixels, self.captions, self.terms, codebook, recipe)
        self.settings["terms"] = _digest(self.corpus.words, self.corpus.dropout)
        if parent is not None:
            self.settings["parent"] = _digest(parent.tables["codes"])
            if rehearsed or self.terms != parent.config.terms:
                self.settings["extends_parent"] = True
        if saved:
            check_same_run(output, saved["settings"], self.settings)
            with intact(output):
                codebook.copy_(saved["decoder"]["network"]["codebook"])
        else:
            codebook.copy_(_first_codebook(pixels, recipe, parent))
        self.tokenizer_shape = {
            "codes": recipe.codes,
            "scale": PATCH,
            "width": recipe.decoder_width,
            "blocks": recipe.decoder_blocks,
        }
        with torch.random.fork_rng(devices=[]):  # layers draw their first weights globally
            torch.default_generator.manual_seed(recipe.seed)
            arguments = (recipe, codebook, len(self.terms.names))
            self.generator = NETWORKS[recipe.objective](*arguments).to(device)
            self.tokenizer = PatchTokenizer(**self.tokenizer_shape).to(device)
            self.refiner = CodeRefiner(*arguments).to(device) if recipe.objective == "ctf" else None
        if parent is not None:
            self.generator.start_from(parent)
            self.tokenizer.load_state_dict(parent.tokenizer.state_dict())
            if self.refiner:
                self.refiner.start_from(parent)
        self.tokenizer.codebook.copy_(codebook)
        self.stages = [
            generator_stage(self.generator, self.corpus, compiled),
            *([refiner_stage(self.refiner, self.corpus, compiled)] if self.refiner else []),
            decoder_stage(self.tokenizer, self.corpus),
        ]
        for stage in self.stages if saved else []:
            with intact(output):
                stage.restore(saved[stage.name])
        if budget is not None:
            self.settings |= budget.share_out(self.stages, before)
        for stage in self.stages:
            if stage.done > stage.steps:
                warnings.warn(
                    f"The {stage.name} in {output} has had {stage.done} steps, more than the "
                    f"{stage.steps} asked for, and keeps them. For fewer, choose another --output.",
                    VargenWarning,
                    stacklevel=2,
                )

    def train(
        self, report: Report, stop: Callable[[], bool] = lambda: False, previews: bool = False
    ) -> None:
        """Take the remaining steps, or those until `stop`. It saves every minute and at the end."""
        interval = SAVE_SECONDS
        if self.budget:  # a short run shows its progress too
            interval = min(interval, 60 * self.budget.minutes / LEAST_SAVES)
        saved_at = stepped_at = preview_due = time.monotonic()
        remove_scratch_files(self.output)
        self.save()  # the codebook is worth keeping already
        for stage in self.stages:
            while stage.done < stage.steps and not stop():
                loss = stage.advance()
                stage.spend((now := time.monotonic()) - stepped_at)
                stepped_at = now
                if not math.isfinite(loss):
                    raise VargenError(
                        f"The {stage.name}'s training diverged at step {stage.done}; the last save "
                        "is intact. Start again in a new --output, with another --seed."
                    )
                if now - saved_at > interval:
                    self.save()
                    if previews and now >= preview_due:
                        self.preview()
                        preview_due = now + (time.monotonic() - now) / PREVIEW_SHARE
                    saved_at = time.monotonic()
                report(stage.name, stage.done, stage.steps, loss)
        self.save()
        if previews and not stop():
            self.preview()

    def seconds_left(self) -> float:
        """An estimate for all the stages."""
        return sum(stage.seconds_left() for stage in self.stages)

    def preview(self) -> None:
        """Draw a few captions with the model as last saved, beside a training image of each."""
        shown = self.prompts[:: max(1, len(self.prompts) // ROWS)][:ROWS]
        originals = {text: self.corpus.pixels[self.captions.index(text)] for text in shown}
        with collected_warnings([]):  # what the captions' words lack has been said
            if originals:
                write_preview(self.output, originals, self.device)

    def save(self) -> None:
        """Write the state to resume from, and a model that can already draw."""
        write_state(self.output, self.settings, {one.name: one.state() for one in self.stages})
        config = MiniConfig(
            kind="queries" if self.recipe.objective == "lpd" else "raster",
            core=self.generator.core.config,
            grid=self.recipe.grid,
            tokenizer=self.tokenizer_shape,
            defaults=self.defaults,
            terms=self.terms,
            map_channels=self.recipe.map_channels,
            examples=self.examples(),
            training=self.settings | {"done": {stage.name: stage.done for stage in self.stages}},
            refiner_layers=self.recipe.refiner_layers if self.refiner else 0,
        )
        others = {REFINER_FILE: self.refiner.export()} if self.refiner else {}
        weights, sketcher = self.generator.export(), self.generator.sketcher
        save_folder(self.output, config, weights, sketcher, self.tokenizer, others)

    def examples(self) -> list[str]:
        """Prompts that the model knows: the terms of its required group, or else the captions."""
        required = [list(group.terms) for group in self.terms.groups.values() if group.required]
        own = list(dict.fromkeys([*self.prompts, *self.inherited]))
        subjects = required[0] if required and not self.new_words else own
        return (subjects or self.terms.names)[:MAX_SUBJECTS]


def _choose_terms(
    data: Path,
    captions: list[str],
    parent: MiniModel | None,
    before: dict[str, Any] | None,
    seed: int,
) -> tuple[Terms, list[str]]:
    """The terms, and the prompts to rehearse. A run goes on under the rules that it began with."""
    if parent is None:
        return list_terms(data, captions, not before or "whole_words" in before), []
    terms = extend_terms(data, captions, parent.config.terms, parent.name)
    if before and "extends_parent" not in before:
        return parent.config.terms, []
    return terms, rehearsal_prompts(parent, captions, seed)


def _first_codebook(pixels: Tensor, recipe: Recipe, parent: MiniModel | None) -> Tensor:
    generator = torch.Generator().manual_seed(recipe.seed)
    if parent is None:
        codebook = fit_codebook(pixels, recipe.codes, generator)
    else:
        codebook = parent.tokenizer.code_vectors()
    if recipe.objective != "ctf" or (parent and parent.config.refiner_layers):
        return codebook
    return codebook[cluster_order(codebook, recipe.labels, generator)]


def inherit(recipe: Recipe, parent: MiniModel, new_words: bool) -> Recipe:
    """The recipe with all that a parent model settles. New subjects train its decoder too."""
    config = parent.config
    if new_words:  # or a subject whose group is now optional would often be dropped
        recipe = dataclasses.replace(recipe, group_dropout=recipe.word_dropout)
    if config.refiner_layers:
        if recipe.objective != "ctf":
            raise VargenError(f"{parent.name} draws labels, not codes. Add --objective ctf.")
        recipe = dataclasses.replace(
            recipe,
            codes=parent.code_count,
            cluster_size=parent.code_count // config.core.vocab_size,
            refiner_layers=config.refiner_layers,
        )
    return dataclasses.replace(
        recipe,
        size=config.grid * PATCH,
        codes=parent.code_count,
        width=config.core.width,
        layers=config.core.layers,
        map_channels=config.map_channels,
        decoder_width=config.tokenizer["width"],
        decoder_blocks=config.tokenizer["blocks"],
        decoder_steps=recipe.decoder_steps if new_words else 0,
        early_softness=recipe.softness,
    )


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(x.numpy().tobytes() for x in tensors)).hexdigest()[:16]


def _load_pictures(
    folder: Path, pairs: list[tuple[Path, str]], recipe: Recipe
) -> tuple[Tensor, list[str]]:
    """Every view of every picture, uint8 [views, 3, size, size], and the caption of each."""
    most = MAX_PIXELS // (recipe.size**2 * (1 + recipe.mirror))
    if len(pairs) > most:
        raise VargenError(
            f"{folder} has {len(pairs)} pictures, and the limit at this size is {most}. "
            "Use fewer pictures or a smaller --size."
        )
    shape = (len(pairs), 1 + recipe.mirror, 3, recipe.size, recipe.size)
    pixels = torch.empty(shape, dtype=torch.uint8)
    for index, (path, _) in enumerate(pairs):
        pixels[index] = torch.stack(views(read_image(path), recipe))
    return pixels.flatten(0, 1), [text for _, text in pairs for _ in range(shape[1])]
