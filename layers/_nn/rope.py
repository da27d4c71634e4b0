"""Rotary position embedding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from layers._dtypes import at_least_float32


@dataclass(frozen=True)
class Rope:
    """How positions become angles. `scaling` is None, "linear" or "llama3".

    >>> cos, sin = Rope(theta=500_000.0).angles(torch.arange(8), head_dim=64)
    >>> Rope.rotate(torch.randn(8, 4, 64), cos, sin).shape
    torch.Size([8, 4, 64])
    """

    theta: float = 10_000.0
    scaling: str | None = None
    factor: float = 1.0  # how far the context is stretched
    original_length: int = 8192  # llama3: the context before stretching
    low_freq_factor: float = 1.0  # llama3: waves with fewer turns than this in the original context are stretched,
    high_freq_factor: float = 4.0  # those with more than this are kept, and those between are blended

    def __post_init__(self) -> None:
        if self.scaling not in (None, "linear", "llama3"):
            raise ValueError(f'RoPE scaling must be None, "linear" or "llama3", got {self.scaling!r}.')
        if self.scaling is None and self.factor != 1:
            raise ValueError(f'factor={self.factor} needs a scaling, such as scaling="linear".')
        if min(self.theta, self.factor) <= 0 or self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(f"RoPE needs theta > 0, factor > 0 and high_freq_factor > low_freq_factor, got {self}.")

    def angles(self, positions: Tensor, head_dim: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """positions [..., T] -> cosines and sines, each [..., T, head_dim / 2], in `dtype` but at least float32."""
        if head_dim % 2:
            raise ValueError(f"RoPE rotates pairs, so head_dim must be even, got {head_dim}.")
        dtype = at_least_float32(dtype)
        frequency = 1 / self.theta ** (torch.arange(0, head_dim, 2, device=positions.device).to(dtype) / head_dim)
        if self.scaling == "linear":
            frequency = frequency / self.factor
        elif self.scaling == "llama3":
            turns = frequency * self.original_length / (2 * math.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
            frequency = (1 - kept) * frequency / self.factor + kept * frequency
        angle = positions[..., None].to(dtype) * frequency
        return angle.cos(), angle.sin()

    @staticmethod
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate x [..., T, heads, d] by the angles [..., T, d / 2]. Element i pairs with element i + d / 2."""
        # A flip, unlike two slices and a concatenation, compiles to one kernel in both directions.
        pairs = x.to(cos.dtype).unflatten(-1, (2, -1))
        sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
        turned = pairs * cos[..., None, None, :] + pairs.flip(-2) * (sin[..., None, None, :] * sign)
        return turned.flatten(-2).to(x.dtype)
