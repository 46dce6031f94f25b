"""A report's figures: the trade-off, acceptance by length and by depth, and its map."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vargen.benchmark.evaluator import UNLIKE_REFERENCES_NOTE
from vargen.benchmark.report import labels
from vargen.benchmark.report.curves import FAINT, INK, QUIET, Curve, curves
from vargen.benchmark.report.tables import Report, Row, baseline_name
from vargen.metrics.weights import import_extra

NAMES = ("plot", "acceptance", "acceptance-map")
FORMATS = ("png", "pdf", "svg")
PAGE, PHONE = 7.0, 3.5  # inches: a paper's two columns, and one
DPI = 220
MIN_TRIALS = 30  # a depth that fewer drafts reached is noise
GAINS = {"step_reduction": "Fewer steps than ar", "speedup": "Speed-up over ar, batch size 1"}
STYLE = {
    **{"font.size": 8, "text.parse_math": False, "text.usetex": False, "text.color": INK},
    **{"pdf.fonttype": 42, "svg.hashsalt": "vargen"},  # conferences refuse Type 3 fonts
    **{"lines.linewidth": 1.2, "lines.markersize": 4.5, "axes.axisbelow": True},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": QUIET},
    **{"axes.grid": True, "grid.color": FAINT, "grid.linewidth": 0.6},
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


@dataclass(frozen=True)
class Figure:
    """Panels, each a function that draws on axes, above a `legend`; with none, they are maps."""

    caption: str
    panels: Sequence[Callable[[Any], Any]]
    legend: Sequence[Curve] = ()

    def render(self, width: float, formats: Sequence[str]) -> dict[str, bytes]:
        """The figure's files, at a `width` in inches."""
        matplotlib = import_extra("matplotlib", "The plots")
        with matplotlib.rc_context(STYLE):
            figure, files = self.laid_out(width), {}
            for kind in formats:
                data = io.BytesIO()
                figure.savefig(data, format=kind, dpi=DPI, metadata=_UNDATED[kind])
                files[kind] = data.getvalue()
        return files

    def laid_out(self, width: float) -> Any:
        """The matplotlib figure, with everything in its place. Call it under `STYLE`."""
        figure = self._drawn(width)
        plots, engine = figure.axes if self.legend else [], figure.get_layout_engine()
        engine.execute(figure)
        for axes in plots:
            (labels.set_ratio_ticks if axes.get_xscale() == "log" else labels.thin_ticks)(axes)
        engine.execute(figure)
        figure.set_layout_engine("none")
        for axes in plots:
            labels.place_labels(axes)
        return figure

    def _drawn(self, width: float) -> Any:
        wide, count = width > PHONE, len(self.panels)
        across = min(count, (3 if wide else 1) if self.legend else (5 if wide else 2))
        across = across if self.legend else max(across, 4 if wide else 2)
        down = math.ceil(count / across)
        names = [_wrapped(curve.name, 50) for curve in self.legend]
        columns = max(int(width / (0.6 + 0.055 * min(max(map(len, names), default=0), 50))), 1)
        lines = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
        height = down * 2.5 + 0.17 * lines if self.legend else down * (width / across + 0.3) + 0.5
        make = import_extra("matplotlib.figure", "The plots").Figure
        figure = make(figsize=(width, height), dpi=DPI, layout="constrained")
        axes = [figure.add_subplot(down, across, index + 1) for index in range(count)]
        drawn = [panel(one) for panel, one in zip(self.panels, axes, strict=True)]
        if not self.legend:
            bar = {"location": "bottom", "aspect": 40, "shrink": 0.7, "pad": 0.03}
            figure.colorbar(drawn[0], ax=axes, label="Acceptance rate", **bar)
            return figure
        handles = [axes[0].plot([], [], **curve.style)[0] for curve in self.legend]
        placed = {"loc": "outside lower center", "frameon": False, "handlelength": 2.6}
        legend = figure.legend(handles, [" "] * len(names), ncols=columns, fontsize=7, **placed)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # given as a label, one that starts with _ would be dropped
        return figure


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…", break_on_hyphens=False)


def figures(report: Report) -> dict[str, Figure]:
    """By their `NAMES`, those that the report has the figures for."""
    rows = report["rows"]
    found = {"plot": _trade_off(report)}
    single = [one for one in curves(rows, lambda _: False) if one.rows[0]["acceptance_map"]]
    if single:
        caption = (
            "Acceptance: the share of steps that settled each number of tokens, and the chance "
            "that a draft is accepted at each depth, given that those before it were."
        )
        found["acceptance"] = Figure(
            caption, [partial(p, single) for p in (_lengths, _depths)], single
        )
        maps = [np.array(one.rows[0]["acceptance_map"], float) for one in single]
        limits = np.nanpercentile(np.concatenate([one.ravel() for one in maps]), (0.5, 99.5))
        panels = [
            partial(_map, c.name, m, limits.tolist()) for c, m in zip(single, maps, strict=True)
        ]
        caption = "The acceptance rate in each cell of the image. Grey cells had no draft verified."
        found["acceptance-map"] = Figure(caption, panels)
    return found


def _trade_off(report: Report) -> Figure:
    rows = report["rows"]
    joined = curves(rows)
    gains = [gain for gain in GAINS if any(row[gain] for row in rows)]
    marks = "Circles are seed-identical, squares lossless and triangles lossy."
    if along := dict.fromkeys(curve.along for curve in joined if curve.along):
        marks += f" The numbers on a curve are its {' or '.join(along)}."
    if all(row["frechet_distance"] is None for row in rows):
        y = ("speedup", "speedup_error", GAINS["speedup"])
        y = y if "speedup" in gains else ("tokens_processed", "", "Tokens processed")
        caption = f"{y[2]}, against saved steps. Bars are one standard error. {marks}"
        return Figure(caption, [partial(_against, joined, "step_reduction", y)], joined)
    distance = report["protocol"]["distance"]
    y = ("frechet_distance", "frechet_change_error", f"{distance} (lower is better)")
    panels: list[Callable[[Any], Any]] = [partial(_against, joined, gain, y) for gain in gains]
    swept = list(dict.fromkeys(key for row in rows for key in row["sampling"]))
    panels[:0] = [partial(_sweep, rows, key, y[2]) for key in swept]
    caption = (
        f"{distance} against {' and '.join([*swept, 'the savings'])}. Bars are one standard error: "
        f"against the savings, that of the change from {baseline_name(report)}. {marks}"
    )
    if UNLIKE_REFERENCES_NOTE in report["notes"]:
        caption += f" {UNLIKE_REFERENCES_NOTE}"
    return Figure(caption, panels, joined)


def _series(axes: Any, curve: Curve, x: Sequence[Any], keys: Sequence[str], x_error: str) -> Any:
    def column(key: str) -> np.ndarray:
        return np.array([row.get(key) for row in curve.rows], float)

    along, y = np.array(x, float), column(keys[0])
    errors = {"yerr": np.nan_to_num(column(keys[1])), "xerr": np.nan_to_num(column(x_error))}
    axes.errorbar(
        along, y, **errors, fmt="none", ecolor=curve.style["color"], elinewidth=0.7, alpha=0.5
    )
    axes.plot(along, y, **curve.style)
    return zip(along, y, strict=True)


def _against(joined: Sequence[Curve], gain: str, y: tuple[str, str, str], axes: Any) -> None:
    for curve in joined:
        points = _series(axes, curve, [row[gain] for row in curve.rows], y, f"{gain}_error")
        style = {"size": 6, "color": curve.style["color"], "ha": "center", "va": "center"}
        style["bbox"] = {"facecolor": "white", "linewidth": 0, "pad": 0.2}  # over the error bars
        for point, value in zip(points, curve.values(), strict=True):
            if value and np.isfinite(point).all():  # `labels.place_labels` moves it off its point
                text = value.removesuffix(".0")
                axes.annotate(text, point, (0, 0), textcoords="offset points", **style)
    axes.set_xscale("log")
    axes.margins(x=0.08, y=0.08)
    axes.minorticks_off()
    axes.set(xlabel=GAINS[gain], ylabel=y[2])


def _sweep(rows: Sequence[Row], key: str, title: str, axes: Any) -> None:
    for curve in curves(rows, key.__eq__):
        x = [row["sampling"].get(key) for row in curve.rows]
        _series(axes, curve, x, ("frechet_distance", "frechet_distance_error"), "")
    axes.set(xlabel=key, ylabel=title)


def _counted(axes: Any, x: str, y: str) -> None:
    axes.locator_params(axis="x", integer=True)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.set(xlabel=x, ylabel=y)


def _lengths(single: Sequence[Curve], axes: Any) -> None:
    longest = 2
    for curve in single:
        shares = np.array(curve.rows[0]["accepted_lengths"], float)
        shares /= shares.sum()
        longest = max(longest, int(np.searchsorted(shares.cumsum(), 0.99)) + 1)
        axes.plot(range(1, len(shares) + 1), shares, markersize=3, **curve.style)
    axes.set(xlim=(0.5, longest + 0.5), ylim=(0, None))
    _counted(axes, "Accepted length (tokens a step)", "Share of steps")


def _depths(single: Sequence[Curve], axes: Any) -> None:
    for curve in single:
        tested = np.array(curve.rows[0]["tested_by_depth"])
        kept = tested >= min(MIN_TRIALS, tested.max())
        rates = np.array(curve.rows[0]["acceptance_by_depth"], float)[kept]
        depths, errors = np.flatnonzero(kept) + 1, np.sqrt(rates * (1 - rates) / tested[kept])
        band = {"color": curve.style["color"], "alpha": 0.12, "linewidth": 0}
        axes.fill_between(depths, rates - errors, rates + errors, **band)
        axes.plot(depths, rates, markersize=3, **curve.style)
    _counted(axes, "Depth of the draft", "Acceptance rate")


def _map(name: str, rates: np.ndarray, limits: Sequence[float], axes: Any) -> Any:
    axes.set_title(_wrapped(name, 24), size=7)
    axes.set(xticks=[], yticks=[], facecolor="#cfd4dc")
    axes.spines[:].set_visible(False)
    return axes.imshow(rates, "viridis", vmin=limits[0], vmax=limits[1], interpolation="nearest")
