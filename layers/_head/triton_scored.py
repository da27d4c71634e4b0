"""The head on the *scored* tokens alone: those with a target, which after a long prompt are few.

They move to the front, and each product stops at their count. Only the device knows it, so the host launches the same
kernels for every batch and never waits. cuBLAS takes its sizes from the host, so all three products are our own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layers._head.targets import NO_TARGET
from layers._head.triton_odds import losses_and_odds
from layers._kernels.products import COLUMNS, DEPTH, ROWS, dense
from layers._kernels.triton import ceil_div, launching_on


@triton.jit
def _move_rows(Source, From, Result, To, Factors, K: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source, result = row if From is None else tl.load(From + row), row if To is None else tl.load(To + row)
    factor = tl.load(Factors + row)
    x = tl.load(Source + source * K + columns, columns < tl.where(factor == 0, 0, K), 0.0)
    tl.store(Result + result * K + columns, x * factor, columns < K)


def _move_(result: Tensor, to: Tensor | None, source: Tensor, of: Tensor | None, factors: Tensor) -> None:
    """result[to] = source[of] * factors[:, None], where None is every row. A factor of 0 gives zeros, even for NaN."""
    width = source.shape[1]
    _move_rows[(len(factors),)](source, of, result, to, factors, width, triton.next_power_of_2(width))


@triton.jit(do_not_specialize=["M", "K"])
def _product(A, B, Out, Count, M, K, N: tl.constexpr, TRANSPOSED: tl.constexpr, ADDS: tl.constexpr):
    """A program for each tile. Neighbours share their part of A, which is far larger than the cache."""
    HEIGHT: tl.constexpr = A.block_shape[1] if TRANSPOSED else A.block_shape[0]
    WIDTH: tl.constexpr = B.block_shape[1]
    count, tile, across = tl.load(Count), tl.program_id(0), tl.cdiv(N, WIDTH)
    m, n = tile // across * HEIGHT, tile % across * WIDTH
    if TRANSPOSED:
        depth, wanted = count, count > 0 if ADDS else True
    else:
        depth, wanted = K, m < count
    if wanted:
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for k in range(0, depth, DEPTH):
            total = tl.dot(A.load([k, m]).T if TRANSPOSED else A.load([m, k]), B.load([k, n]), total)
        rows, columns = m + tl.arange(0, HEIGHT)[:, None], n + tl.arange(0, WIDTH)[None, :]
        At, inside = Out + rows.to(tl.int64) * N + columns, (rows < M) & (columns < N)
        if ADDS:  # no other program adds here, but this way none waits for a load
            tl.atomic_add(At, total, inside, sem="relaxed")
        else:
            tl.store(At, total, inside)


def _product_(out: Tensor, a: Tensor, b: Tensor, count: Tensor, transposed: bool = False, adds: bool = False) -> None:
    """out[:count] = a[:count] @ b, or if `transposed`, out = a[:count].T @ b[:count], in whole tiles."""
    (rows, columns), height, width, depth = out.shape, ROWS.value, COLUMNS.value, DEPTH.value
    if -columns % width >= height:  # narrow tiles then waste less
        height, width = width, height
    left = TensorDescriptor.from_tensor(a, [depth, height] if transposed else [height, depth])
    right = TensorDescriptor.from_tensor(b, [depth, width])
    start = _product[(ceil_div(rows, height) * ceil_div(columns, width),)]
    start(left, right, out, count, rows, len(b), columns, transposed, adds, num_warps=8, num_stages=4)


def on_scored_(
    losses: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor, parts: list[slice], *gradients: Tensor
) -> None:
    """Fills the losses [N], for hidden [N, D] and weight [V, D]. `parts` cut N into chunks.

    `gradients` are none, or weights [N] and two more to fill: dhidden [N, D], and float32 dweight [V or 0, D].
    """
    with launching_on(hidden.device):
        hidden, weight = dense(hidden), dense(weight)
        order = (targets == NO_TARGET).int().argsort(stable=True)
        for part in parts:
            tokens = order[part]
            own, rows = targets[tokens], hidden.new_empty(len(tokens), hidden.shape[1])
            count = (scored := own != NO_TARGET).sum(dtype=torch.int32)
            _move_(rows, None, hidden, tokens, scored.float())
            found = losses_and_odds(rows, weight, own, count, gradients[0][tokens] if gradients else None)
            losses.index_copy_(0, tokens, found[0])
            if gradients:
                (_, odds, factors), (_, dhidden, dweight) = found, gradients
                _product_(rows, odds, weight, count)  # `rows` serves three times, to save memory
                _move_(dhidden, tokens, rows, None, factors)
                if len(dweight):
                    _move_(rows, None, hidden, tokens, factors)
                    _product_(dweight, odds, rows, count, transposed=True, adds=part.start > 0)
                del odds
            del found, rows
