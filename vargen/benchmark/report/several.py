"""Several runs in one report, with the places where their protocols differ."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from vargen.benchmark.evaluator import OWN_REFERENCE, UNLIKE_REFERENCES_NOTE
from vargen.benchmark.manifest import Manifest
from vargen.benchmark.report.tables import Report, facts

ROUNDING = 1e-3  # the share by which another device may move the variance of the same images
WARNING = (
    "These runs differ in {}. Each ratio and change is against its own run's baseline; other "
    "figures compare across runs only where those differences do not bear on them."
)


def run_names(manifests: Sequence[Manifest]) -> list[str]:
    """The shortest ends of the folders' paths that tell them apart."""
    paths = [manifest.root.resolve().parts for manifest in manifests]
    for length in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-length:]) for parts in paths])) == len(paths):
            break
    return names


def side_by_side(manifests: Sequence[Manifest], reports: Sequence[Report]) -> Report:
    """One report with the rows of all, each under the name of its run."""
    runs = dict(zip(run_names(manifests), reports, strict=True))
    listed = [
        dict(facts(report))
        | {"Weights": report["settings"]["weights"], "Prompts": _digest(manifest)}
        for manifest, report in zip(manifests, reports, strict=True)
    ]
    titles = dict.fromkeys(title for lines in listed for title in lines)
    texts = {title: [lines.get(title, "none") for lines in listed] for title in titles}
    unlike = {title: each for title, each in texts.items() if len(set(each)) > 1}
    if all(_sampling(report) == _sampling(reports[0]) for report in reports):
        unlike.pop("Sampling", None)  # jq writes 1.0 as 1, and may sort the keys
    files = [report["settings"].get("weight_files") for report in reports]  # older runs lack it
    if "Weights" not in unlike and all(files) and len(set(files)) > 1:  # that is of one matrix
        unlike["Weight files"] = files
    protocols = [report["protocol"] for report in reports if "distance" in report["protocol"]]
    variances = [report["protocol"].get("reference_variance") for report in reports]
    named_alike = not unlike.keys() & {"Reference", "Features"}
    if named_alike and all(variances) and max(variances) > min(variances) * (1 + ROUNDING):
        unlike["Reference's variance"] = [f"{variance:.5g}" for variance in variances]
    protocol = {
        k: v for p in protocols[:1] for k, v in p.items() if all(q.get(k) == v for q in protocols)
    }
    if protocols:  # one run's FID must not lend its name to another's distance
        protocol.setdefault("distance", "FD")
    baselines = {report["baseline"] for report in reports}
    models = dict.fromkeys(report["settings"]["model"] for report in reports)
    notes = [WARNING.format(", ".join(unlike).lower())] * bool(unlike)
    own = any(one.get("reference") == OWN_REFERENCE for one in protocols)
    if own and unlike.keys() & {"Model", "Weights", "Weight files", "Sampling"}:
        notes.append(UNLIKE_REFERENCES_NOTE)
    return {
        "format_version": reports[0]["format_version"],
        "settings": {
            "model": ", ".join(models),
            "num_images": min(r["settings"]["num_images"] for r in reports),
        },
        "baseline": baselines.pop() if len(baselines) == 1 else "its baseline",
        "latency_images": min(report["latency_images"] for report in reports),
        "protocol": protocol,
        "facts": {title: each[0] for title, each in texts.items() if title not in unlike},
        "differences": unlike,
        "notes": list(dict.fromkeys([*notes, *(n for report in reports for n in report["notes"])])),
        "runs": {name: {k: v for k, v in run.items() if k != "rows"} for name, run in runs.items()},
        "rows": [
            row | {"run": name, **{key: f"{name}: {row[key]}" for key in ("title", "label")}}
            for name, run in runs.items()
            for row in run["rows"]
        ],
    }


def _digest(manifest: Manifest) -> str:
    """Of the distinct prompts in order, so that a longer run of the same ones agrees."""
    prompts = list(dict.fromkeys(manifest.settings["prompts"]))
    return "digest " + hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:8]


def _sampling(report: Report) -> tuple[object, ...]:
    settings, swept = report["settings"], [row["sampling"] for row in report["rows"]]
    return settings["sampling"], settings.get("negative_prompt"), list(filter(None, swept))
