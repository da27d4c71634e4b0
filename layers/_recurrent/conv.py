"""The short causal convolution in front of a recurrence."""

from typing import get_args

from torch import Tensor, nn

from layers._core.dtypes import at_least_float32
from layers._nn.basic import Activation, activate
from layers._nn.context import Context
from layers._nn.weights import weight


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
        *taps, own = self.weight[:, 0].to(at_least_float32(x.dtype)).T.contiguous().unbind()
        y = x * own if self.bias is None else self.bias.to(own.dtype).addcmul(x, own)
        if taps:
            for tap, earlier in zip(taps, context._shifts(x, tuple(range(len(taps), 0, -1))), strict=True):
                y = y.addcmul(earlier, tap)
        return (y if self.activation is None else activate(y, self.activation)).to(x.dtype)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {size!r}.")
