"""Metrics over all pairs of feature vectors, a block of rows at a time to bound memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from vargen.metrics.estimate import Estimate

NEIGHBOURS = 3
BLOCK_PAIRS = 2**24  # 64 MB in float32, however many vectors there are
MAX_TWIN_SEARCH = 10_000  # vectors in both sets


class Labels(NamedTuple):
    """What `twin_groups` says of each vector of one set, [images].

    Attributes:
        twin: Pairs across the sets that share it are left out.
        prompt, weight: Pairs within the set that share the first count with the second. So pairs
            of one prompt have the same share within each set as across them.
    """

    twin: np.ndarray
    prompt: np.ndarray
    weight: np.ndarray


Groups = tuple[Labels, Labels]
Texts = Sequence[str | None]  # one for each image that records it


class Cloud:
    """Feature vectors, with what a reference need compute only once for many samples."""

    def __init__(self, features: np.ndarray, device: torch.device | str = "cpu") -> None:
        """`features` is [images, features]."""
        usable = device if torch.device(device).type == "cuda" else "cpu"  # MPS lacks float64
        self.points = torch.as_tensor(features, dtype=torch.float32, device=usable)
        self.norms = torch.linalg.vector_norm(self.points, dim=1).square()

    def __len__(self) -> int:
        return len(self.points)

    def _products(self, other: Cloud) -> Iterator[tuple[slice, Tensor]]:
        step = max(BLOCK_PAIRS // len(other), 1)
        for start in range(0, len(self), step):
            rows = slice(start, start + step)
            yield rows, self.points[rows] @ other.points.T

    def distances(self, other: Cloud) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of our rows, with their squared distances [rows, other's images]."""
        for rows, products in self._products(other):
            yield rows, products.mul_(-2).add_(other.norms).add_(self.norms[rows, None])

    @cached_property
    def radii(self) -> Tensor:
        """The squared distance to each vector's third nearest neighbour, [images]."""
        radii = torch.empty_like(self.norms)
        for rows, block in self.distances(self):
            radii[rows] = block.topk(NEIGHBOURS + 1, largest=False).values[:, -1]
        return radii + 1e-5 * self.norms  # so that rounding cannot put a duplicate outside

    def kernel_means(
        self,
        other: Cloud,
        *,
        skip_own: bool = False,
        labels: tuple[np.ndarray, np.ndarray] | None = None,
        weight: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each vector's mean of (x·y/d + 1)³ over `other`, float64 [images].

        `skip_own` leaves out the pairs of one index. Those whose `labels` agree count with our
        vector's `weight`, or else not at all.
        """
        device = self.points.device
        marks = [torch.as_tensor(each, device=device) for each in labels or ()]
        share = torch.as_tensor(np.zeros(len(self)) if weight is None else weight, device=device)
        means = torch.empty_like(self.norms, dtype=torch.float64)
        for rows, products in self._products(other):
            kernel = products.double().div_(self.points.shape[1]).add_(1).pow_(3)
            if skip_own:
                kernel.diagonal(rows.start).zero_()
            total, pairs = kernel.sum(dim=1), torch.tensor(len(other) - skip_own, device=device)
            if marks:
                same, lost = marks[0][rows, None] == marks[1], 1 - share[rows]
                total -= lost * kernel.mul_(same).sum(dim=1)
                pairs = pairs - lost * (same.count_nonzero(dim=1) - int(skip_own))
            means[rows] = total / pairs
        return means.cpu().numpy()

    @cached_property
    def own_kernel_means(self) -> np.ndarray:
        """`kernel_means` over the other vectors of this cloud."""
        return self.kernel_means(self, skip_own=True)


def twin_groups(
    sample: Texts, reference: Texts, seeds: tuple[Texts, Texts] = ((), ())
) -> Groups | None:
    """Labels that join the images of two sets by prompt; None unless two prompts are shared.

    A shared prompt gets as many labels as the set with fewer has images of it. So sets of equal
    prompts pair one to one, and few pairs are lost even where there are few prompts. Images that
    share one of the `seeds` too are the most alike, so they are the ones that pair.
    """
    shared = Counter(filter(None, sample)) & Counter(filter(None, reference))
    if len(shared) < 2:
        return None
    ids: dict[object, int] = defaultdict(count().__next__)
    ours, theirs = list(zip_longest(sample, seeds[0])), list(zip_longest(reference, seeds[1]))
    alike = {(prompt, seed): seed for prompt, seed in {*ours} & {*theirs} if seed}

    def label(draws: Sequence[tuple[str | None, str | None]]) -> Labels:
        sizes, seen, rows = Counter(prompt for prompt, _ in draws), Counter[str](), {}
        ranks = [(draw not in alike, alike.get(draw, "")) for draw in draws]
        for at in sorted(range(len(draws)), key=ranks.__getitem__):
            if (prompt := draws[at][0]) and (twins := shared[prompt]):
                weight = (1 - 1 / twins) * sizes[prompt] / max(sizes[prompt] - 1, 1)
                rows[at] = ids[prompt, seen[prompt] % twins], ids[prompt], weight
                seen[prompt] += 1
            else:
                rows[at] = ids[object()], ids[object()], 1.0
        return Labels(*map(np.array, zip(*(rows[at] for at in sorted(rows)), strict=True)))

    return label(ours), label(theirs)


def count_twins(sample: Cloud, reference: Cloud) -> int:
    """The pairs across two sets that are each other's nearest, if they are most; or else 0.

    Independent sets make such pairs no more often than chance, and less so the more they differ
    (Schilling, 1986). So an excess shows shared prompts that no file records.
    """
    if len(sample) + len(reference) > MAX_TWIN_SEARCH:
        return 0
    both = Cloud(torch.cat([sample.points, reference.points]).cpu().numpy(), sample.points.device)
    nearest = np.empty(len(both), np.int64)
    for rows, block in both.distances(both):
        block.diagonal(rows.start).fill_(torch.inf)
        nearest[rows] = block.argmin(dim=1).cpu().numpy()
    paired = np.flatnonzero(nearest[nearest] == np.arange(len(both)))
    ours = paired < len(sample)
    twins = int((ours & (nearest[paired] >= len(sample))).sum())
    if 2 * twins <= min(len(sample), len(reference)):
        return 0
    chance = 2 * ours.sum() * (~ours).sum() / (len(paired) * (len(paired) - 1))
    return twins if bdtrc(twins - 1, len(paired) // 2, chance) < 1e-3 else 0


def too_alike(sample: Cloud, reference: Cloud) -> bool:
    """Whether the kernel distance is further below zero than independent sets can put it.

    That shows a few prompts that both sets repeat, which `count_twins` cannot see.
    """
    ours, theirs = len(sample), len(reference)
    if min(ours, theirs) < 8 or ours + theirs > MAX_TWIN_SEARCH:  # too few give no error to go by
        return False
    distance = kernel_distance(sample, reference)
    # The error holds the reference fixed. Between equal distributions, this adds its share.
    spread = (distance.error or 0) * np.sqrt((1 + ours / theirs) / 2)
    return bool(distance.value < -5 * spread)


def kernel_distance(
    sample: Cloud, reference: Cloud, *, paired: bool = False, twins: Groups | None = None
) -> Estimate:
    """KID (Bińkowski et al., 2018): the unbiased MMD² under a cubic kernel. It can be negative.

    All pairs count. That is the value which the usual average over random subsets approaches.

    Args:
        paired: Whether vector i of both sets was drawn from one prompt. Those pairs are unusually
            alike, and only the cross term would hold them, so they are left out (Gretton et al.,
            2012, equation 4). The error then covers a fresh draw of both sets.
        twins: From `twin_groups`, for sets of any order and size. Pairs of one label are left out.
    """
    if paired:
        across = sample.kernel_means(reference, skip_own=True)
        back = reference.kernel_means(sample, skip_own=True)
        terms = sample.own_kernel_means + reference.own_kernel_means - across - back
        return Estimate(float(terms.mean()), 2 * terms)
    across = sample.kernel_means(reference, labels=twins and (twins[0].twin, twins[1].twin))
    if twins is None:
        within, theirs = sample.own_kernel_means, reference.own_kernel_means
    else:
        within, theirs = (
            one.kernel_means(one, skip_own=True, labels=(of.prompt, of.prompt), weight=of.weight)
            for one, of in zip((sample, reference), twins, strict=True)
        )
    value = within.mean() + theirs.mean() - 2 * across.mean()
    return Estimate(float(value), 2 * (within - across))


def precision_recall(sample: Cloud, reference: Cloud) -> tuple[Estimate, Estimate]:
    """The share of each set inside the other's neighbour balls (Kynkäänniemi et al., 2019)."""
    precise = torch.empty_like(sample.norms, dtype=torch.bool)
    covers = torch.zeros_like(reference.norms, dtype=torch.int64)
    owner = torch.zeros_like(covers)
    for rows, block in sample.distances(reference):
        precise[rows] = (block <= reference.radii).any(dim=1)
        inside = block <= sample.radii[rows, None]
        covers += inside.count_nonzero(dim=0)
        found, first = inside.max(dim=0)
        owner = torch.where(found, first + rows.start, owner)
    # Without an image, recall would lose the reference points that only its ball covers.
    alone = torch.bincount(owner[covers == 1], minlength=len(sample)).cpu().numpy()
    recall = Estimate(float((covers > 0).double().mean()), alone * len(sample) / len(reference))
    # That ignores how the other balls would grow, so near 0 or 1 it can exceed all the room left.
    if (error := recall.error or 0) > (room := min(recall.value, 1 - recall.value)):
        recall = Estimate(recall.value, alone * len(sample) / len(reference) * room / error)
    return Estimate.mean_of(precise.cpu().numpy()), recall
