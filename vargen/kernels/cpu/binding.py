"""Loads the compiled kernel and mirrors the types of `kernel.h`."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from contextlib import suppress
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import torch

from vargen.kernels.cpu.build import BuildError, compile_library, source_digest
from vargen.utils.errors import unknown
from vargen.utils.files import cache_folder

PANEL = 16
GROUP = 128
LANES = 8
QUAD = 4
OFFSET = 128
ACTIVATIONS = ("swiglu", "gelu", "gelu_tanh")


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Members of one C type, for a `Structure`."""
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *fields(c_void_p, "values scales gains bias"),
        *fields(c_int64, "inputs outputs packed"),
    )


class Norm(Structure):
    _fields_ = fields(c_void_p, "weight bias")


class Layer(Structure):
    _fields_ = (
        *fields(Norm, "attention_norm attention_post_norm ffn_norm ffn_post_norm qk_norm"),
        *fields(Matrix, "qkv out up down modulation"),
    )


class Network(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *fields(Norm, "input_norm norm"),
        *fields(Matrix, "head_modulation head_hidden head"),
        *fields(c_int64, "layer_count width heads kv_heads head_size outputs activation"),
        *fields(c_double, "norm_eps qk_eps"),
    )


class Machine(Structure):
    _fields_ = (("routines", c_void_p), ("launcher", c_void_p), ("threads", c_int64))


# Of `api.h`: the result, and the arguments that follow the machine.
ENTRY_POINTS: dict[str, tuple[Any, ...]] = {
    "vargen_linear": (c_int, POINTER(Matrix), c_void_p, c_int64, c_void_p),
    "vargen_hadamard": (None, c_void_p, c_int64, c_int64),
    "vargen_pack": (None, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
    "vargen_noise": (None, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "vargen_replay": (c_int, c_void_p),
}


class Kernel:
    """The library, set to one instruction set.

    Attributes:
        instruction_sets: Those that this processor has, fastest first.
    """

    def __init__(self, path: str, instruction_set: str | None = None) -> None:
        self.path = path
        library = self.library = ctypes.CDLL(path)
        library.vargen_routines.restype = c_void_p
        library.vargen_routines.argtypes = [c_int64]
        for name, (result, *arguments) in ENTRY_POINTS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, [POINTER(Machine), *arguments]
        tables: dict[str, int] = {}
        while table := library.vargen_routines(len(tables)):
            tables[(c_char_p.from_address(table).value or b"").decode()] = table
        self.instruction_sets = list(tables)
        self.instruction_set = instruction_set or self.instruction_sets[0]
        if self.instruction_set not in tables:
            raise unknown("VARGEN_KERNEL value", instruction_set, [*tables, "off"])
        self._routines = tables[self.instruction_set]
        self.launcher = _torch_launcher()

    @property
    def vectorised(self) -> bool:
        """Whether it uses vector instructions; if not, float32 in torch is faster."""
        return self.instruction_set != "portable"

    def machine(self) -> Machine:
        """The first argument of every call. It follows `torch.set_num_threads`."""
        return Machine(self._routines, self.launcher, torch.get_num_threads())


def _torch_launcher() -> int | None:
    """Torch's OpenMP entry point. Its idle threads spin, so a second pool would fight them."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, c_void_p).value
    except (OSError, AttributeError):
        return None


def release_threads() -> None:
    """End the OpenMP threads that this thread has started, so that another's can keep spinning.

    While a process has more of them than CPUs, GNU's sleep after every operation, which doubles
    the time of small ones.
    """
    with suppress(OSError, AttributeError):  # Windows' libraries show no such symbol
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(1)  # omp_pause_soft


def load_kernel() -> Kernel | None:
    """The kernel, or None if it cannot be had. `VARGEN_KERNEL` is an instruction set or `off`."""
    found = _find_kernel()
    return found if isinstance(found, Kernel) else None


def kernel_advice() -> str:
    """Why the kernel is missing or slow, and what would help."""
    found = _find_kernel()
    if isinstance(found, str):
        return f"vargen's CPU kernel is missing. {found}"
    return "vargen's CPU kernel needs AVX2 or NEON, and is running without either."


@cache
def _find_kernel() -> Kernel | str:
    """The installed build of this source, or else one in the cache; or what went wrong."""
    choice, digest = os.environ.get("VARGEN_KERNEL"), source_digest()
    if choice == "off":
        return "VARGEN_KERNEL is off. Unset it."
    spec = importlib.util.find_spec(f"{__package__}._library_{digest}")
    if spec and spec.origin:
        with suppress(OSError):  # built for another system
            return Kernel(spec.origin, choice)
    path = cache_folder() / "kernel" / f"{digest}.so"
    found = os.path.exists(path)  # noqa: PTH110 (pathlib's raises in a forbidden folder)
    try:
        with suppress(OSError):  # not built yet, damaged, or built for another system
            return Kernel(str(path), choice)
        with suppress(OSError):
            if found:
                path.unlink()
        compile_library(path)
        return Kernel(str(path), choice)
    except BuildError as error:
        return str(error)
    except OSError as error:
        return f"Cannot load it ({error}). Set VARGEN_CACHE to a disk where programs may run."


def check_status(status: int) -> None:
    """Raise what a kernel call's return value stands for."""
    if status == 1:
        raise MemoryError("The CPU kernel could not allocate its buffers.")
    if status == 2:
        raise IndexError("A position or slot lies outside the image and its cache.")
    if status:
        raise IndexError("A token is no code of this model.")
