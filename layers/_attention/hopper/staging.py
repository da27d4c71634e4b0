"""What the backward pass reads beside q, k, v and dout, and how its sums become dq. A program takes one tile of a head.

    Offsets  [B, H, tiles, TILE, 16]: -lse / scale in columns 0 to 2, and -delta in 8 to 10, as sums of three bfloat16
    Notes    float32 [B, H, tiles, 2, TILE]: lse in base 2, and delta; for a softcap, and for `query_gradient`
    Spans    int32 [B, tiles, 2, TILE]: each query's first key, and how many it sees
    Sums     float32 [B, H, tiles, 2, 64 * 64]: dq / scale, each half `in_register_order`; for one pass
    Deltas   float32 [B, H, T]: delta, which the first of several blocks of keys keeps, so that the rest need no Out

The tensor cores add the offsets to their products. Reading them into every thread would compete with the products for
shared memory, whose bandwidth bounds the pass.
"""

import triton
import triton.language as tl

from layers._attention.triton_kernels.scoring import LOG2_E, load_intervals

OFFSETS, SUMS = tl.constexpr(16), tl.constexpr(2 * 64 * 64)
_INF = tl.constexpr(float("inf"))
_NEVER = tl.constexpr(-1e30)  # gives a weight of zero. Infinity would give NaN, as the product also takes it times 0.


@triton.jit
def _own_tile(T, H, TILE: tl.constexpr):
    """(b, head, its number in [B, tiles], its number in [B, H, tiles], its queries)"""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(T, TILE)
    b, tile, h = program // H // tiles, program // H % tiles, program % H
    return b, h, program // H, (b * H + h) * tiles + tile, tile * TILE + tl.arange(0, TILE)


@triton.jit
def _terms(x):
    """[len(x), 8]: three terms that keep all of x's bits, and zeros."""
    columns, rest = tl.arange(0, OFFSETS // 2)[None, :], x[:, None]
    terms = tl.zeros([x.shape[0], OFFSETS // 2], tl.bfloat16)
    for n in tl.static_range(3):
        term = rest.to(tl.bfloat16)
        terms, rest = tl.where(columns == n, term, terms), rest - term.to(tl.float32)
    return terms


@triton.jit(do_not_specialize=["T", "H", "share"])
def prepare(
    Out, DOut, Lse, DLse, Offsets, Notes, Spans, Sums, Deltas, rule, T, H, share,
    TILE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    b, h, of_row, of_head, queries = _own_tile(T, H, TILE)
    lo, hi = load_intervals(rule, b // share, queries, T)
    wanted, rows, columns = lo < hi, tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    if Out is not None:
        read = wanted if Deltas is None else queries < T
        at, inside = (((b * T + queries) * H + h) * SIZE)[:, None] + columns, read[:, None] & (columns < SIZE)
        out, dout = tl.load(Out + at, inside, 0.0), tl.load(DOut + at, inside, 0.0)
    lse = tl.load(Lse + (b * H + h) * T + queries, wanted, -_INF)
    if Out is None:
        delta = tl.load(Deltas + (b * H + h) * T + queries, wanted, 0.0)
    else:
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
        if DLse is not None:
            delta -= tl.load(DLse + (b * H + h) * T + queries, read, 0.0)
        if Deltas is not None:
            tl.store(Deltas + (b * H + h) * T + queries, delta, read)
    blind = lse == -_INF
    delta = tl.where(blind, 0.0, delta)
    Offsets += ((of_head * TILE + rows) * OFFSETS)[:, None] + tl.arange(0, OFFSETS // 2)[None, :]
    tl.store(Offsets, _terms(tl.where(blind, _NEVER, -lse / rule.scale)))
    tl.store(Offsets + OFFSETS // 2, _terms(-delta))
    tl.store(Spans + of_row * 2 * TILE + rows, lo, h == 0)
    tl.store(Spans + (of_row * 2 + 1) * TILE + rows, tl.maximum(hi - lo, 0), h == 0)
    if Notes is not None:
        tl.store(Notes + of_head * 2 * TILE + rows, tl.where(blind, _INF, lse * LOG2_E))
        tl.store(Notes + (of_head * 2 + 1) * TILE + rows, delta)
    if Sums is not None:
        tl.store(Sums + of_head * SUMS + tl.arange(0, SUMS), 0.0)


@triton.jit(do_not_specialize=["T", "H"])
def finish(Sums, DQ, scale, T, H, TILE: tl.constexpr, SIZE: tl.constexpr):
    b, h, _, of_head, queries = _own_tile(T, H, TILE)
    sums = tl.load(Sums + of_head * SUMS + tl.arange(0, SUMS))
    dq = (sums * scale).to(DQ.dtype.element_ty).reshape(2, 4, 8, 8, 4, 2, 2)
    # The halves lie one above the other, or side by side.
    dq = dq.permute(0, 1, 5, 3, 2, 4, 6) if TILE == 128 else dq.permute(1, 5, 3, 0, 2, 4, 6)
    columns = tl.arange(0, SUMS // TILE)[None, :]
    at = (((b * T + queries) * H + h) * SIZE)[:, None] + columns
    tl.store(DQ + at, dq.reshape(TILE, SUMS // TILE), (queries < T)[:, None] & (columns < SIZE))
