"""A report as LaTeX: a paper's main table, and a document with every table and figure."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vargen.benchmark.report import tables
from vargen.benchmark.report.tables import Report, Table

PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""
MAIN = (
    *("guarantee", "steps", "step_reduction", "acceptance_rate", "replayed", "latency_seconds"),
    *("speedup", "speedup_over_baseline"),
    *("frechet_distance", "frechet_change", "sfid", "clip_score", "hps_v2", "hps_v2_1"),
    "audit_outcome",
)
_SYMBOLS = {
    **{char: "\\" + char for char in "#$%&_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # at the start of a line they would modify \\
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{'"': r'\texttt{"}', "×": r"$\times$", "±": r"$\pm$", "Δ": r"$\Delta$", "–": "--"},
    **{char: char for char in "ßøØæÆœŒłŁ‘’“”—"},
}
_ACCENTED = re.compile("[a-zA-Z][\u0300-\u0303\u0308\u030a\u0327]")


def escaped(text: str) -> str:
    """Text that pdfLaTeX prints as it is. What its fonts lack is shown by its code point."""

    def shown(char: str) -> str:
        latin = char < "\u0100" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", char))
        return char if " " <= char <= "~" or latin else f"(U+{ord(char):04X})"

    text = " ".join(unicodedata.normalize("NFC", text).split())
    pieces = (
        "-{}" if a == b == "-" else _SYMBOLS.get(a) or shown(a)
        for a, b in zip(text, text[1:] + " ", strict=False)
    )
    return "".join(pieces)


def _figure_cell(text: str) -> str:
    value, _, error = (escaped(part) for part in text.partition(" ± "))
    value = re.sub(r"^([-+])(?=\d)", r"$\1$", value)
    return rf"{value}\,{{\scriptsize$\pm$\,{error}}}" if error else value


def _float(caption: str, label: str, spec: str, header: Sequence[str], body: list[str]) -> str:
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escaped(caption)}}}\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{spec}}}",
        r"\toprule",
        " & ".join(map(escaped, header)) + r" \\",
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _table(table: Table, caption: str, label: str) -> str:
    table = replace(table, columns=[c for c in table.columns if tables.measured(c, table.rows)])
    body, last = [], None
    for row, (title, *cells) in zip(table.rows, table.cells(), strict=True):
        group = row.get("run"), row["sampling"], row["lossy"]
        body += [r"\midrule"] * (last not in (None, group))
        body.append(" & ".join([escaped(title), *map(_figure_cell, cells)]) + r" \\")
        last = group
    header = ["Method", *(column.title for column in table.columns)]
    return _float(caption, label, "l" + "r" * len(table.columns), header, body)


def main_table(report: Report) -> str:
    """Speed and quality in one float, to `\\input`. It needs booktabs and graphicx."""
    every = tables.tables(report)
    known = {c.key: c for table in reversed(every) for c in table.columns}
    if "frechet_change" in known:
        known["frechet_change"] = replace(known["frechet_change"], title="Change")
    blocks = [(row.get("run"), row["sampling"]) for row in report["rows"]]
    rows = sorted(
        report["rows"],
        key=lambda row: (blocks.index((row.get("run"), row["sampling"])), row["lossy"]),
    )
    facts = dict(tables.facts(report))
    said = (f"{t}: {facts[t]}." for t in ("Model", "Images", "Timing", "Reference") if t in facts)
    caption = " ".join(("Speed against quality.", *said, "± is one standard error."))
    caption += " Lossy methods are below the rule." * any(row["lossy"] for row in rows)
    if "frechet_change" in known:
        caption += f" The change is from {tables.baseline_name(report)}, paired by prompt and seed."
    if unlike := report.get("differences"):
        caption += f" The runs differ in {', '.join(unlike).lower()}."
    caption = " ".join([caption, *(table.note for table in every)])
    return _table(Table("", [known[key] for key in MAIN if key in known], rows), caption, "main")


def document(report: Report, figures: Mapping[str, str]) -> str:
    """For `pdflatex report.tex`. `figures` has the caption of each PDF by its name."""
    parts = [
        PREAMBLE,
        rf"\section*{{Speed against quality: {escaped(report['settings']['model'])}}}",
        escaped(report["headline"]) + "\n",
        main_table(report),
    ]
    if unlike := tables.differences(report):
        body = [" & ".join(map(escaped, line)) + r" \\" for line in unlike[1:]]
        spec = "l" + "p{5cm}" * (len(unlike[0]) - 1)
        parts.append(_float(f"{unlike[0][0]}.", "differences", spec, ["", *unlike[0][1:]], body))
    parts += [
        "\\begin{figure}[htbp]\n\\centering\n"
        rf"\includegraphics[width=\linewidth,height=0.6\textheight,keepaspectratio]{{{name}.pdf}}"
        f"\n\\caption{{{escaped(caption)}}}\\label{{fig:{name}}}\n\\end{{figure}}\n"
        for name, caption in figures.items()
    ]
    for table in tables.tables(report):
        if any(tables.measured(column, table.rows) for column in table.columns):
            label = table.title.split()[0].lower()
            parts.append(_table(table, f"{table.title}. {table.note}", label))
    notes = [*report["notes"], *tables.LEGEND, *map(": ".join, tables.facts(report))]
    notes += [f"{row['title']}: {row['method']}" for row in report["rows"]]
    parts += [r"\clearpage\section*{Notes}\begin{itemize}\raggedright"]
    parts += [rf"\item {escaped(note)}" for note in notes]
    return "\n".join([*parts, r"\end{itemize}", r"\end{document}", ""])
