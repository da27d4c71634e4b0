"""Gated DeltaNet with Qwen3.5's layout: four projections, where Qwen3-Next has two whose rows are ordered by head."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import layers
from zoo._errors import InputError
from zoo._models.config import Config, Part, Spec, check_limit
from zoo._models.specs import DeltaNetSpec


@dataclass(frozen=True, kw_only=True)
class SplitDeltaNet(Part):
    heads: int
    key_heads: int
    head_dim: int
    key_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            check_limit("mixer_heads", size, f"DeltaNet's {name}")
        if self.heads % self.key_heads:
            raise InputError(
                f"DeltaNet's {self.heads} value heads must be a multiple of its {self.key_heads} key heads."
            )

    def resolved(self, config: Config, layer: int) -> Spec:
        shared: dict[str, Any] = {"activation": config.activation, "eps": config.norm_eps, "std": config.init_std}
        return DeltaNetSpec(**vars(self), **shared, module=_DeltaNet)


class _DeltaNet(layers.GatedDeltaNet):
    def _add_projections(self, dim: int, std: float) -> None:
        widths = 2 * self.key_width + self.value_width, self.value_width, self.heads, self.heads
        linears: list[nn.Module] = [layers.Linear(dim, width, std=std) for width in widths]
        self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a = linears

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
