"""Choosing a torch device."""

from __future__ import annotations

import os

import torch

from vargen.errors import VargenError, quoted


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device of that name. `auto` prefers CUDA (this rank's GPU), then MPS, then the CPU."""
    if name == "auto":
        if torch.cuda.is_available():
            rank = int(os.environ.get("LOCAL_RANK", "0"))
            return torch.device("cuda", rank % torch.cuda.device_count())
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise VargenError(
            f"Cannot use the device {quoted(name)}: {reason}. "
            "Use auto, cpu, or a GPU that this machine has (cuda, cuda:1, mps)."
        ) from error
    return device


def synchronise(device: torch.device) -> None:
    """Wait for the device, so that a clock reads true."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
