"""The corrector's work between its products, and the memory that it reads.

A row is a cell: one of the `count` positions after a lane's `counts` committed tokens. The tensors
that go by position are those of `engine/last_pass.py`.
"""

import triton
import triton.language as tl

from vargen.kernels.triton.commit import add_in_place
from vargen.kernels.triton.rows import clamp, columns_from, flag, own_rows

# As in `models/drafters/corrector.py`.
STATES, LEFT, PRESENT, EDGE_KINDS, REACHES = (tl.constexpr(x) for x in (5, 3, 5, 15, 8))
MAX_STATE = tl.constexpr(1e4)


@triton.jit
def _guided(conditional, gap, inside, guidance_scale, guided_until, lane, position, length):
    """As the logits of `position` are. The other branch lies `gap` values on, if there is one."""
    x, other = tl.load(conditional, inside), tl.load(conditional + gap, inside)
    scale = tl.load(guidance_scale + lane * length + clamp(position, length - 1))
    applies = (gap > 0) & (position <= tl.load(guided_until + lane))
    return tl.where(applies, (x - other) * scale + other, x)


@triton.jit(do_not_specialize=["rows", "count", "length", "branches", "sweeps"])
def read_states(
    states, counts, lasts, states_read, vectors, guidance_scale, guided_until,
    x, offered, wanted, passes,
    rows, count, length, branches, sweeps, width, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The input `x` of the context's product. It also says which cells get drafts, and counts."""
    at, real = own_rows(rows, ROWS)
    lane, node = at // count, at % count
    position, last = tl.minimum(tl.load(counts + lane) + node, length), tl.load(lasts + lane)
    drafted = (node < count - 1) & (position < length - 1)
    tl.store(offered + at, drafted, real)
    tl.store(wanted + at, real, real)
    add_in_place(passes + lane, sweeps, real & drafted & (node == 0))
    row = x + at * (STATES + (vectors is not None)) * width
    for start in range(0, width, BLOCK):
        column = columns_from(start, BLOCK)
        inside = real & (column < width)
        for k in tl.static_range(STATES):
            place = tl.minimum(tl.load(states_read + position * STATES + k), last)
            state = tl.load(states + (lane * (length + 1) + place) * width + column, inside)
            tl.store(row + k * width + column, state, inside)
        if vectors is not None:
            vector = vectors + (lane * branches * length + position - 1) * width + column
            gap = (branches - 1) * length * width
            guided = _guided(
                vector, gap, inside, guidance_scale, guided_until, lane, position, length
            )
            tl.store(row + STATES * width + column, guided, inside)


@triton.jit
def _copy_code(codes, token, out, real, rank, BLOCK: tl.constexpr):
    for start in range(0, rank, BLOCK):
        column = columns_from(start, BLOCK)
        inside = real & (column < rank)
        tl.store(out + column, tl.load(codes + token * rank + column, inside), inside)


@triton.jit(do_not_specialize=["rows", "count", "length"])
def read_tokens(
    tokens, fed, drafts, counts, lasts, tokens_read, edges, codes, kinds, context, x, residual,
    rows, count, length, vocab, rank, width, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The input `x` of a sweep's first product, and the `residual` that it adds to.

    `drafts` are the last sweep's, by cell. The first sweep has none.
    """
    at, real = own_rows(rows, ROWS)
    lane = at // count
    first, last, start_of_lane = tl.load(counts + lane), tl.load(lasts + lane), lane * (length + 1)
    position = tl.minimum(first + at % count, length)
    row, kind = x + at * (PRESENT + LEFT) * rank, at * 0 + EDGE_KINDS + REACHES
    for k in tl.static_range(PRESENT):
        place = tl.load(tokens_read + position * PRESENT + k)
        token = tl.load(tokens + start_of_lane + tl.minimum(place, last))
        if drafts is not None:
            draft = tl.load(drafts + lane * count + clamp(place - first, count - 1))
            token = tl.where(place < first, token, draft)
        _copy_code(codes, clamp(token, vocab - 1), row + k * rank, real, rank, BLOCK)
        if k < LEFT:
            place = tl.load(tokens_read + tl.minimum(position, last) * PRESENT + k)
            before = tl.load(fed + start_of_lane + place)
            out = row + (PRESENT + k) * rank
            _copy_code(codes, clamp(before, vocab - 1), out, real, rank, BLOCK)
            kind += (token != before).to(tl.int64) << k
    edge, reach = tl.load(edges + position), EDGE_KINDS + clamp(position - last, REACHES - 1)
    for start in range(0, width, BLOCK):
        column = columns_from(start, BLOCK)
        inside = real & (column < width)
        total = tl.load(context + at * width + column, inside)
        total += tl.load(kinds + edge * width + column, inside)
        total += tl.load(kinds + reach * width + column, inside)
        total += tl.load(kinds + kind * width + column, inside)
        tl.store(residual + at * width + column, total, inside)


@triton.jit(do_not_specialize=["rows", "count", "length"])
def blend(
    x, gates, states, counts, lasts, out,
    rows, count, length, width, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Mix each cell's `x` with its stale state. The result is finite, whatever has overflowed."""
    at, real = own_rows(rows, ROWS)
    lane = at // count
    place = tl.minimum(tl.load(counts + lane) + at % count, tl.load(lasts + lane))
    for start in range(0, width, BLOCK):
        column = columns_from(start, BLOCK)
        inside = real & (column < width)
        stale = tl.load(states + (lane * (length + 1) + place) * width + column, inside)
        gate = tl.load(gates + at * width + column, inside)
        take = 0.5 + 0.5 * gate / (1 + tl.abs(gate))
        state = stale + take * (tl.load(x + at * width + column, inside) - stale)
        tl.store(out + at * width + column, tl.where(tl.abs(state) < MAX_STATE, state, 0.0), inside)


@triton.jit(do_not_specialize=["rows", "count", "trees", "length", "branches"])
def keep(
    states, tokens, fed, lasts, hidden, inputs, positions, chosen, active, on_path, on_spine,
    guidance_scale, guided_until,
    rows, count, trees, length, branches, width, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`Operations.keep`; a row is an input here. `on_spine` is for so many `trees`."""
    at, real = own_rows(rows, ROWS)
    lane, node = at // count, at % count
    position, tree = clamp(tl.load(positions + at) + 1, length), lane % trees * count
    furthest, taken = tl.full((ROWS, BLOCK), 0, tl.int64), tl.full((ROWS, BLOCK), 0, tl.int32)
    for start in range(0, count, BLOCK):
        other = columns_from(start, BLOCK)
        exists, its = real & (other < count), lane * count + other
        theirs, stands = tl.load(positions + its, exists, other=0) + 1, flag(on_path + its, exists)
        kept = stands | (flag(on_spine + tree + other, exists) & flag(active + its, exists))
        furthest = tl.maximum(furthest, tl.where(kept, theirs, 0))
        taken |= (stands & (theirs == position)).to(tl.int32)
    tl.store(lasts + lane, clamp(tl.max(furthest, 1, keep_dims=True), length), real & (node == 0))
    spine = flag(on_spine + tree + node, real) & flag(active + at, real) & (position > 0)
    place = lane * (length + 1) + position
    tl.store(fed + place - 1, tl.load(inputs + at), spine)
    tl.store(tokens + place, tl.load(chosen + at), spine)
    writes = flag(on_path + at, real) | (spine & (tl.max(taken, 1, keep_dims=True) == 0))
    for start in range(0, width, BLOCK):
        column = columns_from(start, BLOCK)
        inside = writes & (column < width)
        state = hidden + (lane * branches * count + node) * width + column
        gap = (branches - 1) * count * width
        guided = _guided(state, gap, inside, guidance_scale, guided_until, lane, position, length)
        tl.store(states + place * width + column, guided, inside)
