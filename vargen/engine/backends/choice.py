"""Which device, precision and back end a model gets."""

from __future__ import annotations

import sys
import warnings
from importlib.util import find_spec

import torch

from vargen.engine.backends.base import Backend, checked_weights
from vargen.engine.backends.cpu.backend import CpuBackend
from vargen.engine.backends.torch import TorchBackend
from vargen.engine.backends.triton import verdicts as triton_verdicts
from vargen.kernels.cpu.binding import kernel_advice, load_kernel
from vargen.models.base import Model, Stack
from vargen.utils.devices import choose_device, free_memory, is_out_of_memory
from vargen.utils.errors import VargenError, VargenWarning, unknown

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BITS = {"int8": 8, "int4": 4}
BYTES_PER_WEIGHT = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "int8": 1 + 4 / 128, "int4": 4.5 / 8}
# The precisions that each back end runs. `c` is the CPU kernel.
BACKENDS = {
    "torch": tuple(DTYPES),
    "c": tuple(BITS),
    "triton": (*DTYPES, *BITS),
}
AMPERE = 8  # before it there is no bf16, and Triton does not use the tensor cores
CHECKED_DEVICES = ("cuda",)  # the interpreter is too slow to check at every start
# Weights in the core. Below it, a step on MPS, which has no graphs, is little but launches.
SMALL_MODEL = 20_000_000


def device_for(
    name: str | torch.device,
    precision: str = "auto",
    backend: str = "auto",
    model: Model | None = None,
) -> torch.device:
    """`choose_device`, but `auto` passes over a GPU where the work is for the CPU kernel."""
    if name == "auto" and backend == "c":
        return torch.device("cpu")
    device = choose_device(name)
    if name != "auto" or backend != "auto" or device.type == "cpu":
        return device
    if precision in BITS and (reason := why_no_triton(device)):
        if device.type == "cuda":
            message = f"Running {precision} on the CPU, as the triton back end cannot: {reason}."
            warnings.warn(f"{message} For the GPU, use precision auto.", VargenWarning, 1)
        return torch.device("cpu")
    small = model and model.core.parameters < SMALL_MODEL
    if device.type == "mps" and precision == "auto" and small and _has_fast_kernel():
        return torch.device("cpu")
    return device


def _has_fast_kernel() -> bool:
    kernel = load_kernel()
    return kernel is not None and kernel.vectorised


def choose_precision(
    precision: str, device: torch.device, backend: str = "auto", model: Model | None = None
) -> str:
    """Check a precision and a back end against the device, and settle `auto`.

    That is the fastest precision which the device does well and the model's guidance can bear.
    Without the `model` it is a guess, good for a first look at the memory.
    """
    if precision not in ("auto", *BYTES_PER_WEIGHT):
        raise unknown("precision", precision, ["auto", *BYTES_PER_WEIGHT])
    if backend not in ("auto", *BACKENDS):
        raise unknown("backend", backend, ["auto", *BACKENDS])
    if precision == "auto":
        precision = _best_precision(device, backend, model)
    _check(choose_backend(precision, device, backend), precision, device)
    return precision


def _best_precision(device: torch.device, backend: str, model: Model | None) -> str:
    if backend == "c":
        return "int8"
    if device.type != "cpu":
        wanted = model.gpu_precision if model else "bf16"
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= AMPERE
        return "fp16" if wanted == "bf16" and not has_bf16 else wanted
    if backend != "auto":
        return "fp32"
    if _has_fast_kernel():
        return "int8"
    if model:
        message = f"Running on the slow path (fp32): {kernel_advice()}"
        warnings.warn(message, VargenWarning, stacklevel=3)
    return "fp32"


def choose_backend(
    precision: str, device: torch.device, backend: str = "auto", model: Model | None = None
) -> str:
    """Settle `auto`. Where torch could run too, Triton needs the word of `vargen doctor`."""
    if backend != "auto":
        return backend
    if precision in BITS:
        return "c" if device.type == "cpu" else "triton"
    seen = (
        model and device.type == "cuda" and triton_verdicts.is_preferred(model, device, precision)
    )
    return "triton" if seen else "torch"


def mention_doctor(model: Model, device: torch.device) -> None:
    """For a card that `auto` has left on torch: say once what `vargen doctor` would gain."""
    if triton_verdicts.is_known(device) or why_no_triton(device):
        return
    triton_verdicts.mark_known(device)
    # A verdict on `mini` holds for every raster model.
    option = "" if model.kind == "raster" else " with this model as --model"
    print(
        f"Run `vargen doctor` once{option}: if the triton back end passes its checks and beats "
        f"torch on this {torch.cuda.get_device_name(device)}, it becomes the default, with fused "
        "steps and the same image in any batch.",
        file=sys.stderr,
    )


def _check(backend: str, precision: str, device: torch.device) -> None:
    if precision not in BACKENDS[backend]:
        raise VargenError(
            f"The {backend} back end runs {', '.join(BACKENDS[backend])}, not {precision}. "
            "Choose one of those, or precision auto."
        )
    if backend == "c" and device.type != "cpu":
        raise VargenError(
            f"The c back end runs on the CPU only, not on {device}. Set the device to cpu, or "
            "the back end to auto."
        )
    if backend == "c" and load_kernel() is None:
        raise VargenError(f"Cannot use {precision}: {kernel_advice()} Or use precision fp32.")
    if backend == "triton" and (reason := why_no_triton(device, precision)):
        kernel = f"For {precision}, set the device to cpu and the back end to auto. Or use"
        use = kernel if precision in BITS else "Use"
        raise VargenError(
            f"Cannot run {precision} on the triton back end: {reason}. "
            f"{use} auto for both the precision and the back end."
        )


def has_triton() -> bool:
    """Whether a Triton that is new enough is installed. An older torch brings an older one."""
    return bool(find_spec("triton") and find_spec("triton.knobs"))


def why_no_triton(device: torch.device, precision: str = "fp32") -> str | None:
    """What keeps the Triton kernels from running there, if anything."""
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.hip):
        return f"it needs an NVIDIA GPU, which {device} is not"
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device))[0] < AMPERE:
        return f"it needs sm_80 (Ampere) or newer, and {device} is sm_{found[0]}{found[1]}"
    if not has_triton():
        return "it needs the package triton, 3.4 or newer"
    from vargen.kernels.triton.launch import INTERPRETED

    if device.type == "cpu" and not INTERPRETED:
        return "it needs an NVIDIA GPU (TRITON_INTERPRET=1 runs it on a CPU, slowly, for tests)"
    return "Triton's interpreter has no bf16" if INTERPRETED and precision == "bf16" else None


def triton_types(
    precision: str, device: torch.device, model: Model | None = None
) -> tuple[torch.dtype, int | None]:
    """The type of the activations, and the bits of quantised weights."""
    if precision in DTYPES:
        return DTYPES[precision], None
    wide_range = model and model.gpu_precision == "bf16" and device.type != "cpu"
    return torch.bfloat16 if wide_range else torch.float16, BITS[precision]


def load_backend(
    stack: Stack,
    device: torch.device,
    precision: str,
    backend: str = "auto",
    model: Model | None = None,
    may_fall_back: bool = False,
) -> Backend:
    """Read a core's weights into a back end; `model` is the one that it is, or is part of."""
    chosen = choose_backend(precision, device, backend, model)
    if chosen == "c":
        return _load_c(stack, precision)
    if chosen == "triton":
        try:
            return _load_triton(stack, device, *triton_types(precision, device, model))
        except Exception as error:  # Triton raises many kinds, some from the system's compiler
            if isinstance(error, VargenError) or is_out_of_memory(error):
                raise
            cause = str(error).strip().rpartition("\n")[2][:200].rstrip(".") or repr(error)
            problem = f"The triton back end failed its check on {device}: {cause}."
            if not may_fall_back or precision not in DTYPES:
                fix = "Use backend torch at 16 or 32 bits, and report what `vargen doctor` writes."
                raise VargenError(f"{problem} {fix}") from error
        warnings.warn(f"{problem} Running on torch instead.", VargenWarning, stacklevel=2)
        free_memory(device)
    return TorchBackend(stack, device, DTYPES[precision])


def _load_triton(
    stack: Stack, device: torch.device, dtype: torch.dtype, bits: int | None
) -> Backend:
    from vargen.engine.backends.triton.backend import TritonBackend
    from vargen.engine.backends.triton.check import load_checked

    if device.type in CHECKED_DEVICES:
        return load_checked(stack, device, dtype, bits)
    return TritonBackend(stack.core, checked_weights(stack), device, dtype, bits)


def _load_c(stack: Stack, precision: str) -> Backend:
    kernel = load_kernel()
    assert kernel
    return CpuBackend(stack, kernel, bits=4 if precision == "int4" else 8)
