"""Compensated summation for bfloat16 weights: a byte beside each holds the next seven bits of its mantissa.

It is Kahan's summation as in Zamirai et al., arXiv:2010.06192, with half the memory and both roundings stochastic. A
pretrained weight often starts on a bfloat16 value and moves by less than half a digit. The nearest value would hide all
of that from the model, where a random neighbour shows it on average.
"""

import torch
from torch import Tensor

from zoo.optim._bits import from_bits, to_bits


def compensated(weight: Tensor, remainder: Tensor, update: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 update that takes a bfloat16 weight to a neighbour of the true sum, and the new int8 remainder."""
    old = weight.float()
    # Below a zero's bits lie a NaN's, and the weight may have been set to zero since the remainder was made.
    exact = from_bits(to_bits(old) + torch.where(old == 0, 0, remainder.int() * 512)) + update
    long = (to_bits(exact) + (noise >> 7)) >> 9
    short = (long + (noise & 127)) >> 7
    step = from_bits(short * 65536) - old
    return torch.where(exact.isnan(), exact, step), (long - short * 128).to(torch.int8)
