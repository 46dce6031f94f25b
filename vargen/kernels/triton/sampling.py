"""Guidance, filters, the shared Gumbel noise and argmax in one launch, with nothing sorted."""

import triton
import triton.language as tl

from vargen.kernels.triton.noise import race
from vargen.kernels.triton.rows import (
    INFINITY,
    any_row,
    clamp,
    columns_from,
    forced,
    own_rows,
)


@triton.jit
def _keep(row, real, low, high, peak, limit, vocab, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """Forbid each code that has more than `limit` above it, in mass or else in number.

    The least logit to stay lies between the logits `low` and `high`. Each bisection moves one of
    them to another logit. Returns that edge, and the mass that stays.
    """
    above = tl.full(low.shape, 0.0, tl.float32)  # what lies above `high`
    while any_row(low < high):
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
        weights = tl.full((low.shape[0], BLOCK), 0.0, tl.float32)
        under, over = weights - INFINITY, weights + INFINITY
        for start in range(0, vocab, BLOCK):
            code = columns_from(start, BLOCK)
            x = tl.load(row + code, code < vocab, other=-INFINITY)
            weights += tl.where(x > pivot, tl.exp(x - peak) if BY_MASS else 1.0, 0.0)
            under = tl.where(x > pivot, under, tl.maximum(under, x))
            over = tl.where(x > pivot, tl.minimum(over, x), over)
        weight = tl.sum(weights, 1, keep_dims=True)
        falls = (low < high) & (weight <= limit)
        rises = (low < high) & ~falls
        above = tl.where(falls, weight, above)
        high = tl.where(falls, tl.max(under, 1, keep_dims=True), high)
        low = tl.where(rises, tl.min(over, 1, keep_dims=True), low)

    masses = tl.full((low.shape[0], BLOCK), 0.0, tl.float32)
    ties = tl.full(low.shape, 0, tl.int32)
    for start in range(0, vocab, BLOCK):
        code = columns_from(start, BLOCK)
        x = tl.load(row + code, code < vocab, other=-INFINITY)
        stays, mass = x >= low, tl.exp(x - peak)
        if BY_MASS:  # of codes that tie, the earlier ranks higher; top-k keeps them all
            tied = (x == low).to(tl.int32)
            earlier = ties + tl.cumsum(tied, 1) - tied
            stays &= (x > low) | (above + earlier * mass <= limit)
            ties += tl.sum(tied, 1, keep_dims=True)
        tl.store(row + code, tl.where(stays, x, -INFINITY), real & (code < vocab))
        masses += tl.where(stays, mass, 0.0)
    tl.debug_barrier()
    return low, tl.sum(masses, 1, keep_dims=True)


@triton.jit(
    do_not_specialize=[
        *("with_tokens", "with_guided", "with_p", "first_lane"),
        *("rows", "branches", "count", "length", "unit"),
    ]
)
def sample(
    raw, predicted, wanted, keys, noise_positions,
    guidance_scale, guided_until, temperatures, top_ks, top_ps, known, non_finite,
    tokens, guided, logits, p, with_tokens, with_guided, with_p,
    first_lane, rows, branches, count, length, unit, vocab,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each input's scores and token, from `raw` [lanes, branches, count, vocab].

    It works in `logits`. The other outputs are switched at run time, so that every method draws by
    the same machine code. An input that is not wanted is certain of code 0.
    """
    at, real = own_rows(rows, ROWS)
    lane, position = first_lane + at // count, tl.load(predicted + at)
    source, row = raw + (at // count * branches * count + at % count) * vocab, logits + at * vocab
    needed = real & (tl.load(wanted + at) != 0)
    applies = needed & (branches > 1) & (position <= tl.load(guided_until + lane))
    scale = tl.load(guidance_scale + lane * length + clamp(position, length - 1))
    temperature = tl.load(temperatures + lane)
    greedy, given = temperature == 0, forced(known, lane, position, length)
    certain = tl.where(given >= 0, given // unit % vocab, tl.where(needed, -1, 0))

    highest = tl.full((ROWS, BLOCK), -INFINITY, tl.float32)
    lowest, broken = -highest, tl.full((ROWS, BLOCK), 0, tl.int32)
    for start in range(0, vocab, BLOCK):
        code = columns_from(start, BLOCK)
        inside = code < vocab
        mixed = tl.load(source + code, needed & inside, other=0.0)
        plain = tl.load(source + count.to(tl.int64) * vocab + code, applies & inside, other=0.0)
        mixed = tl.where(applies, (mixed - plain) * scale + plain, mixed)
        x = tl.div_rn(mixed, tl.where(greedy, 1.0, temperature))
        sound = tl.abs(x) < INFINITY
        broken |= tl.where(sound, 0, 1)
        free = inside & (certain < 0) & sound
        # A logit that is not finite counts as 0, which is safe to sample until the host looks.
        fixed = tl.where(inside & ((certain < 0) | (code == certain)), 0.0, -INFINITY)
        x = tl.where(free, x, fixed)
        tl.store(
            guided + at * vocab + code,
            tl.where(free, mixed, fixed),
            real & inside & (with_guided != 0),
        )
        tl.store(row + code, x, real & inside)
        highest = tl.maximum(highest, x)
        lowest = tl.where(x > -INFINITY, tl.minimum(lowest, x), lowest)
    tl.store(non_finite + lane, 1, tl.max(broken, 1, keep_dims=True) != 0)
    tl.debug_barrier()

    # Greedy sampling is a top-p of 0, whose edge needs no search.
    peak, k = tl.max(highest, 1, keep_dims=True), tl.load(top_ks + lane)
    top_p = tl.where(greedy, 0.0, tl.load(top_ps + lane))
    edge = tl.where(greedy, peak, tl.min(lowest, 1, keep_dims=True))
    high = tl.where(k < vocab, peak, edge)
    edge, mass = _keep(row, real, edge, high, peak, (k - 1).to(tl.float32), vocab, False, BLOCK)
    if any_row(top_p < 1):
        high, limit = tl.where(top_p < 1, peak, edge), tl.where(top_p < 1, top_p * mass, INFINITY)
        _, left = _keep(row, real, edge, high, peak, limit, vocab, True, BLOCK)
        mass = tl.where(top_p < 1, left, mass)

    if with_tokens != 0:
        key, place = tl.load(keys + lane), tl.load(noise_positions + at)
        tl.store(tokens + at, race(row, key, place, vocab, False, BLOCK), real)
    if any_row(greedy | (with_p != 0)):
        for start in range(0, vocab, BLOCK):
            code = columns_from(start, BLOCK)
            inside = real & (code < vocab)
            gap = tl.load(row + code, inside, other=0.0) - peak
            tl.store(p + at * vocab + code, tl.exp(gap) / mass, inside & (with_p != 0))
            tl.store(row + code, gap, inside & greedy)
