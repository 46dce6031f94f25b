"""Installs vargen at the lowest versions that pyproject.toml declares, and runs a smoke test.

    python scripts/check_minimum_versions.py [--extra eval] [--venv DIR] [TEST ...]

It needs uv (in the `dev` extra), and downloads the oldest PyTorch, which is several GB on Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
SMOKE_EXTRAS = ["serve", "video"]
# Between them they call every library that vargen depends on.
SMOKE_TESTS = [
    "tests/cli/test_checks.py",
    "tests/data",
    "tests/utils",
    "tests/test_png.py",
    "tests/test_video.py",
    "tests/server",
    "tests/runtime/test_diffusers.py",
    "tests/models/test_llamagen_prompts.py",
    "tests/metrics/test_stored_statistics.py",
    "tests/released/test_released.py::test_a_png_redraws_its_own_pixels",
    "tests/released/test_released.py::test_training_resumes",
    "tests/released/test_released.py::test_a_benchmark_run_resumes",
]


def minimum_versions(extras: list[str]) -> dict[str, Version]:
    """The lowest declared version of each dependency, by name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return {
        canonicalize_name(requirement.name): Version(bound.version)
        for requirement in map(Requirement, project["dependencies"] + optional)
        for bound in requirement.specifier
        if bound.operator == ">="
    }


def uv(*arguments: object) -> str:
    command = [sys.executable, "-m", "uv", *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def check(venv: Path, extras: list[str], tests: list[str]) -> int:
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    floors = minimum_versions(extras)
    uv("venv", "--quiet", "--allow-existing", "--python", sys.executable, venv)
    install = ("pip", "install", "--quiet", "--python", python)
    # Only the last number may rise, as first releases are often withdrawn.
    pins = [f"{name}>={low},=={low.major}.{low.minor}.*" for name, low in floors.items()]
    uv(*install, "--resolution", "lowest-direct", *pins)
    uv(*install, "pytest", "hypothesis", "openai", "setuptools")
    for package in json.loads(uv("pip", "list", "--python", python, "--format", "json")):
        if canonicalize_name(package["name"]) in floors:
            print(package["name"], package["version"], flush=True)
    return subprocess.run(
        [python, "-m", "pytest", "-q", "-m", "not hub", *tests], cwd=ROOT
    ).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tests", nargs="*", default=SMOKE_TESTS, help="Tests to run instead.")
    parser.add_argument("--extra", action="append", default=SMOKE_EXTRAS, help="Also this extra.")
    parser.add_argument("--venv", type=Path, help="Keep the environment in this folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(check(options.venv or Path(scratch), options.extra, options.tests))
