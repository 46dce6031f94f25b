"""scripts/check_gpu.sh, as far as a CPU can show it."""

import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
READY = """print('{"kind": "ready"}'); import sys; sys.stdin.read()\n"""
HANG = "import signal; signal.pause()\n"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs bash and process groups")


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(SCRIPTS / "check_gpu.py")))


@pytest.fixture
def run(script, tmp_path, monkeypatch):
    """Runs a wave of parts, each given as its source and its seconds alone."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))

    def run(seconds=1000, **parts):
        for name, (source, _) in parts.items():
            (tmp_path / f"{name}.py").write_text(source)
        wave = [script.Part(name, name, alone) for name, (_, alone) in parts.items()]
        script.run_wave(wave, tmp_path, 10, time.monotonic() + seconds, lambda: None)
        return wave

    return run


def test_a_hang_or_a_failure_loses_nothing_else(run):
    figure = """print('{"kind": "step"}')\n"""
    hung, broken, sound = run(
        hung=(READY + HANG, 0.01),
        broken=("import absent_library", 45),
        sound=(READY + figure + "print('Warning: no graph')", 45),
    )
    assert hung.status == "stopped unfinished"
    assert broken.status == "failed"
    assert broken.note.startswith("needs the package absent_library")
    assert (sound.status, sound.note) == ("passed", "Warning: no graph")
    assert sound.records[-1] == {"kind": "step"}


def test_a_part_that_never_gets_ready_is_stopped(run):
    assert run(0.1, hung=(HANG, 45))[0].status == "stopped unfinished"


def test_a_timing_starts_only_when_all_else_has_ended_or_waits(run, tmp_path):
    def note(word):
        slowly = "import os, time; time.sleep(0.3)\n"
        return f"{slowly}with open(os.environ['NOTES'], 'a') as file: file.write('{word} ')\n"

    run(
        first=(READY + note("a") + note("b"), 45),
        second=(note("loaded") + READY + note("c"), 45),
        untimed=(note("loaded") * 2, 0),
    )
    assert (tmp_path / "notes").read_text().split() == [*["loaded"] * 3, "a", "b", "c"]


def test_the_targets_are_worked_out_from_the_right_steps(script):
    steps = {
        "xl-triton": [(1, 1, 0.002, 1), (1, 16, 0.003, 1.5), (32, 1, 0.004, 2)],
        "xl-compiled": [(1, 1, 0.001, 1), (32, 1, 0.012, 12)],
        "7b-bf16": [(1, 1, 0.008, 1)],
        "7b-int4": [(1, 1, 0.002, 1)],
    }
    parts = [part for wave in script.plan() for part in wave]
    for part in parts:
        on = {"kind": "step", "model": "m", "backend": "b", "precision": "p"}
        for values in steps.get(part.name, ()):
            keys = ("batch", "window", "seconds", "of_ar")
            part.records.append(on | dict(zip(keys, values, strict=True)))
    measured = [row[2] for row in script.targets(parts)]
    assert measured == ["2.00 ms", "1.50x", "not measured", "not measured", "4.00x", "3.00x"]


@pytest.mark.slow
def test_a_rehearsal_leaves_one_report_and_overwrites_none(tmp_path):
    command = [SCRIPTS / "check_gpu.sh", "--rehearse", "--minutes=90", "--only=tests"]
    command += ["--only=7b-bf16", "--only=7b-int4"]
    environment = os.environ | {"OUT": str(tmp_path), "PYTHON": sys.executable}
    environment |= {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    options = {"env": environment, "cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    [path] = tmp_path.iterdir()
    report = path.read_text()
    assert "no figure here is a card's" in report
    assert "| tests | skipped |" in report
    assert "x | mini, c, int4 against mini, c, int8 |" in report
    assert "Name another folder" in subprocess.run(command, **options).stderr
    assert path.read_text() == report
