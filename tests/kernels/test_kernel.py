"""The int8 kernel: accuracy, bit-for-bit invariance, and the cache of quantised weights."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from passes import random_pass
from support import branch_logits
from toy import Toy, toy_pipeline

from vargen import VargenPipeline
from vargen.engine.backends.cpu import backend as cpu
from vargen.engine.backends.cpu import quantisation, weight_cache
from vargen.kernels import cpu as kernel
from vargen.kernels.cpu.binding import Kernel, load_kernel
from vargen.kernels.cpu.build import FLAGS
from vargen.kernels.cpu.matrices import Int8Linear

# Nothing here is a multiple of a vector or a panel, and the width spans two groups of scales.
ODD = {"width": 200, "heads": 4, "kv_heads": 2, "head_size": 100, "ffn_width": 75, "vocab": 37}
TOKENS = torch.arange(30).view(5, 6)
# Of `kernel_check.c`. The first release's kernel gave the first, and stored images depend on both.
DIGESTS = ["93baa27bca01e023", "00a23bd48eec2570", "ea8339123dc13357"]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def logits(chosen=None, precision="int8", **layers):
    pipe = toy_pipeline(precision, rows=5, columns=6, head_width=21, head_bias=True, **ODD | layers)
    if chosen:
        pipe.loaded_model.backend = cpu.CpuBackend(pipe.model, chosen, int(precision[3:]))
    return torch.stack(branch_logits(pipe, "bcd", TOKENS))


def test_the_kernel_was_built():
    assert load_kernel() is not None, "Install a C compiler, then install vargen again."


@settings(max_examples=30)
@given(
    rows=st.integers(1, 140),
    inputs=st.integers(1, 300),
    outputs=st.integers(1, 70),
    bits=st.sampled_from([8, 4]),
)
def test_a_product_is_close_and_each_row_stands_alone(rows, inputs, outputs, bits):
    generator = torch.Generator().manual_seed(rows)
    x, weight, bias = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, inputs), (outputs, inputs), (outputs,))
    )
    linear = Int8Linear(load_kernel(), weight, bias, bits=bits)
    out = linear(x)
    assert (out - (x @ weight.T + bias)).abs().max() < {8: 0.06, 4: 0.6}[bits] * inputs**0.5
    assert torch.equal(linear(x[-1:]), out[-1:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(bits, sign):
    expected = None
    for name in reversed(load_kernel().instruction_sets):
        linear = Int8Linear(Kernel(load_kernel().path, name), torch.ones(16, 4096), bits=bits)
        linear.tensors[0].fill_(255)
        # The Hadamard transform of this is +1 and 0 in turn, the worst case for pairs of bytes.
        out = linear(sign * (torch.arange(4096) % 64 < 2).float()[None])
        expected = out if expected is None else expected
        assert torch.equal(out, expected), name
    linear = Int8Linear(load_kernel(), sign * torch.ones(16, 4096), bits=bits)
    torch.testing.assert_close(linear(torch.ones(2, 4096)), torch.full((2, 16), sign * 4096.0))


def test_four_bits_come_near_the_best_uniform_rounding():
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    rounded = Int8Linear(load_kernel(), weight, bits=4)(torch.eye(256)).T
    assert 0.005 < (rounded - weight).square().mean() < 0.0115  # that of 16 fixed levels


def test_four_bits_go_to_the_inputs_that_the_norms_make_large(monkeypatch):
    def error():
        results = []
        for precision in ("fp32", "int4"):
            model = Toy(5, 6, **ODD)
            weights = dict(model.core_weights())
            for name in [name for name in weights if name.endswith("_norm.weight")]:
                weights[name] = torch.where(torch.arange(ODD["width"]) % 25 == 0, 4.0, 0.2)
            model.core_weights = weights.items
            results.append(branch_logits(VargenPipeline(model, "cpu", precision), "a", TOKENS)[0])
        return (results[0] - results[1]).var(-1).mean()

    informed = error()
    monkeypatch.setattr(quantisation, "MIN_SIZE", 1000.0)  # makes all sizes alike
    assert informed < 0.5 * error()


def test_four_bits_halve_the_layers_and_keep_exact_exact():
    pipes = [
        VargenPipeline.from_pretrained("mini", device="cpu", precision=p) for p in ("int8", "int4")
    ]
    wide, narrow = (pipe.loaded_model.backend.tensors for pipe in pipes)
    assert 2 * narrow["layers.0.qkv.values"].nbytes == wide["layers.0.qkv.values"].nbytes
    assert torch.equal(narrow["head.values"], wide["head.values"])
    plain = pipes[1]("fox", seed=1, method="ar", output_type="tokens").tokens
    fast = pipes[1](["fox", "apple"], seed=1, method="exact:window=7", output_type="tokens").tokens
    assert torch.equal(fast[0], plain[0])


@pytest.mark.parametrize("count", [2, 3, 7])
def test_any_number_of_threads_does_each_task_once(threads, count):
    # Big enough to be shared. The layers add onto their input, so a task done twice would show.
    sizes = {"width": 512, "heads": 8, "kv_heads": 4, "head_size": 64, "ffn_width": 1040}
    backend = toy_pipeline("int8", **sizes).loaded_model.backend
    inputs, cache = random_pass(backend.config, 3, 5, 0, 6), backend.new_cache(3, 6)
    threads(1)
    expected = backend.forward(inputs, cache)
    threads(count)
    for _ in range(10):
        assert torch.equal(backend.forward(inputs, cache), expected)


def test_an_outlier_does_not_drown_its_neighbours():
    x = torch.randn(1, 256, generator=torch.Generator().manual_seed(0))
    x[0, 5] = 1000
    # Plain 8-bit rounding would move each by up to 1000 / 254.
    assert (Int8Linear(load_kernel(), torch.eye(256))(x) - x).abs().median() < 0.2


def test_the_whole_core_is_close_to_fp32():
    exact = logits(precision="fp32")
    error = logits() - exact
    assert 0 < (error - error.mean(-1, keepdim=True)).abs().max() < 0.08 * exact.std()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_logits_are_the_same_bits_on_every_instruction_set_and_thread_count(threads, precision):
    threads(1)
    expected, path = logits(precision=precision), load_kernel().path
    for name in load_kernel().instruction_sets:
        assert torch.equal(logits(Kernel(path, name), precision), expected), name
    own_threads = Kernel(path)
    own_threads.launcher = None
    for count in (2, 5):
        threads(count)
        assert torch.equal(logits(precision=precision), expected)
        assert torch.equal(logits(own_threads, precision), expected)


@pytest.mark.parametrize(
    "layers",
    [
        {"layer_norm": True, "bias": True, "activation": "gelu", "input_norm": True},
        {"qk_norm": "layer", "post_norm": True},
        {"qk_norm": "unit", "activation": "gelu_tanh", "modulation": "own", "layer_norm": True},
        {"modulation": "shared"},
        {"sandwich_norm": True, "bias": True},
    ],
    ids=["vit", "post-norm", "modulated", "shared", "sandwich"],
)
def test_other_layers_are_close_and_give_the_same_bits_everywhere(layers, threads, monkeypatch):
    exact, expected = logits(precision="fp32", **layers), logits(**layers)
    error = expected - exact
    assert 0 < (error - error.mean(-1, keepdim=True)).std() < 0.1 * exact.std()
    for name in load_kernel().instruction_sets:
        assert torch.equal(logits(Kernel(load_kernel().path, name), **layers), expected), name
    error = logits(precision="int4", **layers) - exact
    assert (error - error.mean(-1, keepdim=True)).std() < 0.6 * exact.std()
    threads(3)
    monkeypatch.setattr("vargen.engine.teacher.BLOCK", 7)
    assert torch.equal(logits(**layers), expected)


@pytest.mark.parametrize("layers", [{}, {"modulation": "own", "layer_norm": True}])
def test_hidden_states_come_back_for_every_active_input(layers):
    active = torch.tensor([[True, True, True], [True, True, False]])
    wanted = torch.tensor([[False, False, True], [False, True, False]])
    states = {}
    for precision in ("fp32", "int8"):
        backend = toy_pipeline(precision, **ODD | layers).loaded_model.backend
        hidden = states[precision] = torch.full((2, 3, ODD["width"]), torch.nan)
        masks = {"active": active, "wanted": wanted}
        inputs = random_pass(backend.config, 2, 3, 0, 4, hidden=hidden, **masks)
        scores = backend.forward(inputs, backend.new_cache(2, 4))
    assert states["int8"][active].isfinite().all()
    assert (states["int8"] - states["fp32"])[active].std() < 0.05 * states["fp32"].std()
    plain = random_pass(backend.config, 2, 3, 0, 4, **masks)
    assert torch.equal(backend.forward(plain, backend.new_cache(2, 4)), scores)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_logits_are_the_same_bits_at_every_window(monkeypatch, precision):
    expected = logits(precision=precision)
    for block in (1, 3, 7):
        monkeypatch.setattr("vargen.engine.teacher.BLOCK", block)
        assert torch.equal(logits(precision=precision), expected)


def check_digests(folder, compiler, library, *emulator):
    """Build and run `kernel_check.c`, and return the instruction sets that it tried."""
    program, include = folder / "check", f"-I{Path(kernel.__file__).parent}"
    sources = [Path(__file__).with_name("kernel_check.c"), *library]
    subprocess.run([compiler, *FLAGS, include, *sources, "-lm", "-o", program], check=True)
    lines = subprocess.check_output([*emulator, program], text=True).splitlines()
    results = {name: digests for name, *digests in map(str.split, lines)}
    assert results == dict.fromkeys(results, DIGESTS)
    return list(results)


@pytest.mark.skipif(sys.platform != "linux", reason="links against the built library")
def test_every_instruction_set_gives_the_released_bits(tmp_path):
    assert check_digests(tmp_path, "cc", [load_kernel().path]) == load_kernel().instruction_sets


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs gcc-aarch64-linux-gnu and qemu-user",
)
def test_neon_gives_the_same_bits_under_emulation(tmp_path):
    library = ["-static", "-pthread", *Path(kernel.__file__).parent.glob("*.c")]
    names = check_digests(tmp_path, "aarch64-linux-gnu-gcc", library, "qemu-aarch64")
    assert names == ["neon_dot", "neon", "portable"]


def test_weights_in_huge_pages_give_the_same_bits_fresh_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_cache, "MIN_WEIGHTS", 0)
    model = Toy(5, 6, **ODD)

    def run():
        return branch_logits(VargenPipeline(model, "cpu", "int8"), "a", TOKENS)[0]

    expected, model.weight_files = run(), [Path(__file__)]
    monkeypatch.setattr("vargen.kernels.cpu.matrices.HUGE_PAGE", 2**14)
    assert torch.equal(run(), expected) and any((tmp_path / "int8").iterdir())
    assert torch.equal(run(), expected)


def test_a_model_is_quantised_once_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_cache, "MIN_WEIGHTS", 0)
    quantised, quantise = [], cpu.quantise_model
    monkeypatch.setattr(cpu, "quantise_model", lambda *a: quantised.append(a) or quantise(*a))
    source = tmp_path / "weights.pt"
    source.write_text("first")

    def run(seed):
        model = Toy(5, 6, seed=seed, **ODD)
        model.weight_files = [source]
        return branch_logits(VargenPipeline(model, "cpu", "int8"), "a", TOKENS)[0]

    cold = run(0)
    assert torch.equal(run(0), cold)
    assert len(quantised) == 1
    [entry] = (tmp_path / "int8").iterdir()
    os.truncate(entry, 1000)
    assert torch.equal(run(0), cold)
    assert len(quantised) == 2
    source.write_text("fine-tuned")
    run(1)
    assert len(quantised) == 3
    assert not entry.exists()


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_with_its_outliers_stays_close_to_fp32():
    from quantisation_kl import measure_gpt2

    divergence, outlier = measure_gpt2(tokens=128)
    assert outlier > 50
    assert 0 < divergence < 0.01


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_llama_stays_close_to_transformers():
    from quantisation_kl import measure_llama

    divergences = measure_llama(tokens=128)
    assert 0 < divergences[8] < 0.02
    assert divergences[8] < divergences[4] < 0.3
