"""One tile of a [B, length, heads, D] tensor: some tokens of one head, with zeros past the end of either dimension."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# In elements. It meets the copy engine's needs, and it is the one multiple that Triton tells its vectoriser of.
ALIGNMENT = 16


def aligned(x: Tensor) -> Tensor:
    """`x` if wide loads can read it, and otherwise a copy, with zeros that round D up."""
    if x.shape[3] % ALIGNMENT:
        x = torch.nn.functional.pad(x, (0, -x.shape[3] % ALIGNMENT))
    *outer, inner = x.stride()
    if inner == 1 and x.data_ptr() % 16 == 0 and all(stride and stride % ALIGNMENT == 0 for stride in outer):
        return x
    return x.new_empty(x.shape).copy_(x)  # `contiguous` would keep the strides of dimensions of size 1


def source(x: Tensor, rows: int, width: int, tma: bool) -> TensorDescriptor | tuple[Tensor, int, int, int]:
    """An aligned tensor as the argument that `load_tile` reads, `rows` tokens at a time."""
    (batch, length, heads, size), (per_row, per_token, per_head, _) = x.shape, x.stride()
    if not tma:
        return x, per_row, per_head, per_token
    # Triton keeps a tile in shared memory only if the dimensions that it drops come first.
    return TensorDescriptor(x, [batch, heads, length, size], [per_row, per_head, per_token, 1], [1, 1, rows, width])


@triton.jit
def load_tile(source, b, h, start, length, ROWS: tl.constexpr, C: tl.constexpr):
    if C.tma:
        tile = source.load([b, h, start, 0]).reshape(ROWS, C.width)
    else:
        X, per_row, per_head, per_token = source
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, C.width)[None, :]
        X += b.to(tl.int64) * per_row + h.to(tl.int64) * per_head + start.to(tl.int64) * per_token
        tile = tl.load(X + (rows.to(tl.int64) * per_token + columns), (rows < length - start) & (columns < C.size), 0.0)
    return tile


@triton.jit
def store_tile(X, tile, b, h, start, length, heads, C: tl.constexpr):
    """Write into a contiguous tensor."""
    rows, columns = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, C.width)[None, :]
    X += ((b.to(tl.int64) * length + start) * heads + h) * C.size
    inside = (rows < length - start) & (columns < C.size)
    tl.store(X + (rows * heads * C.size + columns), tile.to(X.dtype.element_ty), inside)
