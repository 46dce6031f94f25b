"""Which rows of a report form a curve, and how each is drawn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from vargen.benchmark.report.tables import Row
from vargen.benchmark.variants import as_number, method_options

INK, QUIET, FAINT = "#1c2430", "#566173", "#e3e7ed"
# Okabe and Ito's colours, which colour-blind readers can tell apart, then Tol's.
PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#882255", "#999933", "#332288", "#44aa99", "#aa4499", "#777777"),
)
DASHES = ("-", "--", ":", "-.")
MARKERS = {"seed-identical": "o", "lossless": "s", "lossy": "^"}


@dataclass(frozen=True)
class Curve:
    """Rows of one method that differ in the option `along` alone, in its order."""

    name: str
    rows: Sequence[Row]
    along: str | None
    style: dict[str, Any]

    def values(self) -> list[str]:
        """Each row's value of that option."""
        return [_options(row).get(self.along or "", "") for row in self.rows]


def colours(rows: Sequence[Row]) -> dict[str, str]:
    """A colour for each label, the same in every figure. `ar` is black."""
    labels = dict.fromkeys(row["label"] for row in rows if row["method"] != "ar")
    return {row["label"]: INK for row in rows} | dict(zip(labels, cycle(PALETTE)))


def _options(row: Row) -> dict[str, str]:
    return method_options(row["method"]) | {k: f"{v:g}" for k, v in row["sampling"].items()}


def curves(rows: Sequence[Row], allowed: Callable[[str], bool] = bool) -> list[Curve]:
    """Each method's rows, joined along the first numeric option that varies and is `allowed`."""
    found = []
    for label, colour in colours(rows).items():
        own = [(row, _options(row)) for row in rows if row["label"] == label]
        keys = dict.fromkeys(key for _, options in own for key in options)
        varying = [key for key in keys if len({options.get(key) for _, options in own}) > 1]
        numeric = (k for k in varying if all(as_number(o.get(k)) is not None for _, o in own))
        along = next(filter(allowed, numeric), None)
        groups: dict[str, list[Row]] = {}
        for row, options in sorted(own, key=lambda pair: float(pair[1][along]) if along else 0):
            others = [f"{key}={options[key]}" for key in varying if key != along and key in options]
            groups.setdefault(", ".join(others), []).append(row)
        for (rest, members), dashes in zip(groups.items(), cycle(DASHES)):
            marker = MARKERS.get(members[0]["guarantee"], "D")
            style: dict[str, Any] = {"color": colour, "linestyle": dashes, "marker": marker}
            style["zorder"] = 3 if colour == INK else 2  # a tie must not hide `ar`
            # Single points have no line to tell them apart.
            style["markerfacecolor"] = colour if dashes in DASHES[::2] else "white"
            name = f"{label} ({rest})" if rest else label
            found.append(Curve(name if along else members[0]["title"], members, along, style))
    return found
