"""The dynamic tree of EAGLE-2 (Li et al., arXiv 2406.16858), as LANTERN uses it.

Each image has a shape of its own at every step: the likeliest paths of all that were looked at.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vargen.acceleration.proposers.growing import GrowingProposer
from vargen.engine.noise import SharedNoise
from vargen.engine.scores import Scores
from vargen.utils.arithmetic import wide

BREADTH = 10  # children looked at under a node, and nodes expanded at a level
MAX_EXPANDED = 64  # more than the root and all the nodes that any drafter's levels expand


@dataclass(frozen=True)
class DynamicTree:
    """Like a `Tree`, with nodes in order of depth; the first six are [images, nodes].

    Attributes:
        rank: The place among its siblings, the likeliest first.
        exists: False for a node that only fills the window.
    """

    tokens: Tensor
    parent: Tensor
    rank: Tensor
    depth: Tensor
    exists: Tensor
    distance: Tensor
    ancestors: Tensor
    nodes: Tensor
    side_depth: int

    is_chain = False

    @property
    def on_spine(self) -> Tensor:
        """Which nodes are first choices all the way."""
        return ((self.rank == 0)[:, None] >= self.ancestors).all(-1)


def grow(proposer: GrowingProposer, shared: SharedNoise, levels: int, size: int) -> DynamicTree:
    """A tree of up to `size` nodes. `shared` is the noise of the position after each depth."""
    decoder = proposer.decoder
    breadth = min(BREADTH, decoder.noise.vocab_size)
    numbers = torch.arange(MAX_EXPANDED, device=decoder.device)
    root = decoder.tokens.gather(1, decoder.count - 1)
    zero = torch.zeros_like(root)
    # Every node looked at: its path's log probability, token, parent, rank and depth.
    seen = [(zero.float(), root, zero, zero, zero)]
    frontier, score, first = zero, zero.float(), 1
    estimates, ancestors = proposer.estimate_root(), (numbers == 0).expand(len(root), 1, -1)
    for depth in range(levels):
        chances = _log_chances(proposer, proposer.score(estimates, depth), shared, depth)
        gains, tokens = chances.topk(breadth)
        paths, tokens = (score[..., None] + gains).flatten(1), tokens.flatten(1)
        rank = numbers[:breadth].repeat(frontier.shape[1]).expand_as(tokens)
        parents = frontier[..., None].expand_as(gains).flatten(1)
        seen.append((paths, tokens, parents, rank, torch.full_like(rank, depth + 1)))
        if depth + 1 == levels:
            break
        best = _best(paths, breadth)
        score, frontier, first = paths.gather(1, best), first + best, first + paths.shape[1]
        nodes, among = numbers[1 + depth * breadth :][:breadth], best // breadth
        ancestors = _rows(ancestors, among) | (numbers == nodes[:, None])
        estimates = proposer.estimate(
            _rows(estimates, among), tokens.gather(1, best), depth + 1, nodes, ancestors
        )
    paths, *fields = (torch.cat(column, dim=1) for column in zip(*seen, strict=True))
    kept = _best(paths, size).sort(dim=1).values
    tokens, parents, rank, depths = (field.gather(1, kept) for field in fields)
    parent = (kept[:, None] < parents[..., None]).sum(-1)
    nodes, exists = decoder.engine.slots[: kept.shape[1]], paths.gather(1, kept) > -torch.inf
    ancestors = _ancestors(parent, nodes, levels)
    return DynamicTree(tokens, parent, rank, depths, exists, depths + 1, ancestors, nodes, levels)


def _ancestors(parent: Tensor, nodes: Tensor, levels: int) -> Tensor:
    """Whether column j is on the way to row i, or is i; bool [images, nodes, nodes]."""
    walker = nodes.expand_as(parent)
    ancestors = walker[..., None] == nodes
    for _ in range(levels):
        walker = parent.gather(1, walker)
        ancestors = ancestors | (walker[..., None] == nodes)
    return ancestors


def _log_chances(
    proposer: GrowingProposer, scores: Scores, shared: SharedNoise, depth: int
) -> Tensor:
    """How likely each code is to stand, as far as the drafter can tell; [images, n, vocab]."""
    decoder, logits = proposer.decoder, scores.logits
    if not decoder.acceptance.reads_q:  # the seed's own choice is what stands
        logits = logits + shared.select(slice(depth, depth + 1)).gumbel()
    if (greedy := decoder.engine.sampler.greedy()) is not None:
        logits = scores.guided.where(greedy, logits)
    return wide(logits).log_softmax(-1).float()


def _best(paths: Tensor, count: int) -> Tensor:
    """Ties go to the earlier node, so no node is kept without its parent and elder siblings."""
    return paths.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _rows(values: Tensor, index: Tensor) -> Tensor:
    """[images, n, channels] and int64 [images, m] -> [images, m, channels]."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))
