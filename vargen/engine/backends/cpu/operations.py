"""A step's operations in the C kernel. They give the same bits on every processor."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vargen.engine.backends.base import Inputs
from vargen.engine.backends.cpu import replay
from vargen.engine.backends.cpu.arguments import (
    embedder_fields,
    fitted,
    held,
    memory_fields,
    new,
    noise_fields,
    sampler_fields,
)
from vargen.engine.backends.operations import Drafts, Operations, Tested
from vargen.engine.feed import Feed
from vargen.engine.fused import FusedScores, Source
from vargen.engine.graphs import Step
from vargen.engine.jacobi import GUESSES, JacobiDrafts
from vargen.engine.last_pass import LastPass
from vargen.engine.noise import Noise, SharedNoise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores
from vargen.engine.tree import Tree
from vargen.kernels.cpu.binding import Kernel

if TYPE_CHECKING:
    from vargen.engine.step import Engine

INT, FLOAT, BOOL = torch.int64, torch.float32, torch.bool


class CpuOperations(Operations):
    """Each lists the fields of its struct in order; see `step.h`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.run = kernel, partial(replay.run, kernel)

    def whole_step(self, step: Step) -> Step:
        return replay.whole_step(self.kernel, step)

    def each_step(self, compute: Callable[[], Tensor]) -> Tensor:
        return replay.each_step(compute)

    def variant(self, sampler: Sampler) -> Hashable:
        return sampler.stages.greedy  # which a rule is told; the kernel reads the rest as it runs

    def offset(self, base: Tensor, by: Tensor) -> Tensor:
        (images, count), (others,) = base.shape, by.shape
        out, base = new(INT, images, count * others), fitted(base, INT, images, count)
        self.run("offset", base, fitted(by, INT, others), out, images, count, others)
        return out

    def guess(
        self,
        jacobi: JacobiDrafts,
        shared: SharedNoise,
        window: int,
        live: Tensor | None = None,
        with_q: bool = True,
    ) -> Drafts:
        shape, vocab = shared.positions.shape, jacobi.noise.vocab_size
        tokens, offered, drawn = new(INT, *shape, 1), new(BOOL, *shape, 1), new(BOOL, *shape)
        q = new(FLOAT, *shape, vocab if with_q else 0, fill=1 / vocab)
        fields = _jacobi_fields(jacobi, shared.positions, live)
        self.run("guess", *fields, tokens, offered, drawn, q if with_q else None, window)
        return Drafts(tokens, offered, q, drawn)

    def lay_out(
        self, tree: Tree, tokens: Tensor, count: Tensor, sampler: Sampler, drafts: Drafts | None
    ) -> Feed:
        shape = (images := count.shape[0], tree.size)
        candidates, offered = drafts[:2] if drafts else (None, None)
        fed, positions, slots, active = (new(dtype, *shape) for dtype in (INT, INT, INT, BOOL))
        self.run(
            "lay_out",
            *sampler_fields(sampler, images),
            fitted(tokens, INT, images, sampler.layout.length + 1),
            fitted(count, INT, images, 1),
            *(tree.parent, tree.depth, tree.rank),
            fitted(candidates, INT, *shape, tree.siblings),
            None if tree.is_chain else fitted(offered, BOOL, *shape, tree.siblings),
            *(fed, positions, slots, active, *shape, tree.siblings),
        )
        if tree.is_chain:
            return Feed(fed, positions, active)
        return Feed(fed, positions, active, slots, ancestors=tree.ancestors[None])

    def tally(self, steps: Tensor, processed: Tensor, running: Tensor, active: Tensor) -> None:
        shape = (images := steps.shape[0], active.shape[-1])
        counts = (held(x, INT, images) for x in (steps, processed))
        self.run(
            "tally", *counts, fitted(running, BOOL, images), fitted(active, BOOL, *shape), *shape
        )

    def embed(self, engine: Engine, feed: Feed, hidden: Tensor | None, lanes: slice) -> Inputs:
        if not engine.embedder.is_table:
            return super().embed(engine, feed, hidden, lanes)
        prompts, core, branches = engine.prompts, engine.backend.config, engine.branches
        images, count = shape = feed.positions.shape
        prefix, slots = engine.cache.prefix_length, engine.cache.image_slots
        each = (images, branches)
        length, rows = engine.setup.layout.length, (images * branches, count)
        trees = 1 if feed.ancestors is None else feed.ancestors.shape[0]
        if trees not in (1, images):
            raise IndexError(f"A feed of {images} images has ancestors for {trees}.")
        vectors, conditions = (
            None if x is None else x[lanes] for x in (prompts.vectors, prompts.conditions)
        )
        offsets, table = prompts.condition_offsets, prompts.rotations
        out = Inputs(
            x=new(FLOAT, *rows, core.width),
            rotations=new(FLOAT, *rows, core.head_size // 2, 2),
            slots=new(INT, *rows),
            visible=new(BOOL, *rows, prefix + slots),
            active=new(BOOL, *rows),
            wanted=new(BOOL, *rows),
            conditions=(
                None
                if conditions is None
                else conditions.flatten(0, 1)
                if offsets is None
                else new(FLOAT, *rows, core.width)
            ),
            hidden=None if hidden is None else hidden.view(*rows, -1),
        )
        self.run(
            "embed",
            *embedder_fields(engine.embedder),
            *(fitted(x, INT, *shape) for x in (feed.tokens, feed.positions, feed.slots)),
            *(fitted(x, BOOL, *shape) for x in (feed.active, feed.wanted)),
            fitted(feed.visible, BOOL, *shape, slots),
            fitted(feed.written, BOOL, images, slots),
            fitted(feed.ancestors, BOOL, trees, count, count),
            fitted(prompts.visible[lanes], BOOL, *each, 1, prefix),
            held(prompts.in_use[lanes], BOOL, *each, 1),
            *(prompts.image_rotation[lanes], vectors, conditions),
            *(None if x is None else fitted(x, FLOAT, *x.shape) for x in (table, offsets)),
            *(out.x, out.rotations, None if offsets is None else out.conditions),
            *(out.slots, out.visible, out.active, out.wanted),
            *(*each, count, trees, length, prefix, slots, core.head_size),
        )
        return out

    def sample(
        self,
        sampler: Sampler,
        raw: Tensor,
        predicted: Tensor,
        wanted: Tensor | None = None,
        lanes: slice = EVERY_LANE,
    ) -> Scores:
        return FusedScores.of(self._sample, Source(sampler, raw, predicted, wanted, lanes))

    def _sample(
        self, source: Source, shared: SharedNoise | None, fields: list[str]
    ) -> dict[str, Tensor]:
        sampler, raw, predicted, wanted, lanes = source
        (images, branches, count, _), vocab = raw.shape, sampler.vocab
        out = {x: new(FLOAT, images, count, vocab, fill=1 / vocab) for x in fields}
        keys = positions = None
        if shared:
            keys = held(shared.noise.keys[lanes], INT, images)
            positions, out["tokens"] = shared.positions, new(INT, images, count)
        self.run(
            "sample",
            *sampler_fields(sampler, images, lanes),
            fitted(raw, FLOAT, images, branches, count, vocab),
            fitted(predicted, INT, images, count),
            fitted(wanted, BOOL, images, count),
            *(keys, fitted(positions, INT, images, count)),
            *map(out.get, ("tokens", "guided", "logits", "p")),
            *(images, branches, count),
        )
        return out

    def verify(
        self,
        tested: Tested,
        drafts: Drafts,
        rank: int,
        chance: Tensor | None,
        target_token: Tensor,
        positions: Tensor,
        noise: Noise,
    ) -> Tested:
        (*shape, vocab), siblings = tested.p.shape, drafts.candidates.shape[-1]
        rest = [new(FLOAT, *shape, vocab, fill=1 / vocab) for _ in range(2 * (rank + 1 < siblings))]
        found = [new(INT, *shape), new(INT, *shape)]
        self.run(
            "verify",
            *noise_fields(noise, shape[0]),
            *(fitted(x, FLOAT, *shape, vocab) for x in tested[:2]),
            fitted(drafts.candidates, INT, *shape, siblings),
            fitted(drafts.offered, BOOL, *shape, siblings),
            fitted(drafts.drawn, BOOL, *shape),
            fitted(chance, FLOAT, *shape),
            *(fitted(x, INT, *shape) for x in (*tested[2:], target_token, positions)),
            *(*found, *(rest or (None, None)), *shape, siblings, rank, vocab),
        )
        return Tested(*(rest or tested[:2]), *found)

    def accept(
        self,
        feed: Feed,
        parent: Tensor,
        ancestors: Tensor,
        predicted: Tensor,
        tokens: Tensor,
        sampler: Sampler,
    ) -> tuple[Tensor, Tensor]:
        shape = predicted.shape
        trees = shape[0] if parent.ndim > 1 else 1
        right, on_path = new(INT, *shape), new(BOOL, *shape)
        self.run(
            "accept",
            *sampler_fields(sampler, shape[0]),
            fitted(feed.tokens, INT, *shape),
            fitted(feed.active, BOOL, *shape),
            fitted(parent, INT, *shape[-parent.ndim :]),
            *(fitted(x, INT, *shape) for x in (predicted, tokens)),
            *(right, on_path, *shape, trees),
        )
        return right, on_path

    def redraw(
        self,
        jacobi: JacobiDrafts,
        positions: Tensor,
        p: Tensor,
        tokens: Tensor | None,
        live: Tensor | None = None,
    ) -> None:
        shape = (positions.shape[0], max(p.shape[1], positions.shape[1]))
        p, tokens = fitted(p, FLOAT, *shape, jacobi.noise.vocab_size), fitted(tokens, INT, *shape)
        self.run("redraw", *_jacobi_fields(jacobi, positions, live), p, tokens, shape[1])

    def keep(
        self,
        memory: LastPass,
        sampler: Sampler,
        feed: Feed,
        hidden: Tensor,
        chosen: Tensor,
        on_path: Tensor,
        on_spine: Tensor,
    ) -> None:
        shape = (memory.states.shape[0], feed.positions.shape[1])
        branches, width, trees = hidden.shape[1], memory.states.shape[-1], on_spine.shape[0]
        self.run(
            "keep",
            *sampler_fields(sampler, shape[0]),
            *memory_fields(memory),
            held(hidden, FLOAT, shape[0], branches, shape[1], width),
            *(fitted(x, INT, *shape) for x in (feed.tokens, feed.positions, chosen)),
            *(fitted(x, BOOL, *shape) for x in (feed.active, on_path)),
            fitted(on_spine, BOOL, shape[0] if trees > 1 else 1, shape[1]),
            *(shape[0], branches, shape[1], trees, width),
        )

    def commit(
        self,
        committed: Tensor,
        settled: Tensor,
        steps: Tensor,
        positions: Tensor,
        tokens: Tensor,
        final: Tensor,
    ) -> Tensor:
        images, room = committed.shape
        shape, gained = (images, max(positions.shape[-1], final.shape[-1])), new(INT, images, 1)
        self.run(
            "commit",
            *(held(x, INT, images, room) for x in (committed, settled)),
            fitted(steps, INT, images),
            *(fitted(x, INT, *shape) for x in (positions, tokens[:, : shape[1]])),
            *(fitted(final, BOOL, *shape), gained, *shape, room - 1),
        )
        return gained

    def advance(self, count: Tensor, running: Tensor, gained: Tensor, length: int) -> None:
        images = count.shape[0]
        state = (held(count, INT, images, 1), held(running, BOOL, images))
        self.run("advance", *state, fitted(gained, INT, images, 1), images, length)


def _jacobi_fields(
    jacobi: JacobiDrafts, positions: Tensor, live: Tensor | None
) -> list[replay.Argument]:
    """The `Drafts` of `jacobi.c`."""
    layout, shape = jacobi.layout, (jacobi.tokens.shape[0], positions.shape[1])
    return [
        *(jacobi.tokens, jacobi.drafted, jacobi.draft_probs),
        *(layout.length, layout.stride, layout.columns, jacobi.noise.vocab_size),
        *(jacobi.ring, GUESSES.index(jacobi.guess), jacobi.distance),
        *noise_fields(jacobi.noise, shape[0]),
        *(fitted(positions, INT, *shape), fitted(live, BOOL, *shape), *shape),
    ]
