"""Static shapes of drafts, as the paths that a `Tree` is made from."""

from __future__ import annotations

from vargen.engine.tree import Path

# LANTERN++'s published shape, as the number of children under each node.
LANTERN_CHILDREN = {
    "": 5,
    **{"0": 4, "1": 3, "2": 3, "3": 2, "4": 1},
    **{"00": 4, "01": 3, "02": 3, "03": 2, "10": 2, "11": 1, "20": 1},
    **{"000": 4, "001": 3, "002": 2, "003": 1, "010": 2, "011": 1, "020": 1},
    **{"0000": 3, "0001": 2, "0010": 2, "0011": 1, "0020": 1},
}


def _with_spine(sides: list[Path], window: int) -> list[Path]:
    return [*sides, *((0,) * depth for depth in range(window - len(sides)))]


def forked(window: int, branches: int, depth: int) -> list[Path]:
    """A chain with other candidates for its first position, each followed for `depth` positions.

    After SJD-PAC (arXiv 2603.18599). The side branches take at most half of the window.
    """
    sides = [(rank, *(0,) * level) for level in range(depth) for rank in range(1, branches)]
    return _with_spine(sides[: (window - 1) // 2], window)


def lantern_tree(window: int) -> list[Path]:
    """LANTERN++'s 57 drafts. A smaller window keeps the likeliest; a larger lengthens the spine."""
    paths = [
        (*map(int, parent), rank)
        for parent, children in LANTERN_CHILDREN.items()
        for rank in range(children)
    ]
    kept = sorted(paths, key=lambda path: (len(path) + 2 * sum(path), path))[: window - 1]
    return _with_spine([path for path in kept if any(path)], window)
