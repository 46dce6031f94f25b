"""A step's operations as Triton kernels, of one launch each. `offset` is one in torch too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vargen.engine.backends.base import Inputs
from vargen.engine.backends.operations import Drafts, Operations, Tested
from vargen.engine.feed import Feed
from vargen.engine.fused import FusedScores, Source
from vargen.engine.jacobi import GUESSES, JacobiDrafts
from vargen.engine.noise import Noise, SharedNoise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores
from vargen.engine.tree import Tree
from vargen.kernels.triton import commit as committing
from vargen.kernels.triton import drafts as drafting
from vargen.kernels.triton import feed as feeding
from vargen.kernels.triton import sampling
from vargen.kernels.triton.launch import dense, launch

if TYPE_CHECKING:
    from vargen.engine.step import Engine

INT, FLOAT, BOOL = torch.int64, torch.float32, torch.bool
TILE = 4096  # values that a program reads at once: of one row, or of several short ones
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
        _run(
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
        _run(
            feeding.lay_out,
            committed=_fitted(tokens, INT, images, length + 1),
            counts=_fitted(count, INT, images, 1),
            known=_held(sampler.known, INT, images, length + 1),
            parents=tree.parent,
            depths=tree.depth,
            ranks=tree.rank,
            ancestors=tree.ancestors,
            candidates=_fitted(candidates, INT, *shape, tree.siblings),
            offered=None if tree.is_chain else _fitted(offered, BOOL, *shape, tree.siblings),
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
        _run(
            committing.tally,
            steps=_held(steps, INT, images),
            processed=_held(processed, INT, images),
            running=_fitted(running, BOOL, images),
            active=_fitted(active, BOOL, images, count),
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
        active = _fitted(feed.active, BOOL, *shape)
        _run(
            feeding.embed,
            **{name: x if (x := getattr(embedder, name)) is None else dense(x) for name in tables},
            tokens=_fitted(feed.tokens, INT, *shape),
            positions=_fitted(feed.positions, INT, *shape),
            slots=_fitted(feed.slots, INT, *shape),
            active=active,
            wanted=active if feed.wanted is None else _fitted(feed.wanted, BOOL, *shape),
            visible=_fitted(feed.visible, BOOL, *shape, slots),
            written=None if masked else _fitted(feed.written, BOOL, images, slots),
            ancestors=None if masked else _fitted(feed.ancestors, BOOL, trees, count, count),
            prompt_visible=_fitted(prompts.visible, BOOL, *prompts.in_use.shape, prefix),
            in_use=prompts.in_use,
            image_rotation=prompts.image_rotation,
            vectors=prompts.vectors,
            conditions=prompts.conditions,
            condition_offsets=None if offsets is None or conditions is None else dense(offsets),
            rotations=dense(prompts.rotations.float()),
            **{f"out_{name}": x for name, x in out.items()},
            out_conditions=None if offsets is None else conditions,
            first_lane=_first_lane(lanes, len(prompts.in_use), images),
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
            **_tile(core.width),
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
            _fitted(predicted, INT, images, count),
        )
        wanted = torch.ones_like(tokens, dtype=BOOL) if wanted is None else wanted
        _run(
            sampling.sample,
            raw=_fitted(raw, FLOAT, images, branches, count, vocab),
            predicted=predicted,
            wanted=_fitted(wanted, BOOL, images, count),
            # What is switched off is never touched, so any tensor of its type stands in.
            keys=_held(shared.noise.keys, INT, len(sampler.known)) if shared else tokens,
            noise_positions=_fitted(shared.positions, INT, images, count) if shared else predicted,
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
            first_lane=_first_lane(lanes, len(sampler.known), images),
            rows=images * count,
            branches=branches,
            count=count,
            length=sampler.layout.length,
            unit=sampler.unit,
            vocab=vocab,
            **_tile(vocab),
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
        p, q = (_fitted(x, FLOAT, *shape, vocab) for x in tested[:2])
        last = rank + 1 == siblings
        next_p, next_q = (p, q) if last else (torch.empty_like(p), torch.empty_like(q))
        out = Tested(next_p, next_q, p.new_empty(shape, dtype=INT), p.new_empty(shape, dtype=INT))
        _run(
            drafting.verify,
            p=p,
            q=q,
            candidates=_fitted(drafts.candidates, INT, *shape, siblings),
            offered=_fitted(drafts.offered, BOOL, *shape, siblings),
            drawn=_fitted(drafts.drawn, BOOL, *shape),
            chance=_fitted(chance, FLOAT, *shape),
            earlier_token=_fitted(tested.token, INT, *shape),
            earlier_unbiased=_fitted(tested.unbiased, INT, *shape),
            target_token=_fitted(target_token, INT, *shape),
            positions=_fitted(positions, INT, *shape),
            keys=_held(noise.keys, INT, shape[0]),
            steps=_held(noise.steps, INT, shape[0]),
            token=out.token,
            unbiased=out.unbiased,
            next_p=None if last else out.p,
            next_q=None if last else out.q,
            rows=shape[0] * shape[1],
            count=shape[1],
            siblings=siblings,
            rank=rank,
            vocab=vocab,
            **_tile(vocab),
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
        _run(
            committing.accept,
            fed=_fitted(feed.tokens, INT, *shape),
            active=_fitted(feed.active, BOOL, *shape),
            parents=_fitted(parent, INT, trees, count),
            ancestors=_fitted(ancestors, BOOL, trees, count, count),
            predicted=_fitted(predicted, INT, *shape),
            verdicts=_fitted(tokens, INT, *shape),
            known=_held(sampler.known, INT, images, length + 1),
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
        _run(
            drafting.redraw,
            **_jacobi_arguments(jacobi, positions, live),
            steps=jacobi.noise.steps,
            p=_fitted(p, FLOAT, *shape, jacobi.noise.vocab_size),
            chosen=_fitted(tokens, INT, *shape),
            nodes=shape[1],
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
        _run(
            committing.commit,
            committed=_held(committed, INT, images, room),
            settled=_held(settled, INT, images, room),
            steps=_fitted(steps, INT, images),
            positions=_fitted(positions, INT, images, count),
            tokens=_fitted(tokens[:, :count], INT, images, count),
            final=_fitted(final, BOOL, images, count),
            gained=gained,
            rows=images,
            count=count,
            room=room,
            **BY_INPUT,
        )
        return gained

    def advance(self, count: Tensor, running: Tensor, gained: Tensor, length: int) -> None:
        images = len(count)
        _run(
            committing.advance,
            counts=_held(count, INT, images, 1),
            running=_held(running, BOOL, images),
            gained=_fitted(gained, INT, images, 1),
            rows=images,
            length=length,
            **BY_INPUT,
        )


def _run(kernel: Any, **arguments: Any) -> None:
    launch(kernel, (cdiv(arguments["rows"], arguments["ROWS"]),), **arguments)


def _tile(columns: int) -> dict[str, int]:
    """It follows a row's length alone, and so does the order of each sum."""
    block = min(TILE, next_power_of_2(columns))
    # Left to itself, ptxas spills to fit two programs on a multiprocessor. A step has too few.
    return {"ROWS": TILE // block, "BLOCK": block, "num_warps": 16, "maxnreg": 128}


def _jacobi_arguments(
    jacobi: JacobiDrafts, positions: Tensor, live: Tensor | None
) -> dict[str, Any]:
    images, count = len(jacobi.tokens), positions.shape[1]
    return {
        "tokens": _held(jacobi.tokens, INT, images, jacobi.layout.length + 1),
        "drafted": jacobi.drafted,
        "draft_probs": jacobi.draft_probs,
        "positions": _fitted(positions, INT, images, count),
        "live": _fitted(live, BOOL, images, count),
        "keys": jacobi.noise.keys,
        "rows": images * count,
        "count": count,
        "length": jacobi.layout.length,
        "ring": jacobi.ring,
        "vocab": jacobi.noise.vocab_size,
        **_tile(jacobi.noise.vocab_size),
    }


# A kernel trusts the sizes of its tensors, so these three check them.


def _fitted(x: Tensor | None, dtype: torch.dtype, *shape: int) -> Any:
    """An input, or None: cast, broadcast and copied if it must be."""
    return None if x is None else dense(x.to(dtype).expand(shape))


def _held(x: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """A tensor that is used in place, and so cannot be copied."""
    if (x.dtype, x.shape) != (dtype, shape) or not x.is_contiguous():
        raise TypeError(f"Expected a contiguous {dtype} {shape}, got {x.dtype} {tuple(x.shape)}.")
    return x


def _first_lane(lanes: slice, total: int, images: int) -> int:
    chosen = range(total)[lanes]
    if len(chosen) != images:
        raise IndexError(f"There are settings for {len(chosen)} images, and not {images}.")
    return chosen.start
