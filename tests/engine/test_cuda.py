"""Tests that need an NVIDIA GPU: `pytest -m cuda`."""

import pytest
import torch
from step_kit import CASES, draw, finish, pipeline, start

from vargen import VargenPipeline
from vargen.acceleration.decoder import PlainDecoder
from vargen.benchmark.audit import tally, verdict
from vargen.engine.graphs import CudaRecorder
from vargen.engine.host_noise import hashes_like_the_cpu
from vargen.runtime.stepping import step_function
from vargen.utils.errors import VargenWarning

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning"),  # no silent fallback
]
GPU = f"cuda:{max(0, torch.cuda.device_count() - 1)}"  # not the default one, if there are several


def test_the_noise_is_the_cpus():
    assert hashes_like_the_cpu(torch.device(GPU))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("method", "end_of_line"), CASES)
@torch.inference_mode()
def test_a_graph_equals_eager(method, end_of_line, precision):
    eager, graphed = (start(method, end_of_line, GPU, precision) for _ in range(2))
    assert graphed.setup.loaded_model.execution.recorder is CudaRecorder
    assert finish(graphed, step_function(graphed)).equal(finish(eager, eager.step))


@pytest.mark.parametrize("method", ["ar", "exact:window=4", "sjd", "mc-sjd:window=7,branches=2"])
def test_a_graph_of_triton_launches_equals_eager(method):
    pytest.importorskip("triton_kit")
    eager, graphed = (pipeline(device=GPU, backend="triton", cuda_graphs=x) for x in (False, True))
    assert draw(graphed, method=method).tokens.equal(draw(eager, method=method).tokens)


def test_calls_in_one_bucket_share_a_graph(monkeypatch):
    record, steps = CudaRecorder.record, []
    monkeypatch.setattr(CudaRecorder, "record", lambda *x: steps.append(x) or record(*x))
    pipe, on_cpu = pipeline(device=GPU), pipeline()
    for prompts in (["a", "b", "c"], ["long", "longer", "d", "e"]):
        assert draw(pipe, prompts).tokens.equal(draw(on_cpu, prompts).tokens)
    assert len(steps) == 1


def test_a_step_that_cannot_be_captured_falls_back(monkeypatch):
    wanted, plain = draw(pipeline(device=GPU), method="ar"), PlainDecoder.step
    monkeypatch.setattr(PlainDecoder, "step", lambda self: (plain(self), self.steps.sum().item()))
    with pytest.warns(VargenWarning, match="capture failed"):
        assert draw(pipeline(device=GPU), method="ar").tokens.equal(wanted.tokens)
    assert torch.cuda.current_stream(GPU) == torch.cuda.default_stream(GPU)


def test_a_compiled_graph_equals_eager():
    method = "mc-sjd:window=7,branches=2"
    wanted = draw(pipeline(device=GPU, cuda_graphs=False), method=method)
    assert draw(pipeline(device=GPU, compile=True), method=method).tokens.equal(wanted.tokens)


@pytest.mark.parametrize(
    ("method", "compile"), [("ar", False), ("ar", True), ("exact", False), ("mc-sjd", False)]
)
def test_bf16_keeps_the_distribution(method, compile):
    pipe = VargenPipeline.from_pretrained("mini", device=GPU, precision="bf16", compile=compile)
    judge = VargenPipeline.from_pretrained("mini", device=GPU, precision="fp32")
    prompt = pipe.model.examples[0]
    output = pipe(prompt, method=method, seed=0, num_images_per_prompt=64, output_type="tokens")
    found = verdict(
        tally(judge, prompt, tokens, seed, drawn_at="bf16")
        for tokens, seed in zip(output.tokens, output.seeds, strict=True)
    )
    assert found.enough
    assert found.passed


def test_exact_takes_fewer_steps_to_the_same_tokens():
    pipe = VargenPipeline.from_pretrained("mini", device=GPU, precision="fp32")
    prompts = pipe.model.examples[:2]
    plain, pinned, paced = (draw(pipe, prompts, m) for m in ("ar", "exact:window=32", "exact"))
    assert pinned.tokens.equal(plain.tokens)
    assert paced.tokens.equal(plain.tokens)
    assert all(a.steps < b.steps for a, b in zip(pinned.stats, plain.stats, strict=True))


def test_a_graph_keeps_its_workspace_while_others_come_and_go():
    device = torch.device(GPU)
    x = torch.randint(-1, 2, (640, 32768), device=device).half()  # long sums use the workspace
    out, expected = x.new_zeros(640, 640), x @ x.T

    def recorded():
        recorder = CudaRecorder(device)
        recorder.warm_up(step := lambda: torch.mm(x, x.T, out=out))
        return recorder.record(step)

    replay = recorded()
    for _ in range(40):  # more than torch has streams
        recorded()()
        torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    out.zero_()
    replay()
    torch.testing.assert_close(out, expected, rtol=0.01, atol=2)
