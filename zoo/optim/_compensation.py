"""Compensated summation for bfloat16 weights: a byte beside each holds the next eight bits of its mantissa.

It is Kahan's summation as in Zamirai et al., arXiv:2010.06192, with half the memory. What lies below those bits is
rounded stochastically, so no update is too small to count.
"""

import torch
from torch import Tensor


def compensated(weight: Tensor, remainder: Tensor, update: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 update that takes a bfloat16 weight to the value nearest the true sum, and the new int8 remainder."""
    old = weight.float()
    # Below a zero's bits lie a NaN's, and the weight may have been set to zero since the remainder was made.
    exact = (old.view(torch.int32) + torch.where(old == 0, 0, remainder.int() * 256)).view(torch.float32) + update
    long = exact.view(torch.int32) + (noise >> 8) >> 8
    short = long + 128 >> 8
    step = (short * 65536).view(torch.float32) - old
    return torch.where(exact.isnan(), exact, step), (long - short * 256).to(torch.int8)
