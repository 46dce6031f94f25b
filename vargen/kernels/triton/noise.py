"""The generator of `engine.noise`, and the Gumbel-max rule on it."""

import triton
import triton.language as tl

from vargen.kernels.triton.rows import INFINITY, columns_from

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
FIRST_FACTOR = tl.constexpr(0xBF58476D1CE4E5B9)
SECOND_FACTOR = tl.constexpr(0x94D049BB133111EB)
# Each `Purpose`, at its place in the counter.
ACCEPT, RESIDUAL, REDRAW = (tl.constexpr(purpose << 60) for purpose in (1, 2, 3))


@triton.jit
def _uniform(key, counter):
    z = key.to(tl.uint64) + counter.to(tl.uint64) * GOLDEN
    z = (z ^ (z >> 30)) * FIRST_FACTOR
    z = (z ^ (z >> 27)) * SECOND_FACTOR
    return tl.minimum(((z >> 1) | 1).to(tl.float32) * 2.0**-63, 1 - 2.0**-24)


@triton.jit
def fresh_uniform(keys, steps, lane, position, purpose):
    """`Noise.uniform`. A tree's branch is added to `purpose`."""
    counter = (tl.load(steps + lane) << 36) + (position << 20) + purpose
    return _uniform(tl.load(keys + lane), counter)


@triton.jit
def race(row, key, position, vocab, LOG: tl.constexpr, BLOCK: tl.constexpr):
    """The first best code under a position's shared noise. With `LOG`, `row` has probabilities."""
    best = tl.full((row.shape[0], BLOCK), -INFINITY, tl.float32)
    winners = tl.full(best.shape, 0, tl.int32)
    for start in range(0, vocab, BLOCK):
        code = columns_from(start, BLOCK)
        x = tl.load(row + code, code < vocab, other=0.0)
        if LOG:
            x = tl.log(x)
        uniform = _uniform(key, (position << 20) + code)
        # -log(1 - u), corrected for the rounding of 1 - u: the smallest u pick the rarest codes.
        rest = 1 - uniform
        taken = tl.where(rest == 1, 1.0, 1 - rest)
        x -= tl.log(tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / taken)))
        better = (code < vocab) & (x > best)
        best, winners = tl.where(better, x, best), tl.where(better, code, winners)
    leads = best == tl.max(best, 1, keep_dims=True)
    return tl.min(tl.where(leads, winners, vocab), 1, keep_dims=True).to(tl.int64)
