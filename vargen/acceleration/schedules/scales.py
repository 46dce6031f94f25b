"""Decoding scale by scale, with one model or with two (CoDe; Chen et al., arXiv 2411.17787)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from vargen.acceleration.decoder import Decoder, Job
from vargen.engine.scales import scale_feed
from vargen.engine.scores import Scores
from vargen.engine.step import Engine, Setup
from vargen.models.layout import ScaleLayout
from vargen.utils.sampling import check_number

WARM_SCALES = 7  # those that CoDe's `temperature` applies to


class ScaleDecoder(Decoder):
    """Plain sampling: each pass draws a whole scale, so each step has shapes of its own.

    A token that is not drawn yet is -1, which a tokenizer leaves out of the picture.
    """

    tunes_every_step = True

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        super().__init__(setup, spare_slots)
        assert isinstance(setup.layout, ScaleLayout)
        self.starts, self.scales = setup.layout.starts, len(setup.layout.sides)
        self.scale = 1

    def restart(self, row: int, job: Job, first: Scores) -> None:
        self.tokens[row, 1:] = -1

    def tune(self) -> int:
        """Images that are ahead wait for the hindmost. In a pipeline they all start together."""
        self.scale = int(self.steps.masked_fill(~self.running, self.scales - 1).min())
        return self.scale

    def source(self, scale: int) -> tuple[Engine, int]:
        """The engine that draws a scale, and the first scale that it has yet to be fed."""
        return self.engine, scale

    def step(self) -> None:
        scale = self.scale
        engine, first = self.source(scale)
        due = self.running & (self.steps == scale)
        feed = scale_feed(engine, self.tokens, due, first, scale)
        self.steps += due
        self.processed += feed.active.sum(1)
        drawn = slice(self.starts[scale] - self.starts[first], None)
        positions = feed.positions[:, drawn]
        wanted = feed.active[:, drawn]
        scores = engine.score(engine.forward(feed)[:, :, drawn], positions, wanted)
        self.commit(positions, self.pick(self.adjusted(scores, scale), positions), wanted)
        self.running &= self.steps < self.scales


class CollaborativeDecoder(ScaleDecoder):
    """The larger model draws `steps` scales and the smaller the rest. Nothing is verified.

    The larger one's cache holds its own scales only. At the hand-over the smaller one reads all
    the earlier scales in the pass that draws its first.
    """

    def __init__(self, setup: Setup, steps: int, temperature: float, draft: str) -> None:
        """`draft` has been loaded by the pipeline, and is found in `setup`."""
        layout, other = setup.layout, setup.drafter
        assert isinstance(layout, ScaleLayout)
        assert other is not None
        self.handover = check_number("steps", steps, 1, len(layout.sides) - 1, whole=True)
        self.temperature = temperature
        sizes = [one.loaded_model.model.core.parameters for one in (setup, other)]
        self.swapped = sizes[1] > sizes[0]
        large, small = (other, setup) if self.swapped else (setup, other)
        super().__init__(large, spare_slots=layout.starts[steps] - layout.length)
        self.refiner = self.add_engine(small)

    def prepare(self, jobs: Mapping[int, Job]) -> None:
        super().prepare({lane: self._for_larger(job) for lane, job in jobs.items()})

    def _for_larger(self, job: Job) -> Job:
        assert job.draft_conditioning is not None
        if not self.swapped:
            return job
        return replace(
            job, conditioning=job.draft_conditioning, draft_conditioning=job.conditioning
        )

    def admit(self, row: int, job: Job) -> None:
        job = self._for_larger(job)
        assert job.draft_conditioning is not None
        super().admit(row, job)
        self.refiner.prefill(row, job.draft_conditioning)

    def source(self, scale: int) -> tuple[Engine, int]:
        if scale < self.handover:
            return self.engine, scale
        return self.refiner, 1 if scale == self.handover else scale

    def adjusted(self, scores: Scores, place: int) -> Scores:
        warm = place < WARM_SCALES
        return Scores(scores.guided, scores.logits / self.temperature) if warm else scores
