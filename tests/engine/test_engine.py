"""Noise, filters, the torch back end and the choice of precision."""

import oracle
import pytest
import torch
from scipy import stats
from support import filtered_probs
from toy import Toy, toy_pipeline

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.engine import loaded_model as network
from vargen.engine.noise import Noise, Purpose
from vargen.engine.sampler import Sampler
from vargen.engine.scores import draw
from vargen.models.layout import Layout
from vargen.utils.sampling import Sampling

POSITIONS = torch.arange(200).expand(4, -1)


def generator(kernel=True):
    noise = Noise(torch.zeros(4, dtype=torch.int64), 101)
    noise.kernel = noise.kernel if kernel else None
    for row in range(4):
        noise.seed(row, row)
    return noise


def test_the_kernel_and_torch_make_the_same_noise():
    ours, theirs = generator(), generator(kernel=False)
    assert ours.kernel is not None
    torch.testing.assert_close(ours.shared(POSITIONS), theirs.shared(POSITIONS), atol=3e-6, rtol=0)
    assert torch.equal(*(one.uniform(Purpose.ACCEPT, POSITIONS, 3) for one in (ours, theirs)))


def test_noise_is_splitmix64_so_stored_seeds_keep_their_pictures():
    def mix(z):
        z = (z % 2**64 ^ z % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        return (z ^ z >> 27) * 0x94D049BB133111EB % 2**64

    golden = 0x9E3779B97F4A7C15
    assert mix(golden) ^ mix(golden) >> 31 == 0xE220A8397B1DCDAF  # its published first output
    noise = generator()
    noise.steps += 9
    counter = Purpose.RESIDUAL << 60 | 5 << 52 | 9 << 36 | 7 << 20
    expected = mix(mix(3 * golden) + counter * golden) / 2**64
    assert float(noise.uniform(Purpose.RESIDUAL, POSITIONS, 5)[2, 7]) == pytest.approx(expected)


def test_noise_has_its_distribution_and_no_correlation_along_any_key():
    noise = generator()
    shared = noise.shared(POSITIONS)
    assert stats.kstest(shared.flatten(), "gumbel_r").pvalue > 1e-3
    fresh = noise.gumbel(Purpose.DRAFT, POSITIONS)
    others = [fresh.roll(1, axis) for axis in range(3)]
    others += [
        shared,
        noise.gumbel(Purpose.SIBLING, POSITIONS),
        noise.gumbel(Purpose.DRAFT, POSITIONS, 1),
    ]
    noise.steps += 1
    for other in (*others, noise.gumbel(Purpose.DRAFT, POSITIONS)):
        assert stats.pearsonr(fresh.flatten(), other.flatten()).pvalue > 1e-3
    assert torch.equal(noise.shared(POSITIONS), shared)


def test_filters_keep_ties_and_the_code_that_crosses_top_p():
    logits = torch.tensor([0.4, 0.05, 0.2, 0.2, 0.15]).log()

    def kept(**options):
        sampler = Sampler(5, Layout(1, 1), 1, Sampling(**options), torch.device("cpu"))
        return sampler.filter(logits[None, None]).isfinite().flatten().int().tolist()

    assert kept(top_k=2) == [1, 0, 1, 1, 0]
    assert kept(top_k=99) == [1] * 5
    assert kept(top_p=0.85) == [1, 0, 1, 1, 1]
    assert kept(top_p=0.01) == kept(temperature=0) == [1, 0, 0, 0, 0]


def test_a_draw_never_lands_on_a_zero_weight():
    weights = torch.tensor([0.0, 3.0, 0.0, 1.0, 0.0]).expand(4, -1)
    assert draw(weights, torch.tensor([1e-19, 0.74, 0.76, 1 - 2**-24])).tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize(
    ("precision", "error"), [("fp32", 1e-5), ("fp16", 0.01), ("bf16", 0.08), ("int8", 0.05)]
)
def test_cached_steps_equal_an_uncached_pass(precision, error):
    pipe = toy_pipeline(
        precision, rows=3, columns=3, vocab=9, end_of_line=True, head_width=20, head_bias=True
    )
    tokens = pipe("bcd", method="ar", seed=0, output_type="tokens").tokens[0]
    sequence = tuple(pipe.model.layout().to_sequence(tokens).tolist())
    model = oracle.Oracle(pipe.model, "bcd")
    cells = pipe.model.layout().cell_positions().flatten().tolist()
    expected = torch.tensor([model.after(sequence[:position]) for position in cells])
    torch.testing.assert_close(filtered_probs(pipe, "bcd", tokens), expected, atol=error, rtol=0)


def test_without_the_kernel_it_runs_and_says_that_it_is_slow(monkeypatch):
    monkeypatch.setattr("vargen.kernels.cpu.binding._find_kernel", lambda: "Install a C compiler.")
    with pytest.warns(VargenWarning, match="slow path"):
        pipe = VargenPipeline(Toy(), device="cpu")
    assert pipe.precision == "fp32"
    assert pipe("a").images[0].size == (6, 4)
    with pytest.raises(VargenError, match="C compiler"):
        VargenPipeline(Toy(), device="cpu", precision="int8")


def test_a_model_that_cannot_fit_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr(network, "device_memory", lambda _: (4 * 10**9, 4 * 10**9))
    monkeypatch.setattr("vargen.models.loading._open", None)
    with pytest.raises(VargenError, match=r"janus-pro-7b needs at least [78]\.\d GB"):
        VargenPipeline.from_pretrained("janus-pro-7b", device="cpu")


def test_a_missing_core_weight_is_refused():
    model = Toy()
    del model.weights["layers.1.down.weight"]
    with pytest.raises(VargenError, match=r"lacks the weight layers\.1\.down"):
        VargenPipeline(model, device="cpu")("a")


def test_an_odd_head_size_is_refused():
    with pytest.raises(VargenError, match="heads of 7 channels"):
        VargenPipeline(Toy(head_size=7), device="cpu")
