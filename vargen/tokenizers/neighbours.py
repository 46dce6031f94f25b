"""Which codes look alike."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.utils.arithmetic import wide

BLOCK_DISTANCES = 2**22


def neighbour_table(vectors: Tensor, count: int) -> Tensor:
    """Each code's nearest other codes, nearest first: [codes, size] -> int32 [codes, count]."""
    vectors = wide(vectors.detach().cpu())
    table = torch.empty(len(vectors), count, dtype=torch.int32)
    rows = max(1, BLOCK_DISTANCES // len(vectors))
    for start in range(0, len(vectors), rows):
        # The matrix-product form cancels badly between close codes, which are the ones wanted.
        block = vectors[start : start + rows]
        distances = torch.cdist(block, vectors, compute_mode="donot_use_mm_for_euclid_dist")
        distances.diagonal(start).fill_(torch.inf)
        table[start : start + rows] = distances.float().topk(count, largest=False).indices
    return table
