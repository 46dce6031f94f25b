"""What the kernels around the forward pass share.

Each works on `ROWS` rows at once, and goes along them `BLOCK` columns at a time. So a row's own
values are [ROWS, 1]. Rows past the end repeat the last one, and write nothing.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def own_rows(rows, ROWS: tl.constexpr):
    """This program's rows, and which of them exist."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(at, rows - 1), at < rows


@triton.jit
def columns_from(start, BLOCK: tl.constexpr):
    return start + tl.arange(0, BLOCK)[None, :]


@triton.jit
def any_row(holds):
    return tl.max(tl.max(holds.to(tl.int32), 1), 0) != 0


@triton.jit
def clamp(x, last):
    return tl.minimum(tl.maximum(x, 0), last)


@triton.jit
def flag(pointer, mask):
    return tl.load(pointer, mask, other=0) != 0


@triton.jit
def forced(known, lane, position, length):
    """The token that a position must take, or a negative number."""
    return tl.load(known + lane * (length + 1) + clamp(position, length))
