"""Merging the results for two intervals of keys in one pass, which skips the queries that see nothing in the second."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._attention.triton_kernels.tiles import width
from layers._kernels.triton import ceil_div, launching_on

_INF = tl.constexpr(float("inf"))
_VALUES = 4096  # of a program


@triton.jit(do_not_specialize=["T", "H"])
def _merge(Out, Lse, OtherOut, OtherLse, Total, T, H, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(T, TILE)
    b, h, queries = program // H // tiles, program % H, program // H % tiles * TILE + tl.arange(0, TILE)
    own = (b * H + h) * T + queries
    lse, other_lse = tl.load(Lse + own, queries < T, -_INF), tl.load(OtherLse + own, queries < T, -_INF)
    sees = other_lse != -_INF
    top = tl.where(sees, tl.maximum(lse, other_lse), 0.0)
    share, other_share = tl.exp(tl.where(sees, lse - top, 0.0)), tl.exp(other_lse - top)
    total = share + other_share
    tl.store(Total + own, tl.where(sees, top + tl.log(total), lse), queries < T)

    columns = tl.arange(0, WIDTH)[None, :]
    at, inside = (((b * T + queries) * H + h) * SIZE)[:, None] + columns, sees[:, None] & (columns < SIZE)
    out, other_out = tl.load(Out + at, inside, 0.0), tl.load(OtherOut + at, inside, 0.0)
    tl.store(Out + at, out * (share / total)[:, None] + other_out * (other_share / total)[:, None], inside)


def merge_(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """As `ops.merge`, for two results of `forward`, but it rounds into `out`."""
    (batch, T, heads, size), total = out.shape, torch.empty_like(lse)
    tile = _VALUES // width(size)
    with launching_on(out.device):
        start = _merge[(batch * heads * ceil_div(T, tile),)]
        start(out, lse, other_out, other_lse, total, T, heads, size, width(size), tile)
    return out, total
