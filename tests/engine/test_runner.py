"""Capture, its check, reuse between calls and running out of memory, with a stand-in graph."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from step_kit import CASES, SHAPE, Tape, TapeRecorder, draw, finish, pipeline, start, tensors_in
from toy import Toy

from vargen import VargenPipeline
from vargen.acceleration.decoder import PlainDecoder
from vargen.cli.options import open_pipeline
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.graphs import CudaRecorder, Execution, compile_step
from vargen.runtime import loop as batching
from vargen.runtime import requests as request
from vargen.runtime.stepping import step_function
from vargen.utils.errors import VargenError, VargenWarning

aten = torch.ops.aten
pytestmark = [
    pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning"),
    pytest.mark.usefixtures("noise_in_torch"),
]


@pytest.fixture
def expected():
    return draw(pipeline())


def recording(recorder, compiler=None):
    return Execution(compiler, lambda device: recorder)


def same(one, other):
    counts = [[(s.steps, s.tokens_processed) for s in out.stats] for out in (one, other)]
    return (
        one.tokens.equal(other.tokens)
        and one.settled.equal(other.settled)
        and counts[0] == counts[1]
    )


@pytest.mark.parametrize(("method", "end_of_line"), CASES)
@torch.inference_mode()
def test_a_capture_at_any_point_equals_eager(method, end_of_line):
    eager = start(method, end_of_line)
    wanted = finish(eager, eager.step)
    for steps_before in (0, 1, 3):
        decoder, recorder = start(method, end_of_line), TapeRecorder()
        decoder.setup.loaded_model.execution = recording(recorder)
        for _ in range(steps_before):
            decoder.step()
        step = step_function(decoder)
        step()
        assert finish(decoder, step).equal(wanted)
        assert recorder.recordings == 1
        assert recorder.replays >= int(decoder.steps.max()) - 1 - steps_before


@torch.inference_mode()
def test_the_check_makes_no_copy_of_the_cache():
    decoder = start("ar", model=Toy(**SHAPE | {"layers": 4}))
    decoder.setup.loaded_model.execution = recording(TapeRecorder())
    with Tape() as tape:
        step_function(decoder)()
    made = [x for call in tape.calls for x in tensors_in(call[3]) if x.is_floating_point()]
    large = {x.data_ptr() for x in made if x.numel() >= decoder.engine.cache.tensor.numel() // 2}
    assert large == {decoder.engine.cache.tensor.data_ptr()}


def test_each_width_has_a_recording_of_its_own(monkeypatch):
    windows = iter([2, 1, 4] * 100)
    monkeypatch.setattr("vargen.engine.backends.torch.TorchBackend.batch_invariant", True)
    monkeypatch.setattr("vargen.runtime.tuning.Tuning.next_window", lambda *_: next(windows))
    recorder = TapeRecorder()
    pipe = pipeline(recording(recorder))
    assert draw(pipe, method="exact").tokens.equal(draw(pipeline(), method="ar").tokens)
    assert recorder.recordings == 3


class Failing(TapeRecorder):
    def edit(self, calls):
        raise RuntimeError("operation not permitted when stream is capturing\nmore")


class WrongTokens(TapeRecorder):
    def edit(self, calls):
        swap = {aten.argmax.default: aten.argmin.default}
        return [(swap.get(func, func), *rest) for func, *rest in calls]


class SkipsTheCache(TapeRecorder):
    def edit(self, calls):
        return [call for call in calls if not is_cache_write(call)]


class DamagesTheCache(TapeRecorder):
    def edit(self, calls):
        cache = cache_writes(calls)[0][1][0]
        return [*calls, (aten.fill_.Scalar, (cache, 1.0), {}, cache)]


def cache_writes(calls):
    return [call for call in calls if is_cache_write(call)]


def is_cache_write(call):
    return call[0] is aten.index_put_.default and call[1][0].ndim == 6


@pytest.mark.parametrize(
    ("kind", "words"),
    [(Failing, "not permitted"), (WrongTokens, "differed"), (SkipsTheCache, "differed")],
)
def test_a_bad_capture_falls_back_and_warns_once(kind, words, expected):
    recorder = kind()
    pipe = pipeline(recording(recorder))
    with pytest.warns(VargenWarning, match=words) as caught:
        assert same(draw(pipe), expected)
    assert same(draw(pipe), expected)
    assert len(caught) == 1
    assert recorder.replays <= 1


def test_a_replay_that_damages_the_cache_is_an_error():
    with pytest.warns(VargenWarning), pytest.raises(VargenError, match="cuda_graphs=False"):
        draw(pipeline(recording(DamagesTheCache())))


@pytest.mark.parametrize("name", ["processed", "budget"])
def test_a_step_that_assigns_to_its_state_is_not_recorded(name, monkeypatch):
    wanted, plain = draw(pipeline(), method="ar"), PlainDecoder.step

    def step(self):
        setattr(self, name, getattr(self, name, 0) + (name == "budget"))
        plain(self)

    monkeypatch.setattr(PlainDecoder, "step", step)
    with pytest.warns(VargenWarning, match=f"assigns to PlainDecoder.{name}"):
        assert same(draw(pipeline(recording(TapeRecorder())), method="ar"), wanted)


def test_a_compiled_step_is_the_one_that_is_recorded(expected):
    recorder, runs = TapeRecorder(), []

    def compiler(step):
        return lambda: (runs.append(1), step())

    assert same(draw(pipeline(recording(recorder, compiler))), expected)
    assert len(runs) == 3  # to compile, to warm up and to record
    assert recorder.replays > 1


@pytest.mark.slow
def test_a_compiled_pipeline_equals_eager(expected):
    pipe = pipeline(Execution(partial(compile_step, backend="aot_eager")))
    assert same(draw(pipe), expected)


def fails_late(step):
    step()
    raise RuntimeError("no Triton")


def miscompiles(step):
    return lambda: (step(), step.__self__.tokens.add_(1))


@pytest.mark.parametrize(
    ("compiler", "words"), [(fails_late, "no Triton"), (miscompiles, "differed")]
)
def test_a_bad_compile_is_taken_back(compiler, words, expected):
    recorder = TapeRecorder()
    with pytest.warns(VargenWarning, match=f"torch.compile.*{words}"):
        assert same(draw(pipeline(recording(recorder, compiler))), expected)
    assert recorder.replays > 1


def test_int8_is_not_compiled():
    wanted = draw(pipeline(precision="int8"))
    with pytest.warns(VargenWarning, match="already fused"):
        assert same(draw(pipeline(precision="int8", compile=True)), wanted)


def test_the_switches(monkeypatch):
    cuda = torch.device("cuda")
    assert Execution.choose(cuda) == Execution(None, CudaRecorder)
    assert Execution.choose(cuda, cuda_graphs=False).is_eager
    assert Execution.choose(torch.device("mps")).is_eager
    assert pipeline(compile=True).to(precision="bf16").loaded_model.execution == Execution(
        compile_step
    )
    monkeypatch.setattr(VargenPipeline, "from_pretrained", lambda source, **options: options)
    assert [open_pipeline({"compile": flag}, clips=True) for flag in (None, True, False)] == [
        {},
        {"compile": True},
        {"cuda_graphs": False},
    ]


@pytest.mark.parametrize("method", ["ar", "mc-sjd:window=7,branches=2", "zip-jacobi:lag=2"])
def test_later_calls_reuse_the_recording_and_draw_the_same(method):
    recorder = TapeRecorder()
    pipe = pipeline(recording(recorder))
    pipe.warm_up(["xyz", "x", "y"], method=method)
    with pytest.raises(InterruptedError):  # leaves unfinished images behind
        pipe(["xyz", "x", "y"], method=method, on_progress=interrupt)
    pipe.stream(["xyz", "x", "y"], method=method)  # never read
    for seed in (5, 0):
        assert same(
            draw(pipe, method=method, seed=seed), draw(pipeline(), method=method, seed=seed)
        )
    assert recorder.recordings == 1
    cooler = {"method": method, "temperature": 0.5}
    assert same(draw(pipe, **cooler), draw(pipeline(), **cooler))
    assert recorder.recordings == 2


def test_calls_in_flight_together_share_no_decoder(expected):
    pipe = pipeline(Execution(None, TapeRecorder))
    draw(pipe)
    inner = []

    def call_from_another_thread(progress):
        if progress.step == 2:
            with ThreadPoolExecutor(1) as pool:
                inner.append(pool.submit(draw, pipe, seed=9).result())

    assert same(draw(pipe, on_progress=call_from_another_thread), expected)
    assert same(inner[0], draw(pipeline(), seed=9))


@pytest.fixture
def caches(monkeypatch):
    """Weak references to the caches that are made. Each has at most `caches.room` rows."""
    made, new_cache = SimpleNamespace(room=99, alive=weakref.WeakSet()), TorchBackend.new_cache

    def limited(self, rows, slots):
        if rows + sum(map(len, made.alive)) > made.room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        made.alive.add(cache := new_cache(self, rows, slots))
        return cache

    monkeypatch.setattr(TorchBackend, "new_cache", limited)
    return made


def test_release_frees_the_idle_cache(caches):
    pipe = pipeline(Execution(None, lambda device: None))
    draw(pipe)
    assert len(caches.alive) == 1
    pipe.release()
    assert len(caches.alive) == 0


def test_a_cache_that_does_not_fit_halves_the_batch(expected, caches):
    caches.room = 2
    with pytest.warns(VargenWarning, match="batch of 3. Going on with 1"):
        assert same(draw(pipeline()), expected)
    caches.room = 1
    with pytest.warns(VargenWarning), pytest.raises(VargenError, match="smaller window"):
        draw(pipeline())


@pytest.mark.parametrize("place", [(TorchBackend, "forward"), (VargenPipeline, "_pixels")])
def test_running_out_in_mid_call_loses_and_repeats_no_image(place, monkeypatch, request):
    options = {"method": "sjd:window=4", "seed": 0, "num_images_per_prompt": 7, "batch_size": 4}
    wanted, results, original = pipeline()("a", **options), [], getattr(*place)
    caches = request.getfixturevalue("caches")
    caches.room = 8  # so the old cache must be gone before the new one is made

    def short_of_memory(*arguments):
        if len(results) >= 2 and 8 in map(len, caches.alive):
            raise RuntimeError("MPS backend out of memory")
        return original(*arguments)

    monkeypatch.setattr(*place, short_of_memory)
    with pytest.warns(VargenWarning, match="Going on with 2"):
        for result in pipeline().stream("a", **options):
            results.append(result)
    assert sorted(result.index for result in results) == list(range(7))
    assert same(type(wanted).collect(results), wanted)


def test_other_errors_are_not_taken_for_lack_of_memory():
    def broken(progress):
        raise RuntimeError("an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal"):
        draw(pipeline(), on_progress=broken)


def test_between_polls_the_host_reads_nothing(expected, monkeypatch):
    monkeypatch.setitem(batching.STEPS_BETWEEN_POLLS, "cpu", 4)
    seen = []
    with Tape() as tape:
        output = draw(
            pipeline(), on_progress=lambda p: seen.append((p.images_done, len(tape.calls)))
        )
    assert same(output, expected)
    done, marks = zip(*seen, strict=True)
    assert 0 < done[0] == done[3] < done[4] <= done[-1] < 3
    assert aten._local_scalar_dense.default not in [c[0] for c in tape.calls[marks[0] : marks[3]]]


def test_buckets_are_for_cuda_only(monkeypatch):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    assert [request.prefix_slots(n, cuda) for n in (1, 64, 65)] == [64, 64, 128]
    assert request.prefix_slots(5, cpu) == 5
    image = 2 * 2 * 1 * 1 * 8 * 100 * 2
    monkeypatch.setattr(request, "device_memory", lambda device: (2 * 20 * image, 10**9))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)

    def batch(asked, count, device=cuda, held=0):
        network = SimpleNamespace(model=Toy(**SHAPE), device=device, precision="bf16")
        return request.choose_batch(asked, count, network, 100, held)

    assert [batch(None, count) for count in (1, 3, 5, 9, 100)] == [1, 4, 8, 16, 16]
    assert batch(None, 100, held=2 * 20 * image) == 32
    assert [batch(6, 3), batch(6, 5), batch(64, 17), batch(None, 3, cpu)] == [4, 6, 17, 3]


@pytest.mark.parametrize("table", ["codes", "letters"])
def test_an_fp16_overflow_is_an_error_and_does_not_linger(table):
    pipe = pipeline(Execution(None, lambda device: None), precision="fp16")
    wanted = draw(pipe)
    values = getattr(pipe.model, table)
    values *= 2**20
    with pytest.raises(VargenError, match=r"overflowed fp16.*bf16"):
        draw(pipe)
    with pytest.raises(InterruptedError):
        draw(pipe, on_progress=interrupt)  # this decoder is kept, with infinities in its cache
    values /= 2**20
    assert same(draw(pipe), wanted)


def interrupt(progress):
    raise InterruptedError
