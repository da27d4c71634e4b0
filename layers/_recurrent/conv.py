"""The short causal convolution in front of a recurrence."""

from typing import get_args

import torch
from torch import Tensor, nn

from layers._core.dtypes import at_least_float32
from layers._nn.basic import Activation, activate
from layers._nn.context import Context
from layers._nn.weights import weight
from layers._recurrent.fused import runs_kernels
from layers._recurrent.rules import convolve

_WIDEST = 8  # taps that fit the kernel's registers


class ShortConv(nn.Module):
    """[..., T, channels] -> the same: each channel over the last `width` tokens of the document, then the activation.

    `weight` is [channels, 1, width], as in torch's depthwise Conv1d, and its last tap reads the token itself.
    """

    def __init__(self, channels: int, width: int, *, bias: bool, activation: Activation | None) -> None:
        super().__init__()
        if activation not in (None, *get_args(Activation)):
            raise ValueError(f"activation must be {' or '.join(map(repr, get_args(Activation)))}, got {activation!r}.")
        self.weight = weight(channels, 1, width, std=(3 * width) ** -0.5)
        self.bias = weight(channels) if bias else None
        self.activation = activation

    def forward(self, x: Tensor, context: Context) -> Tensor:
        width, silu = self.weight.shape[2], self.activation == "silu"
        in_order = context._has_whole_rows and context._offsets is None
        if _has_kernel(x) and in_order and 1 < width <= _WIDEST and (silu or self.activation is None):
            bias = self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias
            both, rows = torch.cat([self.weight[:, 0].T.flip(0), bias[None]]).float(), x.reshape(-1, *x.shape[-2:])
            depth = context._depth.reshape(rows.shape[:2])
            return convolve(silu, depth, rows, both.expand(len(rows), -1, -1)).view_as(x)
        *taps, own = self.weight[:, 0].to(at_least_float32(x.dtype)).T.contiguous().unbind()
        y = x * own if self.bias is None else self.bias.to(own.dtype).addcmul(x, own)
        if taps:
            for tap, earlier in zip(taps, context._shifts(x, tuple(range(len(taps), 0, -1))), strict=True):
                y = y.addcmul(earlier, tap)
        return (y if self.activation is None else activate(y, self.activation)).to(x.dtype)


def _has_kernel(x: Tensor) -> bool:
    return runs_kernels(x.device, x.dtype) and x.numel() > 0


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {size!r}.")
