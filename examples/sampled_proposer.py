"""A sampled proposer: draw each draft from the codes that the image has used so far.

vargen --plugin examples/sampled_proposer.py generate fox --method sjd:draft=palette,smoothing=4
"""

import torch
from torch import Tensor

from vargen.acceleration import (
    Option,
    Proposal,
    Proposer,
    Scores,
    SharedNoise,
    SpeculativeDecoder,
    register_proposer,
)


class Palette(Proposer):
    def __init__(self, decoder: SpeculativeDecoder, smoothing: float) -> None:
        super().__init__(decoder)
        self.smoothing = smoothing

    def propose(self, ahead: Tensor, shared: SharedNoise) -> Proposal:
        decoder, tree, vocab = self.decoder, self.decoder.tree, self.decoder.noise.vocab_size
        positions = torch.arange(decoder.tokens.shape[1], device=decoder.device)
        counts = decoder.zeros(vocab, dtype=torch.float32)
        counts.scatter_add_(1, decoder.tokens, (positions < decoder.count).float())
        logits = (counts + self.smoothing / vocab).log()[:, None].expand(-1, tree.size, -1)

        # Each node of the tree gets as many candidates as it has children.
        candidates = decoder.zeros(tree.size, tree.siblings)
        offered = decoder.zeros(tree.size, tree.siblings, dtype=torch.bool)
        for depth, nodes in enumerate(tree.levels):
            scores = Scores(logits[:, nodes], logits[:, nodes])
            candidates[:, nodes], allowed = self.sample(scores, shared, depth, nodes)
            offered[:, nodes] = allowed & (tree.nodes[: tree.siblings] < tree.children[nodes, None])
        # q must be the very distribution that the candidates came from.
        return Proposal(candidates, offered, q=logits.softmax(-1), drawn=offered[..., 0])


options = {"smoothing": Option(1.0, "tokens' worth of mass spread over all codes", (0.001, 1e6))}
register_proposer("palette", Palette, options=options)
