"""Work on a rank's own rows of a tensor, for operations that DTensor has no rule for or that need their index.

A DTensor that is not sharded by rows is made whole for this.
"""

from typing import Any

import torch
from torch import Tensor

from parallel._sharding.sharded import gather, is_sharded_by_rows, placed_like
from parallel._sharding.shares import rows_held
from parallel._torch.dtensor import Placed, from_local, is_dtensor, to_local


def local_rows(x: Tensor, like: Tensor | None = None) -> Tensor:
    """The rows of x that this rank holds, or those that it holds of `like`, as a plain tensor."""
    if not is_dtensor(like := x if like is None else like):
        return x
    return to_local([placed_like(x, like)])[0][0] if is_sharded_by_rows(like) else gather(x)


def first_row(x: Tensor) -> int:
    """The index, in the whole tensor, at which `local_rows` begins."""
    return rows_held(x).start if is_sharded_by_rows(x) else 0


def as_rows_of(like: Any, rows: Tensor) -> Tensor:
    """The inverse of `local_rows`. All dimensions but the first may differ from those of `like`."""
    if not is_sharded_by_rows(like):
        return placed_like(rows, like) if is_dtensor(like) else rows
    shape = torch.Size((len(like), *rows.shape[1:]))
    strides = like.stride() if shape == like.shape else tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return from_local([rows], [Placed(like.device_mesh, tuple(like.placements), shape, strides)])[0]
