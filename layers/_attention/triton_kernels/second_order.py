"""The tangents of what `kernels.py` computes. A leading t marks a tangent, and `programs.py` has the last arguments.

For one query and key, with y = scale * q.k:

    p = exp(score(y) - lse)    tp = p * u, where u = score'(y) * ty - tslope * distance - tlse
    e = dout.v + dtotal        te = tdout.v + dout.tv + tdtotal
    ds = p * e                 tds = p * (u * e + te)
    dy = ds * score'(y)        tdy = tds * score'(y) + ds * score''(y) * ty

The gradients are sums of dy * k, dy * q and p * dout, so each of their tangents is two products.
"""

import triton
import triton.language as tl

from layers._attention.triton_kernels.programs import (
    INF,
    SIZES,
    other_words,
    own_keys,
    own_queries,
    own_words,
    step,
    walk_over_keys,
    walk_over_queries,
    walks_over_queries,
)
from layers._attention.triton_kernels.scoring import (
    LOG2_E,
    distance,
    load_intervals,
    load_positions,
    row_of,
    score,
    within,
)
from layers._attention.triton_kernels.tiles import load_rows, store_rows, stream, width
from layers._attention.triton_kernels.words import store_words, stream_word
from layers._kernels.triton import tanh

# The words that `for_queries` notes about each query of each head, for `for_keys`.
_LSE, _TLSE, _DTOTAL, _TDTOTAL, _LO, _COUNT, NOTES = map(tl.constexpr, range(7))


@triton.jit
def _dot(a, b, total, C: tl.constexpr):
    return tl.dot(a.to(b.dtype), b, total, input_precision=C.precision)


@triton.jit
def _weights(a, ta, b, tb, lse, rule, TSlopes, head, q_pos, k_pos, C: tl.constexpr):
    """(p, the scores' tangent, score', its tangent) for a tile of a.b, which is q.k or k.q. lse is in base 2."""
    products = _dot(a, b.T, None, C)
    ty = _dot(a, tb.T, _dot(ta, b.T, None, C), C) * rule.scale
    x, unit, slope = score(products, rule, head, q_pos, k_pos, C)
    ts, tslope = ty * slope, 0.0
    if rule.softcap is not None:
        tslope = ts * tanh(products * (rule.scale / rule.softcap)) * (-2 / rule.softcap)
    if TSlopes is not None:
        ts -= tl.load(TSlopes + head) * distance(q_pos, k_pos)
    return tl.exp2(x * unit - lse), ts, slope, tslope


@triton.jit
def _through_cap(ds, tds, slope, tslope, rule):
    """dy and tdy."""
    if rule.softcap is not None:
        ds, tds = ds * slope, tds * slope + ds * tslope
    return ds, tds


@triton.jit
def _load_lse(At, wanted):
    """In base 2. An lse of +inf makes every weight of a row zero, whether or not its tile is masked."""
    lse = tl.load(At, wanted, -INF)
    return tl.where(lse == -INF, INF, lse * LOG2_E)


@triton.jit
def _note(Notes, NOTE: tl.constexpr, b, h, H, i, T, C: tl.constexpr):
    word = stream_word(Notes, b, h, H, NOTE, i, T, NOTES, C.queries, C.tma)
    return word if NOTE >= _LO else word.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=SIZES)
def tangent(
    Q, TQ, K, TK, V, TV, TSlopes, Lse, Weighted, Total,
    rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    b, h, i, heads, queries = own_queries(T, H, C)
    m, g, flat_heads = b // share, h // C.group, b.to(tl.int64) * H + heads
    lo, hi = load_intervals(rule, m, queries, T)
    lse = _load_lse(Lse + flat_heads * T + queries, lo < hi)[:, None]
    q, tq = load_rows(Q, b, queries, heads, lo < hi, C.size), load_rows(TQ, b, queries, heads, lo < hi, C.size)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    walk, count = walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, C), tl.maximum(hi - lo, 0)
    if PREDICATE is not None:
        row, of_queries = row_of(rule, m), own_words(Own, m, h, H, queries, T, C)

    weighted, total = tl.full([C.queries, width(C.value_size)], 0, tl.float32), tl.full([C.queries], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for n in range(walk[2 + MASKED]):
            j = step(walk, n, MASKED, C.keys, PREDICATE)
            keys = j + tl.arange(0, C.keys)[None, :]
            k_pos = load_positions(rule.KeyPositions, m, keys, S)
            k, tk = stream(K, b, j, g, S, C.keys, C.size, C.tma), stream(TK, b, j, g, S, C.keys, C.size, C.tma)
            p, ts, _, _ = _weights(q, tq, k, tk, lse, rule, TSlopes, flat_heads[:, None], q_pos, k_pos, C)
            if MASKED:
                seen = within(keys, lo[:, None], count[:, None])
                if PREDICATE is not None:
                    seen &= PREDICATE(row, h, of_queries, other_words(Other, m, h, H, j, S, C.keys, C), m, rule.tables)
                p = tl.where(seen, p, 0.0)
            tp = p * ts
            total += tl.sum(tp, 1)
            weighted = _dot(p, stream(TV, b, j, g, S, C.keys, C.value_size, C.tma), weighted, C)
            weighted = _dot(tp, stream(V, b, j, g, S, C.keys, C.value_size, C.tma), weighted, C)
    store_rows(Weighted, weighted, b, queries, heads, T, H, C.value_size)
    tl.store(Total + flat_heads * T + queries, total, queries < T)


@triton.jit(do_not_specialize=SIZES)
def for_queries(
    Q, TQ, DOut, TDOut, K, TK, V, TV, TSlopes, Lse, TLse, DTotal, TDTotal, TDQ, TDSlopes, Notes,
    rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """The tangent of dq, and each query's share [B, H, T] of that of the slopes' gradient."""
    b, h, i, heads, queries = own_queries(T, H, C)
    m, g, flat_heads = b // share, h // C.group, b.to(tl.int64) * H + heads
    lo, hi = load_intervals(rule, m, queries, T)
    wanted, at = lo < hi, flat_heads * T + queries
    q, tq = load_rows(Q, b, queries, heads, wanted, C.size), load_rows(TQ, b, queries, heads, wanted, C.size)
    dout = load_rows(DOut, b, queries, heads, wanted, C.value_size)
    if TDOut is not None:
        tdout = load_rows(TDOut, b, queries, heads, wanted, C.value_size)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    walk, count = walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, C), tl.maximum(hi - lo, 0)
    if PREDICATE is not None:
        row, of_queries = row_of(rule, m), own_words(Own, m, h, H, queries, T, C)

    lse = _load_lse(Lse + at, wanted)
    sees = lse != INF
    tlse, dtotal = tl.load(TLse + at, sees, 0.0), tl.load(DTotal + at, sees, 0.0)
    tdtotal = tl.load(TDTotal + at, sees, 0.0)
    notes = lse.to(tl.int32, bitcast=True), tlse.to(tl.int32, bitcast=True)
    more = dtotal.to(tl.int32, bitcast=True), tdtotal.to(tl.int32, bitcast=True), lo, count
    store_words(Notes, notes + more, b, heads, H, queries, T)

    tdq, tdslope = tl.full([C.queries, width(C.size)], 0, tl.float32), tl.full([C.queries], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for n in range(walk[2 + MASKED]):
            j = step(walk, n, MASKED, C.keys, PREDICATE)
            keys = j + tl.arange(0, C.keys)[None, :]
            k_pos = load_positions(rule.KeyPositions, m, keys, S)
            k, tk = stream(K, b, j, g, S, C.keys, C.size, C.tma), stream(TK, b, j, g, S, C.keys, C.size, C.tma)
            v = stream(V, b, j, g, S, C.keys, C.value_size, C.tma)
            tv = stream(TV, b, j, g, S, C.keys, C.value_size, C.tma)
            p, ts, slope, tslope = _weights(
                q, tq, k, tk, lse[:, None], rule, TSlopes, flat_heads[:, None], q_pos, k_pos, C
            )
            if MASKED:
                seen = within(keys, lo[:, None], count[:, None])
                if PREDICATE is not None:
                    seen &= PREDICATE(row, h, of_queries, other_words(Other, m, h, H, j, S, C.keys, C), m, rule.tables)
                p = tl.where(seen, p, 0.0)
            e = _dot(dout, v.T, None, C) + dtotal[:, None]
            # te is added onto u * e, which spares the registers of one tile.
            inner = _dot(dout, tv.T, (ts - tlse[:, None]) * e + tdtotal[:, None], C)
            if TDOut is not None:
                inner = _dot(tdout, v.T, inner, C)
            if TDSlopes is not None:
                tdslope -= tl.sum(p * inner * distance(q_pos, k_pos), 1)
            dy, tdy = _through_cap(p * e, p * inner, slope, tslope, rule)
            tdq = _dot(tdy, k, _dot(dy, tk, tdq, C), C)
    store_rows(TDQ, tdq * rule.scale, b, queries, heads, T, H, C.size)
    if TDSlopes is not None:
        tl.store(TDSlopes + at, tdslope, queries < T)


@triton.jit(do_not_specialize=SIZES)
def for_keys(
    Q, TQ, DOut, TDOut, K, TK, V, TV, TSlopes, Notes, TDK, TDV,
    rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """The tangents of dk and dv. It walks as `kernels.key_gradients` does."""
    b, g, m, tile, keys = own_keys(S, H, share, C)
    k_pos = load_positions(rule.KeyPositions, m, keys, S)[:, None]
    k, tk = load_rows(K, b, keys, g, keys < S, C.size), load_rows(TK, b, keys, g, keys < S, C.size)
    v, tv = load_rows(V, b, keys, g, keys < S, C.value_size), load_rows(TV, b, keys, g, keys < S, C.value_size)

    TOGETHER: tl.constexpr = 1 if C.by_head else C.group
    tdk, tdv = tl.full([C.keys, width(C.size)], 0, tl.float32), tl.full([C.keys, width(C.value_size)], 0, tl.float32)
    for w in range(walks_over_queries(Plan, m, tile, S, PREDICATE, C)):
        first_head = g * C.group + w * C.by_head
        walk = walk_over_queries(Plan, m, first_head, tile, w, T, S, H, PREDICATE, C)
        if PREDICATE is not None:
            row, of_keys = row_of(rule, m), own_words(Own, m, first_head, H, keys, S, C)
        for MASKED in tl.static_range(2):
            for n in range(walk[2 + MASKED] * TOGETHER):
                i, h = step(walk, n // TOGETHER, MASKED, C.queries, PREDICATE), first_head + n % TOGETHER
                queries = i + tl.arange(0, C.queries)[None, :]
                q_pos = load_positions(rule.QueryPositions, m, queries, T)
                q = stream(Q, b, i, h, T, C.queries, C.size, C.tma)
                tq = stream(TQ, b, i, h, T, C.queries, C.size, C.tma)
                dout = stream(DOut, b, i, h, T, C.queries, C.value_size, C.tma)
                lse, head = _note(Notes, _LSE, b, h, H, i, T, C), b.to(tl.int64) * H + h
                p, ts, slope, tslope = _weights(k, tk, q, tq, lse, rule, TSlopes, head, q_pos, k_pos, C)
                if MASKED:
                    lo, count = _note(Notes, _LO, b, h, H, i, T, C), _note(Notes, _COUNT, b, h, H, i, T, C)
                    seen = within(keys[:, None], lo, count)
                    if PREDICATE is not None:
                        of_queries = other_words(Other, m, h, H, i, T, C.queries, C)
                        seen &= PREDICATE(row, h, of_queries, of_keys, m, rule.tables)
                    p = tl.where(seen, p, 0.0)
                elif rule.Slopes is not None:  # queries past the end add p * 0, and only a bias can make p infinite
                    p = tl.where(queries < T, p, 0.0)
                u = ts - _note(Notes, _TLSE, b, h, H, i, T, C)
                e = _dot(v, dout.T, None, C) + _note(Notes, _DTOTAL, b, h, H, i, T, C)
                tdv = _dot(p * u, dout, tdv, C)
                inner = _dot(tv, dout.T, u * e + _note(Notes, _TDTOTAL, b, h, H, i, T, C), C)
                if TDOut is not None:
                    tdout = stream(TDOut, b, i, h, T, C.queries, C.value_size, C.tma)
                    inner, tdv = _dot(v, tdout.T, inner, C), _dot(p, tdout, tdv, C)
                dy, tdy = _through_cap(p * e, p * inner, slope, tslope, rule)
                tdk = _dot(tdy, q, _dot(dy, tq, tdk, C), C)
    store_rows(TDK, tdk * rule.scale, b, keys, g, S, H // C.group, C.size)
    store_rows(TDV, tdv, b, keys, g, S, H // C.group, C.value_size)
