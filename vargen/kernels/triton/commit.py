"""A step's bookkeeping: which drafts stand, and the decoder's tokens and counts."""

import triton
import triton.language as tl

from vargen.kernels.triton.rows import clamp, columns_from, flag, forced, own_rows


@triton.jit
def add_in_place(totals, more, real):
    """Several threads may read one total, and all must do so before one writes it."""
    total = tl.load(totals) + more
    tl.debug_barrier()
    tl.store(totals, total, real)
    return total


@triton.jit(do_not_specialize=["rows", "count"])
def tally(steps, processed, running, active, rows, count, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lane, real = own_rows(rows, ROWS)
    fed = tl.full((ROWS, BLOCK), 0, tl.int32)
    for start in range(0, count, BLOCK):
        node = columns_from(start, BLOCK)
        fed += flag(active + lane * count + node, node < count).to(tl.int32)
    add_in_place(steps + lane, flag(running + lane, real).to(tl.int32), real)
    add_in_place(processed + lane, tl.sum(fed, 1, keep_dims=True), real)


@triton.jit
def _token(verdicts, predicted, known, lane, at, length):
    given = forced(known, lane, tl.load(predicted + at), length)
    return tl.where(given < 0, tl.load(verdicts + at), given)


@triton.jit(do_not_specialize=["rows", "count", "trees", "length"])
def accept(
    fed, active, parents, ancestors, predicted, verdicts, known, tokens, on_path,
    rows, count, trees, length, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`parents` and `ancestors` describe so many `trees`: one, or one for each lane."""
    at, real = own_rows(rows, ROWS)
    lane = at // count
    first, tree = lane * count, lane % trees * count
    failures = tl.full((ROWS, BLOCK), 0, tl.int32)
    for start in range(0, count, BLOCK):
        other = clamp(columns_from(start, BLOCK), count - 1)
        parent = clamp(tl.load(parents + tree + other), other)
        asked = _token(verdicts, predicted, known, lane, first + parent, length)
        agrees = (parent == other) | (tl.load(fed + first + other) == asked)
        holds = agrees & flag(active + first + other, real)
        on_way = flag(ancestors + (tree + at - first) * count + other, real)
        failures |= (on_way & ~holds).to(tl.int32)
    tl.store(tokens + at, _token(verdicts, predicted, known, lane, at, length), real)
    tl.store(on_path + at, tl.max(failures, 1, keep_dims=True) == 0, real)


@triton.jit(do_not_specialize=["rows", "count", "room"])
def commit(
    committed, settled, steps, positions, tokens, final, gained,
    rows, count, room, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, real = own_rows(rows, ROWS)
    total = tl.full((ROWS, BLOCK), 0, tl.int32)
    for start in range(0, count, BLOCK):
        node = columns_from(start, BLOCK)
        at = lane * count + node
        stands = flag(final + at, real & (node < count))
        cell = lane * room + clamp(tl.load(positions + at, stands, other=0), room - 1)
        tl.store(committed + cell, tl.load(tokens + at, stands), stands)
        tl.store(settled + cell, tl.load(steps + lane), stands)
        total += stands.to(tl.int32)
    tl.store(gained + lane, tl.sum(total, 1, keep_dims=True), real)


@triton.jit(do_not_specialize=["rows", "length"])
def advance(counts, running, gained, rows, length, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lane, real = own_rows(rows, ROWS)
    count = add_in_place(counts + lane, tl.load(gained + lane), real)
    tl.store(running + lane, 0, real & (count >= length))
