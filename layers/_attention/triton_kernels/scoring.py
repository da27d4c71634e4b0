"""From products q.k to masked scores, for one tile.

Queries and keys come as vectors that broadcast against each other, so a tile may have either along its rows.
Scores are in base 2, because the GPU's exponential is.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from layers._attention.scores import Scores
from layers._attention.triton_kernels import codegen
from layers._kernels.triton import tanh
from layers._masks.predicate import reads

LOG2_E = tl.constexpr(math.log2(math.e))


class Rule(NamedTuple):
    """`Scores` as a kernel's argument. The mask has M rows, as few as differ; row b reads row b // (B // M)."""

    Lo: Tensor  # [M, T]
    Hi: Tensor
    QueryPositions: Tensor | None  # [M, T]
    KeyPositions: Tensor | None  # [M, S]
    Rows: Tensor | None  # [M], if a program reads `b`
    tables: tuple[Any, ...] | None
    Slopes: Tensor | None  # [B, H]
    scale: float
    softcap: float | None


def _distinct_rows(x: Tensor) -> int:
    return x.shape[0] if x.stride(0) else 1


def _with_rows(x: Tensor, rows: int) -> Tensor:
    if x.shape[0] != rows:
        x = x[: _distinct_rows(x)]
        x = x if x.shape[0] == rows else x.repeat_interleave(rows // x.shape[0], 0)
    return x.contiguous()


def make_rule(scores: Scores, batch: int) -> Rule:
    programs, slopes = [x for x in (scores.predicate, scores.score_mod) if x is not None], scores.slopes
    positions = (None, None) if not programs and slopes is None else (scores.q_pos, scores.k_pos)
    parts = (*positions, scores.rows if any(reads(program, "b") for program in programs) else None)
    rows = math.lcm(*(_distinct_rows(x) for x in (scores.lo, scores.hi, *parts, *scores.tables) if x is not None))
    q_pos, k_pos, row_ids = (None if x is None else _with_rows(x, rows) for x in parts)
    tables = tuple(codegen.table_argument(x, rows // _distinct_rows(x)) for x in scores.tables)
    return Rule(
        _with_rows(scores.lo, rows),
        _with_rows(scores.hi, rows),
        q_pos,
        k_pos,
        row_ids,
        tables or None,
        None if slopes is None else _with_rows(slopes, batch),
        float(scores.scale),
        None if scores.softcap is None else float(scores.softcap),
    )


@triton.jit
def load_intervals(rule, m, queries, T):
    """Queries past the end see nothing."""
    at = m.to(tl.int64) * T + queries
    return tl.load(rule.Lo + at, queries < T, 0), tl.load(rule.Hi + at, queries < T, 0)


@triton.jit
def load_positions(Positions, m, tokens, length):
    """Tokens past the end repeat the last position, so that a predicate sees only real ones."""
    positions = tokens
    if Positions is not None:
        positions = tl.load(Positions + m.to(tl.int64) * length + tl.minimum(tokens, length - 1))
    return positions


@triton.jit
def distance(q_pos, k_pos):
    """What ALiBi's slopes multiply."""
    return tl.abs(q_pos - k_pos).to(tl.float32)


@triton.jit
def score(products, rule, head, q_pos, k_pos, C: tl.constexpr):
    """(x, unit, slope): the scores are x * unit, and slope is the cap's derivative. `head` is b * H + h.

    Where it can, this leaves the scale in `unit`, and the caller's multiply-add applies it for nothing.
    """
    x, unit, slope = products, rule.scale * LOG2_E, 1.0
    if not C.plain:
        if rule.softcap is not None:
            t = tanh(products * (rule.scale / rule.softcap))
            x, slope = t * (rule.softcap * LOG2_E), 1 - t * t
        else:
            x = products * unit
        if rule.Slopes is not None:
            x -= tl.load(rule.Slopes + head) * LOG2_E * distance(q_pos, k_pos)
        unit = 1.0
    return x, unit, slope


@triton.jit
def within(keys, lo, count):
    """`count` is max(hi - lo, 0). Keys before `lo` wrap around, so one unsigned comparison tests both ends."""
    return (keys - lo).to(tl.uint32, bitcast=True) < count.to(tl.uint32, bitcast=True)


@triton.jit
def row_of(rule, m):
    """The predicate's `b`."""
    b = m
    if rule.Rows is not None:
        b = tl.load(rule.Rows + m)
    return b


@triton.jit
def modified(products, rule, Learned, DLearned, ds, b, m, h, q_pos, k_pos, MODIFY: tl.constexpr):
    """As `score`, by a function from `score_mod.generate`. Learned is a `codegen.table_argument`."""
    Row, DRow = Learned, DLearned
    if Learned is not None:
        start = (b // ((Learned[1] - 3) // 2)).to(tl.int64) * ((Learned[2] - 3) // 2)
        Row = Learned[0] + start
        if DLearned is not None:
            DRow = DLearned + start
    x, slope = MODIFY(products * rule.scale, row_of(rule, m), h, q_pos, k_pos, m, rule.tables, Row, DRow, ds)
    return x * LOG2_E, 1.0, slope
