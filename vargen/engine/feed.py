"""What a method gives the model in one step."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Feed:
    """A block of inputs for each image. A token at position p predicts p + 1, and a query p.

    An input sees the prompt, its own slot, and by default every slot before that. It must see only
    slots that were written.

    Attributes:
        tokens: int64 [images, inputs]; for a model of scales, all those of the coarser scales.
        positions: int64 [images, inputs].
        active: False for padding, whose other fields are ignored; bool [images, inputs].
        slots: Cache slots, int64 [images, inputs]. The default is each input's position.
        visible: Any mask, in place of all else; bool [images, inputs, engine.slots].
        wanted: Whose scores are needed, bool [images, inputs]. The default is the active ones.
        ancestors: The inputs that each one sees, bool [images or 1, inputs, inputs]. Of the other
            slots it then sees only those before all of theirs.
        written: The only earlier slots that are seen, bool [images, engine.slots].
    """

    tokens: Tensor
    positions: Tensor
    active: Tensor
    slots: Tensor | None = None
    visible: Tensor | None = None
    wanted: Tensor | None = None
    ancestors: Tensor | None = None
    written: Tensor | None = None

    def mask(self, slots: Tensor, every_slot: Tensor) -> Tensor:
        """What `visible` would be, for inputs in `slots` [images, inputs]."""
        if self.visible is not None:
            return self.visible
        seen = slots[..., None]
        if self.ancestors is None and self.written is None:
            return every_slot <= seen
        if self.ancestors is not None:
            seen = torch.where(self.ancestors, slots[:, None], seen)
        seen = seen.clamp(0, len(every_slot) - 1)
        visible = every_slot < seen.amin(-1, keepdim=True)
        if self.written is not None:
            visible = visible & self.written[:, None]
        return visible.scatter(-1, seen, True)
