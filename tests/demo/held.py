"""A model that stops halfway, so that tests can look at work under way without racing it."""

import threading
import time
from unittest import mock

from vargen import Scheduler, VargenPipeline

PATIENCE = 60  # seconds; only a failure waits this long


class Held(VargenPipeline):
    """Stays where half of an image has settled, until `free` is set or the visitor stops it."""

    def __init__(self, model):
        super().__init__(model, "cpu")
        self.free = threading.Event()

    def warm_up(self, prompt, **options):
        """Nobody watches a warm-up, so nobody could stop one that was held."""

    def stream(self, prompt, on_progress, **options):
        def hold(progress):
            on_progress(progress)
            while progress.images_done >= 0.5 and not self.free.wait(0.02):
                on_progress(progress)

        return super().stream(prompt, on_progress=hold, **options)


class HeldScheduler(Scheduler):
    def __init__(self, pipe, *arguments):
        super().__init__(pipe, *arguments)
        self.free = getattr(pipe, "free", None)

    def step(self, seconds):
        if self.free and len(self.progress.indices) == len(self) > 0:
            halfway = (self.progress.settled > 0).flatten(1).float().mean(1).min() >= 0.5
            if halfway and not self.free.wait(0.02):
                return []
        return super().step(0)


def holding():
    """Within it, a worker's batches of a `Held` model are held too."""
    return mock.patch("vargen.serving.worker.Scheduler", HeldScheduler)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
