"""torch's elementwise operations where Triton's differ or are missing. Generated functions call these."""

import triton
import triton.language as tl

from layers._kernels.triton import tanh as tanh32  # noqa: F401


@triton.jit
def index(i, size):
    i = tl.minimum(tl.maximum(i, -size), size - 1)
    return tl.where(i < 0, i + size, i).to(tl.int64)


@triton.jit
def remainder(a, b):
    """With the sign of `b`. Triton's `%` and `//` round towards zero, as C's do."""
    r = a % b
    return tl.where((r != 0) & ((r < 0) != (b < 0)), r + b, r)


@triton.jit
def floor_divide(a, b):
    r = a % b
    return a // b - ((r != 0) & ((r < 0) != (b < 0))).to(a.dtype)


@triton.jit
def round_to_even(x):
    below = tl.floor(x)
    odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & odd), below + 1, below)


@triton.jit
def float_floor_divide(a, b):
    return tl.where(b == 0, a / b, round_to_even((a - remainder(a, b)) / b))


@triton.jit
def integer_power(base, exponent, BITS: tl.constexpr):
    """By squaring, for exponents of at most BITS bits."""
    result, square = tl.full([], 1, base.dtype), base
    for bit in tl.static_range(BITS):
        result *= tl.where((exponent >> bit) & 1 != 0, square, 1)
        square *= square
    return tl.where((exponent < 0) & (tl.abs(base) != 1), 0, result)


@triton.jit
def float_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)  # the interpreter cannot broadcast a scalar comparison
    size = tl.where((exponent == 0) | (tl.abs(base) == 1), 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    signed = tl.where(tl.floor(exponent * 0.5) * 2 != exponent, -size, size)
    return tl.where(base < 0, tl.where(tl.floor(exponent) == exponent, signed, float("nan")), size)


@triton.jit
def tanh(x):
    """For float64, where the closed form is good enough down to the point at which tanh(x) = x - x³/3."""
    return tl.where(tl.abs(x) < 1e-3, x - x * x * x / 3, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def shift_left(a, b):
    inside = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    return tl.where(inside, a << tl.where(inside, b, 0), 0)


@triton.jit
def shift_right(a, b):
    inside = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    return a >> tl.where(inside, b, a.dtype.primitive_bitwidth - 1)


@triton.jit
def share_of_larger(a, b):
    """The derivative of maximum(a, b) for a."""
    return tl.where(a == b, 0.5, (a > b).to(tl.float32))


@triton.jit
def over(a, b):
    """a / b, or zero where b is, as in torch's derivatives."""
    return tl.where(b == 0, 0.0, a / b)


@triton.jit
def times(ds, derivative):
    """Zero for a masked pair, where a score's derivative may be infinite."""
    return tl.where(ds == 0, 0.0, ds * derivative)


@triton.jit
def add_at(Total, at, tile, BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr):
    """Total[at] += tile [queries, keys]. Atomics on one address take turns, so such terms are summed first."""
    if BY_QUERY and BY_KEY:
        first = tl.min(at)
        if first == tl.max(at):  # as in most tiles, for a bias whose distances are clamped or put into buckets
            tl.atomic_add(Total + first, tl.sum(tile), sem="relaxed")
        else:
            tl.atomic_add(Total + at, tile, tile != 0, sem="relaxed")
    elif BY_QUERY or BY_KEY:
        tl.atomic_add(Total + at, tl.sum(tile, 1 if BY_QUERY else 0, keep_dims=True), sem="relaxed")
    else:
        tl.atomic_add(Total + at, tl.sum(tile), sem="relaxed")
