"""A few rows times up to three matrices, in one launch. As in decoding, the time is that of reading the matrices.

cuBLAS takes a launch for each, and with a small matrix most multiprocessors have nothing to do.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from layers._kernels.triton import ceil_div, launching_on


class Tiling(NamedTuple):
    outputs: int  # rows of a matrix in one program
    depth: int  # their columns in one step
    warps: int
    stages: int


@triton.jit
def _tile(X, rows, count, start, K: tl.constexpr, DEPTH: tl.constexpr):
    columns = start + tl.arange(0, DEPTH)[None, :]
    wanted = rows[:, None] < count
    if K % DEPTH:
        wanted &= columns < K
    return tl.load(X + rows[:, None].to(tl.int64) * K + columns, wanted, 0.0)


@triton.jit
def _block(X, W, Out, block, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    outputs = block * T.outputs + tl.arange(0, T.outputs)
    if M == 1:  # the tensor cores would take 16 rows, by way of shared memory
        sums = tl.full([T.outputs, T.depth], 0, tl.float32)
        for start in range(0, K, T.depth):
            x = _tile(X, tl.arange(0, 1), 1, start, K, T.depth)
            sums += _tile(W, outputs, N, start, K, T.depth).to(tl.float32) * x.to(tl.float32)
        tl.store(Out + outputs, tl.sum(sums, 1).to(Out.dtype.element_ty), outputs < N)
    else:
        rows = tl.arange(0, 16 if M <= 16 else 32 if M <= 32 else 64)
        sums = tl.full([rows.shape[0], T.outputs], 0, tl.float32)
        for start in range(0, K, T.depth):
            sums = tl.dot(_tile(X, rows, M, start, K, T.depth), _tile(W, outputs, N, start, K, T.depth).T, sums)
        wanted = (rows[:, None] < M) & (outputs[None, :] < N)
        tl.store(Out + rows[:, None] * N + outputs[None, :], sums.to(Out.dtype.element_ty), wanted)


@triton.jit
def _thin_products(X, Ws, Outs, M: tl.constexpr, WIDTHS: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    block = tl.program_id(0)
    for i in tl.static_range(len(Ws)):
        blocks = (WIDTHS[i] + T.outputs - 1) // T.outputs
        if block >= 0 and block < blocks:
            _block(X, Ws[i], Outs[i], block, M, WIDTHS[i], K, T)
        block -= blocks


def tiling_for(rows: int, outputs: int, depth: int) -> Tiling:
    """The quickest of those timed on an H200, at Llama's shapes of 1B and 8B."""
    most = max(1 << (depth - 1).bit_length(), 16)
    if rows == 1:
        return Tiling(1, min(2048, most), 4, 1)
    each, stages = (32, 5) if outputs < 4096 else (64, 5) if outputs < 12288 else (128, 4)
    return Tiling(each, min(128, most), 4, stages)


def products(x: Tensor, matrices: list[Tensor]) -> list[Tensor]:
    """x [M, K] and matrices [N, K] -> each x @ matrix.T. M is at most 64."""
    (rows, depth), widths = x.shape, tuple(map(len, matrices))
    outs, tiling = tuple(x.new_empty(rows, width) for width in widths), tiling_for(rows, sum(widths), depth)
    tensors = x.contiguous(), tuple(w.contiguous() for w in matrices), outs
    with launching_on(x.device):
        start = _thin_products[(sum(ceil_div(width, tiling.outputs) for width in widths),)]
        start(*tensors, rows, widths, depth, tiling, num_warps=tiling.warps, num_stages=tiling.stages)
    return list(outs)
