"""Stochastic rounding (Gupta et al., arXiv:1502.02551), with noise that is a hash and so needs no generator.

An element's noise depends on a key and on its index in the whole tensor, and on nothing else. The hash multiplies 32
bits by 31 and folds the product, so that nothing overflows int64, which C++ leaves undefined.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from layers._core import differentiating
from zoo.optim._bits import from_bits, to_bits

HALVES = torch.bfloat16, torch.float16
_WORD = 0xFFFFFFFF
_FIRST, _SECOND = 0x21F0AAAD, 0x735A2D97  # these and the next are odd, and have about as many ones as zeros
_USES = {
    "weight": 0x2C1B3C6D,
    "mean": 0x297A2D39,
    "square": 0x5BD1E995,
    "velocity": 0x297A2D39,
    "remainder": 0x45D9F3B5,
}


def hashed(*numbers: Tensor | int) -> Tensor:
    """32 bits [] that depend on every bit of each int64 number. One of them at least is a tensor []."""
    x: Any = _FIRST
    for word in (half & _WORD for number in numbers for half in (number, number >> 32)):
        x = _folded(_folded(x ^ word, _FIRST), _SECOND)
    return x


def random_bits(key: Tensor, name: str, shape: torch.Size, first_row: int) -> Tensor:
    """32 bits in int64 for each element of a tensor's rows from `first_row` on, which have this shape."""
    # The name and the rank go into scalars, outside the loop over the elements, so that one shape has one kernel.
    key = key ^ zlib.crc32(name.encode())
    counters = torch.arange(shape.numel(), device=key.device).view(shape) + (key + first_row * shape[1:].numel())
    return _folded(_folded(counters & _WORD, _FIRST) ^ key, _SECOND)


def noise_for(use: str, bits: Tensor) -> Tensor:
    """Uniform in [0, 2¹⁶), in int32, from `random_bits`. It is another for each use."""
    return (bits * _USES[use] >> 16 & 0xFFFF).int()


def rounded(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Each float32 value as one of its two neighbours in a 16-bit dtype, such that its expectation stays the same."""
    value = x.detach()
    if dtype == torch.bfloat16:
        near = _carried(value, noise, 16)
    else:
        # float16's subnormal numbers are as far apart as its smallest normal ones, so they are rounded among those.
        tiny = torch.finfo(dtype).tiny
        shift = (value.abs() < tiny) * value.sign() * tiny
        near = _carried(value + shift, noise >> 3, 13) - shift
    near = torch.where(value.isnan(), value, near)  # noise can carry a NaN's bits over into a zero's
    return (near + (x - value) if differentiating() else near).to(dtype)  # the slope is 1, as a cast's


def _carried(x: Tensor, noise: Tensor, dropped: int) -> Tensor:
    return from_bits(to_bits(x) + noise & -(1 << dropped))


def _folded(x: Tensor, factor: int) -> Tensor:
    x = x * factor
    return (x ^ x >> 31) & _WORD
