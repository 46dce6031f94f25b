"""The checks that need no model: the install, the kernels and the device."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

import torch

from vargen import __version__
from vargen.benchmark.generation import describe_machine
from vargen.doctor.check import Check, Failed, Skipped, attempt, require
from vargen.engine.backends.choice import why_no_triton
from vargen.engine.backends.cpu.backend import CpuBackend
from vargen.engine.backends.probe import Probe, random_stack, relative_error
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.host_noise import hashes_like_the_cpu
from vargen.engine.loaded_model import device_memory
from vargen.kernels.cpu.binding import kernel_advice, load_kernel
from vargen.models.loading import load_model
from vargen.models.transformer.config import CoreConfig
from vargen.utils.devices import choose_device
from vargen.utils.files import format_bytes

CPU = torch.device("cpu")
LIBRARIES = ("torch", "triton", "numpy", "safetensors", "transformers", "diffusers")
SMALL_CORE = CoreConfig(32, 2, 2, 1, 8, 24, 40)
MAX_INT8_ERROR = 0.04  # on that core, twice what rounding makes
FAULT_STATUS = 3


def machine_checks(name: str, device: torch.device) -> Iterator[Check]:
    """`name` is what the user asked for, and `device` what that gave."""
    yield attempt("install", _install)
    yield attempt("device", lambda: _device(name))
    yield attempt("cpu kernel", lambda: _cpu_kernel(device))
    yield attempt("triton kernels", lambda: _triton_kernels(device))


def _version(library: str) -> str:
    try:
        return f"{library} {metadata.version(library)}"
    except metadata.PackageNotFoundError:
        return f"no {library}"


def _install() -> str:
    _ = load_model("mini").tokenizer
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join((f"vargen {__version__}", system, *map(_version, LIBRARIES)))


def _device(name: str) -> str:
    device = choose_device(name)
    free, total = map(format_bytes, device_memory(device))
    found = f"{device}: {describe_machine(device)}, {free} free of {total}"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        found += f", sm_{major}{minor}, CUDA {torch.version.cuda}"
        require(hashes_like_the_cpu(device), f"{found}; its noise differs from the CPU's")
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    product = (x.to(device) @ x.to(device)).cpu()
    require(product.allclose(x @ x, atol=1e-3), f"{found}; a float32 product is off (is TF32 on?)")
    return found


def _cpu_kernel(device: torch.device) -> str:
    if (kernel := load_kernel()) is None:
        optional = device.type != "cpu" or os.environ.get("VARGEN_KERNEL") == "off"
        raise (Skipped if optional else Failed)(kernel_advice())
    stack = random_stack(SMALL_CORE)
    probe = Probe(CpuBackend(stack, kernel), 8)
    found, expected = probe.window(), Probe(TorchBackend(stack, CPU, torch.float32), 8).window()
    error = relative_error(found, expected)
    detail = f"{kernel.instruction_set}; a small core is off by {error:.1%} at int8"
    require(found[1].equal(probe.one_by_one()), f"{detail}, and changes with the batch or window")
    return require(error < MAX_INT8_ERROR, detail)


def _triton_kernels(device: torch.device) -> str:
    """Without a card, under the interpreter. Triton picks that on import, so in a new process."""
    if (reason := why_no_triton(device)) is None:
        return _run_triton(device)
    if "TRITON_INTERPRET" not in reason:
        raise Skipped(reason)
    command = [sys.executable, "-P", "-m", __name__]
    path = os.pathsep.join(sys.path)
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode not in (0, FAULT_STATUS):
        cause = done.stderr.strip().rpartition("\n")[2]
        raise Skipped(f"there is no NVIDIA GPU, and Triton's interpreter does not run: {cause}")
    return require(done.returncode == 0, done.stdout.strip())


def _run_triton(device: torch.device) -> str:
    from vargen.engine.backends.triton.check import KernelFault, check_operations, check_pass

    where = "under the interpreter, not on a card" if device.type == "cpu" else f"on {device}"
    try:
        check_pass(random_stack(SMALL_CORE), device, torch.float32, None)
        check_operations(device, SMALL_CORE.vocab_size)
    except KernelFault as fault:
        raise Failed(f"{where}: {fault}") from fault
    return f"a small core and a step's other operations agree with torch {where}"


if __name__ == "__main__":
    try:
        print(_run_triton(CPU))
    except Failed as failure:
        print(failure)
        sys.exit(FAULT_STATUS)
