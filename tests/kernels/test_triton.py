"""The Triton kernels against torch, and their promise of the same bits."""

import pytest
import torch
from toy import Toy
from triton_kit import DEVICE, MARKS, NARROW, slow

from vargen.engine.backends.base import Inputs
from vargen.engine.backends.choice import triton_types
from vargen.engine.backends.probe import Probe, relative_error
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.backends.triton.backend import TritonBackend
from vargen.engine.backends.triton.check import check_pass
from vargen.kernels.triton.matrices import pack
from vargen.models.transformer.rotary import sequence_rotations

pytestmark = MARKS
MODULATED = {"layer_norm": True, "bias": True, "activation": "gelu", "head_size": 12}
DESIGNS = {
    "own": MODULATED | {"modulation": "own", "qk_norm": "layer", "input_norm": True},
    "shared": {"modulation": "shared", "activation": "gelu_tanh", "qk_norm": "unit", "width": 40},
    "sandwich": {"sandwich_norm": True, "bias": True},
    "sandwich-layer": {"sandwich_norm": True, "layer_norm": True},
    "rms": {"qk_norm": "rms", "qk_eps": 0.5},
    "post-norm": {"post_norm": True, "head_width": 20, "head_bias": True, "rotary": False},
}


def load(model, precision="fp16"):
    types = triton_types(precision, DEVICE)
    return TritonBackend(model.core, model.core_weights(), DEVICE, *types)


def assert_like_torch(model):
    expected = Probe(TorchBackend(model, DEVICE, torch.float32), 2).window()
    found = Probe(load(model, "fp32"), 2).window()
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_a_llama_agrees_with_torch():
    assert_like_torch(Toy(vocab=20))


@slow
@pytest.mark.parametrize("design", DESIGNS)
def test_every_other_layer_type_agrees_with_torch(design):
    assert_like_torch(Toy(vocab=20, **DESIGNS[design]))


@slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_products_of_several_groups_agree_with_torch(precision):
    model = Toy(vocab=20, layers=1, heads=1, ffn_width=136)
    assert 0 < check_pass(model, DEVICE, *triton_types(precision, DEVICE)) < 3e-3


@pytest.mark.parametrize(("bits", "error"), [(8, 0.008), (4, 0.1)])
def test_rounding_spares_tiny_weights_of_outlying_activations(bits, error):
    weight = torch.randn(40, 200, generator=torch.Generator().manual_seed(0))
    weight[:, 7] /= 50
    weight[3], weight[:, 9] = 0, 0
    off = pack(weight, bits, torch.float16, DEVICE).unpacked().cpu() - weight
    assert 0 < off.norm() < error * weight.norm()
    assert off[:, 7].norm() < 8 * error * weight[:, 7].norm()
    assert not off[3].any()


class Sequence:
    """One text, whose tokens can be fed to any row and slot. Unwritten slots hold NaN."""

    def __init__(self, backend, capacity):
        config, generator = backend.config, torch.Generator().manual_seed(1)
        self.backend, self.capacity = backend, capacity
        self.x = torch.randn(300, config.width, generator=generator)
        self.rotations = sequence_rotations(300, config.head_size, 100.0)
        self.cache = backend.new_cache(2, capacity).fill_(torch.nan)
        self.past = torch.randn(self.cache[0, ..., :126, :].shape, generator=generator)

    def recall(self, row, slots):
        self.cache[row, :, :, :, slots] = self.past.to(self.cache)

    def feed(self, rows, tokens, slots, seen, hidden=None):
        """Lists with an entry for each row and input. A token of -1 is padding."""
        tokens, slots = torch.tensor(tokens), torch.tensor(slots)
        visible = torch.zeros(*tokens.shape, self.capacity, dtype=torch.bool)
        for row, lists in enumerate(seen):
            for index, one in enumerate(lists):
                visible[row, index, one] = True
        parts = (self.x[tokens], self.rotations[tokens], slots, visible, tokens >= 0, tokens >= 0)
        inputs = Inputs(*(part.to(DEVICE) for part in parts), hidden=hidden)
        return self.backend.forward(inputs, self.cache[rows]).cpu()


@slow
@pytest.mark.parametrize("precision", NARROW)
def test_logits_are_the_same_bits_in_any_batch_window_tree_or_place(precision, monkeypatch):
    backend = load(Toy(vocab=20), precision)
    # The four tokens straddle the end of attention's first chunk.
    plain, past, tokens = Sequence(backend, 131), [*range(126)], [126, 127, 128, 129]
    plain.recall(0, past)
    steps = [plain.feed(slice(1), [[t]], [[t]], [[[*range(t + 1)]]])[0, 0] for t in tokens]
    expected = torch.stack(steps)
    assert expected.isfinite().all()

    # Row 0 is a window after a gap, in a longer cache. Row 1 is a tree: each token has a sibling
    # before it, and padding pushes all of them into another tile.
    other, scattered = Sequence(backend, 300), [*range(3, 40), *range(100, 189)]
    other.recall(0, scattered)
    other.recall(1, past)
    window, spine, pad = [190, 191, 192, 193], [201, 203, 205, 207], [-1] * 10
    in_window = [scattered + window[: n + 1] for n in range(4)] + [[]] * 14
    in_tree = [[]] * 10 + [[*past, *spine[: n // 2], 200 + n] for n in range(8)]
    arguments = (
        slice(2),
        [tokens + [-1] * 14, pad + [x for token in tokens for x in (token + 50, token)]],
        [window + [0] * 14, [0] * 10 + [*range(200, 208)]],
        [in_window, in_tree],
    )
    hidden = torch.full((2, 18, 16), torch.nan, device=DEVICE)
    found = other.feed(*arguments, hidden)
    assert found[0, :4].equal(expected)
    assert found[1, 11::2].equal(expected)
    assert found.isfinite().all()
    assert hidden.isfinite().all()
    assert other.cache[0, ..., 0, :].isnan().all()  # padding wrote nothing
    if precision == "fp16":
        monkeypatch.setattr("vargen.engine.backends.triton.backend.MAX_SCRATCH_BYTES", 1)
        assert other.feed(*arguments).equal(found)


@slow
def test_a_modulated_core_is_invariant_and_returns_its_hidden_states():
    model = Toy(vocab=20, layers=1, **DESIGNS["own"])
    probes = [Probe(one, 2) for one in (load(model), TorchBackend(model, DEVICE, torch.float32))]
    assert probes[0].window()[1].equal(probes[0].one_by_one())
    states = [torch.empty_like(probe.inputs.x) for probe in probes]
    for probe, hidden in zip(probes, states, strict=True):
        probe.backend.forward(Inputs(**vars(probe.inputs) | {"hidden": hidden}), probe.cache)
    assert 0 < relative_error(states[0][0], states[1][0]) < 3e-3


def test_a_misshapen_input_is_refused_before_any_kernel_reads_it():
    sequence = Sequence(load(Toy()), 200)
    sequence.capacity -= 1
    with pytest.raises(TypeError, match=r"Expected torch.bool \(1, 1, 200\)"):
        sequence.feed(slice(1), [[0]], [[0]], [[[0]]])
