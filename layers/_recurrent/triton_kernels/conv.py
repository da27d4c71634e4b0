"""The short convolution and its SiLU, in one pass over memory for the value and one for the gradient.

A program takes some channels through a span of tokens, one token at a time, and keeps the last few in registers.
depth is [B, T] and x is [B, T, C]. taps [B, W + 1, C] holds, in float32, the weight of the token itself, those of the
tokens before it from the nearest on, and the bias.
"""

# mypy: disable-error-code="assignment"
# Triton builds its tuples an item at a time, and takes no annotation for them.
import triton
import triton.language as tl
from torch import Tensor

from layers._kernels.triton import ceil_div, launching_on
from layers._recurrent.sizes import CONV_SPAN

FORWARD, BACKWARD = (512, 2, 4), (256, 2, 4)  # channels, warps, and tokens being loaded at once


@triton.jit
def _place(T, C: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr):
    """The program's row, first token and channels."""
    span, block = tl.program_id(0) // tl.cdiv(C, BLOCK), tl.program_id(0) % tl.cdiv(C, BLOCK)
    spans = tl.cdiv(T, SPAN)
    return (span // spans).to(tl.int64), (span % spans).to(tl.int64) * SPAN, block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _if(wanted, channels, C: tl.constexpr):
    """The mask of a token's channels."""
    return channels < tl.where(wanted, C, 0)


@triton.jit
def _start(X, Taps, first, stride, channels, C: tl.constexpr, W: tl.constexpr):
    """The taps, and the W - 1 tokens before the first."""
    taps, earlier = (), ()
    for n in tl.static_range(W + 1):
        taps += (tl.load(Taps + n * C, channels < C, 0.0),)
    for n in tl.static_range(1, W):
        earlier += (tl.load(X + (first - n) * stride, _if(first >= n, channels, C), 0.0).to(tl.float32),)
    return taps, earlier


@triton.jit
def _step(x, earlier, depth, taps, W: tl.constexpr):
    """The sum before the activation; its W tokens, with zeros for another document's; and the next `earlier`."""
    total, seen, later = taps[W] + taps[0] * x, (x,), ()
    for n in tl.static_range(1, W):
        seen += (tl.where(depth >= n, earlier[n - 1], 0.0),)
        later += (seen[n - 1],)
        total += taps[n] * seen[n]
    return total, seen, later


@triton.jit(do_not_specialize=["T"])
def convolve(
    Depth, X, Taps, Y, T, row_stride, stride,
    C: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    row, first, channels = _place(T, C, SPAN, BLOCK)
    X, inside = X + row * row_stride + channels, channels < C
    taps, earlier = _start(X, Taps + row * (W + 1) * C + channels, first, stride, channels, C, W)
    for t in tl.range(first, tl.minimum(first + SPAN, T), num_stages=AHEAD):
        x = tl.load(X + t * stride, inside, 0.0).to(tl.float32)
        y, _, earlier = _step(x, earlier, tl.load(Depth + row * T + t), taps, W)
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(Y + (row * T + t) * C + channels, y, inside)


@triton.jit(do_not_specialize=["T"])
def convolve_back(
    Depth, X, Taps, DY, DX, DTaps, T, row_stride, stride,
    C: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """A token's gradient is whole once the next W - 1 have added their parts, so the walk goes past the span."""
    row, first, channels = _place(T, C, SPAN, BLOCK)
    X, inside, zeros = X + row * row_stride + channels, channels < C, tl.zeros([BLOCK], tl.float32)
    taps, earlier = _start(X, Taps + row * (W + 1) * C + channels, first, stride, channels, C, W)
    end, dtaps, pending = tl.minimum(first + SPAN, T), (), ()
    for _n in tl.static_range(W + 1):
        dtaps += (zeros,)
    for _n in tl.static_range(W - 1):
        pending += (zeros,)
    for t in tl.range(first, end + W - 1, num_stages=AHEAD):
        x, depth = tl.load(X + t * stride, _if(t < T, channels, C), 0.0), tl.load(Depth + row * T + t, t < T, 0)
        total, seen, earlier = _step(x.to(tl.float32), earlier, depth, taps, W)
        d = tl.load(DY + (row * T + t) * C + channels, _if(t < T, channels, C), 0.0).to(tl.float32)
        if SILU:
            share = tl.sigmoid(total)
            d *= share + share * total * (1 - share)
        dx, parts, sums = taps[0] * d, (), ()
        for n in tl.static_range(1, W):
            parts += (dx,)
            dx = pending[n - 1] + tl.where(depth >= n, taps[n] * d, 0.0)
        tl.store(DX + (row * T + t - (W - 1)) * C + channels, dx, _if(t - (W - 1) >= first, channels, C))
        own = tl.where(t < end, d, 0.0)
        for n in tl.static_range(W):
            sums += (dtaps[n] + own * seen[n],)
        pending, dtaps = parts, sums + (dtaps[W] + own,)  # noqa: RUF005
    for n in tl.static_range(W + 1):
        tl.store(DTaps + ((row * tl.cdiv(T, SPAN) + first // SPAN) * (W + 1) + n) * C + channels, dtaps[n], inside)


def _launch(
    kernel: triton.JITFunction,
    tiling: tuple[int, ...],
    silu: bool,
    depth: Tensor,
    x: Tensor,
    taps: Tensor,
    *rest: Tensor,
) -> None:
    (rows, length, channels), (block, warps, ahead) = x.shape, tiling
    x = x if x.stride(2) == 1 else x.contiguous()
    start = kernel[(rows * ceil_div(length, CONV_SPAN) * ceil_div(channels, block),)]
    sizes = length, *x.stride()[:2], channels, taps.shape[1] - 1, silu, CONV_SPAN, block, ahead
    with launching_on(x.device):
        start(depth.contiguous(), x, taps.contiguous(), *rest, *sizes, num_warps=warps)


def forward(depth: Tensor, x: Tensor, taps: Tensor, silu: bool) -> Tensor:
    _launch(convolve, FORWARD, silu, depth, x, taps, y := x.new_empty(x.shape))
    return y


def backward(depth: Tensor, x: Tensor, taps: Tensor, dy: Tensor, silu: bool) -> tuple[Tensor, Tensor]:
    """The gradients of x and taps."""
    dx, parts = x.new_empty(x.shape), taps.new_empty(len(x), ceil_div(x.shape[1], CONV_SPAN), *taps.shape[1:])
    _launch(convolve_back, BACKWARD, silu, depth, x, taps, dy.contiguous(), dx, parts)
    return dx, parts.sum(1)
