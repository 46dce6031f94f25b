"""The two ways to cut a step's overhead: recording it as a CUDA graph, and compiling it."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

Step = Callable[[], None]

# Each method, shape and sampling setting is another variant of the same few `step` functions,
# and by default the compiler gives up after eight.
MAX_VARIANTS = 256


class Recorder(Protocol):
    """Records the steps of one decoder. Its recordings are replayed one at a time."""

    def warm_up(self, step: Step) -> None:
        """Run a step, so that nothing is left to be set up lazily."""

    def record(self, step: Step) -> Step:
        """A function that repeats the step's tensor operations, on the same memory."""


class NoFreeStream(RuntimeError):
    """Every stream that torch has for a device belongs to a recorder."""


class CudaRecorder:
    """Records CUDA graphs. They share a pool, which is safe as no step leaves a result in it.

    Destroying a graph frees the cuBLAS workspace of its stream, whichever other graphs use it
    (pytorch#193402). So no two recorders share a stream, and a recorder's graphs die together.
    """

    _one_at_a_time = threading.Lock()  # torch allows a process only one capture at once
    _taken: ClassVar[set[tuple[torch.device, int]]] = set()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with self._one_at_a_time:
            try:
                self.stream = self._free_stream()
            except NoFreeStream:
                gc.collect()  # a recorder may be waiting in a reference cycle
                self.stream = self._free_stream()
            self._taken.add(key := (device, self.stream.cuda_stream))
        weakref.finalize(self, self._release, self._graphs, key).atexit = False

    def _free_stream(self) -> torch.cuda.Stream:
        """A new `Stream` is only the next of a small pool, which torch hands out in turns."""
        seen = set()
        while (stream := torch.cuda.Stream(self.device)).cuda_stream not in seen:
            if (self.device, stream.cuda_stream) not in self._taken:
                return stream
            seen.add(stream.cuda_stream)
        raise NoFreeStream(
            f"other decoders' graphs hold all {len(seen)} streams of {self.device}. Call "
            "release() on pipelines that are idle, or keep fewer schedulers"
        )

    @classmethod
    def _release(cls, graphs: list[torch.cuda.CUDAGraph], key: tuple[torch.device, int]) -> None:
        graphs.clear()  # first, or they could free the workspace of the stream's next owner
        cls._taken.remove(key)

    def warm_up(self, step: Step) -> None:
        # On the capture stream, because cuBLAS and cuDNN keep a workspace for each stream.
        main = torch.cuda.current_stream(self.device)
        with self._one_at_a_time, torch.cuda.device(self.device):
            self.stream.wait_stream(main)
            try:
                with torch.cuda.stream(self.stream):
                    step()
            finally:
                main.wait_stream(self.stream)

    def record(self, step: Step) -> Step:
        # Only the list holds the graph, and it does so even if the graph turns out to be faulty.
        graphs, index = self._graphs, len(self._graphs)
        graphs.append(torch.cuda.CUDAGraph())
        # The outer stream context restores the caller's stream, which a failed capture does not.
        with self._one_at_a_time, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            gc.collect()  # an old graph that is collected in mid-capture would spoil this one
            # In the default mode, work on any other thread would spoil it too.
            with torch.cuda.graph(
                graphs[index], self.pool, self.stream, capture_error_mode="thread_local"
            ):
                step()
        return lambda: self._graphs[index].replay()  # which keeps the recorder alive


def compile_step(step: Step, backend: str = "inductor") -> Step:
    """The whole step under `torch.compile`, which does its work on the first call."""
    from torch._dynamo import config

    compiled = torch.compile(step, fullgraph=True, dynamic=False, backend=backend)

    def run() -> None:
        with config.patch(cache_size_limit=MAX_VARIANTS):
            compiled()

    return run


@dataclass(frozen=True)
class Execution:
    """How a model's steps are run. With neither part they are plain Python calls."""

    compiler: Callable[[Step], Step] | None = None
    recorder: Callable[[torch.device], Recorder] | None = None

    @staticmethod
    def choose(device: torch.device, compile: bool = False, cuda_graphs: bool = True) -> Execution:
        """What the pipeline's options mean on a device."""
        graphed = cuda_graphs and device.type == "cuda"
        return Execution(compile_step if compile else None, CudaRecorder if graphed else None)

    @property
    def is_eager(self) -> bool:
        return self.compiler is None and self.recorder is None
