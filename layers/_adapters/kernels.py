"""The kernel of `ops.py`, in whose shapes it works."""

import triton
import triton.language as tl
from torch import Tensor

from layers._kernels.triton import ceil_div, launching_on


@triton.jit(do_not_specialize=["M", "height"])
def _paired(
    Dy, B, Inner, Dinner, Db, M, height, row_stride, column_stride,
    N: tl.constexpr, R: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    across, down = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n, r = across * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    in_b = (n < N)[:, None] & (r < R)
    b = tl.load(B + n[:, None] * R + r, in_b, 0.0).to(Dy.dtype.element_ty)
    db = tl.zeros([COLUMNS, RANKS], tl.float32)
    for first in range(down * height, tl.minimum((down + 1) * height, M), ROWS):
        m = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        dy = tl.load(Dy + m * row_stride + n[None, :] * column_stride, (m < M) & (n < N)[None, :], 0.0)
        inner = tl.load(Inner + m * R + r, (m < M) & (r < R), 0.0)
        db = tl.dot(tl.trans(dy), inner, db)
        # Last, so that the wait for it leaves no product running while the next tiles are loaded.
        tl.store(Dinner + (across * M + m) * R + r, tl.dot(dy, b).to(dy.dtype), (m < M) & (r < R))
    tl.store(Db + (down.to(tl.int64) * N + n[:, None]) * R + r, db, in_b)


def paired_(dy: Tensor, b: Tensor, inner: Tensor, dinner: Tensor, db: Tensor, tile: tuple[int, int]) -> None:
    height, ranks = ceil_div(len(dy), len(db) * tile[0]) * tile[0], max(1 << (b.shape[1] - 1).bit_length(), 16)
    with launching_on(dy.device):
        start = _paired[len(dinner), len(db)]
        start(dy, b, inner, dinner, db, len(dy), height, *dy.stride(), *b.shape, *tile, ranks, num_stages=3)
