"""From a decoder's tokens and drafts to the inputs of a forward pass."""

import triton
import triton.language as tl

from vargen.kernels.triton.rows import clamp, columns_from, flag, forced, own_rows


@triton.jit(do_not_specialize=["rows", "nodes", "siblings", "length"])
def lay_out(
    committed, counts, known, parents, depths, ranks, ancestors, candidates, offered,
    tokens, positions, slots, active,
    rows, nodes, siblings, length, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`candidates` is None for a single node, and `offered` for any chain."""
    at, real = own_rows(rows, ROWS)
    lane, node = at // nodes, at % nodes
    root = tl.load(counts + lane) - 1
    position = root + tl.load(depths + node)
    token = tl.load(committed + lane * (length + 1) + clamp(root, length))
    if candidates is not None:
        draft = (lane * nodes + tl.load(parents + node)) * siblings + tl.load(ranks + node)
        given = forced(known, lane, position, length)
        token = tl.where(node == 0, token, tl.where(given < 0, tl.load(candidates + draft), given))
    is_active = position < length - 1
    if offered is not None:
        for start in range(1, nodes, BLOCK):
            other = clamp(columns_from(start, BLOCK), nodes - 1)
            rank = tl.load(ranks + other)
            place = (lane * nodes + tl.load(parents + other)) * siblings + rank
            free = forced(known, lane, root + tl.load(depths + other), length) < 0
            exists = tl.where(free, flag(offered + place, real), rank == 0)
            missing = flag(ancestors + node * nodes + other, real) & ~exists
            is_active &= tl.max(missing.to(tl.int32), 1, keep_dims=True) == 0
    tl.store(tokens + at, token, real)
    tl.store(positions + at, position, real)
    tl.store(slots + at, root + node, real)
    tl.store(active + at, is_active, real)


@triton.jit
def _slot(slots, positions, at, length):
    return clamp(tl.load(positions + at), length - 1) if slots is None else tl.load(slots + at)


@triton.jit
def _ancestor_slots(
    ancestors, slots, positions, first, start, count, length, last_slot, BLOCK: tl.constexpr
):
    """The slots of a block of a lane's inputs, and which of those the row of `ancestors` has."""
    other = clamp(columns_from(start, BLOCK), count - 1)
    slot = clamp(_slot(slots, positions, first + other, length), last_slot)
    return slot, tl.load(ancestors + other) != 0


@triton.jit(
    do_not_specialize=[
        *("first_lane", "rows", "branches", "count", "trees", "length", "stride", "columns"),
        *("code_count", "prefix", "image_slots", "head_size"),
    ]
)
def embed(
    codes, learned_positions, end_of_line,
    tokens, positions, slots, active, wanted, visible, written, ancestors,
    prompt_visible, in_use, image_rotation, vectors, conditions, condition_offsets, rotations,
    out_x, out_rotations, out_slots, out_visible, out_active, out_wanted, out_conditions,
    first_lane, rows, branches, count, trees, length, stride, columns,
    code_count, prefix, image_slots, head_size, width, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """By line: an `Embedder`, a `Feed`, the `Prompts` and the `Inputs`, which have the rows.

    A kernel cannot raise, so a code or slot that does not exist is fed as NaN. That stops the call.
    """
    row, real = own_rows(rows, ROWS)
    lane, sequence = row // count // branches, first_lane * branches + row // count
    at = lane * count + row % count
    used = tl.load(in_use + sequence) != 0
    is_active = used & (tl.load(active + at) != 0)
    token, position = tl.load(tokens + at), clamp(tl.load(positions + at), length - 1)
    asked = _slot(slots, positions, at, length)
    code, slot = clamp(token, code_count - 1), clamp(asked, image_slots - 1)
    wrong = is_active & ((code != token) | (slot != asked))
    turn = tl.load(image_rotation + sequence) + position
    tl.store(out_active + row, is_active, real)
    tl.store(out_wanted + row, used & (tl.load(wanted + at) != 0), real)
    tl.store(out_slots + row, prefix + slot, real)

    for start in range(0, width, BLOCK):
        channel = columns_from(start, BLOCK)
        inside = real & (channel < width)
        x = tl.load(codes + code * width + channel, inside).to(tl.float32)
        if end_of_line is not None:
            newline = tl.load(end_of_line + channel, channel < width).to(tl.float32)
            x = tl.where(position % stride >= columns, newline, x)
        if learned_positions is not None:
            x += tl.load(learned_positions + position * width + channel, inside).to(tl.float32)
        if vectors is not None:
            x += tl.load(vectors + (sequence * length + position) * width + channel, inside)
        tl.store(out_x + row * width + channel, tl.where(wrong, float("nan"), x), inside)
        if condition_offsets is not None:
            condition = tl.load(conditions + sequence * width + channel, inside)
            condition += tl.load(condition_offsets + turn * width + channel, inside)
            tl.store(out_conditions + row * width + channel, condition, inside)
    for start in range(0, head_size, BLOCK):
        channel = columns_from(start, BLOCK)
        inside = real & (channel < head_size)
        rotation = tl.load(rotations + turn * head_size + channel, inside)
        tl.store(out_rotations + row * head_size + channel, rotation, inside)

    shown, earliest = out_visible + row * (prefix + image_slots), slot
    if ancestors is not None:
        way = ancestors + (lane % trees * count + row % count) * count
        for start in range(0, count, BLOCK):
            theirs, seen = _ancestor_slots(
                way, slots, positions, lane * count, start, count, length, image_slots - 1, BLOCK
            )
            earliest = tl.minimum(earliest, tl.min(tl.where(seen, theirs, slot), 1, keep_dims=True))
    for start in range(0, prefix + image_slots, BLOCK):
        place = columns_from(start, BLOCK)
        cell = place - prefix
        in_image = real & (cell >= 0) & (cell < image_slots)
        if visible is not None:
            sees = flag(visible + at * image_slots + cell, in_image)
        else:
            sees = in_image & (cell < earliest)
            if written is not None:
                sees &= flag(written + lane * image_slots + cell, in_image)
            sees |= cell == slot
        sees |= flag(prompt_visible + sequence * prefix + place, real & (cell < 0))
        tl.store(shown + place, sees, real & (cell < image_slots))
    if ancestors is not None:
        tl.debug_barrier()
        for start in range(0, count, BLOCK):
            theirs, seen = _ancestor_slots(
                way, slots, positions, lane * count, start, count, length, image_slots - 1, BLOCK
            )
            tl.store(shown + prefix + theirs, 1, real & seen)
