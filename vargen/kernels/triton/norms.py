"""Kernels that give each token a program of its own."""

import triton
import triton.language as tl


@triton.jit
def _norm(y, weight, bias, channel, width, eps):
    """With `bias` a LayerNorm, and otherwise an RMSNorm. `y` is 0 beyond the width."""
    inside = channel < width
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 0) / width, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 0) / width + eps) * tl.load(weight + channel, inside)
    if bias is not None:
        y += tl.load(bias + channel, inside)
    return y


@triton.jit(do_not_specialize=["share"])
def normalise(
    x, weight, bias, modulation, modulation_bias, residual, next_weight, next_bias, narrow, wide,
    width, eps, share, modulation_stride, BLOCK: tl.constexpr,
):  # fmt: skip
    """residual + norm(x) * (1 + scale) + shift, stored as `narrow`, as `wide`, or as both.

    A row of `modulation` starts with the scale and the shift of `share` tokens. With `next_weight`,
    `narrow` passes through that norm too, which opens the next block.
    """
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    inside, place = channel < width, token * width + channel
    y = _norm(tl.load(x + place, inside, other=0.0), weight, bias, channel, width, eps)
    if modulation is not None:
        own = modulation + token // share * modulation_stride + channel
        common = modulation_bias + channel
        y *= 1 + (tl.load(own, inside) + tl.load(common, inside))
        y += tl.load(own + width, inside) + tl.load(common + width, inside)
    if residual is not None:
        y += tl.load(residual + place, inside)
    if wide is not None:
        tl.store(wide + place, y, inside)
    if next_weight is not None:
        y = _norm(tl.where(inside, y, 0.0), next_weight, next_bias, channel, width, eps)
    if narrow is not None:
        tl.store(narrow + place, y, inside)


@triton.jit
def silu(x, out, width, BLOCK: tl.constexpr):
    """What the modulation's matrices read."""
    channel = tl.arange(0, BLOCK)
    inside, place = channel < width, tl.program_id(0).to(tl.int64) * width + channel
    y = tl.load(x + place, inside, other=0.0)
    tl.store(out + place, y / (1 + tl.exp(tl.minimum(-y, 88.0))), inside)
