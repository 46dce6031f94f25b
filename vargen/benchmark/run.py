"""A benchmark from start to finish. Every stage skips what the folder already holds."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import torch

import vargen
from vargen.benchmark.defaults import Defaults
from vargen.benchmark.digest import method_digest
from vargen.benchmark.evaluator import UNLIKE_REFERENCES_NOTE, Evaluator
from vargen.benchmark.export import Export, export_npz
from vargen.benchmark.folder import Record
from vargen.benchmark.generation import Generation
from vargen.benchmark.manifest import EXPORTS, Entry, Manifest, held_arithmetic
from vargen.benchmark.plan import NO_FEATURES, Plan
from vargen.benchmark.ranks import Ranks, joined
from vargen.benchmark.report import writer
from vargen.benchmark.report.summary import summarise
from vargen.benchmark.report.tables import Report
from vargen.benchmark.variants import row_titles
from vargen.metrics.features import Progress, no_progress
from vargen.pipeline import VargenPipeline
from vargen.runtime.drafts import draft_stamp, is_superseded
from vargen.utils.claims import claimed
from vargen.utils.devices import choose_device
from vargen.utils.errors import VargenError, VargenWarning, unknown
from vargen.utils.files import locked_folder, user_path


def run_benchmark(
    pipe: VargenPipeline,
    plan: Plan,
    output: Path | str,
    progress: Progress = no_progress,
    notify: Callable[[str], object] | None = None,
) -> Report | None:
    """Run or resume a benchmark in `output`. Under `torchrun`, only rank 0 gets the report.

    Args:
        notify: Told what is reused before the drawing starts. The report's notes say it too.
    """
    root = user_path(output)
    with ExitStack() as held:
        with joined() as ranks:
            plan = plan.checked()
            arithmetic = ranks.agree(lambda: None if plan.fresh else held_arithmetic(root))
            if arithmetic not in (None, pipe.loaded_model.arithmetic):
                pipe = copy.copy(pipe).to(arithmetic=arithmetic)
            run = _Run(Generation(pipe, plan), root, ranks, progress)
            token = ranks.agree(lambda: held.enter_context(locked_folder(root)))
            held.enter_context(claimed(root, token))
            if ranks.agree(run.prepare) != run.identity:
                raise VargenError(
                    f"Rank {ranks.index} has other settings than rank 0. Give all ranks one model, "
                    "precision, kind of device and plug-in, and the prompts in a file."
                )
            run.draw(notify)
        return run.conclude() if ranks.index == 0 else None


class _Run:
    def __init__(
        self, generation: Generation, root: Path, ranks: Ranks, progress: Progress
    ) -> None:
        self.generation, self.plan, self.ranks = generation, generation.plan, ranks
        self.progress = progress if ranks.index == 0 else no_progress
        plan, model = self.plan, generation.pipe.model
        defaults = Defaults(generation.pipe.device.type, None if plan.fresh else root)
        self.variants, baseline = plan.variants(model, defaults)
        self.draft_stamps = [draft_stamp(variant.method.draft) for variant in self.variants]
        titles = [
            title + " (format 1)" * is_superseded(generation.pipe.loaded_model, one.method.draft)
            for one, title in zip(self.variants, row_titles(self.variants), strict=True)
        ]
        entries = [
            Entry(
                *(str(variant), str(variant.method), title, variant.method.label),
                *(variant.guarantee, dict(variant.sampling), method_digest(variant.method)),
            )
            for variant, title in zip(self.variants, titles, strict=True)
        ]
        auditable = len(generation.prompts) * model.has_probabilities
        self.audited = range(min(plan.audit_images, auditable))
        self.captions = {str(p): model.describe(p) for p in dict.fromkeys(generation.prompts)}
        about: Record = {
            "vargen": vargen.__version__,
            "torch": str(torch.__version__),
            "preset": plan.preset,
            "baseline": baseline,
            "defaults": defaults.used,
            "audit_images": len(self.audited),
            "captions": {prompt: text for prompt, text in self.captions.items() if text != prompt},
            "notes": [],
        }
        self.manifest = Manifest(root, generation.settings(), entries, plan.repeats, about)
        self.identity = self.manifest.settings, entries, plan.repeats
        self.stores = [self.manifest.stores(entry) for entry in entries]
        self.own_references = {
            index: self.manifest.stores(entry, reference=True)
            for index, entry in enumerate(entries)
            if entry.method == "ar" and plan.reference is None and plan.features != NO_FEATURES
        }
        self.firsts = [(v, sets[0]) for v, sets in zip(self.variants, self.stores, strict=True)]

    def prepare(self) -> tuple[Record, list[Entry], int]:
        """Find every mistake before anything is drawn, written or deleted."""
        names = [variant.method.name for variant in self.variants]
        redraw = [text.partition(":")[0].strip().lower() for text in self.plan.redraw]
        for name in set(redraw) - set(names):
            raise unknown("method to redraw", name, dict.fromkeys(names))
        stale = self.manifest.plan_removal(self.plan.fresh, redraw)
        held = [
            x for x in ("npz", *EXPORTS) if not self.plan.fresh and self.manifest.holds_export(x)
        ]
        layouts = dict.fromkeys([*self.plan.export, *(x for x in held if x != "npz")])
        self.exports = [Export(layout, self.plan) for layout in layouts]
        self.exports_npz = self.plan.export_npz or "npz" in held
        self.generation.check(self.variants)
        for variant, store in self.firsts:
            if store.name not in stale and not self.generation.repeats_itself(variant, store):
                raise VargenError(
                    f"{variant} no longer draws the images that {store.root} holds. Add --redraw "
                    f"{variant.method.name} to replace them, or read them with `vargen report`."
                )
        with self.generation.memory.excluding():
            device = choose_device(self.generation.pipe.asked_device)  # a GPU, if it may be
            self.evaluator = Evaluator(self.plan, device, self.progress)
        if len(self.own_references) > 1:
            warnings.warn(UNLIKE_REFERENCES_NOTE, VargenWarning, stacklevel=2)
        if stale:
            writer.remove_reports(self.manifest.root)
            self.manifest.remove(stale)
        self.manifest.write()
        return self.identity

    def draw(self, notify: Callable[[str], object] | None) -> None:
        """This rank's share of the missing images, then of the audit."""
        generation, share = self.generation, self.ranks.share
        sets = [*enumerate(self.stores), *self.own_references.items()]
        work = [(self.variants[index], store) for index, stores in sets for store in stores]
        missing = self.ranks.agree(lambda: [store.unfinished() for _, store in work])
        for (_, store), indices in zip(work, missing, strict=True):
            # If all its images were deleted, none can show that the method still draws the same.
            if self.ranks.index == 0 and len(indices) == store.count:
                store.forget("latency", "probe")
        total = sum(store.count for _, store in work)
        if self.ranks.index == 0 and (reused := total - sum(map(len, missing))):
            self._note_reuse(f"Reused {reused:,} of {total:,} images from an earlier run.", notify)
        for pair in self.firsts if self.ranks.index == 0 else ():
            generation.store_probe(*pair)
        self.ranks.wait()
        missing = [list(share(indices)) for indices in missing]
        drawn = (generation.draw(*pair, part) for pair, part in zip(work, missing, strict=True))
        self._count("Drawing", chain.from_iterable(drawn), sum(map(len, missing)))
        self.ranks.wait()
        own = share(self.audited)
        audited = chain.from_iterable(generation.audit(*pair, own) for pair in self.firsts)
        self._count("Auditing", audited, len(own) * len(self.firsts))
        self.ranks.wait()

    def _note_reuse(self, text: str, notify: Callable[[str], object] | None) -> None:
        self.manifest.about["notes"].append(text)
        if notify:
            notify(f"{text} To start again, add --fresh.")
        self.manifest.write()

    def conclude(self) -> Report:
        """Time the methods, now that the other ranks are quiet; then score and report."""
        rounds = min(self.plan.latency_images, len(self.generation.prompts))
        self._count("Timing single images", self.generation.time(self.firsts, rounds), rounds)
        for variant, stamp in zip(self.variants, self.draft_stamps, strict=True):
            if draft_stamp(variant.method.draft) != stamp:
                raise VargenError(
                    f"{variant.method.draft} changed while this run was using it. Let its training "
                    f"end, then repeat the command with --redraw {variant.method.name}."
                )
        prompts = [self.captions[str(prompt)] for prompt in self.generation.prompts]
        for index, plain in enumerate(self.variants):
            if str(plain.method) == "ar":
                pairs = zip(self.variants, self.stores, strict=True)
                alike = [stores for variant, stores in pairs if variant.sampling == plain.sampling]
                own = self.own_references.get(index)
                for repeat, stores in enumerate(zip(*alike, strict=True)):
                    self.evaluator.score(stores, own[repeat] if own else None, prompts)
        report = summarise(self.manifest)
        writer.write_reports(self.manifest.root, report, [self.manifest])
        if self.exports_npz:
            every = list(chain.from_iterable(self.stores))
            self._count("Exporting", map(export_npz, every), len(every))
        for export in self.exports:
            written = map(export.write, self.stores)
            self._count(f"Exporting for {export.layout}", written, len(self.stores))
        return report

    def _count(self, what: str, steps: Iterable[object], total: int) -> None:
        self.progress(what, 0, total)
        for done, _ in enumerate(steps, start=1):
            self.progress(what, done, total)
