"""An opaque operator for dy @ b and dy.T @ inner. It has no derivatives: `jit` puts it into differentiated graphs.

A program takes one block of dy, and stores its share of both results. The caller adds the shares up, so no atomics make
one run differ from the next.
"""

import torch
from torch import Tensor

from layers._core.kernels import register_kernel

HIGHEST_PAIRED_RANK = 32  # at which the shares take an eighth of dy's bytes
_ROWS, _COLUMNS = 64, 256  # of dy, in one step of a program
_PROGRAMS = 256  # up to rank 16, two fit on each of Hopper's multiprocessors


def _shares(dy: Tensor, b: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """dy [M, N], b [N, R] and inner [M, R] -> [blocks across, M, R], and float32 [blocks down, N, R].

    With the first in float32 too, a multiprocessor's shared memory would hold only one program.
    """
    across = -(-len(b) // _COLUMNS)
    down = max(min(_PROGRAMS // across, len(dy) // _ROWS), 1)
    return dy.new_empty(across, *inner.shape), dy.new_empty(down, *b.shape, dtype=torch.float32)


def _paired(dy: Tensor, b: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """b may be wider than dy's dtype, and is then rounded to it."""
    from layers._adapters import kernels

    kernels.paired_(dy, b.contiguous(), inner.contiguous(), *(shares := _shares(dy, b, inner)), (_ROWS, _COLUMNS))
    return shares


_NAME = "funczoo::paired_products"
torch.library.define(
    _NAME, "(Tensor dy, Tensor b, Tensor inner) -> (Tensor, Tensor)", tags=(torch.Tag.flexible_layout,)
)
torch.library.impl(_NAME, "default", _paired)
torch.library.register_fake(_NAME, _shares)
PAIRED = torch.ops.funczoo.paired_products.default
register_kernel(PAIRED)
