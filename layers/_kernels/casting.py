"""A cast into rows that lie apart. torch's own kernel for that moves one element at a time, at 40% of the speed."""

import triton
import triton.language as tl
from torch import Tensor

from layers._kernels.triton import ceil_div, launching_on

_BLOCK = tl.constexpr(2048)


@triton.jit
def _cast_rows(X, Home, width, per_row):
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, _BLOCK)
    row, columns = program // blocks, program % blocks * _BLOCK + tl.arange(0, _BLOCK)
    x = tl.load(X + row * width + columns, columns < width)
    tl.store(Home + row * per_row + columns, x.to(Home.dtype.element_ty), columns < width)


def cast_into(home: Tensor, x: Tensor) -> None:
    """home.copy_(x), for matrices of one shape. Each row of `home` is contiguous."""
    rows, width = home.shape
    with launching_on(x.device):
        _cast_rows[(rows * ceil_div(width, _BLOCK.value),)](x.contiguous(), home, width, home.stride(0))
