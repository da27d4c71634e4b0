"""What the pass reads beside q, k, v and dout, and how its sums become dq. A program takes one tile of one head.

    Offsets  [B, H, tiles, TILE, 16]: -lse / scale in columns 0 to 2, and -delta in 8 to 10, as sums of three bfloat16
    Spans    int32 [B, tiles, 2, TILE]: each query's first key, and how many it sees
    Sums     float32 [B, H, tiles, 2, HALF * SIZE]: dq / scale, each half in the order of the registers that make it

The tensor cores add the offsets to their products. Reading them into every thread would take an eighth of the
bandwidth of shared memory, which bounds the pass.
"""

import triton
import triton.language as tl

from layers._attention.triton_kernels.scoring import load_intervals

SIZE, TILE, HALF, OFFSETS = map(tl.constexpr, (64, 128, 64, 16))
SUM_ROWS = tl.constexpr(16)  # in which the copy engine takes half a tile of sums, since a row has at most 256 values
_NEVER = tl.constexpr(-1e30)  # gives a weight of zero. Infinity would give NaN, as the product also takes it times 0.


@triton.jit
def _own_tile(T, H):
    """(b, head, its number in [B, tiles], its number in [B, H, tiles], its queries)"""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(T, TILE)
    b, tile, h = program // H // tiles, program // H % tiles, program % H
    return b, h, program // H, (b * H + h) * tiles + tile, tile * TILE + tl.arange(0, TILE)


@triton.jit
def _terms(x):
    """[TILE, 8]: three terms that keep all of x's bits, and zeros."""
    columns, rest = tl.arange(0, OFFSETS // 2)[None, :], x[:, None]
    terms = tl.zeros([TILE, OFFSETS // 2], tl.bfloat16)
    for n in tl.static_range(3):
        term = rest.to(tl.bfloat16)
        terms, rest = tl.where(columns == n, term, terms), rest - term.to(tl.float32)
    return terms


@triton.jit(do_not_specialize=["T", "H", "share"])
def prepare(Out, DOut, Lse, DLse, Offsets, Spans, Sums, rule, T, H, share):
    b, h, of_row, of_head, queries = _own_tile(T, H)
    lo, hi = load_intervals(rule, b // share, queries, T)
    wanted, rows = lo < hi, tl.arange(0, TILE)
    at = (((b * T + queries) * H + h) * SIZE)[:, None] + tl.arange(0, SIZE)[None, :]
    out, dout = tl.load(Out + at, wanted[:, None], 0.0), tl.load(DOut + at, wanted[:, None], 0.0)
    lse = tl.load(Lse + (b * H + h) * T + queries, wanted, -float("inf"))
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if DLse is not None:
        delta -= tl.load(DLse + (b * H + h) * T + queries, wanted, 0.0)
    blind = lse == -float("inf")
    Offsets += ((of_head * TILE + rows) * OFFSETS)[:, None] + tl.arange(0, OFFSETS // 2)[None, :]
    tl.store(Offsets, _terms(tl.where(blind, _NEVER, -lse / rule.scale)))
    tl.store(Offsets + OFFSETS // 2, _terms(tl.where(blind, 0.0, -delta)))
    tl.store(Spans + of_row * 2 * TILE + rows, lo, h == 0)
    tl.store(Spans + (of_row * 2 + 1) * TILE + rows, tl.maximum(hi - lo, 0), h == 0)
    tl.store(Sums + of_head * TILE * SIZE + tl.arange(0, TILE * SIZE), 0.0)


@triton.jit(do_not_specialize=["T", "H"])
def finish(Sums, DQ, scale, T, H):
    b, h, _, of_head, queries = _own_tile(T, H)
    sums = tl.load(Sums + of_head * TILE * SIZE + tl.arange(0, TILE * SIZE))
    dq = (sums * scale).to(DQ.dtype.element_ty).reshape(8, 8, 8, 4, 2, 2)  # undoing `kernel._stage_dq`
    dq = dq.permute(0, 4, 2, 1, 3, 5).reshape(TILE, SIZE)
    at = (((b * T + queries) * H + h) * SIZE)[:, None] + tl.arange(0, SIZE)[None, :]
    tl.store(DQ + at, dq, (queries < T)[:, None])
