"""Which codes look alike."""

from __future__ import annotations

import torch
from torch import Tensor

from vargen.utils.arithmetic import wide

BLOCK_DISTANCES = 2**22
MAX_DIRECT_SIZE = 1024


def neighbour_table(vectors: Tensor, count: int) -> Tensor:
    """Each code's nearest other codes, nearest first: [codes, size] -> int32 [codes, count]."""
    vectors = wide(vectors.detach().cpu())
    table = torch.empty(len(vectors), count, dtype=torch.int32)
    rows = max(1, BLOCK_DISTANCES // len(vectors))
    # The matrix-product form cancels badly between close codes, which are the ones wanted. But
    # without it long vectors would take many minutes, so those get it in float64.
    long = vectors.shape[1] > MAX_DIRECT_SIZE
    vectors, mode = (vectors.double(), "use") if long else (vectors, "donot_use")
    for start in range(0, len(vectors), rows):
        block = vectors[start : start + rows]
        distances = torch.cdist(block, vectors, compute_mode=f"{mode}_mm_for_euclid_dist")
        distances.diagonal(start).fill_(torch.inf)
        table[start : start + rows] = distances.float().topk(count, largest=False).indices
    return table
