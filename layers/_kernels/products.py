"""The tiles of our bfloat16 matrix products for Hopper, which do more to a tile before they store it.

A program stays on its multiprocessor, and loads its next tile's operands while it finishes this one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._core.kernels import COMMUNICATING
from layers._kernels.triton import INTERPRETED, ceil_div

ROWS, COLUMNS, DEPTH = map(tl.constexpr, (128, 256, 64))  # of one step of a product
_BAND = tl.constexpr(1 << 23)  # values of the first operand, whose rows stay in the cache while the columns pass
_WAVES = 16


@triton.jit
def count_tiles(M, N):
    return tl.cdiv(M, ROWS) * tl.cdiv(N, COLUMNS)


@triton.jit
def corner(tile, M, N, K: tl.constexpr):
    BAND: tl.constexpr = max(_BAND // (ROWS * K), 8)
    in_band = tl.cdiv(N, COLUMNS) * BAND
    first = tile // in_band * BAND
    height, within = tl.minimum(tl.cdiv(M, ROWS) - first, BAND), tile % in_band
    return (first + within % height) * ROWS, within // height * COLUMNS


def dense(x: Tensor) -> Tensor:
    """`contiguous` would keep the stride of a single row."""
    return x if x.stride() == (x.shape[1], 1) and x.data_ptr() % 16 == 0 else x.new_empty(x.shape).copy_(x)


def programs_on(device: torch.device) -> int:
    return 3 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count


def programs_for(rows: int, columns: int, device: torch.device) -> int:
    """For a product with a result of this size.

    Among ranks, NCCL holds some multiprocessors. With one program for each, those left over would then double the time.
    Many short programs go wherever there is room.
    """
    waves = _WAVES if device in COMMUNICATING else 1
    return min(programs_on(device) * waves, ceil_div(rows, ROWS.value) * ceil_div(columns, COLUMNS.value))
