"""The kernels for the output and its gradients. `programs.py` describes their walks and their last arguments."""

import triton
import triton.language as tl

from layers._attention.triton_kernels.arithmetic import times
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
    modified,
    row_of,
    score,
    within,
)
from layers._attention.triton_kernels.tiles import load_rows, store_rows, stream, width
from layers._attention.triton_kernels.words import store_words, stream_word

# The words that `query_gradient` notes about each query of each head, for `key_gradients`.
_LSE, _DELTA, _LO, _COUNT, NOTES = map(tl.constexpr, range(5))


@triton.jit
def _note(Notes, NOTE: tl.constexpr, b, h, H, i, T, C: tl.constexpr):
    return stream_word(Notes, b, h, H, NOTE, i, T, NOTES, C.queries, C.tma)


@triton.jit(do_not_specialize=SIZES)
def attend(
    Q, K, V, Out, Lse, Learned, MODIFY: tl.constexpr,
    rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    b, h, i, heads, queries = own_queries(T, H, C)
    m, g, flat_heads = b // share, h // C.group, b.to(tl.int64) * H + heads
    lo, hi = load_intervals(rule, m, queries, T)
    q = load_rows(Q, b, queries, heads, lo < hi, C.size)  # so that a block which the mask empties reads nothing
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    walk, count = walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, C), tl.maximum(hi - lo, 0)
    if PREDICATE is not None:
        row, of_queries = row_of(rule, m), own_words(Own, m, h, H, queries, T, C)

    out = tl.full([C.queries, width(C.value_size)], 0, tl.float32)
    total = tl.full([C.queries], 0, tl.float32)
    top = tl.full([C.queries], -3e38, tl.float32)  # finite, or a row with no key so far would give inf - inf
    for MASKED in tl.static_range(2):
        for n in range(walk[2 + MASKED]):
            j = step(walk, n, MASKED, C.keys, PREDICATE)
            keys = j + tl.arange(0, C.keys)[None, :]
            k_pos = load_positions(rule.KeyPositions, m, keys, S)
            k = stream(K, b, j, g, S, C.keys, C.size, C.tma)
            products = tl.dot(q, k.T, input_precision=C.precision)
            if MODIFY is None:
                x, unit, _ = score(products, rule, flat_heads[:, None], q_pos, k_pos, C)
            else:
                x, unit, _ = modified(products, rule, Learned, None, None, b, m, h, q_pos, k_pos, MODIFY)
            if MASKED:
                seen = within(keys, lo[:, None], count[:, None])
                if PREDICATE is not None:
                    of_keys = other_words(Other, m, h, H, j, S, C.keys, C)
                    seen &= PREDICATE(row, h, of_queries, of_keys, m, rule.tables)
                x = tl.where(seen, x, -INF)
            new = tl.maximum(top, tl.max(x, 1) * unit)
            p, decay = tl.exp2(x * unit - new[:, None]), tl.exp2(top - new)
            total, top = total * decay + tl.sum(p, 1), new
            v = stream(V, b, j, g, S, C.keys, C.value_size, C.tma)
            out = tl.dot(p.to(v.dtype), v, out * decay[:, None], input_precision=C.precision)

    blind = (count == 0) | (total == 0)
    total = tl.where(blind, 1.0, total)
    store_rows(Out, tl.where(blind[:, None], 0.0, out * (1 / total)[:, None]), b, queries, heads, T, H, C.value_size)
    lse = tl.where(blind, -INF, (top + tl.log2(total)) * (1 / LOG2_E))
    tl.store(Lse + flat_heads * T + queries, lse, queries < T)


@triton.jit(do_not_specialize=SIZES)
def query_gradient(
    Q, K, V, Out, DOut, Lse, DLse, DQ, DLearned, Notes, Learned, MODIFY: tl.constexpr,
    rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """DLearned, if given, takes Learned's gradient, or each query's share [B, H, T] of that of the slopes."""
    b, h, i, heads, queries = own_queries(T, H, C)
    m, g, flat_heads = b // share, h // C.group, b.to(tl.int64) * H + heads
    lo, hi = load_intervals(rule, m, queries, T)
    wanted = lo < hi
    lse = tl.load(Lse + flat_heads * T + queries, wanted, -INF)
    q = load_rows(Q, b, queries, heads, wanted, C.size)
    dout = load_rows(DOut, b, queries, heads, wanted, C.value_size)
    out = load_rows(Out, b, queries, heads, wanted, C.value_size)
    q_pos = load_positions(rule.QueryPositions, m, queries, T)[:, None]
    walk, count = walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, C), tl.maximum(hi - lo, 0)
    if PREDICATE is not None:
        row, of_queries = row_of(rule, m), own_words(Own, m, h, H, queries, T, C)

    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    if DLse is not None:
        delta -= tl.load(DLse + flat_heads * T + queries, wanted, 0.0)
    # An lse of +inf makes every weight of a row zero, whether or not its tile is masked.
    blind = (count == 0) | (lse == -INF)
    lse, delta = tl.where(blind, INF, lse * LOG2_E), tl.where(blind, 0.0, delta)
    notes = lse.to(tl.int32, bitcast=True), delta.to(tl.int32, bitcast=True), lo, count
    store_words(Notes, notes, b, heads, H, queries, T)

    dq, dslope = tl.full([C.queries, width(C.size)], 0, tl.float32), tl.full([C.queries], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for n in range(walk[2 + MASKED]):
            j = step(walk, n, MASKED, C.keys, PREDICATE)
            keys = j + tl.arange(0, C.keys)[None, :]
            k_pos = load_positions(rule.KeyPositions, m, keys, S)
            k = stream(K, b, j, g, S, C.keys, C.size, C.tma)
            v = stream(V, b, j, g, S, C.keys, C.value_size, C.tma)
            products = tl.dot(q, k.T, input_precision=C.precision)
            if MODIFY is None:
                x, unit, slope = score(products, rule, flat_heads[:, None], q_pos, k_pos, C)
            else:
                x, unit, slope = modified(products, rule, Learned, None, None, b, m, h, q_pos, k_pos, MODIFY)
                x = tl.where(blind[:, None], 0.0, x)  # it may be NaN where nothing is seen
            p = tl.exp2(x * unit - lse[:, None])
            if MASKED:
                seen = within(keys, lo[:, None], count[:, None])
                if PREDICATE is not None:
                    of_keys = other_words(Other, m, h, H, j, S, C.keys, C)
                    seen &= PREDICATE(row, h, of_queries, of_keys, m, rule.tables)
                p = tl.where(seen, p, 0.0)
            ds = p * (tl.dot(dout, v.T, input_precision=C.precision) - delta[:, None])
            if DLearned is not None:
                if MODIFY is None:
                    dslope -= tl.sum(ds * distance(q_pos, k_pos), 1)
                else:
                    modified(products, rule, Learned, DLearned, ds, b, m, h, q_pos, k_pos, MODIFY)
            dq = tl.dot(
                (ds * slope if MODIFY is None else times(ds, slope)).to(k.dtype), k, dq, input_precision=C.precision
            )
    store_rows(DQ, dq * rule.scale, b, queries, heads, T, H, C.size)
    if DLearned is not None and MODIFY is None:
        tl.store(DLearned + flat_heads * T + queries, dslope, queries < T)


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    Q, K, V, DOut, Notes, DK, DV, Learned, MODIFY: tl.constexpr,
    rule, Plan, Own, Other, T, S, H, share, PREDICATE: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Tiles here have keys along their rows, so that no product needs a transpose in registers."""
    b, g, m, tile, keys = own_keys(S, H, share, C)
    k_pos = load_positions(rule.KeyPositions, m, keys, S)[:, None]
    k, v = load_rows(K, b, keys, g, keys < S, C.size), load_rows(V, b, keys, g, keys < S, C.value_size)

    TOGETHER: tl.constexpr = 1 if C.by_head else C.group
    dk, dv = tl.full([C.keys, width(C.size)], 0, tl.float32), tl.full([C.keys, width(C.value_size)], 0, tl.float32)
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
                dout = stream(DOut, b, i, h, T, C.queries, C.value_size, C.tma)
                products = tl.dot(k, q.T, input_precision=C.precision)
                if MODIFY is None:
                    x, unit, slope = score(products, rule, b.to(tl.int64) * H + h, q_pos, k_pos, C)
                else:
                    x, unit, slope = modified(products, rule, Learned, None, None, b, m, h, q_pos, k_pos, MODIFY)
                x *= unit
                lse = _note(Notes, _LSE, b, h, H, i, T, C).to(tl.float32, bitcast=True)
                p = tl.exp2(x - lse)
                if MODIFY is not None:  # x may be anything for a query that sees nothing, or is past the end
                    p = tl.where((lse != INF) & (queries < T), p, 0.0)
                if MASKED:
                    lo, count = _note(Notes, _LO, b, h, H, i, T, C), _note(Notes, _COUNT, b, h, H, i, T, C)
                    seen = within(keys[:, None], lo, count)
                    if PREDICATE is not None:
                        of_queries = other_words(Other, m, h, H, i, T, C.queries, C)
                        seen &= PREDICATE(row, h, of_queries, of_keys, m, rule.tables)
                    p = tl.where(seen, p, 0.0)
                elif rule.Slopes is not None:  # queries past the end add p * 0, and only a bias can make p infinite
                    p = tl.where(queries < T, p, 0.0)
                dv = tl.dot(p.to(q.dtype), dout, dv, input_precision=C.precision)
                dp = tl.dot(v, dout.T, input_precision=C.precision)
                delta = _note(Notes, _DELTA, b, h, H, i, T, C).to(tl.float32, bitcast=True)
                ds = p * (dp - delta)
                dk = tl.dot(
                    (ds * slope if MODIFY is None else times(ds, slope)).to(q.dtype), q, dk, input_precision=C.precision
                )
    store_rows(DK, dk * rule.scale, b, keys, g, S, H // C.group, C.size)
    store_rows(DV, dv, b, keys, g, S, H // C.group, C.value_size)
