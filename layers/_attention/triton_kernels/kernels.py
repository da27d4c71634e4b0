"""The attention kernels. A program owns one tile of queries (or keys) of one head and walks over the other side.

Grids have one dimension, the only one that may pass 65,535. `share` is how many rows of the batch read each row of the
mask. `Plan` is what `tile_table.lists` made if there is a predicate, and for keys otherwise `schedule.query_walks`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layers._attention.triton_kernels.schedule import count_walks, key_walk, load_walk, step_of
from layers._attention.triton_kernels.scoring import LOG2_E, load_intervals, load_positions, score, visible
from layers._attention.triton_kernels.tile_table import TILE, listed_step, listed_walk
from layers._attention.triton_kernels.tiles import load_tile, store_tile

_SIZES = ["T", "S", "H", "share"]  # new values of these compile nothing
_INF = tl.constexpr(float("inf"))


class Constants(NamedTuple):
    """What a kernel is compiled for."""

    queries: int  # in a tile
    keys: int
    size: int  # of a head
    width: int  # `size` rounded up to a power of two
    group: int  # query heads for each key head
    precision: str  # of float32 products
    tma: bool  # whether tiles come through the copy engine
    plain: bool  # whether the scores are just a positive multiple of q.k
    by_head: bool  # whether the predicate reads `h`
    variant: int


@triton.jit
def _own_queries(rule, Plan, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr):
    """Heads vary fastest, to share keys in the cache. Late queries go first: under a causal mask they take longest."""
    tiles = tl.cdiv(T, C.queries)
    program = tl.program_id(0)
    b, h, i = program // H // tiles, program % H, (tiles - 1 - program // H % tiles) * C.queries
    m = b // share
    lo, hi = load_intervals(rule, m, i + tl.arange(0, C.queries), T)
    if PREDICATE is None:
        walk = key_walk(lo, hi, C.keys)
    else:
        walk = listed_walk(Plan, m * H + h if C.by_head else m, i, T, S, C.keys)
    return b, h, i, m, lo, hi, walk


@triton.jit
def _count(walk, PART: tl.constexpr, C: tl.constexpr):
    return walk[2] + walk[3] if C.variant & 1 else walk[2 + PART]


@triton.jit
def _step(walk, n, PART: tl.constexpr, STEP: tl.constexpr, PREDICATE: tl.constexpr, C: tl.constexpr):
    if C.variant & 1:
        if PREDICATE is None:
            start, masked = walk[0] + n * STEP, (n < walk[1]) | (n >= walk[1] + walk[2])
        else:
            masked = n >= walk[2]
            at = n // (TILE // STEP)
            square = tl.load(tl.where(masked, walk[1] - (at - walk[2] // (TILE // STEP)), walk[0] + at))
            start = square * TILE + n * STEP - at * TILE
    else:
        start = step_of(walk, n, PART, STEP) if PREDICATE is None else listed_step(walk, n, PART, STEP)
        masked = tl.full([], PART, tl.int1)
    return start, masked


@triton.jit
def _held(tile, valid, BIT: tl.constexpr, C: tl.constexpr):
    if C.variant & BIT:
        tile = tl.where(valid[:, None], tile, 0.0).to(tile.dtype)
    return tile


@triton.jit(do_not_specialize=_SIZES)
def attend(Q, K, V, Out, Lse, rule, Plan, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr):
    b, h, i, m, lo, hi, walk = _own_queries(rule, Plan, T, S, H, share, PREDICATE, C)
    head = b.to(tl.int64) * H + h
    queries = i + tl.arange(0, C.queries)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    q = _held(load_tile(Q, b, h, i, T, C.queries, C), lo < hi, 2, C)

    out = tl.full([C.queries, C.width], 0, tl.float32)
    total = tl.full([C.queries], 0, tl.float32)
    top = tl.full([C.queries], -3e38, tl.float32)  # finite, or a row with no key so far would give inf - inf
    for part in tl.static_range(2 - (C.variant & 1)):
        for n in range(_count(walk, part, C)):
            j, masked = _step(walk, n, part, C.keys, PREDICATE, C)
            keys = j + tl.arange(0, C.keys)
            k_pos = load_positions(rule.KeyPositions, m, keys, S)[None, :]
            k = load_tile(K, b, h // C.group, j, S, C.keys, C)
            x, unit, _ = score(tl.dot(q, k.T, input_precision=C.precision), rule, head, q_pos, k_pos, C)
            if masked:
                seen = visible(rule, m, h, lo[:, None], hi[:, None], keys[None, :], q_pos, k_pos, PREDICATE)
                x = tl.where(seen, x, -_INF)
            new = tl.maximum(top, tl.max(x, 1) * unit)
            p, decay = tl.exp2(x * unit - new[:, None]), tl.exp2(top - new)
            total, top = total * decay + tl.sum(p, 1), new
            v = load_tile(V, b, h // C.group, j, S, C.keys, C)
            out = tl.dot(p.to(v.dtype), v, out * decay[:, None], input_precision=C.precision)

    blind = (hi <= lo) | (total == 0)
    total = tl.where(blind, 1.0, total)
    store_tile(Out, tl.where(blind[:, None], 0.0, out * (1 / total)[:, None]), b, h, i, T, H, C)
    tl.store(Lse + head * T + queries, tl.where(blind, -_INF, (top + tl.log2(total)) * (1 / LOG2_E)), queries < T)


@triton.jit
def _statistics(Statistics, head, T):
    """Where a head's base-2 lse and its delta start. Both are padded to whole tiles, so reading needs no bounds."""
    padded = tl.cdiv(T, TILE) * TILE
    return Statistics + head * 2 * padded, Statistics + (head * 2 + 1) * padded


@triton.jit(do_not_specialize=_SIZES)
def query_gradient(
    Q, K, V, Out, DOut, Lse, DLse, DQ, Statistics, rule, Plan, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr
):
    """Also fills `Statistics` for `key_gradients`."""
    b, h, i, m, lo, hi, walk = _own_queries(rule, Plan, T, S, H, share, PREDICATE, C)
    head = b.to(tl.int64) * H + h
    queries = i + tl.arange(0, C.queries)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    q, dout = load_tile(Q, b, h, i, T, C.queries, C), load_tile(DOut, b, h, i, T, C.queries, C)

    # An lse of +inf makes every weight of a row zero, whether or not its tile is masked.
    lse = tl.load(Lse + head * T + queries, lo < hi, -_INF)
    blind = lse == -_INF
    lse = tl.where(blind, _INF, lse * LOG2_E)
    delta = tl.sum(dout.to(tl.float32) * load_tile(Out, b, h, i, T, C.queries, C).to(tl.float32), 1)
    if DLse is not None:
        delta -= tl.load(DLse + head * T + queries, queries < T, 0.0)
    delta = tl.where(blind, 0.0, delta)
    Lse2, Delta = _statistics(Statistics, head, T)
    tl.store(Lse2 + queries, lse)
    tl.store(Delta + queries, delta)
    if C.queries < TILE:
        beyond = i + C.queries + tl.arange(0, TILE)
        padding = (i + C.queries >= T) & (beyond < tl.cdiv(T, TILE) * TILE)
        tl.store(Lse2 + beyond, _INF, padding)
        tl.store(Delta + beyond, 0.0, padding)
    q, dout = _held(q, lo < hi, 2, C), _held(dout, lo < hi, 8, C)

    dq = tl.full([C.queries, C.width], 0, tl.float32)
    for part in tl.static_range(2 - (C.variant & 1)):
        for n in range(_count(walk, part, C)):
            j, masked = _step(walk, n, part, C.keys, PREDICATE, C)
            keys = j + tl.arange(0, C.keys)
            k_pos = load_positions(rule.KeyPositions, m, keys, S)[None, :]
            k, v = load_tile(K, b, h // C.group, j, S, C.keys, C), load_tile(V, b, h // C.group, j, S, C.keys, C)
            products = tl.dot(q, k.T, input_precision=C.precision)
            if C.variant & 4:
                dp = tl.dot(dout, v.T, input_precision=C.precision)
            x, unit, slope = score(products, rule, head, q_pos, k_pos, C)
            p = tl.exp2(x * unit - lse[:, None])
            if masked:
                seen = visible(rule, m, h, lo[:, None], hi[:, None], keys[None, :], q_pos, k_pos, PREDICATE)
                p = tl.where(seen, p, 0.0)
            if not C.variant & 4:
                dp = tl.dot(dout, v.T, input_precision=C.precision)
            dq = tl.dot((p * (dp - delta[:, None]) * slope).to(k.dtype), k, dq, input_precision=C.precision)
    store_tile(DQ, dq * rule.scale, b, h, i, T, H, C)


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    Q, K, V, DOut, Statistics, DK, DV, rule, Plan, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr
):
    """Tiles here have keys along their rows, so that no product needs a transpose in registers."""
    tiles, key_heads = tl.cdiv(S, C.keys), H // C.group
    program = tl.program_id(0)
    b, g, tile = program // key_heads // tiles, program % key_heads, program // key_heads % tiles
    m, j = b // share, tile * C.keys
    keys = j + tl.arange(0, C.keys)
    k_pos = load_positions(rule.KeyPositions, m, keys, S)[:, None]
    k, v = load_tile(K, b, g, j, S, C.keys, C), load_tile(V, b, g, j, S, C.keys, C)
    k, v = _held(k, keys < S, 2, C), _held(v, keys < S, 8, C)

    # Query heads that have the same mask take turns within one walk, which keeps the pipeline of loads full.
    TOGETHER: tl.constexpr = 1 if C.by_head else C.group
    walks = count_walks(Plan, m * tiles + tile) if PREDICATE is None else C.group // TOGETHER
    dk, dv = tl.full([C.keys, C.width], 0, tl.float32), tl.full([C.keys, C.width], 0, tl.float32)
    for w in range(walks):
        first_head = g * C.group + (w if C.by_head else 0)
        if PREDICATE is None:
            walk = load_walk(Plan, m * tiles + tile, w)
        else:
            walk = listed_walk(Plan, m * H + first_head if C.by_head else m, j, S, T, C.queries)
        for part in tl.static_range(2 - (C.variant & 1)):
            for n in range(_count(walk, part, C) * TOGETHER):
                i, masked = _step(walk, n // TOGETHER, part, C.queries, PREDICATE, C)
                h = first_head + n % TOGETHER
                head = b.to(tl.int64) * H + h
                queries = tl.multiple_of(i, 16) + tl.arange(0, C.queries)
                q_pos = load_positions(rule.QueryPositions, m, queries, T)[None, :]
                q, dout = load_tile(Q, b, h, i, T, C.queries, C), load_tile(DOut, b, h, i, T, C.queries, C)
                Lse2, Delta = _statistics(Statistics, head, T)
                lse, delta = tl.load(Lse2 + queries), tl.load(Delta + queries)
                products = tl.dot(k, q.T, input_precision=C.precision)
                if C.variant & 4:
                    dp = tl.dot(v, dout.T, input_precision=C.precision)
                x, unit, slope = score(products, rule, head, q_pos, k_pos, C)
                p = tl.exp2(x * unit - lse[None, :])
                if masked:
                    lo, hi = load_intervals(rule, m, queries, T)
                    seen = visible(rule, m, h, lo[None, :], hi[None, :], keys[:, None], q_pos, k_pos, PREDICATE)
                    p = tl.where(seen, p, 0.0)
                dv = tl.dot(p.to(q.dtype), dout, dv, input_precision=C.precision)
                if not C.variant & 4:
                    dp = tl.dot(v, dout.T, input_precision=C.precision)
                dk = tl.dot((p * (dp - delta[None, :]) * slope).to(q.dtype), q, dk, input_precision=C.precision)
    store_tile(DK, dk * rule.scale, b, g, j, S, key_heads, C)
    store_tile(DV, dv, b, g, j, S, key_heads, C)
