"""The shape of a step's drafts. A chain is the tree in which no node has a sibling."""

from __future__ import annotations

from collections.abc import Iterable

import torch

# A node is named by the sibling ranks on the way to it; the root, the last committed token, is ().
Path = tuple[int, ...]


class Tree:
    """The nodes of one step: first the *spine* of first choices, then the rest by depth.

    So a node's ancestors lie in the cache in the order of their positions, and attention sums them
    as it would along a chain.

    Attributes:
        parent, depth, rank, children: int64 [nodes]. The root is its own parent.
        distance: From the root to the position that each node predicts, int64 [nodes].
        ancestors: Whether column j is on the way to row i, or is i; bool [nodes, nodes].
        on_spine: bool [1, nodes].
        levels: The nodes that have children, by depth. Each level starts with the spine's.
    """

    def __init__(self, paths: Iterable[Path], device: torch.device) -> None:
        self.paths = sorted({(), *paths}, key=lambda path: (any(path), len(path), path))
        index = {path: node for node, path in enumerate(self.paths)}
        self.size = len(self.paths)
        self.spine = sum(not any(path) for path in self.paths)
        self.siblings = 1 + max(max(path, default=0) for path in self.paths)
        self.side_depth = max((len(path) for path in self.paths[self.spine :]), default=0)
        parents = [index[path[:-1]] for path in self.paths]
        self.nodes = torch.arange(self.size, device=device)
        self.on_spine = self.nodes[None] < self.spine
        self.parent = torch.tensor(parents, device=device)
        self.depth = torch.tensor([len(path) for path in self.paths], device=device)
        self.distance = self.depth + 1
        self.rank = torch.tensor([path[-1] if path else 0 for path in self.paths], device=device)
        self.children = torch.tensor(
            [parents[1:].count(n) for n in range(self.size)], device=device
        )
        self.ancestors = torch.tensor(
            [[path[: len(other)] == other for other in self.paths] for path in self.paths],
            device=device,
        )
        inner = sorted(set(parents[1:]))
        self.levels = [
            self.nodes[[node for node in inner if len(self.paths[node]) == depth]]
            for depth in range(self.spine - 1)
        ]

    @property
    def is_chain(self) -> bool:
        """Whether every node is on the spine."""
        return self.spine == self.size
