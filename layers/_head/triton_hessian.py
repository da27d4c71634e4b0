"""The cross-entropy's tangent, its gradient and that gradient's tangent, in one kernel that overwrites its inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._head.targets import NO_TARGET
from layers._kernels.triton import launching_on, tanh

_NO_TARGET = tl.constexpr(NO_TARGET)
_LANE = tl.constexpr(8)  # adjacent logits that one thread takes in one access


@triton.jit
def _load(Row, Tangent, at, inside, softcap):
    """In float32: the capped logits, their tangent, the cap's slope, and the tangent of that slope's logarithm."""
    x, tx = tl.load(Row + at, inside, 0.0).to(tl.float32), tl.load(Tangent + at, inside, 0.0).to(tl.float32)
    slope, bend = 1.0, 0.0
    if softcap is not None:
        t = tanh(x * (1 / softcap))
        slope, bend = 1 - t * t, t * tx * (-2 / softcap)
        x, tx = softcap * t, slope * tx
    return x, tx, slope, bend


@triton.jit(do_not_specialize=["vocab"])
def _hessian(Logits, Tangents, Targets, Weights, TWeights, TLosses, width, vocab, softcap, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    Row, Tangent, target = Logits + row * width, Tangents + row * width, tl.load(Targets + row)
    block = tl.arange(0, BLOCK // _LANE)[:, None] * _LANE + tl.arange(0, _LANE)[None, :]

    if target == _NO_TARGET:
        tl.store(TLosses + row, 0.0)
        if Weights is not None:
            for start in range(0, width, BLOCK):
                tl.store(Row + start + block, 0.0, start + block < width)
                tl.store(Tangent + start + block, 0.0, start + block < width)
        return

    # Each lane keeps its own maximum and sums, so that the loop has no barrier.
    tops = tl.full([BLOCK // _LANE], -3e38, tl.float32)
    totals, moments = tl.zeros([BLOCK // _LANE], tl.float32), tl.zeros([BLOCK // _LANE], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + block
        x, tx, _slope, _bend = _load(Row, Tangent, at, at < width, softcap)
        x, tx = tl.where(at < vocab, x, -float("inf")), tl.where(at < vocab, tx, 0.0)
        new = tl.maximum(tops, tl.max(x, 1))
        odds, shrink = tl.exp(x - new[:, None]), tl.exp(tops - new)
        tops, totals, moments = new, totals * shrink + tl.sum(odds, 1), moments * shrink + tl.sum(odds * tx, 1)
    top, known = tl.max(tops), (target >= 0) & (target < vocab)
    shares = tl.exp(tops - top)
    inverse_total = tl.where(known, 1 / tl.sum(totals * shares), float("nan"))
    mean = tl.sum(moments * shares) * inverse_total
    tl.store(TLosses + row, mean - _load(Row, Tangent, target, known, softcap)[1])

    if Weights is not None:
        tl.debug_barrier()  # the target's logit is read before any thread overwrites it
        weight, tweight, blocks = tl.load(Weights + row), tl.load(TWeights + row), tl.cdiv(width, BLOCK)
        for n in range(blocks):  # backwards, to start with what the cache has seen last
            columns = (blocks - 1 - n) * BLOCK + block
            y, ty, slope, bend = _load(Row, Tangent, columns, columns < width, softcap)
            p = tl.exp(y - top) * inverse_total
            error = p - (columns == target.to(tl.int32)).to(tl.float32)
            tgradient = (error * (tweight + weight * bend) + weight * p * (ty - mean)) * slope
            tl.store(Row + columns, error * weight * slope, columns < width)
            tl.store(Tangent + columns, tgradient, columns < width)


def tangents_(
    pair: Tensor, vocab: int, targets: Tensor, weights: Tensor | None, tweights: Tensor, softcap: float | None
) -> Tensor:
    """As `hessian_op.tangents_`. `pair` is contiguous, and its padding is overwritten too."""
    _, rows, width = pair.shape
    tlosses = pair.new_empty(rows, dtype=torch.float32)
    each = (x if x is None else x.contiguous() for x in (targets, weights, tweights))
    block, warps = (4096, 16) if width > 4096 else (1024, 4)
    with launching_on(pair.device):
        _hessian[(rows,)](pair[0], pair[1], *each, tlosses, width, vocab, softcap, block, num_warps=warps)
    return tlosses
