"""LFM2's mixer: a short causal convolution between two gates."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from layers import Context, Linear
from layers._core import ShortConv
from zoo._models.config import Config, Part, Spec, check_limit


@dataclass(frozen=True, kw_only=True)
class GatedConv(Part):
    conv_width: int
    bias: bool
    std: float | None = None  # by default the config's

    def __post_init__(self) -> None:
        check_limit("conv_width", self.conv_width)

    def resolved(self, config: Config, layer: int) -> Spec:
        return replace(self, std=config.init_std) if self.std is None else self

    def build(self, dim: int) -> nn.Module:
        return _GatedConv(dim, **vars(self))


class _GatedConv(nn.Module):
    """[..., T, dim] -> [..., T, dim]."""

    def __init__(self, dim: int, conv_width: int, bias: bool, std: float) -> None:
        super().__init__()
        self.in_proj = Linear(dim, 3 * dim, bias=bias, std=std)
        self.conv = ShortConv(dim, conv_width, bias=bias, activation=None)
        self.out_proj = Linear(dim, dim, bias=bias, std=std)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        context._check_causal()  # a convolution could honour no other mask
        gate_in, gate_out, x = self.in_proj(x).chunk(3, -1)
        return self.out_proj(gate_out * self.conv(gate_in * x, context))
