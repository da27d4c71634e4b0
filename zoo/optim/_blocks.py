"""Moments in 8 bits, by block-wise quantisation (Dettmers et al., arXiv:2110.02861). docs/formats.md has the code.

Each 32 values along the last dimension share a power of two, so no block spans two ranks' rows. A value is a small
float with four bits of mantissa, shifted so that zero is exact, as in µ-law companding. It is rounded stochastically:
to nearest, an average that moves by a thousandth a step would never leave its code.
"""

import torch
from torch import Tensor

from zoo.optim._bits import from_bits, to_bits

BLOCK = 32
_DROPPED = 19  # of float32's 23 bits of mantissa
_BINADES = {torch.int8: 8, torch.uint8: 16}  # a square needs twice the range, and no sign
_HEADROOM = 17 / 16  # so that a block's largest value lies below the largest code


def fits_blocks(shape: torch.Size) -> bool:
    """A vector's blocks would span ranks."""
    return len(shape) > 1 and shape[-1] % BLOCK == 0


def quantised(x: Tensor, dtype: torch.dtype, noise: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [..., n] as codes [..., n] in int8 or uint8, and uint8 exponents [..., n / 32]."""
    sizes, lowest = _in_blocks(x).abs(), 128 - _BINADES[dtype]
    exponents = (to_bits(sizes.amax(-1) * _HEADROOM) >> 23).clamp(1, 253)
    shifted = sizes * _power(254 - exponents)[..., None] + 2.0 ** (lowest - 127)
    codes = to_bits(shifted) - (lowest << 23) + _in_blocks(noise) * (1 << _DROPPED - 16) >> _DROPPED
    codes = codes.clamp(0, torch.iinfo(dtype).max)
    if dtype == torch.int8:
        codes = torch.where(_in_blocks(x) < 0, -codes, codes)
    else:  # Adam divides by the root of this. At zero, the noise in the mean would become a huge step.
        codes = torch.where(sizes > 0, codes.clamp_min(1), 0)
    return codes.to(dtype).flatten(-2), exponents.to(torch.uint8)


def dequantised(codes: Tensor, exponents: Tensor) -> Tensor:
    """The float32 values [..., n] that `quantised` chose."""
    signed, lowest = _in_blocks(codes).int(), 128 - _BINADES[codes.dtype]
    sizes = from_bits(signed.abs() * (1 << _DROPPED) + (lowest << 23)) - 2.0 ** (lowest - 127)
    return (torch.where(signed < 0, -sizes, sizes) * _power(exponents.int())[..., None]).flatten(-2)


def _in_blocks(x: Tensor) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))


def _power(exponents: Tensor) -> Tensor:
    """2 ** (exponents − 127), exactly."""
    return from_bits(exponents * (1 << 23))
