"""What a step must be like to run on a GPU, shown without one."""

import pytest
import torch
from step_kit import CASES, Tape, finish, make_decoder, start, tensors_in
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vargen.engine import host_noise, noise
from vargen.engine import loaded_model as network
from vargen.engine.graphs import compile_step
from vargen.engine.state import State

aten = torch.ops.aten
every_case = pytest.mark.parametrize(("method", "end_of_line"), CASES)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(noise, "load_kernel", lambda: None)
    with torch.inference_mode():
        yield


def waits_for_the_device(func, args):
    """Whether an operation reads a value back, or has a shape that depends on one."""
    if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def offences(step):
    with Tape() as tape:
        step()
    return [
        func
        for func, args, _, _ in tape.calls
        if waits_for_the_device(func, args) or func is aten.lift_fresh.default
    ]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: int(x[0]),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0),
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor([1, 2, 3]),
    ],
)
def test_the_watcher_catches_each_kind_of_offence(step):
    x = torch.arange(3)
    assert offences(lambda: step(x))


@every_case
def test_a_step_is_static_and_works_in_place(method, end_of_line):
    decoder = start(method, end_of_line)
    before, traces = State(decoder), set()
    assert offences(decoder.step) == []
    for _ in range(3):
        with Tape() as tape:
            decoder.step()
        traces.add(tuple((c[0], *(x.shape for x in tensors_in(c[3]))) for c in tape.calls))
    assert len(traces) == 1
    assert before.rebound() == []


@every_case
@pytest.mark.slow
def test_a_step_compiles_whole_and_equals_eager(method, end_of_line):
    eager, compiled = (start(method, end_of_line) for _ in range(2))
    step = compile_step(compiled.step, "eager")
    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert finish(compiled, step).equal(finish(eager, eager.step))


@every_case
def test_fp16_needs_no_float64_or_bf16_and_samples_in_fp32(method, end_of_line):
    decoder, jobs = make_decoder(method, end_of_line, precision="fp16")
    with decoder.setup.loaded_model.computing(), Tape() as tape:
        decoder.admit(0, jobs[0])
        decoder.step()
    dtypes = {x.dtype for call in tape.calls for x in tensors_in(call[1:])}
    assert torch.float16 in dtypes
    assert not dtypes & {torch.float64, torch.bfloat16}
    sampling = (aten.argmax.default, aten._softmax.default, aten.topk.default, aten.log.default)
    sampled = {args[0].dtype for func, args, _, _ in tape.calls if func in sampling}
    assert torch.float32 in sampled
    assert torch.float16 not in sampled


class RealOnTheHost(TorchDispatchMode):
    """Under a fake mode, leaves the host's tensors real: building a decoder reads them."""

    def __init__(self, fake):
        super().__init__()
        self.fake = fake

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        places = [getattr(x, "device", x) for x in tree_leaves((args, kwargs))]
        if not any(isinstance(place, torch.device) and place.type != "cpu" for place in places):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        args = tree_map_only(lambda x: type(x) is torch.Tensor, self.fake.from_tensor, args)
        result = func(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.device.type == "cpu":
            with unset_fake_temporarily():
                return torch.ones(result.shape, dtype=result.dtype)
        return result


def blocks_the_host(func, args, kwargs, result):
    """Whether an operation reads from the GPU, or copies to it and waits."""
    places = {x.device.type for x in tensors_in((args, result))}
    if places == {"cpu", "cuda"}:
        return not kwargs.get("non_blocking") and func is not aten.fill_.Tensor  # passed by value
    return "cuda" in places and waits_for_the_device(func, args)


@every_case
def test_on_cuda_nothing_stays_on_the_host_and_the_host_never_waits(
    method, end_of_line, monkeypatch
):
    monkeypatch.setattr(network, "device_memory", lambda device: (2**40, 2**40))
    monkeypatch.setattr(network, "mention_doctor", lambda *_: None)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake, RealOnTheHost(fake):
        decoder, jobs = make_decoder(method, end_of_line, "cuda:0", "bf16")
        with Tape() as admission:
            decoder.admit(0, jobs[0])
        with Tape() as tape:
            decoder.step()
        with Tape() as careless:
            decoder.steps[0] = 1
    assert {x.device.type for call in tape.calls for x in tensors_in(call[1:])} == {"cuda"}
    assert [call[0] for call in admission.calls if blocks_the_host(*call)] == []
    assert any(blocks_the_host(*call) for call in careless.calls)
    assert decoder.engine.cache.tensor.shape[-2] % 16 == 1  # the mask leaves out the last slot


def test_host_noise_draws_the_same_pictures(monkeypatch):
    method = "mc-sjd:window=7,branches=2"
    plain = start(method)
    monkeypatch.setattr("vargen.acceleration.decoder.make_noise", host_noise.HostNoise)
    hosted = start(method)
    assert isinstance(hosted.noise, host_noise.HostNoise)
    assert finish(hosted, hosted.step).equal(finish(plain, plain.step))


def test_a_device_that_rounds_int64_is_found_out(monkeypatch):
    cpu, right, calls = torch.device("cpu"), noise._mix, []
    assert host_noise.hashes_like_the_cpu(cpu)

    def rounds_on_the_first_draw(z):
        calls.append(z)
        return right(z.float().long() if len(calls) <= 3 else z)

    monkeypatch.setattr(noise, "_mix", rounds_on_the_first_draw)
    assert not host_noise.hashes_like_the_cpu(cpu)
