"""Turns a static step into its fastest form that is seen to work."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vargen.engine.backends.operations import REFERENCE
from vargen.engine.graphs import NoFreeStream, Recorder, Step
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.state import State, Stateful, Writes
from vargen.utils.devices import is_out_of_memory
from vargen.utils.errors import VargenError, VargenWarning

NORM_TOLERANCE = 1e-3


class Runner:
    """Compiles and records the steps of one object, and stops doing whichever of the two fails."""

    def __init__(
        self, loaded_model: LoadedModel, owner: Stateful, results: Callable[[], Tensor]
    ) -> None:
        """`owner` holds all that the steps change; `results` is what two runs must agree on."""
        execution = loaded_model.execution
        self.owner, self.results, self.operations = owner, results, loaded_model.operations
        self.compiler = execution.compiler
        try:
            self.recorder = execution.recorder(loaded_model.device) if execution.recorder else None
        except NoFreeStream as error:
            self._stop_recording(str(error))
        self._exact = loaded_model.precision == "fp32"  # at 16 bits, fusing changes the rounding
        self._recorded: list[object] = []  # a graph holds addresses, not references
        if self.compiler and not loaded_model.backend.compiles:
            self.compiler = None
            _warn(f"The {loaded_model.backend.name} back end is already fused. Omit compile.")

    def first_step(self, step: Step, repeatable: bool = False) -> Step:
        """Advance by exactly one step. Returns what takes the later ones of the same shapes.

        Args:
            repeatable: Whether the back end may repeat it by `Operations.whole_step`.
        """
        if not self.compiler and not self.recorder:
            return (self.operations if repeatable else REFERENCE).whole_step(step)
        before = State(self.owner)
        norms = before.slot_norms() if self.recorder else []
        with Writes() as writes:
            step()
        if problem := _why_not_repeatable(before, writes):
            self.compiler = self.recorder = None
            _warn(f"Running without a CUDA graph or torch.compile, which is slower: {problem}.")
            return step
        if self.compiler:
            step = self._compiled(self.compiler, step, before)
        if not self.recorder:
            return step
        before.restore()
        self.recorder.warm_up(step)
        return self._replayed(self.recorder, step, before, norms)

    def forget(self) -> None:
        """Let go of the memory of the recordings so far. They must not be replayed again."""
        self._recorded.clear()

    def _compiled(self, compiler: Callable[[Step], Step], step: Step, before: State) -> Step:
        """Take the step that has just been run once more, compiled if that works."""
        expected = self.results().clone()
        before.restore()
        try:
            compiled = compiler(step)
            compiled()
            if not self._exact or self.results().equal(expected):
                return compiled
            problem = "its first step differed from eager execution"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = _summary(error)
        self.compiler = None
        _warn(f"Running without torch.compile: {problem}.")
        before.restore()
        step()
        return step

    def _replayed(self, recorder: Recorder, step: Step, before: State, old: list[Tensor]) -> Step:
        """Take the step that has just been run once more, as a recording, and compare."""
        expected, norms = self.results().clone(), before.slot_norms()
        written = [now != then for now, then in zip(norms, old, strict=True)]
        try:
            before.restore()
            replay = recorder.record(step)
            before.restore()
            for cache, slots in zip(before.caches, written, strict=True):
                # Or else a recording that never writes to the cache would pass.
                cache.masked_fill_(slots[:, None, None, None, :, None], 0)
            replay()
            if self.results().equal(expected) and _close(before.slot_norms(), norms):
                self._recorded.append(before.attributes)
                return replay
            problem = "its first replay differed from eager execution"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"capture failed: {_summary(error)}"
        self._stop_recording(problem)
        before.restore()
        step()
        others = [
            torch.where(slots, then, now)
            for slots, then, now in zip(written, norms, before.slot_norms(), strict=True)
        ]
        if not _close(others, norms):
            raise VargenError(
                "A faulty CUDA graph damaged the cache. Pass cuda_graphs=False, or --eager."
            )
        return step

    def _stop_recording(self, problem: str) -> None:
        self.recorder = None
        _warn(f"Running without a CUDA graph, which is slower: {problem}.")


def _why_not_repeatable(before: State, writes: Writes) -> str | None:
    """A step that cannot be taken back cannot be tried out."""
    if rebound := before.rebound():
        return f"the step assigns to {rebound[0]}, and must work in place"
    if missed := before.undeclared(writes):
        return (
            f"the step changes a {missed[0].dtype} tensor {list(missed[0].shape)} that its class "
            "does not list in `state`"
        )
    return None


def _close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        torch.allclose(one, other, rtol=NORM_TOLERANCE, equal_nan=True)
        for one, other in zip(found, expected, strict=True)
    )


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _warn(message: str) -> None:
    warnings.warn(message, VargenWarning, stacklevel=3)
