"""Times a decoder's steps, to tune its window. The image does not depend on that window."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from vargen.acceleration.decoder import Decoder
from vargen.engine.backends.choice import SMALL_MODEL
from vargen.engine.loaded_model import PerModel
from vargen.runtime.window_tuner import FIRST_SLOPE, LEAST_STEPS, WindowTuner

CPU_WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
GPU_WINDOWS = (1, 8, 32)  # few, as each is captured as a graph of its own
DRAFTER_SLOPE = 1.7  # the first guess at a learned drafter's: 2.7 tokens a step at window 4
# Inputs that cost as much as a step's fixed part, which is mostly the reading of the weights.
CPU_FREE_INPUTS, GPU_FREE_INPUTS = 12, 400
SMALL_FREE_INPUTS = 6  # of a model that fits in a CPU's cache
SMALL_STEPS = 150  # between its timings, as planning one takes about as long as a step of it

_TUNERS: PerModel[WindowTuner] = PerModel(most=64)


class Tuning:
    """One decoder's side of a `WindowTuner`: now and then it times a step against a neighbour's.

    On a GPU a "step" here is a burst of them.

    Attributes:
        window: That of the steps that follow.
    """

    def __init__(self, decoder: Decoder, method: Hashable) -> None:
        """Decoders of one `method` and model share what is learnt."""
        setup, branches = decoder.setup, decoder.engine.branches
        on_cpu = decoder.device.type == "cpu"
        windows = CPU_WINDOWS if on_cpu else GPU_WINDOWS
        small = on_cpu and setup.loaded_model.model.core.parameters < SMALL_MODEL
        free = SMALL_FREE_INPUTS if small else CPU_FREE_INPUTS if on_cpu else GPU_FREE_INPUTS
        slope = DRAFTER_SLOPE if setup.proposer else FIRST_SLOPE
        tuner = WindowTuner(windows, free / branches, slope, SMALL_STEPS if small else LEAST_STEPS)
        key = (method, branches, setup.layout, setup.loaded_model.execution)
        self.tuner = _TUNERS.get(setup.loaded_model, key, lambda: tuner)
        self.decoder, self.window = decoder, windows[0]
        self._best: int | None = None
        self._neighbour = self._images = 0
        # A small model's first step at another window is slow, as its buffers have left the cache.
        self._last = -2 - small
        self._left, self._wider, self._restarted = self._last, True, False
        self._totals, self._seconds = (0, 0), 0.0
        self._used: Counter[int] = Counter()
        self._used_before: dict[int, Counter[int]] = {}

    def restart(self, lane: int) -> None:
        """Note a new image. Its prefill spoils a timing, and the batch may be another size."""
        self._restarted, self._used_before[lane] = True, self._used.copy()

    def usual_window(self, lane: int) -> int:
        """That of most of an image's steps."""
        used = self._used - self._used_before[lane]
        return used.most_common(1)[0][0] if used else 1

    def next_window(self, seconds: float) -> int:
        """Call it before each step, with the time of the last. At -1 the neighbour takes over."""
        if self._restarted:
            self._restarted, self._totals = False, self._read_totals()
            if self._left < 2 or self._count_images() != self._images:
                self._left = self._last
        self._left -= 1
        if self._left == -1:
            steps, tokens = (a - b for a, b in zip(self._read_totals(), self._totals, strict=True))
            self.tuner.observe_gain(self.window, steps, tokens)
            self._seconds, self.window = seconds, self._neighbour
        elif self._left <= self._last:
            images = self._count_images()
            timed = self._left == self._last and self._seconds > 0 and seconds > 0  # or else NaN
            if timed and images == self._images and self._best:
                self.tuner.observe_costs(
                    images, {self._best: self._seconds, self._neighbour: seconds}
                )
            present = self._best if images == self._images else None
            self._best, self._neighbour, self._left = self.tuner.plan(images, present, self._wider)
            self.window, self._images, self._wider = self._best, images, not self._wider
            self._totals = self._read_totals()
        self._used[self.window] += 1
        return self.window

    def _read_totals(self) -> tuple[int, int]:
        # Not `count`, which an abort moves to the end, as if the step had gained the rest.
        return int(self.decoder.steps.sum()), int(self.decoder.settled[:, :-1].count_nonzero())

    def _count_images(self) -> int:
        """Those that cost time. Many are rounded, so that what is learnt carries over."""
        decoder = self.decoder
        if not decoder.engine.backend.skips_padding:
            return decoder.setup.batch_size
        images = max(1, sum(decoder.running.tolist()))
        return images if images <= 4 else 1 << (images - 1).bit_length()
