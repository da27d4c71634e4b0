"""One query for each row, against a ring of keys: flash-decoding (Dao et al., 2023).

The positions that a query may see are shared out among programs, so that a lone row fills the GPU. They are read from
the device, so an empty slot costs nothing and a CUDA graph serves every position. A second kernel joins the shares and
adds the token's own key. Shapes are those of `decoding.py`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._attention.triton_kernels.tiles import width
from layers._kernels.products import programs_on
from layers._kernels.triton import ceil_div, launching_on, tanh

_HEADS = tl.constexpr(16)  # queries in a program, which share one head of keys: the fewest that a product takes
_WIDEST = tl.constexpr(512)  # columns of one product. The rest of a latent goes through a second.
_FEW_SHARES, _MANY_SHARES = 4, 32  # that are joined at once
_TILE_BYTES = 8 << 10
_LONGEST_SHARE = 4096  # slots, so that one long row among short ones does not fall to a few programs


class Sizes(NamedTuple):
    heads: int
    group: int  # heads for each head of keys
    size: int
    value_size: int
    intervals: int
    keys: int  # in a tile
    precision: str


@triton.constexpr_function
def _columns(size):
    return max(width(size), 16)


@triton.jit
def _rows(X, rows, wanted, SIZE: tl.constexpr):
    columns = tl.arange(0, _columns(SIZE))[None, :]
    return tl.load(X + rows[:, None] + columns, wanted[:, None] & (columns < SIZE), 0.0)


@triton.jit
def _capped(scores, softcap):
    return scores if softcap is None else softcap * tanh(scores / softcap)


@triton.jit
def _finite(top):
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def _interval(Lo, Hi, place, at):
    lo, hi = at * 0, at + 1
    if Lo is not None:
        lo, hi = tl.load(Lo + place).to(tl.int32), tl.load(Hi + place).to(tl.int32)
    return lo, hi


@triton.jit(do_not_specialize=["S"])
def _share(Q, keys, values, mask, Slopes, Parts, Lses, scale, softcap, S, C: tl.constexpr):
    FIRST: tl.constexpr = min(C.size, _WIDEST)
    BLOCKS: tl.constexpr = (C.group + _HEADS - 1) // _HEADS
    PER_ROW: tl.constexpr = C.heads // C.group * BLOCKS
    K, keys_per_row, keys_per_head, per_key = keys
    V, values_per_row, values_per_head, per_value = values
    Positions, Lo, Hi, Allowed, allowed_per_row, allowed_per_head = mask
    share, shares = tl.program_id(1), tl.num_programs(1)
    b, block = tl.program_id(0).to(tl.int64) // PER_ROW, tl.program_id(0).to(tl.int64) % PER_ROW
    within = block % BLOCKS * _HEADS + tl.arange(0, _HEADS)
    h, exists = block // BLOCKS * C.group + within, within < C.group
    K += b * keys_per_row + block // BLOCKS * keys_per_head
    V += b * values_per_row + block // BLOCKS * values_per_head
    query = b * C.heads + h
    q = _rows(Q, query * C.size, exists, FIRST)
    if C.size > FIRST:
        q_rest = _rows(Q + FIRST, query * C.size, exists, C.size - FIRST)

    at = tl.load(Positions + b).to(tl.int32)
    top, total = tl.full([_HEADS], -float("inf"), tl.float32), tl.zeros([_HEADS], tl.float32)
    out = tl.zeros([_HEADS, _columns(C.value_size)], tl.float32)
    for i in range(C.intervals):
        lo, hi = _interval(Lo, Hi, b * C.intervals + i, at)
        lo, hi = tl.maximum(lo, at - S), tl.minimum(hi, at)
        each = tl.cdiv(tl.maximum(hi - lo, 0), shares * C.keys) * C.keys
        end, lap = tl.minimum(lo + (share + 1) * each, hi), lo // S * S
        for start in range(lo + share * each, end, C.keys):
            positions = start + tl.arange(0, C.keys)
            inside, slots = positions < end, tl.where(positions - lap < S, positions - lap, positions - lap - S)
            rows = slots.to(tl.int64) * per_key
            scores = tl.dot(q, _rows(K, rows, inside, FIRST).T, input_precision=C.precision)
            if C.size > FIRST:
                rest = _rows(K + FIRST, rows, inside, C.size - FIRST)
                scores = tl.dot(q_rest, rest.T, scores, input_precision=C.precision)
            scores, seen = _capped(scores * scale, softcap), inside[None, :]
            if Slopes is not None:
                scores -= tl.load(Slopes + query, exists, 0.0)[:, None] * (at - positions)[None, :]
            if Allowed is not None:
                places = b * allowed_per_row + h[:, None] * allowed_per_head + slots[None, :]
                seen = tl.load(Allowed + places, exists[:, None] & seen, 0) != 0
            scores = tl.where(seen, scores, -float("inf"))
            before, top = top, tl.maximum(top, tl.max(scores, 1))
            p, kept = tl.exp(scores - _finite(top)[:, None]), tl.exp(before - _finite(top))
            v = _rows(V, slots.to(tl.int64) * per_value, inside, C.value_size)
            out = tl.dot(p.to(v.dtype), v, out * kept[:, None], input_precision=C.precision)
            total = total * kept + tl.sum(p, 1)

    place, columns = query * shares + share, tl.arange(0, _columns(C.value_size))[None, :]
    total = tl.where(total == 0, 1.0, total)
    tl.store(Lses + place, top + tl.log(total), exists)
    wanted = exists[:, None] & (columns < C.value_size)
    tl.store(Parts + place[:, None] * C.value_size + columns, out / total[:, None], wanted)


@triton.jit(do_not_specialize=["S", "shares"])
def _join(Q, K, V, mask, Parts, Lses, Out, Lse, scale, softcap, S, shares, C: tl.constexpr, JOINED: tl.constexpr):
    Positions, Lo, Hi, Allowed, allowed_per_row, allowed_per_head = mask
    query = tl.program_id(0).to(tl.int64)
    b, own = query // C.heads, query // C.group
    at, seen = tl.load(Positions + b).to(tl.int32), False
    for i in range(C.intervals):
        lo, hi = _interval(Lo, Hi, b * C.intervals + i, at)
        seen |= (lo <= at) & (at < hi)
    if Allowed is not None:
        seen &= tl.load(Allowed + b * allowed_per_row + query % C.heads * allowed_per_head + S) != 0
    across, columns = tl.arange(0, _columns(C.size)), tl.arange(0, _columns(C.value_size))
    q = tl.load(Q + query * C.size + across, across < C.size, 0.0).to(tl.float32)
    k = tl.load(K + own * C.size + across, across < C.size, 0.0).to(tl.float32)
    top = tl.where(seen, _capped(tl.sum(q * k) * scale, softcap), -float("inf"))
    total = tl.exp(top - _finite(top))
    out = tl.load(V + own * C.value_size + columns, columns < C.value_size, 0.0).to(tl.float32) * total
    for first in range(0, shares, JOINED):
        share = first + tl.arange(0, JOINED)
        lses = tl.load(Lses + query * shares + share, share < shares, -float("inf"))
        parts = _rows(Parts, (query * shares + share) * C.value_size, share < shares, C.value_size)
        before, top = top, tl.maximum(top, tl.max(lses))
        p, kept = tl.exp(lses - _finite(top)), tl.exp(before - _finite(top))
        out, total = out * kept + tl.sum(p[:, None] * parts, 0), total * kept + tl.sum(p)
    total = tl.where(total == 0, 1.0, total)
    tl.store(Out + query * C.value_size + columns, (out / total).to(Out.dtype.element_ty), columns < C.value_size)
    tl.store(Lse + query, top + tl.log(total))


def _strided(x: Tensor) -> tuple[Tensor | int, ...]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3]


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, lo: Tensor | None,
    hi: Tensor | None, allowed: Tensor | None, slopes: Tensor | None, scale: float, softcap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, _, heads, size), (key_heads, slots, value_size) = q.shape, values.shape[1:]
    tile = min(max(_TILE_BYTES // (width(max(size, value_size)) * q.itemsize), 16), 128)
    # Three TF32 products on the tensor cores carry float32's precision.
    precision = "tf32x3" if q.dtype == torch.float32 else "tf32"
    stages = 3 if tile * (size + value_size) * q.itemsize <= 32 << 10 else 2  # within 99 KiB of shared memory
    if q.dtype == torch.float32 and size > 256:  # a latent, for whose three products there is no room
        precision, stages = "ieee", 1
    C = Sizes(heads, heads // key_heads, size, value_size, 1 if lo is None else lo.shape[1], tile, precision)
    programs = batch * key_heads * ceil_div(C.group, _HEADS.value)
    shares = min(max(2 * programs_on(q.device) // programs, ceil_div(slots, _LONGEST_SHARE)), ceil_div(slots, tile))
    parts, lses, lse = (
        q.new_empty(batch, heads, *shape, dtype=torch.float32) for shape in [(shares, value_size), (shares,), (1,)]
    )
    q, out = q.contiguous(), q.new_empty(batch, 1, heads, value_size)
    table = (None, 0, 0) if allowed is None else (x := allowed.contiguous().expand(batch, heads, -1), *x.stride()[:2])
    mask = (*(None if x is None else x.contiguous() for x in (positions, lo, hi)), *table)
    slopes = None if slopes is None else slopes.contiguous()
    with launching_on(q.device):
        ring = _strided(keys), _strided(values)
        _share[(programs, shares)](q, *ring, mask, slopes, parts, lses, scale, softcap, slots, C, num_stages=stages)
        joined, warps = (_FEW_SHARES, 1) if shares <= _FEW_SHARES else (_MANY_SHARES, 4)
        tensors = q, k.contiguous(), v.contiguous(), mask, parts, lses, out, lse
        _join[(batch * heads,)](*tensors, scale, softcap, slots, shares, C, joined, num_warps=warps)
    return out, lse
