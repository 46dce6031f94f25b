"""Which device a model gets, on machines that are played by fakes."""

import socket

import pytest
import torch
from toy import Toy

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.doctor.examination import Examination
from vargen.engine import loaded_model
from vargen.engine.backends import choice
from vargen.kernels.cpu.binding import Kernel
from vargen.models.loading import random_model
from vargen.png import Settings, read_settings, save_image
from vargen.utils import devices

GB = 10**9
ON_THE_KERNEL = [{"precision": "int8"}, {"precision": "int4"}, {"backend": "c"}]


@pytest.fixture
def probed(monkeypatch):
    """Every device runs a kernel. These are the ones that were asked to."""
    asked = []
    monkeypatch.setattr(devices, "_why_unusable", lambda name: asked.append(str(name)))
    monkeypatch.setattr(loaded_model, "device_memory", lambda _: (16 * GB, 16 * GB))
    return asked


@pytest.fixture
def mac(monkeypatch, probed):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.fixture
def cards(monkeypatch, probed, tmp_path):
    """Four H100s, which Triton runs on."""
    fakes = {"is_available": True, "device_count": 4, "current_device": 0}
    fakes |= {"get_device_name": "H100", "get_device_capability": (9, 0)}
    for name, value in fakes.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(choice, "has_triton", lambda: True)
    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path))
    monkeypatch.delenv("LOCAL_RANK", raising=False)


def large(**options):
    return VargenPipeline(random_model("llamagen-b-256"), **options)


def placed(pipe):
    return str(pipe.device), pipe.precision, pipe.backend


@pytest.mark.parametrize("options", ON_THE_KERNEL)
def test_on_a_mac_what_only_the_kernel_runs_takes_the_cpu(mac, options):
    wanted = ("cpu", options.get("precision", "int8"), "c")
    assert placed(large(**options)) == wanted
    assert placed(VargenPipeline.from_pretrained("mini", **options)) == wanted
    pipe = large()
    assert placed(pipe) == ("mps", "fp16", "torch")
    assert placed(pipe.to(**options)) == wanted
    assert placed(pipe.to(precision="auto", backend="auto")) == ("mps", "fp16", "torch")


@pytest.mark.parametrize("name", ["mini", "mini-lpd", "mini-photo"])
def test_on_a_mac_the_bundled_models_take_the_kernel_unless_told_otherwise(mac, name, monkeypatch):
    assert placed(VargenPipeline.from_pretrained(name)) == ("cpu", "int8", "c")
    for options in ({"device": "mps"}, {"precision": "fp16"}, {"backend": "torch"}):
        assert placed(VargenPipeline.from_pretrained(name, **options)) == ("mps", "fp16", "torch")
    monkeypatch.setattr(Kernel, "vectorised", False)
    assert placed(VargenPipeline.from_pretrained(name)) == ("mps", "fp16", "torch")


@pytest.mark.parametrize("command", ["generate", "compare", "bench", "serve", "demo", "speed"])
def test_on_a_mac_every_command_opens_its_model_on_the_kernel(mac, vargen, monkeypatch, command):
    def stop(self, model, device, precision, *_, **__):
        raise VargenError(f"stopped on {device} at {precision}")

    monkeypatch.setattr(loaded_model.LoadedModel, "__init__", stop)
    needed = {"generate": ["fox"], "compare": ["fox"], "bench": ["-o", "run", "--no-clip"]}
    if command in ("serve", "demo"):
        pytest.importorskip("fastapi")
        with socket.create_server(("127.0.0.1", 0)) as free:
            needed[command] = ["--port", free.getsockname()[1]]
    if command == "bench":
        needed[command] += ["--features", "dinov2-small", "--method", "sjd"]
    run = (command, *needed.get(command, ()))
    assert "stopped on cpu at auto" in vargen(*run, status=2).err
    assert "stopped on cpu at int4" in vargen(*run, "--precision", "int4", status=2).err


def test_on_a_mac_the_commands_draw_the_cpus_picture(mac, vargen, mini, tmp_path):
    image = next(mini.stream("fox", seed=0))
    changes = {"device": "mps", "precision": "fp16", "backend": "torch"}
    save_image(image.image, tmp_path / "mps.png", Settings(**vars(image.settings) | changes))
    vargen("generate", "fox", "--seed", 0, "-o", "a.png")
    again = vargen("generate", "--from", "mps.png", "--precision", "int8", "-o", "b.png")
    assert "cannot be used here" not in again.err
    assert read_settings(tmp_path / "a.png") == read_settings(tmp_path / "b.png") == image.settings


def test_on_a_mac_the_doctor_and_the_scores_still_use_the_gpu(mac, vargen, monkeypatch):
    def stop(device):
        raise VargenError(f"stopped on {device}")

    monkeypatch.setattr(Examination, "__init__", lambda self, model, device, *_: stop(device))
    assert "stopped on mps" in vargen("doctor", status=2).err
    assert "stopped on cpu" in vargen("doctor", "--precision", "int8", status=2).err
    monkeypatch.setattr("vargen.benchmark.run.Evaluator", lambda _, device, *rest: stop(device))
    bench = ("bench", "--method", "sjd", "--features", "dinov2-small", "--no-clip", "-o", "run")
    assert "stopped on mps" in vargen(*bench, status=2).err


@pytest.mark.parametrize("options", ON_THE_KERNEL)
def test_a_named_device_is_kept_and_the_refusal_names_the_way_out(mac, options):
    for attempt in (lambda: large(device="mps", **options), lambda: large().to("mps", **options)):
        with pytest.raises(VargenError, match="device to cpu"):
            attempt()


def test_a_model_too_large_for_mps_is_told_of_the_kernel(mac, monkeypatch):
    def janus(free, total):
        monkeypatch.setattr(loaded_model, "device_memory", lambda _: (free * GB, total * GB))
        return VargenPipeline(random_model("janus-pro-7b"))

    with pytest.warns(VargenWarning, match=r"precision int8 with device cpu .* 7\.9 GB"):
        janus(10, 16)
    with pytest.raises(VargenError, match="precision int4 with device cpu"):
        janus(6, 6)
    with pytest.raises(VargenError, match=r"Choose a smaller model \(`vargen models`\)\.$"):
        janus(2, 2)


def test_so_is_one_whose_weights_turn_out_not_to_fit(mac, monkeypatch):
    def load(*_):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(loaded_model, "load_backend", load)
    with pytest.raises(VargenError, match="precision int8 with device cpu") as error:
        large()(0)
    assert devices.is_out_of_memory(error.value)  # so that the doctor skips it


def test_a_card_keeps_all_that_it_can_run(cards, monkeypatch):
    pytest.importorskip("triton.knobs")
    assert placed(VargenPipeline.from_pretrained("mini")) == ("cuda:0", "fp16", "torch")
    assert placed(large(precision="int8")) == ("cuda:0", "int8", "triton")
    assert placed(large(backend="c")) == ("cpu", "int8", "c")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.warns(VargenWarning, match="int8 on the CPU.* is sm_75"):
        assert placed(large(precision="int8")) == ("cpu", "int8", "c")


@pytest.mark.parametrize("name", ["auto", "cuda", torch.device("cuda")])
def test_each_rank_takes_its_own_card_and_touches_no_other(cards, probed, name, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert str(devices.choose_device(name)) == "cuda:2"
    assert str(VargenPipeline.from_pretrained("mini", device=name).device) == "cuda:2"
    assert {*probed} == {"cuda:2"}
    assert str(devices.choose_device("cuda:1")) == "cuda:1"


@pytest.mark.parametrize(
    ("rank", "current", "wanted"), [("5", 0, 1), ("-1", 0, 0), ("", 0, 0), ("", 3, 3), ("1", 3, 3)]
)
def test_cuda_means_the_programs_own_choice_or_else_the_ranks(
    cards, monkeypatch, rank, current, wanted
):
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    assert devices.choose_device("cuda").index == wanted


def test_the_first_use_of_a_card_tells_of_the_doctor(cards, monkeypatch, capsys):
    pytest.importorskip("triton.knobs")
    on_cpu = VargenPipeline(Toy(), "cpu", "fp32").loaded_model.backend
    monkeypatch.setattr(loaded_model, "load_backend", lambda *_: on_cpu)

    def said(card, model=None, **options):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
        assert VargenPipeline(model or Toy(), **options).loaded_model.backend is on_cpu
        return capsys.readouterr().err.splitlines()

    assert said("H100", backend="torch") == said("H100", precision="int8") == []
    (line,) = said("H100")
    assert "H100" in line
    assert "`vargen doctor` once:" in line
    assert said("H100") == []
    assert "--model" in said("A100", random_model("var-d16"))[0]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "L4")
    Examination(Toy(), torch.device("cuda", 0), "auto", "auto")
    assert said("L4") == []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert said("T4") == []  # there is nothing to gain
