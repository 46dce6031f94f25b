"""From a run's folder to its report. It needs no model and no network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import median_high
from typing import Any

import numpy as np

from vargen.benchmark import acceptance, audit
from vargen.benchmark.evaluator import OWN_REFERENCE, UNLIKE_REFERENCES_NOTE
from vargen.benchmark.folder import Record, RunStore
from vargen.benchmark.manifest import Entry, Manifest, first_report
from vargen.benchmark.report.tables import (
    FORMAT_VERSION,
    NOT_RECORDED,
    UNLIKE_THROUGHPUT,
    Report,
    Row,
)
from vargen.benchmark.variants import find_baseline, method_options
from vargen.data.images import read_image
from vargen.metrics import Estimate, flatten, titles
from vargen.utils.errors import VargenError, unknown

GAINS = ("step_reduction", "speedup")
# The metrics that get a paired difference, and its key.
CHANGES = {
    "frechet_distance": "frechet_change",
    **{key: f"{key}_change" for key in ("kid", "clip_score", "hps_v2", "hps_v2_1")},
}
_SCORES = (*titles(""), *CHANGES.values(), "frechet_change_from_ar")
_COSTS = ("steps", "tokens_processed", "device_seconds", "batch_size", "machine", "peak_bytes")
_LATER = ("draft_passes", "window", "draft_depth", "replayed")  # older runs lack these


class _Results:
    """One row's records, for each set of seeds."""

    def __init__(self, manifest: Manifest, entry: Entry) -> None:
        self.entry, self.stores = entry, manifest.stores(entry)
        self.latency = self.stores[0].read("latency") or {}
        self.scored = [store.read("scores") or {} for store in self.stores]

    @cached_property
    def costs(self) -> dict[str, np.ndarray]:
        """Each is [sets, images]."""
        keys = (*_COSTS, *_LATER, "pixels")
        values = [[record.get(key) for key in keys] for record in self.records()]
        columns = (np.array(one).reshape(len(self.stores), -1) for one in zip(*values, strict=True))
        return dict(zip(keys, columns, strict=True))

    def records(self) -> Any:
        return (record for store in self.stores for record in store.records(range(store.count)))

    def window(self) -> int | None:
        """The option of that name, or else what the decoder reported."""
        option = method_options(self.entry.method).get("window", "")
        return int(option) if option.isdecimal() else self.costs["window"].ravel().tolist()[0]

    def replayed(self) -> bool | None:
        """Whether the timed steps ran whole, or else all those drawn. None if not recorded."""
        flags = [self.latency.get("replayed")] if self.latency else self.costs["replayed"].ravel()
        return None if None in flags else all(flags)

    def steps(self) -> list[Estimate]:
        return [Estimate.mean_of(steps) for steps in self.costs["steps"]]

    def scores(self, key: str) -> list[Estimate]:
        pairs = [held["scores"][key] for held in self.scored if key in held.get("scores", ())]
        return [Estimate(value, None if each is None else np.array(each)) for value, each in pairs]

    def speedup_over(self, other: _Results) -> Estimate | None:
        """None unless both were timed together. Version 1 took no turns, so has no error."""
        ours, theirs = self.latency, other.latency
        if not ours or not theirs or ours.get("turns") != theirs.get("turns"):
            return None
        if "turns" not in ours:
            return Estimate(float(np.mean(theirs["seconds"]) / np.mean(ours["seconds"])))
        return Estimate.mean_of(theirs["seconds"]).over(Estimate.mean_of(ours["seconds"]))


def summarise(manifest: Manifest, baseline: str | None = None) -> Report:
    """The report of a finished run. `baseline` replaces the one that the run was made with."""
    methods = [entry.method for entry in manifest.entries]
    wanted = baseline or manifest.about.get("baseline", "ar")
    if (chosen := find_baseline(wanted, methods)) is None:
        raise unknown(f"baseline for {manifest.root}", wanted, dict.fromkeys(methods))
    results = [_Results(manifest, entry) for entry in manifest.entries]
    groups = np.unique([str(p) for p in manifest.settings["prompts"]], return_inverse=True)[1]
    about = manifest.about if manifest.version > 1 else first_report(manifest.root)
    protocol, notes = _protocol(results) if manifest.version > 1 else (about.get("protocol"), [])
    rows = []
    for own in results:
        peers = {r.entry.method: r for r in results if r.entry.sampling == own.entry.sampling}
        row = _names(own) | _costs(own, peers["ar"], peers[chosen], groups)
        row |= _acceptance(own, groups, manifest.settings.get("grids", ()))
        row |= _audit(own.stores[0], about.get("audit_images"))
        row["lossy"] = _is_lossy(row)
        row |= {f"{key}{end}": None for key in _SCORES for end in ("", "_error")}
        rows.append(row | _quality(own, peers["ar"], peers[chosen], groups))
    if manifest.version == 1:
        notes += _first_scores(rows, about, chosen)
    notes += _throughput_notes(results)
    fronts = [rows]
    if (protocol or {}).get("reference") == OWN_REFERENCE:
        swept = [row["sampling"] for row in rows if row["method"] == "ar"]
        fronts = [[row for row in rows if row["sampling"] == values] for values in swept]
    notes += [UNLIKE_REFERENCES_NOTE] * (len(fronts) > 1)
    for comparable in fronts:
        _mark_fronts(comparable)
    return {
        "format_version": FORMAT_VERSION,
        **{key: about.get(key, NOT_RECORDED) for key in ("vargen", "torch")},
        "preset": about.get("preset"),
        "settings": {key: x for key, x in manifest.settings.items() if key != "prompts"},
        "prompts": int(groups.max()) + 1,
        "repeats": manifest.repeats,
        "baseline": chosen,
        "latency_images": len(results[0].latency.get("seconds", ())),
        "picture_size": "{}×{}".format(*read_image(results[0].stores[0].image(0)).size),
        "protocol": protocol or {},
        "notes": list(dict.fromkeys([*about.get("notes", ()), *notes])),
        "rows": rows,
    }


def _throughput_notes(results: Sequence[_Results]) -> list[str]:
    """A resumed run may have drawn its rows under unlike conditions, which Images/s depends on."""
    notes = []
    if len({name for own in results for name in own.costs["machine"].ravel()}) > 1:
        notes.append(f"{UNLIKE_THROUGHPUT} on unlike machines or threads.")
    # Of most images: the last few of a resumed row make a smaller batch.
    sizes = [median_high(own.costs["batch_size"].ravel().tolist()) for own in results]
    if len(set(sizes)) > 1:
        notes.append(f"{UNLIKE_THROUGHPUT} at batch sizes {', '.join(map(str, sizes))}.")
    return notes


def _protocol(results: Sequence[_Results]) -> tuple[Record, list[str]]:
    """What all were scored under. A run that stopped while scoring has no scores to compare."""
    scored = [held for own in results for held in own.scored]
    first, count = scored[0], results[0].stores[0].count
    if all(
        (held.get("protocol"), held.get("count")) == (first.get("protocol"), count)
        for held in scored
    ):
        return first["protocol"], list(first["notes"])
    for own in results:
        own.scored = []
    return {}, ["The scoring did not finish. Repeat the `vargen bench` command to complete it."]


def _over_sets(key: str, sets: Sequence[Estimate], groups: np.ndarray) -> Row:
    """The mean of independent sets of seeds, its error, and the standard deviation of the sets."""
    if not sets:
        return {}
    values = [one.value for one in sets]
    fixed = (one.given(groups, of_pairs=key in ("kid", CHANGES["kid"])) for one in sets)
    errors = [error for one in fixed if (error := one.error) is not None]
    row = {
        key: float(np.mean(values)),
        f"{key}_error": float(np.linalg.norm(errors) / len(sets)) if errors else None,
    }
    if len(sets) > 1:
        return row | {f"{key}_spread": float(np.std(values, ddof=1)), f"{key}_values": values}
    return row


def _maybe(key: str, estimate: Estimate | None) -> Row:
    return {key: None, f"{key}_error": None} if estimate is None else flatten({key: estimate})


def _names(own: _Results) -> Row:
    entry, store, window = own.entry, own.stores[0], own.window()
    title, options = entry.title, entry.title.removeprefix(entry.label).strip(" ()")
    if window is not None and "window=" not in title:  # the seconds mean little without it
        title = f"{entry.label} (window={window}{', ' * bool(options)}{options})"
    return {
        "method": entry.method,
        "title": title,
        "window": window,
        "label": entry.label,
        "guarantee": entry.guarantee,
        "sampling": entry.sampling,
        "digest": entry.digest,
        "images": store.image(0).parent.relative_to(store.root).as_posix(),
    }


def _is_lossy(row: Row) -> bool:
    """A plug-in states its own guarantee, so the audit has the last word."""
    return row["guarantee"] not in ("seed-identical", "lossless") or row["audit_passed"] is False


def _costs(own: _Results, plain: _Results, baseline: _Results, groups: np.ndarray) -> Row:
    costs, row = own.costs, _over_sets("steps", own.steps(), groups)
    rivals = {"": plain} if baseline is plain else {"": plain, "_over_baseline": baseline}
    for end, rival in rivals.items():
        ratios = [
            theirs.over(ours) for theirs, ours in zip(rival.steps(), own.steps(), strict=True)
        ]
        row |= _over_sets(f"step_reduction{end}", ratios, groups)
        row |= _maybe(f"speedup{end}", own.speedup_over(rival))
    seconds = own.latency.get("seconds")
    recorded = None not in costs["draft_passes"]
    lacking = [] if recorded else ["draft_passes", *acceptance.FIELDS]
    lacking += ["replayed"] * (own.replayed() is None)
    # A resumed run may be timed elsewhere than it was drawn.
    machines = {*costs["machine"].ravel().tolist(), own.latency.get("machine")} - {None}
    return (
        row
        | _maybe("latency_seconds", Estimate.mean_of(seconds) if seconds else None)
        | {
            "tokens_processed": float(costs["tokens_processed"].mean()),
            "replayed": own.replayed(),
            "draft_passes": float(costs["draft_passes"].mean()) if recorded else None,
            "images_per_second": float(1 / costs["device_seconds"].mean()),
            "batch_sizes": np.unique(costs["batch_size"]).tolist(),
            "machines": sorted(machines, key=str),
            "timed_on": own.latency.get("machine"),
            "peak_memory_mb": float(costs["peak_bytes"].max() / 1e6),
            "identical_to_ar": float(np.mean(costs["pixels"] == plain.costs["pixels"])),
            "not_recorded": lacking
            + ["speedup_error"] * bool(seconds and "turns" not in own.latency),
        }
    )


def _acceptance(own: _Results, groups: np.ndarray, grids: acceptance.Grids) -> Row:
    if not own.costs["draft_depth"].all():
        return dict.fromkeys(acceptance.FIELDS)
    # The decoder that has drafts in several rows at once has no one window.
    images = (
        acceptance.trials(np.array(r["settled"]), r["draft_depth"], r["window"] is None, grids)
        for r in own.records()
    )
    return acceptance.summarise(images, np.tile(groups, len(own.stores)), grids)


def _audit(store: RunStore, most: int | None) -> Row:
    keys = ("z", "p_value", "calibration_p", "forbidden", "passed", "enough", "outcome")
    records = store.records(range(store.count if most is None else most))
    tallies = [audit.Tally(**record["tally"]) for record in records if "tally" in record]
    found = {}
    if tallies:
        verdict = audit.verdict(tallies)
        found = vars(verdict) | {"outcome": audit.outcome(verdict.passed, verdict.enough)}
    return {f"audit_{key}": found.get(key) for key in keys} | {"audit_images": len(tallies)}


def _quality(own: _Results, plain: _Results, baseline: _Results, groups: np.ndarray) -> Row:
    row: Row = {}
    for key in titles(""):
        row |= _over_sets(key, own.scores(key), groups)
    changes = [(key, name, baseline) for key, name in CHANGES.items()]
    for key, name, rival in (*changes, ("frechet_distance", "frechet_change_from_ar", plain)):
        pairs = zip(own.scores(key), rival.scores(key), strict=True)
        row |= _over_sets(name, [ours.minus(theirs) for ours, theirs in pairs], groups)
    return row


def _first_scores(rows: Sequence[Row], stored: Mapping[str, Any], baseline: str) -> list[str]:
    """Fill in what a version 1 report holds, apart from the figures that it got wrong."""
    if not stored.get("protocol"):
        return []
    if baseline != "ar":
        raise VargenError(
            "A version 1 run did not record what --baseline needs. Repeat its `vargen bench` "
            "command with --baseline; that draws nothing."
        )
    wrong: tuple[str, ...] = ()
    if stored["protocol"].get("reference") == OWN_REFERENCE:
        wrong = ("kid", "precision", "recall", "frechet_distance_error")
    held = {row["method"]: row for row in stored["rows"]}
    for row in rows:
        old = held.get(row["method"], {})
        keys = (f"{key}{end}" for key in _SCORES for end in ("", "_error"))
        row |= {key: old.get(key) for key in keys if not key.startswith(wrong)}
        for end in ("", "_error"):
            row[f"frechet_change_from_ar{end}"] = row[f"frechet_change{end}"]
        row["not_recorded"] += ["kid_change", "clip_score_change", *wrong]
    note = (
        "Version 1 misjudged the kernel distance and the Fréchet distance's error against this "
        "reference, so they are left out. Repeat the `vargen bench` command to measure them."
    )
    return [note] * bool(wrong)


def pareto_front(rows: Sequence[Row], gain: str, cost: str) -> list[Row]:
    """The rows that no other matches in both `gain` and `cost` and beats in one, by gain."""
    points = [(row[gain], -row[cost]) for row in rows]
    front = (
        row
        for row, own in zip(rows, points, strict=True)
        if not any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in points)
    )
    return sorted(front, key=lambda row: row[gain])


def _mark_fronts(rows: Sequence[Row]) -> None:
    for gain in GAINS:
        measured = all(row[gain] and row["frechet_distance"] is not None for row in rows)
        front = pareto_front(rows, gain, "frechet_distance") if measured else []
        for row in rows:
            row[f"pareto_{gain}"] = row in front if measured else None
