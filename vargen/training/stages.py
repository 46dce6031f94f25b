"""The things that are trained, each as a network, its optimisers and its loss."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.tokenizers.patches import PatchTokenizer
from vargen.training.corpus import Corpus, signed
from vargen.training.muon import Muon
from vargen.training.network import Generator
from vargen.training.recipe import Recipe

WARM_UP_STEPS = 30
TRIAL_SECONDS = 0.5
PACE_WEIGHT = 0.02  # of the latest step
DECAY_SHARE = 0.6
EARLY_SHARE = 0.725
# The decoder meets a few wrong codes too, and learns to paint over them.
DECODER_CORRUPTION = 0.06


@dataclass
class Stage:
    """One network's training, which can stop after any step and go on later.

    Attributes:
        loss: Of one step, given its number and that of all the steps.
        seconds: What its steps have taken, with the saves between them.
        allowance: The seconds that it may take. `steps` then follows the pace so far.
        pace: The seconds of a recent step, once `seconds_left` has needed them.
    """

    name: str
    network: nn.Module
    optimisers: list[torch.optim.Optimizer]
    loss: Callable[[int, int], Tensor]
    steps: int
    done: int = 0
    seconds: float = 0.0
    allowance: float | None = None
    pace: float = 0.0

    def allow(self, seconds: float) -> None:
        """End after this time, not after a number of steps."""
        self.allowance = seconds
        self.spend(0.0)

    def spend(self, seconds: float) -> None:
        """Count a step's time. Under an allowance, the learning rate then falls with the clock."""
        self.seconds += seconds
        self.pace += PACE_WEIGHT * (seconds - self.pace) if self.pace else 0.0
        if self.allowance is not None:
            paced = self.done * self.allowance / self.seconds if self.seconds else self.done + 1
            self.steps = max(self.done, math.ceil(paced))

    def seconds_left(self) -> float:
        """An estimate. The first one times a few passes, which leave the weights as they are."""
        if self.done >= self.steps:
            return 0.0
        if self.allowance is not None:
            return self.allowance - self.seconds
        times: list[float] = []
        while not self.pace:
            began = time.monotonic()
            self._gradients().item()  # which waits for a GPU
            times.append(time.monotonic() - began)
            warm = times[1:]  # the first pass may compile
            if warm and (sum(warm) > TRIAL_SECONDS or len(warm) > self.steps / 100):
                self.pace = statistics.fmean(warm)
        return (self.steps - self.done) * self.pace

    def advance(self) -> float:
        """Take one step and return its loss."""
        warming = (self.done + 1) / WARM_UP_STEPS
        cooling = (1 - self.done / self.steps) / DECAY_SHARE
        loss = self._gradients()
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * min(warming, 1.0, cooling)
            optimiser.step()
        self.done += 1
        return loss.item()

    def _gradients(self) -> Tensor:
        loss = self.loss(self.done, self.steps)
        self.network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        return loss

    def state(self) -> dict[str, Any]:
        """What `restore` needs."""
        optimisers = [optimiser.state_dict() for optimiser in self.optimisers]
        network = self.network.state_dict()
        return {
            "done": self.done,
            "seconds": self.seconds,
            "network": network,
            "optimisers": optimisers,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from a saved state."""
        self.done, self.seconds = state["done"], state.get("seconds", 0.0)
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)


def generator_stage(network: Generator, corpus: Corpus, compiled: bool) -> Stage:
    """Train the transformer."""
    recipe = corpus.recipe

    def draw(step: int, steps: int) -> list[Tensor]:
        early = step < round(EARLY_SHARE * steps)
        softness = min(recipe.early_softness, recipe.softness) if early else recipe.softness
        batch = corpus.batch(step, recipe.corruption, softness)
        tensors = [batch.words, batch.inputs, batch.targets, batch.weights]
        return tensors + ([corpus.groups(step)] if recipe.objective == "lpd" else [])

    return _transformer_stage("transformer", network, recipe, draw, recipe.steps, compiled)


def refiner_stage(network: Generator, corpus: Corpus, compiled: bool) -> Stage:
    """Train the second stage of `ctf`, on true labels."""
    recipe = corpus.recipe

    def draw(step: int, steps: int) -> list[Tensor]:
        batch = corpus.batch(step, 0, recipe.softness)
        return [batch.words, batch.inputs, batch.targets, batch.weights]

    return _transformer_stage("refiner", network, recipe, draw, recipe.refiner_steps, compiled)


def _transformer_stage(
    name: str,
    network: Generator,
    recipe: Recipe,
    draw: Callable[[int, int], list[Tensor]],
    steps: int,
    compiled: bool,
) -> Stage:
    """Muon for the layers' matrices, AdamW for the rest. `draw` gives a step's arguments."""
    device = network.codes.device
    matrices = [weight for weight in network.core.layers.parameters() if weight.ndim == 2]
    maps = network.sketcher.maps
    rest = [w for w in network.parameters() if all(w is not other for other in (*matrices, maps))]
    bf16 = recipe.precision == "bf16"
    if compiled:
        network.compile_parts(bf16)

    def loss(step: int, steps: int) -> Tensor:
        tensors = draw(step, steps)
        with torch.autocast(device.type, torch.bfloat16, bf16):
            return network(*(tensor.to(device) for tensor in tensors))

    optimisers: list[torch.optim.Optimizer] = [
        Muon(matrices, recipe.muon_rate, torch.bfloat16 if bf16 else torch.float32)
    ]
    for weights, rate in ((rest, recipe.adam_rate), ([maps], recipe.map_rate)):
        adam = torch.optim.AdamW(weights, rate, betas=(0.9, 0.99), weight_decay=0.0, fused=True)
        optimisers.append(adam)
    return Stage(name, network, optimisers, loss, steps)


def decoder_stage(tokenizer: PatchTokenizer, corpus: Corpus) -> Stage:
    """Train the tokenizer's decoder to give back the pictures from their codes."""
    recipe, device = corpus.recipe, tokenizer.codebook.device

    def loss(step: int, steps: int) -> Tensor:
        batch = corpus.batch(step, min(DECODER_CORRUPTION, recipe.corruption), recipe.softness)
        with torch.autocast(device.type, torch.bfloat16, recipe.precision == "bf16"):
            decoded = tokenizer.decode(batch.inputs.view(-1, recipe.grid, recipe.grid).to(device))
        return F.smooth_l1_loss(
            decoded, signed(corpus.pixels[batch.pictures].to(device)), beta=0.05
        )

    adam = torch.optim.AdamW(tokenizer.parameters(), 0.002, betas=(0.9, 0.99))
    return Stage("decoder", tokenizer, [adam], loss, recipe.decoder_steps)
