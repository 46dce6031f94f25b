"""What the loop reports: the images in flight, and each finished one with its cost."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from vargen.acceleration.decoder import Decoder


@dataclass(frozen=True)
class Stats:
    """What one image cost.

    Attributes:
        steps: Forward passes of the model, prefill included. A drafting model's are not counted.
        seconds: From its prefill to its last token, shared with the rest of its batch.
        tokens_processed: Image tokens fed to the model, rejected drafts included.
        draft_passes: Forward passes of a drafter or drafting model.
        window: The inputs that most of its steps were allowed; None if the method has no window.
        batch_size: The lanes of its batch when it finished, after any halving for lack of memory.
        draft_depth: The most drafts in a row that a step could accept, if that was fixed.
        replayed: Whether its steps ran whole, as a CUDA graph or in the CPU kernel. If not, Python
            ran each of them, which takes longer for the same steps.
    """

    steps: int
    seconds: float
    tokens_processed: int
    draft_passes: int = 0
    window: int | None = None
    batch_size: int | None = None
    draft_depth: int | None = None
    replayed: bool = False


@dataclass(frozen=True)
class Finished:
    """One image's tokens and the step at which each was settled; both int64 [*layout.shape]."""

    index: int
    tokens: Tensor
    settled: Tensor
    stats: Stats


@dataclass(frozen=True)
class Progress:
    """The images in flight. Its tensors are read on demand and are valid until the next step.

    Attributes:
        step: Passes that the whole call has made since its first prefill.
        finished: Images that are complete.
    """

    step: int
    finished: int
    _decoder: Decoder
    _lanes: dict[int, int]
    _share: float | None

    @property
    def indices(self) -> list[int]:
        """Each image's place in the call, or its ticket."""
        return list(self._lanes.values())

    @property
    def tokens(self) -> Tensor:
        """int64 [images, *layout.shape]. What is not settled is a draft or 0, and in scales -1."""
        return self._decoder.tokens_so_far(list(self._lanes))

    @property
    def settled(self) -> Tensor:
        """The step at which each cell was settled, or 0; shaped like `tokens`."""
        return self._decoder.layout.to_grid(self._decoder.settled[list(self._lanes)])

    @property
    def settled_map(self) -> Tensor:
        """`settled` as a picture for any model, int64 [images, rows, columns]."""
        return self._decoder.layout.to_map(self.settled)

    @property
    def images_done(self) -> float:
        """Finished images, plus the settled share of the others. On a GPU it lags a few steps."""
        if self._share is None:
            return self.finished + settled_share(self._decoder, self._lanes)
        return self.finished + self._share


def settled_share(decoder: Decoder, lanes: Iterable[int]) -> float:
    """How many images the settled tokens of these lanes add up to."""
    settled = decoder.layout.to_grid(decoder.settled[list(lanes)]) > 0
    return float(settled.flatten(1).float().mean(1).sum())
