"""Choosing a torch device, and dealing with its memory."""

from __future__ import annotations

import gc
import os
import warnings

import torch
from torch import Tensor

from vargen.utils.errors import VargenError, VargenWarning, quoted

# Only CUDA's allocator has an exception type. These are the words of MPS, the CPU and cuBLAS.
OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "status_alloc_failed")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device of that name. `auto` prefers CUDA (this rank's GPU), then MPS, then the CPU."""
    if name == "auto":
        return _best_device()
    if str(name) == "cuda" and torch.cuda.is_available():
        # Settled now, as the current GPU differs by thread. It is 0 unless the program chose one.
        name = torch.device("cuda", torch.cuda.current_device() or _gpu_of_rank())
    if reason := _why_unusable(name):
        raise VargenError(
            f"Cannot use the device {quoted(name)}: {reason}. "
            "Use auto, cpu, or a GPU that this machine has (cuda, cuda:1, mps)."
        )
    return torch.device(name)


def _gpu_of_rank() -> int:
    """`torchrun` numbers a machine's processes, but leaves each with GPU 0 as its current one."""
    rank = os.environ.get("LOCAL_RANK", "").strip()
    return int(rank) % torch.cuda.device_count() if rank.isdecimal() else 0


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        device = torch.device("cuda", _gpu_of_rank())
    else:
        device = torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    if reason := _why_unusable(device):
        message = (
            f"Running on the CPU, as {device} cannot be used: {reason}. Install a torch that was "
            "built for this GPU, or set the device to cpu."
        )
        warnings.warn(message, VargenWarning, stacklevel=3)
        return torch.device("cpu")
    return device


def _why_unusable(name: str | torch.device) -> str | None:
    """Runs a kernel there: torch also calls a card available that it has no code for."""
    try:
        torch.ones(1, device=torch.device(name)).add(1).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        return str(error).partition("\n")[0].partition(". ")[0][:120] or type(error).__name__
    return None


def synchronise(device: torch.device) -> None:
    """Wait for the device, so that a clock reads true."""
    if device.type == "cuda":  # waiting for every stream would break another thread's capture
        torch.cuda.current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. CUDA stages the bytes at once, so the host need not wait for its queue."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    text = str(error).lower()
    return isinstance(error, RuntimeError) and any(words in text for words in OUT_OF_MEMORY)


def free_memory(device: torch.device) -> None:
    """Give back the memory of tensors that are no longer in use."""
    gc.collect()  # a decoder and its drafts refer to each other
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
