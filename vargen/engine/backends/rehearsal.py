"""A few seeded steps with no forward pass, on which a back end's operations can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from vargen.engine.backends.operations import Drafts, Operations, Tested
from vargen.engine.backends.probe import random_stack
from vargen.engine.jacobi import JacobiDrafts
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.noise import Noise, SharedNoise
from vargen.engine.sampler import EVERY_LANE
from vargen.engine.step import Engine, Setup
from vargen.engine.tree import Tree
from vargen.models.base import Embedder, Model
from vargen.models.layout import Layout
from vargen.models.transformer.config import CoreConfig
from vargen.models.transformer.rotary import sequence_rotations
from vargen.utils.sampling import Sampling

STEPS = 3
LAYOUT = Layout(3, 4, end_of_line=True)
PATHS = [(0,), (0, 0), (0, 0, 0), (1,)]
# Each leaves few likely codes, so that rounding is most unlikely to move a draw.
SAMPLINGS = (
    Sampling(guidance_scale=8),
    Sampling(guidance_scale=2, temperature=0),
    Sampling(guidance_scale=2, temperature=2, top_k=20),
    Sampling(guidance_scale=1.5, temperature=0.8, top_k=50, top_p=0.7),
)


class _Tables(Model):
    """As much of a model as an `Engine` needs to embed its inputs."""

    name = "the rehearsal"

    def __init__(self, vocab: int) -> None:
        sizes = {"width": 16, "layers": 1, "heads": 1, "kv_heads": 1, "head_size": 16}
        self.core = CoreConfig(vocab_size=vocab, ffn_width=16, **sizes)  # type: ignore[arg-type]
        self.weights = random_stack(self.core).weights

    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.weights.items())

    def embedder(self, layout: Layout) -> Embedder:
        return Embedder(layout, self.weights["head.weight"], None, self.weights["norm.weight"])

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        return sequence_rotations(prefix_length + layout.length, self.core.head_size, 100.0)

    def condition(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError

    load_tokenizer = condition


def rehearse(
    operations: Operations, device: torch.device, vocab: int
) -> Iterator[tuple[str, list[Tensor]]]:
    """Each operation's name and results, as a tree of drafts is verified on made-up logits."""
    lanes, tree = len(SAMPLINGS), Tree(PATHS, device)
    loaded_model = LoadedModel(_Tables(vocab), device, "fp32", "torch")
    engine = Engine(Setup(loaded_model, LAYOUT, SAMPLINGS[0], lanes, 2), tree.size)
    engine.prompts.visible[..., 1:] = True
    tokens, settled = (tree.nodes.new_zeros(lanes, LAYOUT.length + 1) for _ in range(2))
    steps, processed = tokens.new_ones(lanes), tokens.new_zeros(lanes)
    count, running = tokens.new_ones(lanes, 1), steps > 0
    noise, sampler = Noise(steps, vocab), engine.sampler
    for lane, sampling in enumerate(SAMPLINGS):
        sampler.configure(lane, sampling)
        noise.seed(lane, lane)
    jacobi = JacobiDrafts(tokens, noise, LAYOUT, tree.size, "repeat", 1)
    jacobi.drafted[:, 0] = True
    generator = torch.Generator().manual_seed(0)
    # A position's logits change little between steps, so that some drafts stand and some fall.
    lasting = torch.randn(LAYOUT.length + 1, 2, vocab, generator=generator).to(device)

    for step in range(STEPS):
        ahead = operations.offset(count, tree.nodes[: tree.spine])
        spine = operations.guess(jacobi, SharedNoise(noise, ahead), tree.spine)
        yield "guess", [*spine]
        first, offered, q, drawn = (part[:, tree.depth] for part in spine)
        second = q.scatter(-1, first, 0.0).max(-1, keepdim=True)
        offered = torch.cat((offered, offered & (second.values > 0)), -1)
        drafts = Drafts(torch.cat((first, second.indices), -1), offered, q, drawn)
        feed = operations.lay_out(tree, tokens, count, sampler, drafts)
        yield "lay_out", [feed.tokens, feed.positions, feed.active]
        operations.tally(steps, processed, running, feed.active)
        yield "tally", [steps, processed]
        inputs = operations.embed(engine, feed, None, EVERY_LANE)
        prefix = engine.cache.prefix_length  # which is rounded up on a card
        seen = inputs.visible[..., :2], inputs.visible[..., prefix:]
        yield "embed", [inputs.x, inputs.rotations, inputs.slots - prefix, inputs.wanted, *seen]

        predicted = feed.positions + 1
        raw = lasting[predicted.clamp(max=LAYOUT.length)].transpose(1, 2)
        raw = raw + torch.randn(raw.shape, generator=generator).to(device) / 16
        scores = operations.sample(sampler, raw, predicted)
        target = scores.pick(SharedNoise(noise, predicted), "guided", "logits", "p")
        yield "sample", [target, scores.guided, scores.logits, scores.p, sampler.non_finite]
        tested = Tested(scores.p, q)
        for rank in range(tree.siblings):
            chance = torch.full_like(q[..., 0], 0.5) if rank else None
            tested = operations.verify(tested, drafts, rank, chance, target, predicted, noise)
        assert tested.token is not None and tested.unbiased is not None
        yield "verify", [tested.token, tested.unbiased]
        shape = (tree.parent, tree.ancestors)
        right, on_path = operations.accept(feed, *shape, predicted, tested.token, sampler)
        yield "accept", [right, on_path]
        operations.redraw(jacobi, ahead, scores.p, tested.unbiased if step % 2 else None)
        ring = jacobi.draft_probs[:, : jacobi.ring]
        yield "redraw", [tokens[:, :-1], jacobi.drafted[:, :-1], ring]
        gained = operations.commit(tokens, settled, steps, predicted, right, on_path)
        yield "commit", [tokens[:, :-1], settled[:, :-1], gained]
        operations.advance(
            count, running, gained, STEPS + 3 if step + 1 == STEPS else LAYOUT.length
        )
        yield "advance", [count, running]
