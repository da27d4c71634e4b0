"""Zeros for the gradients of experts that got no token, which torch's grouped product leaves unwritten."""

import triton
import triton.language as tl
from torch import Tensor

from layers._kernels.triton import launching_on

_PROGRAMS, _BLOCK = tl.constexpr(16), tl.constexpr(4096)  # for each group


@triton.jit
def _zero(Out, Ends, size):
    group = tl.program_id(0)
    if tl.load(Ends + group) == tl.load(Ends + group - 1, group > 0, 0):
        for first in range(tl.program_id(1) * _BLOCK, size, _PROGRAMS * _BLOCK):
            at = first + tl.arange(0, _BLOCK)
            tl.store(Out + group.to(tl.int64) * size + at, tl.zeros([_BLOCK], Out.dtype.element_ty), at < size)


def zero_idle_(out: Tensor, ends: Tensor) -> Tensor:
    """out is contiguous [G, O, I], and ends [G]. `masked_fill_` would pass over the busy groups too."""
    with launching_on(out.device):
        _zero[(len(out), _PROGRAMS.value)](out, ends.contiguous(), out[0].numel())
    return out
