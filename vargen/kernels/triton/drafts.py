"""Jacobi drafts, and rejection sampling. `engine.backends.operations` says what each does."""

import triton
import triton.language as tl

from vargen.kernels.triton.noise import ACCEPT, REDRAW, RESIDUAL, fresh_uniform, race
from vargen.kernels.triton.rows import any_row, clamp, columns_from, flag, own_rows

RANDOM, REPEAT, SAMPLE = map(tl.constexpr, range(3))  # the `GUESSES` of `engine.jacobi`


@triton.jit
def _weights(p, q, rejected, code, vocab):
    """What q leaves of p where a draft was `rejected`, and elsewhere p."""
    taken = tl.load(q + code, rejected & (code < vocab), other=0.0)
    return tl.maximum(tl.load(p + code, code < vocab, other=0.0) - taken, 0.0)


@triton.jit
def _mass(p, q, rejected, without, vocab, BLOCK: tl.constexpr):
    """The sum of `_weights`, but for the code `without`."""
    sums = tl.full((p.shape[0], BLOCK), 0.0, tl.float32)
    for start in range(0, vocab, BLOCK):
        code = columns_from(start, BLOCK)
        sums += tl.where(code == without, 0.0, _weights(p, q, rejected, code, vocab))
    return tl.sum(sums, 1, keep_dims=True)


@triton.jit
def _draw(p, q, rejected, uniform, vocab, BLOCK: tl.constexpr):
    """Sample from `_weights`. If rounding carries the target past the end, the last code has it."""
    left = uniform * _mass(p, q, rejected, -1, vocab, BLOCK)
    first = tl.full((p.shape[0], BLOCK), 0, tl.int32) + vocab
    last = tl.full(first.shape, 0, tl.int32)
    for start in range(0, vocab, BLOCK):
        code = columns_from(start, BLOCK)
        weights = _weights(p, q, rejected, code, vocab)
        # A parallel running sum can creep up across a zero weight, which must never be drawn.
        reaches = (weights > 0) & (tl.cumsum(weights, 1) >= left)
        first = tl.where(reaches, tl.minimum(first, code), first)
        last = tl.where(weights > 0, code, last)
        left -= tl.sum(weights, 1, keep_dims=True)
    found = tl.minimum(tl.min(first, 1, keep_dims=True), tl.max(last, 1, keep_dims=True))
    return found.to(tl.int64)


@triton.jit(do_not_specialize=["rows", "count", "siblings", "rank"])
def verify(
    p, q, candidates, offered, drawn, chance, earlier_token, earlier_unbiased,
    target_token, positions, keys, steps, token, unbiased, next_p, next_q,
    rows, count, siblings, rank, vocab, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The `earlier` verdicts are None at the first rank, and `next_p` and `next_q` at the last."""
    at, real = own_rows(rows, ROWS)
    lane, position = at // count, tl.load(positions + at)
    p_row, q_row = p + at * vocab, q + at * vocab
    draft = tl.load(candidates + at * siblings + rank)
    tested = flag(offered + at * siblings + rank, real) & (draft >= 0) & (draft < vocab)
    strict = tl.div_rn(
        tl.load(p_row + draft, tested, other=0.0), tl.load(q_row + draft, tested, other=1.0)
    )
    relaxed = strict
    if chance is not None:
        relaxed = tl.where(flag(drawn + at, real), tl.load(chance + at), strict)
    luck = fresh_uniform(keys, steps, lane, position, (rank.to(tl.int64) << 52) + ACCEPT)
    bent = tl.where(tested & (luck < relaxed), draft, -1)
    fair = tl.where(tested & (luck < strict), draft, -1)
    if earlier_token is not None:
        bent_before, fair_before = tl.load(earlier_token + at), tl.load(earlier_unbiased + at)
        bent = tl.where(bent_before < 0, bent, bent_before)
        fair = tl.where(fair_before < 0, fair, fair_before)

    never = at < 0
    if next_p is not None:
        mass = _mass(p_row, q_row, tested, -1, vocab, BLOCK)
        rejected = tested & (mass > 0)  # rounding can empty the residual
        others = _mass(q_row, q_row, never, draft, vocab, BLOCK)
        for start in range(0, vocab, BLOCK):
            code = columns_from(start, BLOCK)
            inside = real & (code < vocab)
            residual = _weights(p_row, q_row, rejected, code, vocab)
            rest = tl.where(code == draft, 0.0, _weights(q_row, q_row, never, code, vocab))
            tl.store(next_p + at * vocab + code, residual / tl.where(rejected, mass, 1.0), inside)
            tl.store(next_q + at * vocab + code, rest / others, inside)
    else:
        other, drafted = tl.load(target_token + at), flag(offered + at * siblings, real)
        if any_row(drafted & ((bent < 0) | (fair < 0))):
            rejected = tested & (_mass(p_row, q_row, tested, -1, vocab, BLOCK) > 0)
            uniform = fresh_uniform(keys, steps, lane, position, RESIDUAL)
            other = tl.where(drafted, _draw(p_row, q_row, rejected, uniform, vocab, BLOCK), other)
        bent, fair = tl.where(bent < 0, other, bent), tl.where(fair < 0, other, fair)
    tl.store(token + at, bent, real)
    tl.store(unbiased + at, fair, real)


@triton.jit
def _live(positions, live, at, among, length):
    """The positions of some inputs, and which of those `among` them the step predicts."""
    position = tl.load(positions + at, among, other=-1)
    is_live = (position >= 0) & (position < length)
    if live is not None:
        is_live &= flag(live + at, among)
    return position, is_live


@triton.jit(
    do_not_specialize=[
        *("rows", "count", "length", "ring"),
        *("window", "stride", "columns", "kind", "distance"),
    ]
)
def guess(
    tokens, drafted, draft_probs, positions, live, keys, candidates, offered, drawn, q,
    rows, count, length, ring, window, stride, columns, kind, distance, vocab,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The first three are a `JacobiDrafts`'s, and `kind` is its `guess`. `q` may be None."""
    at, real = own_rows(rows, ROWS)
    lane, run = at // count, at - at % window
    cells = lane * (length + 1)
    position, is_live = _live(positions, live, at, real, length)
    has_draft = flag(drafted + cells + position, is_live)

    source = tl.full((ROWS, 1), -1, tl.int64)  # as in `JacobiDrafts.neighbours`
    if kind != RANDOM:
        last = tl.load(positions + run) - 1
        for start in range(0, window, BLOCK):
            place = columns_from(start, BLOCK)
            peer, peer_live = _live(positions, live, run + place, real & (place < window), length)
            last += tl.sum(flag(drafted + cells + peer, peer_live).to(tl.int32), 1, keep_dims=True)
        source = position - (tl.maximum(position - last, 0) + distance - 1) // distance * distance
        source -= ((distance == 1) & (source % stride >= columns)).to(tl.int64)
    ends_line = clamp(position, length) % stride >= columns
    usable = ~ends_line & flag(drafted + cells + clamp(source, length - 1), source >= 0)
    source = tl.where(has_draft, position, clamp(source, length - 1))
    repeats = ~has_draft & usable & (kind == REPEAT)
    # After the ring come the uniform row and the certain one.
    slot = tl.where(has_draft | usable, source % ring, ring + ends_line.to(tl.int64))
    row = draft_probs + (lane * (ring + 3) + slot) * vocab

    token = tl.load(tokens + cells + source)
    if any_row(real & ~has_draft & ~repeats):
        found = race(row, tl.load(keys + lane), position, vocab, True, BLOCK)
        token = tl.where(has_draft | repeats, token, found)
    tl.store(candidates + at, token, real)
    tl.store(offered + at, has_draft | (is_live & (at - run < window - 1)), real)
    tl.store(drawn + at, has_draft, real)
    if q is not None:
        for start in range(0, vocab, BLOCK):
            code = columns_from(start, BLOCK)
            inside = real & (code < vocab)
            probs = tl.where(repeats, (code == token).to(tl.float32), tl.load(row + code, inside))
            tl.store(q + at * vocab + code, probs, inside)


@triton.jit(do_not_specialize=["rows", "count", "length", "ring", "nodes"])
def redraw(
    tokens, drafted, draft_probs, positions, live, keys, steps, p, chosen,
    rows, count, length, ring, nodes, vocab, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`p` and `chosen` have `nodes` inputs a lane. With no `chosen` tokens, it draws them."""
    at, real = own_rows(rows, ROWS)
    lane = at // count
    position, is_live = _live(positions, live, at, real, length)
    node, cell = lane * nodes + at % count, lane * (length + 1) + position
    p_row, row = p + node * vocab, draft_probs + (lane * (ring + 3) + position % ring) * vocab
    if chosen is None:
        uniform = fresh_uniform(keys, steps, lane, position, REDRAW)
        token = _draw(p_row, p_row, at < 0, uniform, vocab, BLOCK)
    else:
        token = tl.load(chosen + node)
    tl.store(tokens + cell, token, is_live)
    tl.store(drafted + cell, 1, is_live)
    for start in range(0, vocab, BLOCK):
        code = columns_from(start, BLOCK)
        inside = is_live & (code < vocab)
        tl.store(row + code, tl.load(p_row + code, inside), inside)
