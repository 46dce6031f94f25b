"""A step's operations as Triton kernels, of one launch each. `offset` is one in torch too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vargen.engine.backends.base import Inputs
from vargen.engine.backends.operations import Drafts, Operations, Tested
from vargen.engine.backends.triton.arguments import first_lane, fitted, held, run, tile
from vargen.engine.feed import Feed
from vargen.engine.fused import FusedScores, Source
from vargen.engine.jacobi import GUESSES, JacobiDrafts
from vargen.engine.last_pass import LastPass
from vargen.engine.noise import Noise, SharedNoise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores
from vargen.engine.tree import Tree
from vargen.kernels.triton import commit as committing
from vargen.kernels.triton import corrector, sampling
from vargen.kernels.triton import drafts as drafting
from vargen.kernels.triton import feed as feeding
from vargen.kernels.triton.launch import dense

if TYPE_CHECKING:
    from vargen.engine.step import Engine

INT, FLOAT, BOOL = torch.int64, torch.float32, torch.bool
BY_INPUT = {"ROWS": 4, "BLOCK": 64}


class TritonOperations(Operations):
    """What it does not override runs in torch."""

    def guess(
        self,
        jacobi: JacobiDrafts,
        shared: SharedNoise,
        window: int,
        live: Tensor | None = None,
        with_q: bool = True,
    ) -> Drafts:
        shape, new = shared.positions.shape, jacobi.tokens.new_empty
        q = new(*shape, jacobi.noise.vocab_size if with_q else 0, dtype=FLOAT)
        out = Drafts(new(*shape, 1), new(*shape, 1, dtype=BOOL), q, new(shape, dtype=BOOL))
        run(
            drafting.guess,
            **_jacobi_arguments(jacobi, shared.positions, live),
            **out._replace(q=q if with_q else None)._asdict(),  # type: ignore[arg-type]
            window=window,
            stride=jacobi.layout.stride,
            columns=jacobi.layout.columns,
            kind=GUESSES.index(jacobi.guess),
            distance=jacobi.distance,
        )
        return out

    def lay_out(
        self, tree: Tree, tokens: Tensor, count: Tensor, sampler: Sampler, drafts: Drafts | None
    ) -> Feed:
        shape, length = (images := len(count), tree.size), sampler.layout.length
        candidates, offered = drafts[:2] if drafts else (None, None)
        fed, positions, slots, active = (
            count.new_empty(shape, dtype=x) for x in [INT] * 3 + [BOOL]
        )
        run(
            feeding.lay_out,
            committed=fitted(tokens, INT, images, length + 1),
            counts=fitted(count, INT, images, 1),
            known=held(sampler.known, INT, images, length + 1),
            parents=tree.parent,
            depths=tree.depth,
            ranks=tree.rank,
            ancestors=tree.ancestors,
            candidates=fitted(candidates, INT, *shape, tree.siblings),
            offered=None if tree.is_chain else fitted(offered, BOOL, *shape, tree.siblings),
            tokens=fed,
            positions=positions,
            slots=slots,
            active=active,
            rows=images * tree.size,
            nodes=tree.size,
            siblings=tree.siblings,
            length=length,
            **BY_INPUT,
        )
        if tree.is_chain:
            return Feed(fed, positions, active)
        return Feed(fed, positions, active, slots, ancestors=tree.ancestors[None])

    def tally(self, steps: Tensor, processed: Tensor, running: Tensor, active: Tensor) -> None:
        images, count = len(steps), active.shape[-1]
        run(
            committing.tally,
            steps=held(steps, INT, images),
            processed=held(processed, INT, images),
            running=fitted(running, BOOL, images),
            active=fitted(active, BOOL, images, count),
            rows=images,
            count=count,
            **BY_INPUT,
        )

    def embed(self, engine: Engine, feed: Feed, hidden: Tensor | None, lanes: slice) -> Inputs:
        if not (embedder := engine.embedder).is_table:
            return super().embed(engine, feed, hidden, lanes)
        prompts, core, layout = engine.prompts, engine.backend.config, engine.setup.layout
        images, count = shape = feed.positions.shape
        prefix, slots = engine.cache.prefix_length, len(engine.slots)
        rows, new = (images * engine.branches, count), feed.positions.new_empty
        offsets, conditions = prompts.condition_offsets, prompts.conditions
        if conditions is not None:
            own = offsets is not None  # to each input
            conditions = (
                new(*rows, core.width, dtype=FLOAT) if own else conditions[lanes].flatten(0, 1)
            )
        out = {
            "x": new(*rows, core.width, dtype=FLOAT),
            "rotations": new(*rows, core.head_size // 2, 2, dtype=FLOAT),
            "slots": new(rows, dtype=INT),
            "visible": new(*rows, prefix + slots, dtype=BOOL),
            "active": new(rows, dtype=BOOL),
            "wanted": new(rows, dtype=BOOL),
        }
        masked = feed.visible is not None  # which stands in place of all else
        trees = 1 if feed.ancestors is None or len(feed.ancestors) == 1 else images
        tables = ("codes", "learned_positions", "end_of_line")
        active = fitted(feed.active, BOOL, *shape)
        run(
            feeding.embed,
            **{name: x if (x := getattr(embedder, name)) is None else dense(x) for name in tables},
            tokens=fitted(feed.tokens, INT, *shape),
            positions=fitted(feed.positions, INT, *shape),
            slots=fitted(feed.slots, INT, *shape),
            active=active,
            wanted=active if feed.wanted is None else fitted(feed.wanted, BOOL, *shape),
            visible=fitted(feed.visible, BOOL, *shape, slots),
            written=None if masked else fitted(feed.written, BOOL, images, slots),
            ancestors=None if masked else fitted(feed.ancestors, BOOL, trees, count, count),
            prompt_visible=fitted(prompts.visible, BOOL, *prompts.in_use.shape, prefix),
            in_use=prompts.in_use,
            image_rotation=prompts.image_rotation,
            vectors=prompts.vectors,
            conditions=prompts.conditions,
            condition_offsets=None if offsets is None or conditions is None else dense(offsets),
            rotations=dense(prompts.rotations.float()),
            **{f"out_{name}": x for name, x in out.items()},
            out_conditions=None if offsets is None else conditions,
            first_lane=first_lane(lanes, len(prompts.in_use), images),
            rows=rows[0] * count,
            branches=engine.branches,
            count=count,
            trees=trees,
            length=layout.length,
            stride=layout.stride,
            columns=layout.columns,
            code_count=len(embedder.codes),
            prefix=prefix,
            image_slots=slots,
            head_size=core.head_size,
            width=core.width,
            **tile(core.width),
        )
        hidden = None if hidden is None else hidden.view(*rows, -1)
        return Inputs(**out, conditions=conditions, hidden=hidden, last_only=False)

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
        out = {x: raw.new_empty(images, count, vocab, dtype=FLOAT) for x in {"logits", *fields}}
        tokens, predicted = (
            raw.new_empty(images, count, dtype=INT),
            fitted(predicted, INT, images, count),
        )
        wanted = torch.ones_like(tokens, dtype=BOOL) if wanted is None else wanted
        run(
            sampling.sample,
            raw=fitted(raw, FLOAT, images, branches, count, vocab),
            predicted=predicted,
            wanted=fitted(wanted, BOOL, images, count),
            # What is switched off is never touched, so any tensor of its type stands in.
            keys=held(shared.noise.keys, INT, len(sampler.known)) if shared else tokens,
            noise_positions=fitted(shared.positions, INT, images, count) if shared else predicted,
            guidance_scale=sampler.guidance_scale,
            guided_until=sampler.guided_until,
            temperatures=sampler.temperature,
            top_ks=sampler.top_k,
            top_ps=sampler.top_p,
            known=sampler.known,
            non_finite=sampler.non_finite,
            tokens=tokens,
            **{name: out.get(name, out["logits"]) for name in ("guided", "logits", "p")},
            with_tokens=int(shared is not None),
            with_guided=int("guided" in fields),
            with_p=int("p" in fields),
            first_lane=first_lane(lanes, len(sampler.known), images),
            rows=images * count,
            branches=branches,
            count=count,
            length=sampler.layout.length,
            unit=sampler.unit,
            vocab=vocab,
            **tile(vocab),
        )
        return {name: out[name] for name in fields} | ({"tokens": tokens} if shared else {})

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
        p, q = (fitted(x, FLOAT, *shape, vocab) for x in tested[:2])
        last = rank + 1 == siblings
        next_p, next_q = (p, q) if last else (torch.empty_like(p), torch.empty_like(q))
        out = Tested(next_p, next_q, p.new_empty(shape, dtype=INT), p.new_empty(shape, dtype=INT))
        run(
            drafting.verify,
            p=p,
            q=q,
            candidates=fitted(drafts.candidates, INT, *shape, siblings),
            offered=fitted(drafts.offered, BOOL, *shape, siblings),
            drawn=fitted(drafts.drawn, BOOL, *shape),
            chance=fitted(chance, FLOAT, *shape),
            earlier_token=fitted(tested.token, INT, *shape),
            earlier_unbiased=fitted(tested.unbiased, INT, *shape),
            target_token=fitted(target_token, INT, *shape),
            positions=fitted(positions, INT, *shape),
            keys=held(noise.keys, INT, shape[0]),
            steps=held(noise.steps, INT, shape[0]),
            token=out.token,
            unbiased=out.unbiased,
            next_p=None if last else out.p,
            next_q=None if last else out.q,
            rows=shape[0] * shape[1],
            count=shape[1],
            siblings=siblings,
            rank=rank,
            vocab=vocab,
            **tile(vocab),
        )
        return out

    def accept(
        self,
        feed: Feed,
        parent: Tensor,
        ancestors: Tensor,
        predicted: Tensor,
        tokens: Tensor,
        sampler: Sampler,
    ) -> tuple[Tensor, Tensor]:
        images, count = shape = predicted.shape
        trees, length = images if parent.ndim > 1 else 1, sampler.layout.length
        right, on_path = (predicted.new_empty(shape, dtype=dtype) for dtype in (INT, BOOL))
        run(
            committing.accept,
            fed=fitted(feed.tokens, INT, *shape),
            active=fitted(feed.active, BOOL, *shape),
            parents=fitted(parent, INT, trees, count),
            ancestors=fitted(ancestors, BOOL, trees, count, count),
            predicted=fitted(predicted, INT, *shape),
            verdicts=fitted(tokens, INT, *shape),
            known=held(sampler.known, INT, images, length + 1),
            tokens=right,
            on_path=on_path,
            rows=images * count,
            count=count,
            trees=trees,
            length=length,
            **BY_INPUT,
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
        shape = (len(jacobi.tokens), max(p.shape[1], positions.shape[1]))
        run(
            drafting.redraw,
            **_jacobi_arguments(jacobi, positions, live),
            steps=jacobi.noise.steps,
            p=fitted(p, FLOAT, *shape, jacobi.noise.vocab_size),
            chosen=fitted(tokens, INT, *shape),
            nodes=shape[1],
        )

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
        images, count = shape = (len(memory.states), feed.positions.shape[1])
        branches, width = hidden.shape[1], memory.states.shape[-1]
        trees = images if len(on_spine) > 1 else 1
        run(
            corrector.keep,
            states=memory.states,
            tokens=memory.tokens,
            fed=memory.fed,
            lasts=memory.last,
            hidden=held(hidden, FLOAT, images, branches, count, width),
            inputs=fitted(feed.tokens, INT, *shape),
            positions=fitted(feed.positions, INT, *shape),
            chosen=fitted(chosen, INT, *shape),
            active=fitted(feed.active, BOOL, *shape),
            on_path=fitted(on_path, BOOL, *shape),
            on_spine=fitted(on_spine, BOOL, trees, count),
            guidance_scale=held(sampler.guidance_scale, FLOAT, images, memory.length),
            guided_until=sampler.guided_until,
            rows=images * count,
            count=count,
            trees=trees,
            length=memory.length,
            branches=branches,
            width=width,
            ROWS=BY_INPUT["ROWS"],
            BLOCK=4 * BY_INPUT["BLOCK"],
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
        (images, room), count = committed.shape, max(positions.shape[-1], final.shape[-1])
        gained = committed.new_empty(images, 1)
        run(
            committing.commit,
            committed=held(committed, INT, images, room),
            settled=held(settled, INT, images, room),
            steps=fitted(steps, INT, images),
            positions=fitted(positions, INT, images, count),
            tokens=fitted(tokens[:, :count], INT, images, count),
            final=fitted(final, BOOL, images, count),
            gained=gained,
            rows=images,
            count=count,
            room=room,
            **BY_INPUT,
        )
        return gained

    def advance(self, count: Tensor, running: Tensor, gained: Tensor, length: int) -> None:
        images = len(count)
        run(
            committing.advance,
            counts=held(count, INT, images, 1),
            running=held(running, BOOL, images),
            gained=fitted(gained, INT, images, 1),
            rows=images,
            length=length,
            **BY_INPUT,
        )


def _jacobi_arguments(
    jacobi: JacobiDrafts, positions: Tensor, live: Tensor | None
) -> dict[str, Any]:
    images, count = len(jacobi.tokens), positions.shape[1]
    return {
        "tokens": held(jacobi.tokens, INT, images, jacobi.layout.length + 1),
        "drafted": jacobi.drafted,
        "draft_probs": jacobi.draft_probs,
        "positions": fitted(positions, INT, images, count),
        "live": fitted(live, BOOL, images, count),
        "keys": jacobi.noise.keys,
        "rows": images * count,
        "count": count,
        "length": jacobi.layout.length,
        "ring": jacobi.ring,
        "vocab": jacobi.noise.vocab_size,
        **tile(jacobi.noise.vocab_size),
    }
