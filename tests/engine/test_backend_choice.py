"""Which back end and precision a device gets, and what happens when one cannot be had."""

import pytest
import torch
from toy import Toy

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.engine.backends import choice
from vargen.engine.backends.probe import Probe
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.backends.triton import verdicts as triton_verdicts
from vargen.models.loading import random_model
from vargen.png import Settings, read_settings, save_image
from vargen.utils import devices

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Enough of a card to choose for, and a way to change it."""

    def insert(name, *capability):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path))
    insert("H100", 9, 0)
    return insert


def test_each_family_gets_a_precision_that_its_guidance_can_bear(card):
    aliases = ("rar-b", "open-magvit2-b", "var-d16", "llamagen-b-256")
    models = [random_model(alias) for alias in aliases]

    def chosen():
        return [choice.choose_precision("auto", CUDA, model=model) for model in models]

    assert chosen() == ["fp32", "fp32", "fp16", "bf16"]
    card("T4", 7, 5)
    assert chosen() == ["fp32", "fp32", "fp16", "fp16"]
    with pytest.raises(VargenError, match=r"needs sm_80 .* is sm_75"):
        choice.choose_precision("int4", CUDA)


def test_auto_takes_triton_only_on_the_doctors_word(card):
    small, large = Toy(), Toy(layers=3)

    def chosen(precision="fp16"):
        return [choice.choose_backend(precision, CUDA, "auto", one) for one in (small, large)]

    assert chosen() == ["torch", "torch"]
    triton_verdicts.record(small, CUDA, "fp16", preferred=True)
    assert chosen() == ["triton", "triton"]
    assert chosen("fp32") == ["torch", "torch"]
    triton_verdicts.record(large, CUDA, "fp16", preferred=False)
    assert chosen() == ["triton", "torch"]
    card("A100", 8, 0)
    assert chosen() == ["torch", "torch"]
    assert chosen("int4") == ["triton", "triton"]  # nothing else runs it


@pytest.mark.parametrize(
    ("backend", "precision", "message"),
    [("tritn", "auto", "triton"), ("torch", "int8", "not int8"), ("c", "fp32", "not fp32")],
)
def test_a_back_end_that_cannot_run_is_refused(backend, precision, message):
    with pytest.raises(VargenError, match=message):
        VargenPipeline(Toy(), "cpu", precision, backend=backend)


def test_the_back_end_follows_the_precision_and_is_recorded():
    pipe = VargenPipeline(Toy(), "cpu", "int8")
    assert next(pipe.stream("a")).settings.backend == pipe.backend == "c"
    assert pipe.to(precision="fp32").backend == "torch"
    assert pipe.to(precision="auto", backend="torch").precision == "fp32"


def test_from_warns_if_it_cannot_use_the_stored_back_end(vargen, mini, tmp_path, monkeypatch):
    image = next(mini.stream("fox", seed=0))
    changes = {"backend": "triton", "precision": "int8"}
    save_image(image.image, tmp_path / "a.png", Settings(**vars(image.settings) | changes))
    monkeypatch.setattr(choice, "why_no_triton", lambda *_: "there is no card")
    assert "by the triton back end" in vargen("generate", "--from", "a.png", "-o", "b.png").err
    assert read_settings(tmp_path / "b.png").backend == "c"


def test_auto_leaves_a_card_that_torch_has_no_code_for(monkeypatch):
    def ones(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.warns(VargenWarning, match="cuda:0 cannot be used: CUDA error: no kernel image"):
        assert devices.choose_device() == CPU


def test_torch_masks_no_row_whole_and_never_reads_the_spare_slot(monkeypatch):
    attention, seen = torch.nn.functional.scaled_dot_product_attention, []

    def watched(queries, keys, values, mask, **options):
        seen.append((queries.shape[-1], bool((mask == 0).any(-1).all())))
        return attention(queries, keys, values, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    probe = Probe(TorchBackend(Toy(vocab=50, head_size=12), CPU, torch.bfloat16), 4)
    expected = probe.window()
    assert {*seen} == {(16, True)}
    probe.cache[..., -1, :] = torch.nan
    assert probe.window().equal(expected)
    assert not expected.equal(expected.bfloat16().float())  # the head rounded nothing to 16 bits
