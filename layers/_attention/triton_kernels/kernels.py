"""The attention kernels. A program owns one tile of queries (or keys) of one head and walks over the other side.

Grids have one dimension, the only one that may pass 65,535. `share` is how many rows of the batch read each row of the
mask. `Plan` is what `tile_table.lists` made if there is a predicate, and for keys otherwise `schedule.query_walks`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layers._attention.triton_kernels.schedule import count_walks, key_walk, load_walk, step_of
from layers._attention.triton_kernels.scoring import LOG2_E, load_intervals, load_positions, predicate_row, score, within
from layers._attention.triton_kernels.tile_table import TILE, listed_step, listed_walk
from layers._attention.triton_kernels.tiles import load_rows, store_rows, stream
from layers._attention.triton_kernels.words import load_words, store_words, stream_word, stream_words

_SIZES = ["T", "S", "H", "share"]  # new values of these compile nothing
# What `query_gradient` notes about each query of each head for `key_gradients`.
_LSE, _MINUS_DELTA, _LO, _COUNT, NOTES = map(tl.constexpr, range(5))
_INF = tl.constexpr(float("inf"))


class Constants(NamedTuple):
    """What a kernel is compiled for."""

    queries: int  # in a tile
    keys: int
    size: int  # of a head
    width: int  # `size` rounded up to a power of two
    group: int  # query heads for each key head
    pack: int  # how many of those share a tile of queries
    precision: str  # of float32 products
    tma: bool  # whether tiles come through the copy engine
    plain: bool  # whether the scores are just a positive multiple of q.k
    by_head: bool  # whether the predicate reads `h`
    own_words: int  # how many the predicate has for each of a program's own tokens
    other_words: int
    variant: int


@triton.jit
def _own_queries(T, H, C: tl.constexpr):
    """(b, first head, first query, each row's head, each row's query) of this program's tile.

    A tile holds the same queries of `pack` heads that share their keys: for its height it then wastes less along the
    mask's edges. Heads vary fastest, to share keys in the cache. Late queries go first, as they tend to take longest.
    """
    program, packs, tiles = tl.program_id(0), H // C.pack, tl.cdiv(T, C.queries // C.pack)
    h, i = program % packs * C.pack, (tiles - 1 - program // packs % tiles) * (C.queries // C.pack)
    rows = tl.arange(0, C.queries)
    return program // packs // tiles, h, i, h + rows // (C.queries // C.pack), i + rows % (C.queries // C.pack)


@triton.jit
def _walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, PREDICATE: tl.constexpr, C: tl.constexpr):
    if PREDICATE is None:
        walk = key_walk(lo, hi, C.keys)
    else:
        walk = listed_walk(Plan, m * H + h if C.by_head else m, i, T, S, C.keys)
    return walk


@triton.jit
def _own_words(Own, m, h, H, tokens, length, C: tl.constexpr):
    return load_words(Own, m, h * C.by_head, H if C.by_head else 1, tokens[:, None], length, C.own_words)


@triton.jit
def _other_words(Other, m, h, H, start, length, TOKENS: tl.constexpr, C: tl.constexpr):
    return stream_words(Other, m, h * C.by_head, H if C.by_head else 1, start, length, C.other_words, TOKENS, C)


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
def attend(Q, K, V, Out, Lse, rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr):
    b, h, i, heads, queries = _own_queries(T, H, C)
    m, g, flat_heads = b // share, h // C.group, b.to(tl.int64) * H + heads
    lo, hi = load_intervals(rule, m, queries, T)
    q = _held(load_rows(Q, b, queries, heads, queries < T, C), lo < hi, 2, C)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    walk = _walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, PREDICATE, C)
    count = tl.maximum(hi - lo, 0)
    if PREDICATE is not None:
        row, of_queries = predicate_row(rule, m), _own_words(Own, m, h, H, queries, T, C)

    out = tl.full([C.queries, C.width], 0, tl.float32)
    total = tl.full([C.queries], 0, tl.float32)
    top = tl.full([C.queries], -3e38, tl.float32)  # finite, or a row with no key so far would give inf - inf
    for part in tl.static_range(2 - (C.variant & 1)):
        for n in range(_count(walk, part, C)):
            j, masked = _step(walk, n, part, C.keys, PREDICATE, C)
            keys = j + tl.arange(0, C.keys)
            k_pos = load_positions(rule.KeyPositions, m, keys, S)[None, :]
            k = stream(K, b, j, g, S, C.keys, C)
            x, unit, _ = score(tl.dot(q, k.T, input_precision=C.precision), rule, flat_heads[:, None], q_pos, k_pos, C)
            if masked if C.variant & 1 else part == 1:
                seen = within(keys[None, :], lo[:, None], count[:, None])
                if PREDICATE is not None:
                    seen &= PREDICATE(row, h, of_queries, _other_words(Other, m, h, H, j, S, C.keys, C), m, rule.tables)
                x = tl.where(seen, x, -_INF)
            new = tl.maximum(top, tl.max(x, 1) * unit)
            p, decay = tl.exp2(x * unit - new[:, None]), tl.exp2(top - new)
            total, top = total * decay + tl.sum(p, 1), new
            v = stream(V, b, j, g, S, C.keys, C)
            out = tl.dot(p.to(v.dtype), v, out * decay[:, None], input_precision=C.precision)

    blind = (count == 0) | (total == 0)
    total = tl.where(blind, 1.0, total)
    store_rows(Out, out * tl.where(blind, 0.0, 1 / total)[:, None], b, queries, heads, T, H, C)
    lse = tl.where(blind, -_INF, (top + tl.log2(total)) * (1 / LOG2_E))
    tl.store(Lse + flat_heads * T + queries, lse, queries < T)


@triton.jit
def _note(Notes, b, h, H, NOTE: tl.constexpr, i, T, C: tl.constexpr):
    return stream_word(Notes, b, h, H, NOTE, i, T, NOTES, C.queries, C)


@triton.jit(do_not_specialize=_SIZES)
def query_gradient(
    Q, K, V, Out, DOut, Lse, DLse, DQ, Notes, rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr
):
    """Also fills `Notes` [B, H, 4, T rounded up to 16] for `key_gradients`."""
    b, h, i, heads, queries = _own_queries(T, H, C)
    m, g, flat_heads, real = b // share, h // C.group, b.to(tl.int64) * H + heads, queries < T
    lo, hi = load_intervals(rule, m, queries, T)
    lse = tl.load(Lse + flat_heads * T + queries, real, -_INF)
    q = load_rows(Q, b, queries, heads, real, C)
    dout = load_rows(DOut, b, queries, heads, real, C)
    out = load_rows(Out, b, queries, heads, real, C)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    walk = _walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, PREDICATE, C)
    count = tl.maximum(hi - lo, 0)
    if PREDICATE is not None:
        row, of_queries = predicate_row(rule, m), _own_words(Own, m, h, H, queries, T, C)

    # An lse of +inf makes every weight of a row zero, whether or not its tile is masked.
    blind = (count == 0) | (lse == -_INF)
    lse = tl.where(blind, _INF, lse * LOG2_E)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    if DLse is not None:
        delta -= tl.load(DLse + flat_heads * T + queries, real, 0.0)
    delta = tl.where(blind, 0.0, delta)
    notes = lse.to(tl.int32, bitcast=True), (-delta).to(tl.int32, bitcast=True), lo, count
    store_words(Notes, notes, b, heads, H, queries, T)
    q, dout = _held(q, lo < hi, 2, C), _held(dout, lo < hi, 8, C)

    dq = tl.full([C.queries, C.width], 0, tl.float32)
    for part in tl.static_range(2 - (C.variant & 1)):
        for n in range(_count(walk, part, C)):
            j, masked = _step(walk, n, part, C.keys, PREDICATE, C)
            keys = j + tl.arange(0, C.keys)
            k_pos = load_positions(rule.KeyPositions, m, keys, S)[None, :]
            k, v = stream(K, b, j, g, S, C.keys, C), stream(V, b, j, g, S, C.keys, C)
            products = tl.dot(q, k.T, input_precision=C.precision)
            if C.variant & 4:
                dp = tl.dot(dout, v.T, input_precision=C.precision)
            x, unit, slope = score(products, rule, flat_heads[:, None], q_pos, k_pos, C)
            p = tl.exp2(x * unit - lse[:, None])
            if masked if C.variant & 1 else part == 1:
                seen = within(keys[None, :], lo[:, None], count[:, None])
                if PREDICATE is not None:
                    seen &= PREDICATE(row, h, of_queries, _other_words(Other, m, h, H, j, S, C.keys, C), m, rule.tables)
                p = tl.where(seen, p, 0.0)
            if not C.variant & 4:
                dp = tl.dot(dout, v.T, input_precision=C.precision)
            dq = tl.dot((p * (dp - delta[:, None]) * slope).to(k.dtype), k, dq, input_precision=C.precision)
    store_rows(DQ, dq * rule.scale, b, queries, heads, T, H, C)


@triton.jit
def _dp(v, dout, Notes, b, h, i, T, H, C: tl.constexpr):
    minus_delta = _note(Notes, b, h, H, _MINUS_DELTA, i, T, C).to(tl.float32, bitcast=True)
    if C.variant & 16:
        dp = tl.dot(v, dout.T, minus_delta.broadcast_to(C.keys, C.queries), input_precision=C.precision)
    else:
        dp = tl.fma(tl.dot(v, dout.T, input_precision=C.precision), 1.0, minus_delta)
    return dp


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(Q, K, V, DOut, Notes, DK, DV, DQ, rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr):
    """Tiles here have keys along their rows, so that no product needs a transpose in registers."""
    tiles, key_heads = tl.cdiv(S, C.keys), H // C.group
    program = tl.program_id(0)
    b, g, tile = program // key_heads // tiles, program % key_heads, program // key_heads % tiles
    m, j = b // share, tile * C.keys
    keys = j + tl.arange(0, C.keys)
    k_pos = load_positions(rule.KeyPositions, m, keys, S)[:, None]
    k, v = load_rows(K, b, keys, g, keys < S, C), load_rows(V, b, keys, g, keys < S, C)
    k, v = _held(k, keys < S - share + 1, 2, C), _held(v, keys < S - share + 1, 8, C)

    # Query heads that have the same mask take turns within one walk, which keeps the pipeline of loads full.
    TOGETHER: tl.constexpr = 1 if C.by_head else C.group
    walks = count_walks(Plan, m * tiles + tile) if PREDICATE is None else C.group // TOGETHER
    dk, dv = tl.full([C.keys, C.width], 0, tl.float32), tl.full([C.keys, C.width], 0, tl.float32)
    for w in range(1 if C.variant & 32 else walks):
        first_head = g * C.group + (w if C.by_head else 0)
        if PREDICATE is None:
            walk = load_walk(Plan, m * tiles + tile, w)
        else:
            walk = listed_walk(Plan, m * H + first_head if C.by_head else m, j, S, T, C.queries)
            row, of_keys = predicate_row(rule, m), _own_words(Own, m, first_head, H, keys, S, C)
        for part in tl.static_range(2 - (C.variant & 1)):
            for n in range(_count(walk, part, C) * TOGETHER):
                i, masked = _step(walk, n // TOGETHER, part, C.queries, PREDICATE, C)
                h = first_head + n % TOGETHER
                queries = i + tl.arange(0, C.queries)
                q_pos = load_positions(rule.QueryPositions, m, queries, T)[None, :]
                q, dout = stream(Q, b, i, h, T, C.queries, C), stream(DOut, b, i, h, T, C.queries, C)
                products = tl.dot(k, q.T, input_precision=C.precision)
                if C.variant & 4:
                    dp = _dp(v, dout, Notes, b, h, i, T, H, C)
                x, unit, slope = score(products, rule, b.to(tl.int64) * H + h, q_pos, k_pos, C)
                p = tl.exp2(x * unit - _note(Notes, b, h, H, _LSE, i, T, C).to(tl.float32, bitcast=True))
                if rule.Slopes is not None:  # queries past the end add p * 0, and only a bias can make that p infinite
                    p = tl.where(queries[None, :] < T, p, 0.0)
                if masked:
                    if C.variant & 1:
                        lo, hi = load_intervals(rule, m, queries[None, :], T)
                        count = tl.maximum(hi - lo, 0)
                    else:
                        lo = _note(Notes, b, h, H, _LO, i, T, C)
                        count = _note(Notes, b, h, H, _COUNT, i, T, C)
                    seen = within(keys[:, None], lo, count)
                    if PREDICATE is not None:
                        of_queries = _other_words(Other, m, h, H, i, T, C.queries, C)
                        seen &= PREDICATE(row, h, of_queries, of_keys, m, rule.tables)
                    p = tl.where(seen, p, 0.0)
                dv = tl.dot(p.to(q.dtype), dout, dv, input_precision=C.precision)
                if not C.variant & 4:
                    dp = _dp(v, dout, Notes, b, h, i, T, H, C)
                ds = (p * dp * slope).to(q.dtype)
                dk = tl.dot(ds, q, dk, input_precision=C.precision)
                if C.variant & 64:
                    DQ.atomic_add([((b * H + h) * T + i), 0], tl.dot(ds.T, k))
    store_rows(DK, dk * rule.scale, b, keys, g, S, key_heads, C)
    store_rows(DV, dv, b, keys, g, S, key_heads, C)
