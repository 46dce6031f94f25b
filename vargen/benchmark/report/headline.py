"""A report's first line: which method to use, and whether any beats `ar` beyond its error."""

from __future__ import annotations

from collections.abc import Sequence

from scipy.special import stdtrit

from vargen.benchmark.report.tables import Report, Row, fixed
from vargen.metrics import with_error

CHANGE = "frechet_change_from_ar"


def headline(report: Report) -> str:
    """The fastest method without loss and the best lossy one; by steps if nothing was timed.

    The best lossy method is the fastest whose distance is within error of `ar`'s, or else the one
    whose distance rises least.
    """
    rows = [row for row in report["rows"] if row["method"] != "ar"]
    if not rows:
        return "Only ar was run."
    timed = all(row["speedup"] is not None for row in rows)
    key, unit = ("speedup", "as fast as ar") if timed else ("step_reduction", "fewer steps than ar")
    count = report["latency_images"] if timed else report["settings"]["num_images"]
    sure = all(row[f"{key}_error"] is not None for row in rows)
    margin = stdtrit(max(count - 1, 1), 0.975) if sure else 0  # Student's t
    ahead = [row for row in rows if row[key] - margin * (row[f"{key}_error"] or 0) > 1]
    end = "" if timed else " Time was not measured."
    end += "" if sure else " These ratios have no error bar."
    if not ahead:
        return f"No method beats ar{' beyond its error' * sure}{'' if timed else ' in steps'}.{end}"

    def named(row: Row) -> str:
        return f"{row['title']}, {fixed(row, key, 2, '×')} {unit}"

    first = f"No method without loss beats ar{' beyond its error' * sure}."
    if faithful := [row for row in ahead if not row["lossy"]]:
        first = f"Fastest without loss: {named(max(faithful, key=lambda row: row[key]))}."
    if lossy := [row for row in ahead if row["lossy"]]:
        best = _best(lossy, key)
        cost = "quality not measured"
        if best[CHANGE] is not None:
            change = with_error(best[CHANGE], best[f"{CHANGE}_error"], "+")
            cost = f"{report['protocol']['distance']} {change}"
        return f"{first} Best lossy: {named(best)}; {cost}.{end}"
    if any(row["lossy"] for row in rows):
        first += f" No lossy method beats ar{' beyond its error' * sure}."
    return first + end


def _best(lossy: Sequence[Row], key: str) -> Row:
    level = [row for row in lossy if (row[CHANGE] or 0) <= 2 * (row[f"{CHANGE}_error"] or 0)]
    return max(level, key=lambda row: row[key]) if level else min(lossy, key=lambda r: r[CHANGE])
