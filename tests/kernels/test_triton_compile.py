"""Every Triton kernel compiles, at the catalogue's shapes, to code that fits the card."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_KILOBYTES = {80: 163, 89: 99, 90: 227}  # the most that one program may have
PRODUCTS = {"project", "project_heads", "project_residual", "attend"}
OTHERS = {"list_slots", "join_chunks", "normalise", "silu", "sample", "verify", "guess", "redraw"}
OTHERS |= {"lay_out", "embed", "tally", "accept", "commit", "advance"}
OTHERS |= {"keep", "read_states", "read_tokens", "blend"}


@pytest.fixture(scope="module")
def runs():
    """In processes of their own, as one that has imported the interpreter cannot compile."""

    def run(capability):
        script = Path(__file__).with_name("triton_compile.py")
        command = [sys.executable, script, str(capability)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_KILOBYTES, pool.map(run, SHARED_KILOBYTES), strict=True))


@pytest.mark.parametrize("capability", SHARED_KILOBYTES)
def test_kernels_fit_and_do_not_change_with_the_batch(runs, capability):
    assert runs[capability].returncode == 0, runs[capability].stderr
    records = [json.loads(line) for line in runs[capability].stdout.splitlines()]
    kernels = [record for record in records if "kernel" in record]
    assert {one["kernel"] for one in kernels} == PRODUCTS | OTHERS
    assert not [one for one in records if one.get("same_code") is False]
    for one in kernels:
        assert one["shared"] <= 1024 * SHARED_KILOBYTES[capability], one
        assert not one["spilled"], one
        assert not one["atomics"], one
        assert one["tensor_cores"] == (one["kernel"] in PRODUCTS and one["precision"] != "fp32"), (
            one
        )
