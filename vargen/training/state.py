"""The file that a training run resumes from."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vargen.training.recipe import Recipe
from vargen.training.terms_file import TERMS_FILE
from vargen.utils.claims import is_unused
from vargen.utils.devices import is_out_of_memory
from vargen.utils.errors import VargenError
from vargen.utils.files import check_version, write_bytes

STATE_FILE = "training-state.pt"
STATE_VERSION = 1
# A run may be resumed with other values of these.
EXTENSIBLE = ("steps", "decoder_steps", "refiner_steps", "precision", "guidance_scale")
_TIME = ("minutes", "seconds")
# Whether it began under a rule that earlier releases lacked.
_RULES = ("whole_words", "extends_parent")


def write_state(folder: Path, settings: dict[str, Any], stages: dict[str, Any]) -> None:
    """Replace the folder's state, whole or not at all."""
    buffer = io.BytesIO()  # given a path, torch reports a full disk as an internal error
    torch.save({"format_version": STATE_VERSION, "settings": settings} | stages, buffer)
    write_bytes(folder / STATE_FILE, buffer.getvalue())


def read_state(folder: Path) -> dict[str, Any]:
    """The state of the run in `folder`; empty if a new run can start there."""
    path = folder / STATE_FILE
    if not path.exists():
        if not is_unused(folder):
            raise VargenError(
                f"{folder} exists and holds no run to resume. "
                "Choose a new or empty folder for --output."
            )
        return {}
    with intact(folder):
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    check_version(state, STATE_VERSION, path)
    with intact(folder):
        # A setting that an earlier release did not record had its default.
        return state | {"settings": dataclasses.asdict(Recipe()) | state["settings"]}


@contextmanager
def intact(folder: Path) -> Iterator[None]:
    """Blame the state file for what goes wrong in using it."""
    try:
        yield
    except Exception as error:  # a damaged pickle can raise anything
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise VargenError(
            f"{folder / STATE_FILE} is damaged ({type(error).__name__}), so the run cannot resume. "
            "Restore it, or choose another --output."
        ) from error


def check_same_run(folder: Path, saved: dict[str, Any], settings: dict[str, Any]) -> None:
    """Refuse to resume with settings that would make it another run."""
    names = {
        "data": "other pictures or captions, or another list or order of terms",
        "parent": "another --from, or none",
    }
    changes = [
        names.get(key, f"{key}={saved.get(key)}")
        for key in settings | saved
        if key not in (*EXTENSIBLE, *_TIME, *_RULES, "terms")
        and saved.get(key) != settings.get(key)
    ]
    # How the captions are read follows from most of the rest. Earlier releases did not record it.
    if not changes and saved.get("terms") not in (None, settings["terms"]):
        changes = [f"another {TERMS_FILE}"]
    if changes and "minutes" in saved and "minutes" not in settings:
        changes = [f"--minutes {saved['minutes']:g}"]
    if changes:
        raise VargenError(
            f"{folder} holds a run with {', '.join(changes)}. Repeat its settings to "
            "resume it, or choose another --output."
        )
