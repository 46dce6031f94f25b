"""The tutorial's commands that need no download run, and do what its text says."""

import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

TUTORIAL = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()


def commands():
    blocks = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.S))
    lines = re.findall(r"^vargen (.*)", blocks, re.M)
    return [shlex.split(line) for line in lines if "--model " not in line]


def pixels(name):
    return np.asarray(Image.open(name), dtype=int)


def test_the_tutorial(vargen):
    said = {}
    for command in commands():
        device = ["--device", "cpu"] if "--output" in command else []  # a GPU draws other pictures
        said[command[-1]] = vargen(*command, *device).err

    apple, edited = pixels("apple.png"), pixels("edited.png")
    assert apple.shape == edited.shape == (256, 256, 3)
    assert np.array_equal(edited[:128], apple[:128])
    red, green, _ = (edited - apple)[128:].mean((0, 1))
    assert red < -20 and green > 20

    assert np.array_equal(pixels("plain.png"), apple)
    assert not np.array_equal(pixels("zipar.png"), apple)
    assert not np.array_equal(pixels("another.png"), apple)
    plain, zipar = (re.search(r"(\d+) steps", said[x])[1] for x in ("plain.png", "zipar.png"))
    assert f"{plain} for `ar`, and {zipar} for ZipAR" in TUTORIAL

    assert Path("sheet.png").exists()
    assert "ZipAR" in Path("runs/first/report.html").read_text()
    assert {".csv", ".tex"} <= {path.suffix for path in Path("runs/first").iterdir()}
