"""`vargen doctor`: it passes on a sound machine, and finds faults that are planted."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from small_families import save_family
from toy import Toy

from vargen.doctor import machine
from vargen.doctor.check import Check
from vargen.doctor.examination import Examination
from vargen.doctor.report import without_paths, write_report
from vargen.engine.backends.cpu.backend import CpuBackend
from vargen.engine.backends.triton import verdicts as triton_verdicts
from vargen.models.loading import load_model

CPU = torch.device("cpu")
FAMILIES = ("lumina", "lpd", "rar", "var", "open-magvit2")
NEEDS_CARD = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


def failures(checks):
    return {check.check: check.detail for check in checks if check.status == "failed"}


@pytest.fixture
def quick(monkeypatch):
    """A small model for mini, and no Triton."""
    monkeypatch.setattr("vargen.pipeline.load_model", lambda *_, **__: Toy(3, 4, vocab=40))
    monkeypatch.setattr(machine, "why_no_triton", lambda _: "it is left out")


@pytest.mark.slow
def test_it_passes_on_mini_and_checks_triton_without_a_card(vargen, monkeypatch):
    monkeypatch.setattr(machine, "why_no_triton", lambda _: "set TRITON_INTERPRET=1")
    rows = [json.loads(line) for line in vargen("doctor", "--device", "cpu", "--json").lines]
    assert all(list(row) == ["check", "status", "detail"] for row in rows)
    assert [row["check"] for row in rows if row["status"] != "passed"] == ["transformers"]
    assert {"triton kernels", "c int8: exact against ar"} < {row["check"] for row in rows}
    assert Image.open("vargen-doctor/sheet.png").width > 1000


def test_a_fault_in_the_cpu_kernel_fails_and_no_report_is_overwritten(vargen, quick, monkeypatch):
    def forward(backend, inputs, cache, real=CpuBackend.forward):
        return real(backend, inputs, cache).roll(inputs.x.shape[1] - 1, -1)

    vargen("doctor", "--device", "cpu")
    monkeypatch.setattr(CpuBackend, "forward", forward)
    out = vargen("doctor", "--device", "cpu", status=1).out
    for check in ("cpu kernel", "c int8: logits against fp32", "c int4: logits against fp32"):
        assert f"failed  {check}" in out
    assert "**failed**" not in Path("vargen-doctor/report.md").read_text()
    assert "| cpu kernel | **failed** |" in Path("vargen-doctor-2/report.md").read_text()
    assert "is in use" in vargen("doctor", "-o", "vargen-doctor", status=2).err


def test_it_examines_an_alias_s_shape_with_random_weights(vargen, quick, monkeypatch):
    twins = {"rar-b": Toy(3, 4, vocab=40)}
    twins["rar-b"].name = "the twin"
    monkeypatch.setattr("vargen.models.loading.random_model", twins.get)
    vargen("doctor", "-m", "rar-b", "--random-weights", "--device", "cpu", "--precision", "fp32")
    assert "the twin on cpu" in Path("vargen-doctor/report.md").read_text()
    assert "needs --model" in vargen("doctor", "--random-weights", status=2).err


@pytest.mark.slow
def test_a_fault_in_a_triton_kernel_fails(monkeypatch):
    from triton_kit import DEVICE

    from vargen.kernels.triton import products

    def swapped(tile, real=products._pairs):
        return real(tile)[::-1]

    if DEVICE.type != "cpu":
        pytest.skip("only the interpreter takes a planted function")
    monkeypatch.setattr(products, "_pairs", swapped)
    assert "its logits are off" in failures(machine.machine_checks("cpu", CPU))["triton kernels"]


@pytest.mark.parametrize(
    ("family", "device"),
    [
        pytest.param("var", "cpu", marks=pytest.mark.slow),
        *(pytest.param(family, "cuda:0", marks=NEEDS_CARD) for family in FAMILIES),
    ],
)
def test_every_kind_of_model_passes(family, device, tmp_path):
    path, options = save_family(family, tmp_path)
    checks = [
        *Examination(load_model(path, **options), torch.device(device), "auto", "auto").checks()
    ]
    assert not failures(checks)
    assert sum(check.status == "passed" for check in checks) > 8


@pytest.mark.parametrize(
    ("seconds", "status", "preferred"),
    [([1, 1], "passed", True), ([1, 3], "passed", False), ([1, 1], "failed", False)],
)
def test_triton_must_pass_and_win_every_race(seconds, status, preferred, monkeypatch, tmp_path):
    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path))
    examination = Examination(model := Toy(), CPU, "auto", "auto")
    triton_verdicts.record(model, CPU, "fp16", not preferred)
    examination._seconds = {("triton", "fp16"): seconds, ("torch", "fp16"): [2, 2]}
    examination._decide("fp16", [Check("logits", status, "")])
    assert triton_verdicts.is_preferred(model, CPU, "fp16") == preferred


def test_the_report_names_no_folder_and_keeps_text_as_text(tmp_path):
    (model := tmp_path / "Jo Smith" / "a.pt").parent.mkdir()
    model.touch()
    text = f"{model} in {Path.home()}, '/srv/jo/b.py', C:\\Users\\jo\\c.py: 1/2 of org/name"
    assert without_paths(text, [str(model)]) == (
        ".../a.pt in .../..., '.../b.py', .../c.py: 1/2 of org/name"
    )
    write_report(tmp_path, "m", [Check("a", "failed", "x | <b>\ny")], [])
    assert r"| a | **failed** | x \| \<b\> y |" in (tmp_path / "report.md").read_text()
