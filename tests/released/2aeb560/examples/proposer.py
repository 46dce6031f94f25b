"""A proposer: guess that each cell repeats the nearest settled one above it.

vargen --plugin examples/proposer.py generate fox --method exact:window=8,draft=copy-above
"""

from torch import Tensor

from vargen.acceleration import GuessProposer, register_proposer


class CopyAbove(GuessProposer):
    def guess(self, ahead: Tensor) -> Tensor:
        """A code for each of the positions `ahead`; both int64 [images, depths]."""
        decoder = self.decoder
        stride = decoder.layout.stride
        rows_up = (ahead - decoder.count) // stride + 1
        return decoder.tokens.gather(1, (ahead - rows_up * stride).clamp(min=0))


register_proposer("copy-above", CopyAbove)
