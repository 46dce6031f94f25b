"""Writes a report in every form, and rebuilds one from the folders of finished runs."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from vargen.benchmark.manifest import MANIFEST, Manifest
from vargen.benchmark.report import latex, plot, tables, text
from vargen.benchmark.report.curves import colours
from vargen.benchmark.report.headline import headline
from vargen.benchmark.report.several import side_by_side
from vargen.benchmark.report.summary import summarise
from vargen.benchmark.report.tables import FORMAT_VERSION, Report
from vargen.data.images import read_image
from vargen.metrics import UnavailableError
from vargen.utils.claims import is_unused
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import locked_folder, read_json, write_bytes, write_json

__all__ = ["FORMAT_VERSION", "rebuild", "remove_reports", "write_reports"]

SAMPLES = 10
THUMBNAIL = 256
FILES = (
    *(f"report.{kind}" for kind in ("json", "csv", "md", "html", "tex")),
    *(f"{name}.{kind}" for name in plot.NAMES for kind in plot.FORMATS),
    "table.tex",
)


def rebuild(runs: Sequence[Path], output: Path, baseline: str | None = None) -> Report:
    """Write the report of one run, or of several side by side, into `output`."""
    manifests = [Manifest.read(root) for root in {run.resolve(): run for run in runs}.values()]
    in_place = [manifest.root.resolve() for manifest in manifests] == [output.resolve()]
    with locked_folder(output):
        if not (in_place or is_unused(output) or _holds_only_a_report(output)):
            raise VargenError(
                f"{output} holds other files than a report. Choose an empty --output."
            )
        reports = [summarise(manifest, baseline) for manifest in manifests]
        report = reports[0] if len(reports) == 1 else side_by_side(manifests, reports)
        # A version 1 run keeps its scores nowhere but in that file.
        write_reports(output, report, manifests, in_place and manifests[0].version == 1)
    return report


def _holds_only_a_report(folder: Path) -> bool:
    path = folder / "report.json"
    return not (folder / MANIFEST).exists() and path.is_file() and "headline" in read_json(path)


def remove_reports(root: Path) -> None:
    """Delete every form of a report whose images are about to go."""
    for name in FILES:
        (root / name).unlink(missing_ok=True)


def write_reports(
    root: Path, report: Report, manifests: Sequence[Manifest], keep_json: bool = False
) -> None:
    """Add the headline to `report`, and write `FILES` as far as they apply."""
    report["headline"] = headline(report)
    files: dict[str, Any] = {}
    figures, shown = plot.figures(report), {}
    try:
        for name, figure in figures.items():
            wide = figure.render(plot.PAGE, plot.FORMATS)
            files |= {f"{name}.{kind}": data for kind, data in wide.items()}
            sizes = wide["svg"], figure.render(plot.PHONE, ["svg"])["svg"]
            shown[name] = figure.caption, *(_data_url(data, "svg+xml") for data in sizes)
    except UnavailableError as error:
        report["notes"].append(str(error))
        warnings.warn(str(error), VargenWarning, stacklevel=2)
    captions = {name: figures[name].caption for name in shown}
    texts = {
        "report.csv": text.to_csv(report),
        "report.md": text.to_markdown(report, captions),
        "report.tex": latex.document(report, captions),
        "table.tex": latex.main_table(report),
        "report.html": _page(report, shown, manifests),
    }
    files |= {name: content.encode(errors="replace") for name, content in texts.items()}
    if not keep_json:
        write_json(root / "report.json", report)
    for name in FILES[1:]:
        if name in files:
            write_bytes(root / name, files[name])
        else:
            (root / name).unlink(missing_ok=True)


def _data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _thumbnail(path: Path) -> str:
    image, data = read_image(path), io.BytesIO()
    small = max(image.size) <= THUMBNAIL // 2  # these are enlarged, which would show any loss
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(data, "WEBP", lossless=small, quality=88)
    return _data_url(data.getvalue(), "webp")


def _samples(manifest: Manifest) -> dict[str, Any]:
    settings, captions = manifest.settings, manifest.about.get("captions", {})
    prompts = [str(prompt) for prompt in settings["prompts"]]
    shown = np.unique(np.linspace(0, len(prompts) - 1, SAMPLES).round().astype(int)).tolist()
    stores = [manifest.stores(entry)[0] for entry in manifest.entries]
    return {
        "prompts": [(captions.get(prompts[i], prompts[i]), settings["seed"] + i) for i in shown],
        "images": [[_thumbnail(store.image(index)) for index in shown] for store in stores],
    }


def _page(report: Report, figures: Mapping[str, Any], manifests: Sequence[Manifest]) -> str:
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    rows = iter(report["rows"])
    return template.render(
        report=report,
        facts=tables.facts(report),
        differences=tables.differences(report),
        tables=tables.tables(report),
        notes=[*report["notes"], *tables.LEGEND],
        absent=(tables.NOT_MEASURED, tables.NOT_RECORDED),
        colours=colours(report["rows"]),
        figures=figures,
        sheets=[_samples(m) | {"rows": [next(rows) for _ in m.entries]} for m in manifests],
    )
