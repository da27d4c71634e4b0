"""Which tiles a program visits, when the mask has a predicate.

`classify` evaluates the predicate wherever the intervals reach and marks each TILE × TILE square empty, partial or
full. `lists` turns each row (or column) of that table into [full count, partial count, full squares ..., ... partial
squares], with the partial ones filled in from the end.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._attention.triton_kernels.schedule import reach
from layers._attention.triton_kernels.scoring import Rule, holds, load_intervals, load_positions
from layers._triton import INTERPRETED, ceil_div

TILE = tl.constexpr(128)  # a multiple of every kernel's tile sizes
_PARTIAL, _FULL = tl.constexpr(1), tl.constexpr(2)
# A program takes a strip of squares a few queries at a time. Each thread then keeps its own keys, so what depends on
# the key alone is computed once and the loop has no barrier. The interpreter is slow by the step, not by the element.
_STRIP, _QUERIES = (2, 128) if INTERPRETED else (8, 4)


@triton.jit(do_not_specialize=["T", "S", "heads"])
def _classify(rule, Kinds, T, S, heads, PREDICATE: tl.constexpr, STRIP: tl.constexpr, QUERIES: tl.constexpr):
    rows, columns = tl.cdiv(T, TILE), tl.cdiv(S, TILE)
    strips = tl.cdiv(columns, STRIP)
    line, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    m, h, top = line // rows // heads, line // rows % heads, line % rows * TILE
    squares = strip * STRIP + tl.arange(0, STRIP)

    lo, hi = load_intervals(rule, m, top + tl.arange(0, TILE), T)
    first, last, shared_first, shared_last = reach(lo, hi)
    kinds = tl.zeros([STRIP], tl.int32)
    if (first < (strip + 1) * STRIP * TILE) & (last > strip * STRIP * TILE):
        k_pos = load_positions(rule.KeyPositions, m, strip * STRIP * TILE + tl.arange(0, STRIP * TILE), S)
        counts = tl.zeros([QUERIES, STRIP * TILE], tl.int32)
        for i in range(0, TILE, QUERIES):
            q_pos = load_positions(rule.QueryPositions, m, top + i + tl.arange(0, QUERIES), T)
            counts += holds(rule, m, h, q_pos[:, None], k_pos[None, :], PREDICATE).to(tl.int32)
        count = tl.sum(tl.sum(counts, 0).reshape(STRIP, TILE), 1)
        left, right = squares * TILE, (squares + 1) * TILE
        full = (count == TILE * TILE) & (shared_first <= left) & (shared_last >= right)
        kinds = tl.where((count > 0) & (first < right) & (last > left), tl.where(full, _FULL, _PARTIAL), 0)
    tl.store(Kinds + line.to(tl.int64) * columns + squares, kinds.to(tl.int8), squares < columns)


@triton.jit(do_not_specialize=["lines", "length", "per_line", "per_square"])
def _compact(Kinds, Lists, lines, length, per_line, per_square, BLOCK: tl.constexpr):
    line = tl.program_id(0).to(tl.int64)
    Kinds += line // lines * lines * length + line % lines * per_line
    Lists += line * (length + 2)
    full, partial = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, length, BLOCK):
        squares = start + tl.arange(0, BLOCK)
        kinds = tl.load(Kinds + squares.to(tl.int64) * per_square, squares < length, 0)
        is_full, is_partial = (kinds == _FULL).to(tl.int32), (kinds == _PARTIAL).to(tl.int32)
        tl.store(Lists + 1 + full + tl.cumsum(is_full, 0), squares, kinds == _FULL)
        tl.store(Lists + 2 + length - partial - tl.cumsum(is_partial, 0), squares, kinds == _PARTIAL)
        full += tl.sum(is_full)
        partial += tl.sum(is_partial)
    tl.store(Lists, full)
    tl.store(Lists + 1, partial)


def classify(rule: Rule, length: int, heads: int, predicate: Any) -> Tensor:
    """int8 [M * heads, query squares, key squares], over `length` keys. `heads` is 1 if the predicate ignores `h`."""
    M, T = rule.Lo.shape
    rows, columns = ceil_div(T, TILE.value), ceil_div(length, TILE.value)
    kinds = rule.Lo.new_empty(M * heads, rows, columns, dtype=torch.int8)
    mask = rule._replace(Slopes=None, softcap=None)
    grid = (M * heads * rows * ceil_div(columns, _STRIP),)
    _classify[grid](mask, kinds, T, length, heads, predicate, _STRIP, _QUERIES, num_warps=4, num_stages=1)
    return kinds


def lists(kinds: Tensor) -> Tensor:
    """int32 [tables, lines, 2 + length], from a table [tables, lines, length] or its transpose."""
    tables, lines, length = kinds.shape
    result = kinds.new_empty(tables, lines, 2 + length, dtype=torch.int32)
    _compact[(tables * lines,)](kinds, result, lines, length, kinds.stride(1), kinds.stride(2), 256, num_warps=2)
    return result


@triton.jit
def listed_walk(Lists, table, token, tokens, others, STEP: tl.constexpr):
    """(front, back, full, partial) for the line that holds `token`. The counts are in steps, as a walk's are."""
    length = tl.cdiv(others, TILE)
    Line = Lists + (table.to(tl.int64) * tl.cdiv(tokens, TILE) + token // TILE) * (length + 2)
    return Line + 2, Line + 1 + length, tl.load(Line) * (TILE // STEP), tl.load(Line + 1) * (TILE // STEP)


@triton.jit
def listed_step(walk, n, MASKED: tl.constexpr, STEP: tl.constexpr):
    """The first token of the walk's nth tile with the mask, or of its nth without."""
    entry = n // (TILE // STEP)
    square = tl.load(walk[1] - entry if MASKED else walk[0] + entry)
    return (square - entry) * TILE + n * STEP
