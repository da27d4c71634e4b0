"""The frame of our bfloat16 matrix products for Hopper, which do more to a tile while it is still in registers.

One program stays on each multiprocessor, and loads its next tile's operands while it finishes this one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layers._triton import INTERPRETED, launching_on

ROWS, COLUMNS, DEPTH = map(tl.constexpr, (128, 256, 64))  # of one step of a product
_BAND = tl.constexpr(16)  # tiles of rows that go through the columns together, to share them in the cache


@triton.jit
def count_tiles(M, N):
    return tl.cdiv(M, ROWS) * tl.cdiv(N, COLUMNS)


@triton.jit
def corner(tile, M, N):
    in_band = tl.cdiv(N, COLUMNS) * _BAND
    first = tile // in_band * _BAND
    height, within = tl.minimum(tl.cdiv(M, ROWS) - first, _BAND), tile % in_band
    return (first + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def product_tile(A, B, tile, M, N, K, TRANSPOSED: tl.constexpr):
    """Of A [M, K] @ B [K, N], or of A @ B.T."""
    m, n = corner(tile, M, N)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(tl.cdiv(K, DEPTH)):
        total = tl.dot(
            A.load([m, k * DEPTH]), B.load([n, k * DEPTH]).T if TRANSPOSED else B.load([k * DEPTH, n]), total
        )
    return total


def dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def tiles(x: Tensor, rows: tl.constexpr, columns: tl.constexpr) -> TensorDescriptor | None:
    return TensorDescriptor.from_tensor(dense(x), [rows.value, columns.value]) if len(x) else None


def launch(kernel: triton.JITFunction, device: torch.device, *arguments: object) -> None:
    programs = 3 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count
    with launching_on(device):
        kernel[(programs,)](*arguments, num_warps=8, num_stages=3)
