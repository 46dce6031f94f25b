"""Peak memory: what PyTorch allocates on a GPU, and what the process keeps resident elsewhere."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

POLL_SECONDS = 0.05


class MemoryMeter:
    """Measures the memory in use on a device, apart from what is excluded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self._excluded = 0

    @contextmanager
    def excluding(self) -> Iterator[None]:
        """Leave what the block keeps allocated out of later peaks."""
        before = self._in_use()
        yield
        self._excluded += max(self._in_use() - before, 0)

    def _in_use(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated(self._device)
        if self._device.type == "mps":
            return torch.mps.driver_allocated_memory()
        return self._process.memory_info().rss

    @contextmanager
    def watching(self) -> Iterator[Callable[[], int]]:
        """Yields a function that gives the peak, in bytes, since the block began."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            yield lambda: torch.cuda.max_memory_allocated(self._device) - self._excluded
            return
        # The system's own high-water mark cannot be reset between methods everywhere.
        highest, stop = self._in_use(), threading.Event()

        def peak() -> int:
            nonlocal highest
            highest = max(self._in_use(), highest)
            return highest - self._excluded

        def poll() -> None:
            while not stop.wait(POLL_SECONDS):
                peak()

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield peak
        finally:
            stop.set()
            thread.join()
