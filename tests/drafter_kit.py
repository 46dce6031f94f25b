"""Drafters with random weights."""

from dataclasses import replace

import torch

from vargen.acceleration import parse_method
from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.corrector import CorrectorDrafter
from vargen.acceleration.proposers.eagle import EagleDrafter
from vargen.acceleration.proposers.lookup import LookupDrafter
from vargen.checkpoints.checkpoint import Checkpoint
from vargen.engine.noise import SharedNoise
from vargen.engine.state import State
from vargen.engine.step import Setup
from vargen.models.drafters.corrector import CorrectorConfig, CorrectorNetwork
from vargen.models.drafters.eagle import NAMES, LlamaGenEagle
from vargen.models.drafters.folder import Target, save_drafter
from vargen.models.drafters.lookup import LookupConfig, LookupNetwork
from vargen.models.families.keys import Keys
from vargen.models.transformer.config import CoreConfig


def untrained(model, size=0.7, kind="corrector"):
    core, prompted = model.core, model.prompts_every_position
    with torch.device("meta"):
        network = LookupNetwork(LookupConfig(core.width, 20, 2))
        if kind == "corrector":
            config = CorrectorConfig(core.width, core.vocab_size, 20, 2, 3, prompted)
            network = CorrectorNetwork(config)
    generator = torch.Generator().manual_seed(0)
    weights = {
        key: torch.randn(x.shape, generator=generator) * size / x.shape[1] ** 0.5
        for key, x in network.state_dict().items()
    }
    if kind == "corrector":  # so that a sweep moves its drafts much
        weights["codes"] *= 10
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False)


def save_untrained(folder, model, **options):
    save_drafter(folder, untrained(model, **options), Target.of(model), {})
    return folder


class Held:
    def __init__(self, tensor):
        self.shape, self.values = tuple(tensor.shape), tensor.flatten()

    def read(self, start, stop):
        return self.values[start:stop].clone()


class ToyEagle(LlamaGenEagle):
    """LlamaGen's drafter at a toy's sizes."""

    def __init__(self, model):
        own, generator = model.core, torch.Generator().manual_seed(0)
        core = CoreConfig(own.width, 1, own.heads, own.heads, own.head_size, 24, 0)
        shapes = Keys(replace(core, attention_norm=False), "layers", NAMES).shapes()
        shapes["embed_tokens.weight"] = (own.vocab_size, own.width)
        shapes["fc.weight"] = (own.width, 2 * own.width)
        weights = {k: torch.randn(x, generator=generator) / x[-1] ** 0.5 for k, x in shapes.items()}
        stored = {k: Held(x) for k, x in weights.items()}
        super().__init__("eagle", Checkpoint("eagle", stored), core, model)


DRAFTERS = {
    "corrector": lambda network: CorrectorDrafter(untrained(network.model), network),
    "lookup": lambda network: LookupDrafter(untrained(network.model, kind="lookup"), network),
    "eagle": lambda network: EagleDrafter(ToyEagle(network.model), network),
}


def name_the_drafters(monkeypatch):
    """Let `draft=` name those of `DRAFTERS`."""
    monkeypatch.setattr(
        "vargen.runtime.loaded_method.load_drafter", lambda network, name: DRAFTERS[name](network)
    )


def drafting(pipe, method, kind="corrector"):
    """A decoder with two images under way, one of them guided and with known tokens."""
    model, layout = pipe.model, pipe.model.layout()
    setup = Setup(
        pipe.loaded_model, layout, model.defaults, 2, 3, None, DRAFTERS[kind](pipe.loaded_model)
    )
    decoder = parse_method(f"{method},draft=x").decoder(setup)
    for lane, scale in enumerate([1, 3]):
        known = torch.where(torch.arange(layout.length) < 6 * lane, 0, -1)
        conditioning = model.condition(model.examples[lane], None, layout)
        sampling = model.defaults.updated(guidance_scale=scale, top_k=0, top_p=1)
        decoder.admit(lane, Job(conditioning, lane, None, sampling, known))
    return decoder


def proposed(decoder, propose):
    ahead, before = decoder.count + decoder.tree.nodes[: decoder.tree.spine], State(decoder)
    proposal = propose(ahead, SharedNoise(decoder.noise, ahead))
    before.restore()
    return proposal
