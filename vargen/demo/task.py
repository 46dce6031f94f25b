"""A visitor's request, and what the visitor is told about it while it waits and runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vargen.serving.submission import Submission

TICK_SECONDS = 0.08


@dataclass(frozen=True)
class Update:
    """`state` is `waiting` (behind `ahead` requests), `running`, `stopped` or `done`."""

    state: str
    work: Any
    ahead: int
    notes: tuple[str, ...]


class Task(Submission):
    """A `Drawing` or a `Race`."""

    @property
    def unfinished(self) -> list[Any]:
        return [future for future in self.results if not future.done()]

    def work(self) -> Any:
        """Its results so far, which are never changed in place. Raises what made it fail."""
        raise NotImplementedError

    def update(self, ahead: int) -> Update:
        """Where it stands now, behind that many unfinished requests."""
        ended = not self.unfinished  # first, as stopping ends it too
        if any(future.cancelled() for future in self.results):
            return Update("stopped", self.work(), 0, tuple(self.notes))
        ahead = 0 if self.began else ahead
        state = "done" if ended else "waiting" if ahead else "running"
        return Update(state, self.work(), ahead, tuple(self.notes))
