"""The cells and facts that the terminal, Markdown, HTML and LaTeX share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vargen.benchmark.evaluator import OWN_REFERENCE
from vargen.metrics import titles, with_error

FORMAT_VERSION = 2
Report = dict[str, Any]
Row = dict[str, Any]
NOT_MEASURED, NOT_RECORDED, NONE = "not measured", "not recorded", "–"
UNLIKE_THROUGHPUT = "Images/s does not compare: the rows were drawn"
UNLIKE_STEPS = (
    "The rows do not share one path. Some steps ran whole, as a CUDA graph or in the CPU kernel, "
    "and Python ran the others, which adds a fixed cost to each. Between the two kinds, compare "
    "steps: the seconds also measure the implementation."
)
RELAXED_STEPS = (
    "On a CPU, a relaxed rule works out its chances in PyTorch, between the kernel's calls. That "
    "adds a fixed cost to each step, which shows on a small model."
)

LEGEND = (
    "± is one standard error over fresh seeds, and rough in a small run. Changes and speed-ups "
    "are paired by prompt and seed: trust them beyond about twice their error.",
    "Steps are forward passes an image, prefill included. Latency is for one image at a time, "
    "warmed up, pixels included. Images/s is from the bulk run, in which the methods do not take "
    "turns. On a CPU, peak memory is the whole process's.",
    "The acceptance rate is the share of verified drafts that were accepted; those behind a "
    "rejection do not count. A step's accepted length includes the model's own token.",
    "The audit tests whether tokens came from the model's distribution. Finding no bias is "
    "evidence, not proof.",
)


@dataclass(frozen=True)
class Column:
    """A title, the key that must have a value, how to show a row, and what to show otherwise."""

    title: str
    key: str
    show: Callable[[Row], str]
    absent: str = NOT_MEASURED

    def cell(self, row: Row) -> str:
        """The row's text in this column."""
        lacking = row.get("not_recorded", ())
        if row.get(self.key) is None:
            return NOT_RECORDED if self.key in lacking else self.absent
        return self.show(row) + f" ± {NOT_RECORDED}" * (f"{self.key}_error" in lacking)


@dataclass(frozen=True)
class Table:
    """Some columns of some rows, and any `note` that must be read with them."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    note: str = ""

    def cells(self) -> list[list[str]]:
        """Each row's title and figures."""
        return [[row["title"], *(one.cell(row) for one in self.columns)] for row in self.rows]


def _plain(title: str, key: str, pattern: str, absent: str = NOT_MEASURED) -> Column:
    return Column(title, key, lambda row: pattern.format(row[key]), absent)


def _estimate(title: str, key: str, sign: str = "") -> Column:
    return Column(title, key, lambda row: with_error(row[key], row.get(f"{key}_error"), sign))


def _fixed(title: str, key: str, digits: int, unit: str = "", scale: float = 1) -> Column:
    return Column(title, key, lambda row: fixed(row, key, digits, unit, scale), NONE)


def _ratio(title: str, key: str) -> Column:
    return Column(title, key, lambda row: fixed(row, key, 2, "×"))


def fixed(row: Row, key: str, digits: int, unit: str = "", scale: float = 1) -> str:
    """`1.85× ± 0.04`, so that a column lines up. No error is rounded down to nothing."""
    text, error = f"{scale * row[key]:.{digits}f}{unit}", scale * (row.get(f"{key}_error") or 0)
    return f"{text} ± {max(error, 10**-digits):.{digits}f}" if error > 1e-9 else text


def measured(column: Column, rows: Sequence[Row]) -> bool:
    """Whether any row has a value in a column."""
    return any(row.get(column.key) is not None for row in rows)


def baseline_name(report: Report) -> str:
    """Short, for a column's title."""
    name, _, options = str(report["baseline"]).partition(":")
    return report["baseline"] if name == "ar" and options else name


def _quality(report: Report) -> list[Column]:
    protocol, change = report["protocol"], f"Change from {baseline_name(report)}"
    expected = {"frechet_distance", "kid", "clip_score"} if "distance" in protocol else set()
    if expected and protocol.get("reference") != OWN_REFERENCE:
        expected |= {"precision", "recall"}
    columns = []
    for key, title in titles(protocol.get("distance", "")).items():
        if key in expected or measured(_estimate(title, key), report["rows"]):
            columns.append(_estimate(title, key))
            paired = "frechet_change" if key == "frechet_distance" else f"{key}_change"
            if measured(column := _estimate(change, paired, "+"), report["rows"]):
                columns.append(column)
    return columns


def _guarantee(row: Row) -> str:
    """As the headline counts it."""
    refuted = row["lossy"] and row["guarantee"] not in ("lossy", NOT_RECORDED)
    return "lossy, by the audit" if refuted else row["guarantee"]


def tables(report: Report) -> list[Table]:
    """Speed, throughput, quality, acceptance, fidelity and spread, as far as they apply."""
    rows, name = report["rows"], baseline_name(report)
    over = [
        _ratio(f"Speed-up over {name}", "speedup_over_baseline"),
        _ratio(f"Fewer steps than {name}", "step_reduction_over_baseline"),
    ]
    unlike = {row["replayed"] for row in rows} >= {True, False}
    relaxed = report.get("settings", {}).get("device") == "cpu" and any(
        row["lossy"] and row["replayed"] and row["acceptance_rate"] is not None for row in rows
    )
    note = " ".join([UNLIKE_STEPS] * unlike + [RELAXED_STEPS] * relaxed)
    path = Column("Step runs", "replayed", lambda row: "whole" if row["replayed"] else "in Python")
    speed = [
        Column("Guarantee", "guarantee", _guarantee),
        *[path] * unlike,
        _ratio("Speed-up", "speedup"),
        _estimate("Latency (s)", "latency_seconds"),
        _fixed("Steps", "steps", 1),
        _ratio("Fewer steps", "step_reduction"),
        *(column for column in over if measured(column, rows)),
    ]
    throughput = [
        _plain("Tokens processed", "tokens_processed", "{:,.0f}"),
        _plain("Images/s", "images_per_second", "{:.3g}"),
        _plain("Peak memory", "peak_memory_mb", "{:,.0f} MB"),
    ]
    drafts = [
        _fixed("Acceptance rate", "acceptance_rate", 1, "%", 100),
        _fixed("Accepted length", "accepted_length", 2),
        _plain("Drafter passes", "draft_passes", "{:,.1f}", NONE),
    ]
    drafting = [
        row
        for row in rows
        if row["acceptance_rate"] is not None
        or row["draft_passes"]
        or ("acceptance_rate" in row["not_recorded"] and row["method"] != "ar")
    ]
    fidelity = [
        Column("Guarantee", "guarantee", _guarantee),
        _plain("Same as ar", "identical_to_ar", "{:.1%}"),
        _plain("z", "audit_z", "{:+.2f}"),
        _plain("p", "audit_p_value", "{:.2g}"),
        _plain("Calibration p", "audit_calibration_p", "{:.2g}"),
        _plain("Forbidden tokens", "audit_forbidden", "{:,}"),
        _plain("Audit", "audit_outcome", "{}"),
    ]
    quality = _quality(report)
    spreads = [_plain(c.title, f"{c.key}_spread", "{:.3g}") for c in (*speed, *quality)]
    every = [
        Table("Speed", speed, rows, note),
        Table("Throughput", throughput, rows),
        Table("Quality", quality, rows),
        Table("Acceptance", drafts, drafting),
        Table("Fidelity to the model", fidelity, rows),
        Table(
            "Standard deviation over sets of seeds", [c for c in spreads if measured(c, rows)], rows
        ),
    ]
    return [table for table in every if table.columns and table.rows]


def facts(report: Report) -> list[tuple[str, str]]:
    """What was run and how it was scored, as titled lines."""
    if "facts" in report:  # of several runs
        return [(title, text) for title, text in report["facts"].items()]
    settings, protocol, rows = report["settings"], report["protocol"], report["rows"]
    seeds = f"seeds {settings['seed']} to {settings['seed'] + settings['num_images'] - 1}"
    seeds += f", in the first of {report['repeats']} sets" * (report["repeats"] > 1)
    batches = sorted({size for row in rows for size in row["batch_sizes"]})
    machines = sorted({name for row in rows for name in row["machines"]})
    sampling = {key: [value] for key, value in settings["sampling"].items()}
    sampling |= {key: [row["sampling"][key] for row in rows] for key in rows[0]["sampling"]}
    sampling |= {key: [settings[key]] for key in ("negative_prompt",) if settings.get(key)}
    values = (f"{key} {' / '.join(map(str, dict.fromkeys(v)))}" for key, v in sampling.items())
    switches = [
        "compiled" if settings.get("compile") else "",
        "without CUDA graphs" if settings.get("eager") else "",
        f"VARGEN_KERNEL={settings['kernel']}" if settings.get("kernel") else "",
    ]
    parts = "".join(f", {key} {value}" for key, value in settings["parts"].items())
    turns = "one method after another" if "speedup_error" in rows[0]["not_recorded"] else "in turns"
    timing = f"{report['latency_images']:,} images a method, {turns}, on {rows[0]['timed_on']}"
    lines = [
        (
            "Model",
            f"{settings['model']}{parts}, {settings['precision']}, {report['picture_size']} px",
        ),
        (
            "Images",
            f"{settings['num_images']:,} a method from {report['prompts']:,} prompts, {seeds}",
        ),
        ("Back end", f"{settings['backend']} on {settings['device']}"),
        ("Sampling", ", ".join(values)),
        (
            "Timing",
            ", ".join([timing, *filter(None, switches)])
            if report["latency_images"]
            else NOT_MEASURED,
        ),
        ("Machine", f"{'; '.join(machines)}; batch size {', '.join(map(str, batches))}"),
        ("Baseline", report["baseline"]),
        ("Audit", f"the first {rows[0]['audit_images']:,} images a method"),
        ("Software", f"vargen {report['vargen']}, torch {report['torch']}"),
    ]
    if "features" in protocol:
        count = protocol["reference_samples"]
        held = f"{count:,} images" if count else "stored statistics"
        lines += [
            ("Features", "{features} (weights {weights}), {resize}".format_map(protocol)),
            ("Reference", f"{protocol['reference']}, {held}"),
        ]
    if "clip_model" in protocol:
        lines += [
            ("CLIP", "{clip_model} ({clip_weights}), prefix {clip_prefix!r}".format_map(protocol))
        ]
    return lines + [("HPS", protocol[key]) for key in ("hps_weights",) if key in protocol]


def differences(report: Report) -> list[list[str]]:
    """For several runs, a header and then a line for each fact that they do not share."""
    runs = list(report.get("runs", ()))
    lines = [[title, *texts] for title, texts in report.get("differences", {}).items()]
    return [["Where the runs differ", *runs], *lines] if lines else []
