"""A corrector's loss and optimisers."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.last_pass import places_read
from vargen.models.base import Embedder
from vargen.models.drafters.corrector import STATES, CorrectorConfig, CorrectorNetwork
from vargen.models.drafters.head import Head
from vargen.models.drafters.parts import surroundings
from vargen.training.drafter_samples import Samples, SampleStore
from vargen.training.muon import Muon

MUON_RATE, ADAM_RATE = 0.015, 0.004
WARM_UP_STEPS = 10
DECAY_SHARE = 0.7
MAX_LOGITS = 2**24  # of a batch
OVERLAP_WEIGHT, STATE_WEIGHT = 2.0, 5.0  # beside the cross-entropy
CODES_SAMPLED = 8192  # for the principal components of their embeddings
MIN_TEMPERATURE = 0.5  # a sharper target than this teaches less


def training_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, as emulating it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _principal_components(embedder: Embedder, codes: Tensor, rank: int) -> Tensor:
    """The model's own embeddings of `codes`, [codes, rank], at unit mean square."""

    def embed(some: Tensor) -> Tensor:
        return embedder(some[None], torch.zeros_like(some)[None])[0]

    sample = embed(codes[:: -(-len(codes) // CODES_SAMPLED)])
    mean = sample.mean(0)
    spread, axes = torch.linalg.eigh((sample - mean).T.cov(correction=0).cpu())
    spread = spread[-rank:].clamp(min=1e-6 * float(spread[-1]) + 1e-30)
    axes = (axes[:, -rank:] * spread**-0.25).to(mean.device)  # half-way to equal variances
    table = torch.cat([(embed(some) - mean) @ axes for some in codes.split(CODES_SAMPLED)])
    return table / table.square().mean().sqrt().clamp(min=1e-12)


class Learner:
    """Trains on states and vectors of unit size, so that one recipe suits every model.

    It starts out as Jacobi drafting does, by passing each stale state on.

    Attributes:
        sizes: The root mean square of the model's states, and of its prompts' vectors.
        seen: Positions that it has been trained on.
    """

    def __init__(
        self, config: CorrectorConfig, embedder: Embedder, head: Head, temperature: float, seed: int
    ) -> None:
        self.head, self.layout = head, embedder.layout
        self.device, self.dtype = head.weight.device, head.weight.dtype
        self.temperature = max(temperature, MIN_TEMPERATURE)
        self.generator = torch.Generator().manual_seed(seed)
        with torch.device("meta"):
            network = CorrectorNetwork(config)
        network = self.network = network.to_empty(device=self.device)
        for name, weight in network.named_parameters():
            start = torch.randn(weight.shape, generator=self.generator) / weight.shape[1] ** 0.5
            weight.data.copy_(start * (0.5 if ".gate_up." in name else 0))
        network.context.weight.data.fill_diagonal_(1)
        codes = torch.arange(config.vocab_size, device=self.device)
        network.codes.data.copy_(_principal_components(embedder, codes, config.rank))
        matrices = [x for name, x in network.named_parameters() if name.endswith(".weight")]
        self.optimisers = [
            Muon(matrices, MUON_RATE, self.dtype),
            torch.optim.AdamW([network.kinds, network.codes], ADAM_RATE),
        ]
        # Muon's own work grows with the width, and a batch should outweigh it.
        self.cells = max(1, min(max(768, 2 * config.width), MAX_LOGITS // len(head.weight)))
        self.edge = surroundings(self.layout)[1].to(self.device)
        self.states_read, self.tokens_read = (x.to(self.device) for x in places_read(self.layout))
        self.sizes: list[float] = []
        self.steps = self.seen = 0

    def step(self, store: SampleStore, progress: float) -> float:
        """Learn from one batch. Returns the overlap of its drafts, the sum of min(p, q)."""
        if not self.sizes:
            parts = (store.tensors.get(x, store.tensors["states"]) for x in ("states", "vectors"))
            self.sizes = [max(float(x[0].float().square().mean().sqrt()), 1e-6) for x in parts]
        images, positions = (
            torch.randint(*limits, (self.cells,), generator=self.generator).to(self.device)
            for limits in ((0, len(store)), (1, self.layout.length))
        )
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            loss, overlap = self._loss(store.tensors, images, positions)
        torch.autograd.backward(loss)
        rate = min((self.steps + 1) / WARM_UP_STEPS, 1, max(1 - progress, 0) / DECAY_SHARE)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate
            optimiser.step()
            optimiser.zero_grad()
        self.steps, self.seen = self.steps + 1, self.seen + self.cells
        return float(overlap.detach())

    def _estimate(self, samples: Samples, images: Tensor, positions: Tensor) -> Tensor:
        """From what the drafter saw at the step that committed each cell; [cells, width]."""
        cell, around = (images, positions), (images[:, None], self.states_read[positions])
        was_stale = samples["settled"][around] == samples["settled"][cell][:, None]
        states = samples["stale"][around].where(was_stale[..., None], samples["states"][around])
        states = states.float() / self.sizes[0]
        if "vectors" in samples:
            vectors = samples["vectors"][cell].float() / self.sizes[1]
            states = torch.cat((states, vectors[:, None]), dim=1)
        context = self.network.read(states, self.edge[positions], samples["reach"][cell][:, 0])
        present = samples["tokens"][images[:, None], self.tokens_read[positions]]
        return self.network(context, states[:, 0], torch.cat((present, samples["fed"][cell]), 1))

    def _loss(self, samples: Samples, images: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        estimate, size = self._estimate(samples, images, positions), self.sizes[0]
        features = samples.get("features", samples["states"])[images, positions]
        p = (self.head.last_layer(features) / self.temperature).softmax(-1)
        log_q = (self.head(estimate * size) / self.temperature).log_softmax(-1)
        drawn = ~self.layout.is_forced(positions)
        weights = drawn / drawn.sum().clamp(min=1)
        cross_entropy = -((p * log_q).sum(-1) * weights).sum()
        overlap = (torch.minimum(p, log_q.exp()).sum(-1) * weights).sum()
        error = F.smooth_l1_loss(estimate, samples["states"][images, positions].float() / size)
        return cross_entropy - OVERLAP_WEIGHT * overlap + STATE_WEIGHT * error, overlap

    @torch.no_grad()
    def export(self) -> CorrectorNetwork:
        """The network for states and vectors of the model's own sizes, on the CPU."""
        network, (size, vector_size) = copy.deepcopy(self.network), self.sizes or (1.0, 1.0)
        network.context.weight[:, STATES * network.config.width :] *= size / vector_size
        for name, weight in network.named_parameters():
            if name in ("kinds", "mix.weight") or ".down." in name:
                weight.mul_(size)
        return network.cpu().requires_grad_(False)

    def state(self) -> dict[str, Any]:
        """What `restore` needs."""
        return {
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "generator": self.generator.get_state(),
            "counts": (self.sizes, self.steps, self.seen),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from a saved state."""
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self.generator.set_state(state["generator"])
        self.sizes, self.steps, self.seen = state["counts"]
