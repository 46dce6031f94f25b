"""The operations that every method's step is made of, in torch.

This is the reference. A back end overrides them with kernels, and is tested against it. Tensors are
[images, inputs] unless marked.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from vargen.engine.backends.base import Inputs
from vargen.engine.feed import Feed
from vargen.engine.graphs import Step
from vargen.engine.jacobi import JacobiDrafts
from vargen.engine.kv_cache import per_branch
from vargen.engine.last_pass import LastPass
from vargen.engine.noise import Noise, Purpose, SharedNoise
from vargen.engine.sampler import EVERY_LANE, Sampler
from vargen.engine.scores import Scores, draw
from vargen.engine.tree import Tree

if TYPE_CHECKING:
    from vargen.engine.step import Engine


class Drafts(NamedTuple):
    """The first four fields of a `Proposal`."""

    candidates: Tensor
    offered: Tensor
    q: Tensor
    drawn: Tensor


class Tested(NamedTuple):
    """Rejection sampling, after the siblings up to some rank.

    Attributes:
        p, q: What the next sibling is tested with, [images, inputs, vocab].
        token, unbiased: See `Verdict`; -1 while open. None before the first rank.
    """

    p: Tensor
    q: Tensor
    token: Tensor | None = None
    unbiased: Tensor | None = None


class Operations:
    """It keeps no state, so threads can share it."""

    def whole_step(self, step: Step) -> Step:
        """Take a step. Returns what takes the later ones of the same shapes, if need be itself."""
        step()
        return step

    def each_step(self, compute: Callable[[], Tensor]) -> Tensor:
        """The result of a plug-in's code, which `whole_step` must run afresh every time."""
        return compute()

    def variant(self, sampler: Sampler) -> Hashable:
        """Changes whenever a sampler's settings would make a step run other operations."""
        return sampler.stages

    def offset(self, base: Tensor, by: Tensor) -> Tensor:
        """The sum of int64 [images, 1] and [n], or of [images, n] and [1]."""
        return base + by

    def guess(
        self,
        jacobi: JacobiDrafts,
        shared: SharedNoise,
        window: int,
        live: Tensor | None = None,
        with_q: bool = True,
    ) -> Drafts:
        """One Jacobi draft for each of `shared.positions`, guessing where there is none yet.

        Args:
            window: The positions are runs of so many in a row, each from an unsettled one. A run's
                last is not fed, so it needs no guess.
            live: Those that this step predicts; by default all within the image.
            with_q: If false, `q` may be left empty.
        """
        layout, runs = jacobi.layout, shared.positions.unflatten(1, (-1, window))
        positions = shared.positions.clamp(max=layout.length)
        live = positions < layout.length if live is None else live
        drawn = jacobi.drafted.gather(1, positions) & live
        source, usable = jacobi.neighbours(runs, drawn.view_as(runs))
        rows = torch.full_like(positions, jacobi.uniform)
        if jacobi.guess == "sample":
            rows = torch.where(usable, source % jacobi.ring, rows)
        if layout.end_of_line:
            forced = layout.is_forced(positions)
            rows, usable = torch.where(forced, jacobi.certain, rows), usable & ~forced
        q = jacobi.draft_probs[jacobi.images, torch.where(drawn, positions % jacobi.ring, rows)]
        if jacobi.guess == "repeat":
            point = torch.zeros_like(q).scatter_(
                -1, jacobi.tokens.gather(1, source)[..., None], 1.0
            )
            q = torch.where((usable & ~drawn)[..., None], point, q)
        guess = (q.log() + shared.gumbel()).argmax(-1)
        tokens = torch.where(drawn, jacobi.tokens.gather(1, positions), guess)
        fed = live & (runs < runs[..., -1:]).flatten(1)
        return Drafts(tokens[..., None], (drawn | fed)[..., None], q, drawn)

    def lay_out(
        self, tree: Tree, tokens: Tensor, count: Tensor, sampler: Sampler, drafts: Drafts | None
    ) -> Feed:
        """A tree as inputs, after a decoder's `count` `tokens`. One of a single node has no drafts.

        A forced token is the only draft for its position.
        """
        root = count - 1
        positions, last = root + tree.depth, tokens.gather(1, root)
        active = positions < sampler.layout.length - 1
        if drafts is None:
            return Feed(last, positions, active)
        fed, known = drafts.candidates[:, tree.parent, tree.rank], sampler.forced(positions)
        fed = fed if known is None else torch.where(known < 0, fed, known)
        fed = torch.where(tree.depth > 0, fed, last)
        if tree.is_chain:
            return Feed(fed, positions, active)
        exists = drafts.offered[:, tree.parent, tree.rank]
        exists = exists if known is None else torch.where(known < 0, exists, tree.rank == 0)
        active = active & _whole_way(exists | (tree.depth == 0), tree.ancestors)
        return Feed(fed, positions, active, root + tree.nodes, ancestors=tree.ancestors[None])

    def tally(self, steps: Tensor, processed: Tensor, running: Tensor, active: Tensor) -> None:
        """Count a forward pass; the first three are a decoder's, [images]."""
        steps += running
        processed += active.sum(1)

    def embed(self, engine: Engine, feed: Feed, hidden: Tensor | None, lanes: slice) -> Inputs:
        """What `Backend.forward` takes, from the arguments of `Engine.forward`."""
        count, prompts, branches = feed.positions.shape[1], engine.prompts, engine.branches
        positions = feed.positions.clamp(0, engine.setup.layout.length - 1)
        slots = positions if feed.slots is None else feed.slots
        visible = (
            prompts.visible[lanes].expand(-1, -1, count, -1),
            feed.mask(slots, engine.slots)[:, None].expand(-1, branches, -1, -1),
        )
        in_use = prompts.in_use[lanes]
        active = (feed.active[:, None] & in_use).flatten(0, 1)
        rotations = (positions[:, None] + prompts.image_rotation[lanes]).flatten(0, 1)
        x = prompts.added_to(engine.embedder(feed.tokens, positions), positions, lanes)
        return Inputs(
            x=x.flatten(0, 1),
            rotations=prompts.rotations[rotations],
            slots=per_branch(slots + engine.cache.prefix_length, branches),
            visible=torch.cat(visible, dim=-1).flatten(0, 1),
            active=active,
            wanted=active if feed.wanted is None else (feed.wanted[:, None] & in_use).flatten(0, 1),
            conditions=prompts.modulation(rotations, lanes),
            hidden=None if hidden is None else hidden.view(len(active), count, -1),
        )

    def sample(
        self,
        sampler: Sampler,
        raw: Tensor,
        predicted: Tensor,
        wanted: Tensor | None = None,
        lanes: slice = EVERY_LANE,
    ) -> Scores:
        """Guide and filter raw logits, [images, branches, inputs, vocab]. `Scores.pick` then draws.

        Args:
            predicted: The positions.
            wanted: Whose scores are needed; by default everyone's.
            lanes: Which lanes of the sampler these images are.
        """
        guided = sampler.guide(raw, predicted, lanes)
        broken = ~guided.sum(-1).isfinite()
        sampler.non_finite[lanes].logical_or_(
            (broken if wanted is None else broken & wanted).any(1)
        )
        guided = guided.nan_to_num(0.0, 0.0, 0.0)  # safe to sample until the host looks
        if (forced := sampler.forced(predicted, lanes)) is not None:
            part = forced[..., None] // sampler.unit % sampler.vocab
            certain = torch.where(sampler.codes == part, 0.0, -torch.inf)
            guided = torch.where(forced[..., None] >= 0, certain, guided)
        return Scores(guided, sampler.filter(guided, lanes))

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
        """Test the siblings of one rank. After the last, draw what is open from the residual.

        Args:
            chance: Of accepting each draft that a model drew, in place of p / q.
            target_token: The seed's own choice at the predicted `positions`. It stands where there
                is no draft: such a position is new, so its shared noise is unspent.
        """
        (p, q), offered = tested[:2], drafts.offered[..., rank]
        draft = drafts.candidates[..., rank, None]
        strict = (p.gather(-1, draft) / q.gather(-1, draft))[..., 0]
        relaxed = strict if chance is None else torch.where(drafts.drawn, chance, strict)
        luck = noise.uniform(Purpose.ACCEPT, positions, rank)
        found = [
            torch.where(offered & (luck < odds), draft[..., 0], -1) for odds in (relaxed, strict)
        ]
        found = [
            now if before is None else torch.where(before < 0, now, before)
            for now, before in zip(found, tested[2:], strict=True)
        ]
        residual = (p - q).clamp_(min=0)
        mass = residual.sum(-1, keepdim=True)  # rounding can make it 0
        p = torch.where(offered[..., None] & (mass > 0), residual / mass, p)
        if rank + 1 < drafts.candidates.shape[-1]:
            q = q.scatter(-1, draft, 0.0)
            return Tested(p, q / q.sum(-1, keepdim=True), *found)
        other = draw(p, noise.uniform(Purpose.RESIDUAL, positions))
        other = torch.where(drafts.offered[..., 0], other, target_token)
        return Tested(p, q, *(torch.where(one < 0, other, one) for one in found))

    def accept(
        self,
        feed: Feed,
        parent: Tensor,
        ancestors: Tensor,
        predicted: Tensor,
        tokens: Tensor,
        sampler: Sampler,
    ) -> tuple[Tensor, Tensor]:
        """An input stands if it and all before it are the `tokens` that their parents ask for.

        Args:
            parent: Each input's, an earlier one or itself; int64 [inputs] or [images, inputs].
            ancestors: The same as bool [inputs, inputs], or that for each image.

        Returns:
            The `tokens`, with forced ones put right, and which inputs stand.
        """
        if (known := sampler.forced(predicted)) is not None:  # no relaxed rule may bend those
            tokens = torch.where(known < 0, tokens, known)
        agrees = feed.tokens == tokens.gather(1, parent.expand_as(tokens))
        return tokens, _whole_way((agrees | (ancestors.sum(-1) == 1)) & feed.active, ancestors)

    def redraw(
        self,
        jacobi: JacobiDrafts,
        positions: Tensor,
        p: Tensor,
        tokens: Tensor | None,
        live: Tensor | None = None,
    ) -> None:
        """Replace the drafts at the `live` positions, as in `guess`, together with their q.

        Args:
            p, tokens: After each input; the first inputs are those of `positions`. With no
                `tokens`, they are drawn afresh from `p` [images, inputs, vocab].
        """
        length, count = jacobi.layout.length, positions.shape[1]
        live, p = positions < length if live is None else live, p[:, :count]
        if tokens is None:
            tokens = draw(p, jacobi.noise.uniform(Purpose.REDRAW, positions))
        index = torch.where(live, positions, length)
        jacobi.tokens.scatter_(1, index, tokens[:, :count])
        jacobi.drafted.scatter_(1, index, True)
        rows = torch.where(live, positions % jacobi.ring, jacobi.discard)
        jacobi.draft_probs[jacobi.images, rows] = p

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
        """Remember a pass for a drafter: its spine, and over that the accepted path's states.

        Args:
            hidden: The model's states, float32 [images, branches, inputs, width].
            chosen: The seed's own choice after each input.
            on_spine: Which inputs are first choices all the way, bool [images or 1, inputs].
        """
        predicted, spine = feed.positions + 1, on_spine & feed.active
        states = sampler.guide(hidden, predicted)
        for kept in (spine, on_path):
            index = torch.where(kept, predicted, memory.length)
            memory.states.scatter_(1, index[..., None].expand_as(states), states)
        memory.fed.scatter_(1, torch.where(spine, feed.positions, memory.length), feed.tokens)
        memory.tokens.scatter_(1, torch.where(spine, predicted, memory.length), chosen)
        memory.last.copy_(torch.where(spine | on_path, predicted, 0).amax(1, keepdim=True))

    def commit(
        self,
        committed: Tensor,
        settled: Tensor,
        steps: Tensor,
        positions: Tensor,
        tokens: Tensor,
        final: Tensor,
    ) -> Tensor:
        """Write the `final` tokens to a decoder's first three. Returns how many, [images, 1]."""
        index = torch.where(final, positions, committed.shape[1] - 1)
        committed.scatter_(1, index, tokens)
        settled.scatter_(1, index, steps[:, None].expand_as(index))
        return final.expand_as(index).sum(1, keepdim=True)

    def advance(self, count: Tensor, running: Tensor, gained: Tensor, length: int) -> None:
        """Add `gained` [images, 1] to a decoder's `count`, and stop the images that are whole."""
        count += gained
        running &= count[:, 0] < length


def _whole_way(holds: Tensor, ancestors: Tensor) -> Tensor:
    """Whether `holds` is true from the root all the way to each input."""
    return (holds[:, None] >= ancestors).all(-1)


REFERENCE = Operations()
