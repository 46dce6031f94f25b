"""Graphs and cuBLAS's workspaces, on a fake of CUDA that keeps torch's rules for both."""

import itertools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from step_kit import draw, pipeline

from vargen.engine.graphs import CudaRecorder, Execution
from vargen.utils.errors import VargenWarning

CUDA, POOL = torch.device("cuda", 0), 32


@pytest.fixture(autouse=True)
def workspaces(monkeypatch):
    """Streams come in turns from a pool, and a graph that dies frees its stream's workspace."""
    held, turns = {}, itertools.cycle(range(POOL))

    def stream(_):
        return SimpleNamespace(cuda_stream=next(turns), wait_stream=lambda _: None)

    class Graph:
        def replay(self):
            assert held.get(self.stream) is self.workspace, "replayed on freed memory"

        def __del__(self):
            held.pop(self.stream, None)

    @contextmanager
    def capture(graph, pool, stream, **_):
        graph.stream = stream.cuda_stream
        graph.workspace = held.setdefault(graph.stream, object())
        yield

    main = SimpleNamespace(wait_stream=lambda _: None)
    fakes = {"Stream": stream, "CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object}
    fakes |= {"device": nullcontext, "stream": nullcontext, "current_stream": lambda _: main}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    # A real collection takes long, and nothing here waits for one.
    monkeypatch.setattr("vargen.engine.graphs.gc", SimpleNamespace(collect=lambda: None))
    return held


def nothing():
    pass


def test_a_graph_outlives_those_of_other_decoders(workspaces):
    replay = CudaRecorder(CUDA).record(nothing)
    for _ in range(3 * POOL):
        CudaRecorder(CUDA).record(nothing)()
    replay()
    del replay
    assert not workspaces


def test_a_graph_outlives_its_rejected_and_failed_siblings():
    recorder = CudaRecorder(CUDA)
    replay = recorder.record(nothing)
    recorder.record(nothing)
    with pytest.raises(ZeroDivisionError):
        recorder.record(lambda: 1 / 0)
    del recorder
    replay()


def test_with_every_stream_taken_a_decoder_runs_without_a_graph():
    replays = [CudaRecorder(CUDA).record(nothing) for _ in range(POOL)]
    with pytest.warns(VargenWarning, match="without a CUDA graph.* 32 streams"):
        found = draw(pipeline(Execution(None, lambda _: CudaRecorder(CUDA))))
    assert found.tokens.equal(draw(pipeline()).tokens)
    for replay in replays:
        replay()
