"""The spec of a block's experts."""

from dataclasses import dataclass

from torch import Tensor, nn

import layers
from layers import Context
from layers._core import Activation
from zoo._models.config import Config, Part

EXPERT_LOAD = "expert load"  # in `Context.aux`


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(Part):
    hidden: int
    experts: int
    active: int
    normalize: bool
    limit: float | None
    shared: int | None
    activation: Activation
    bias: bool
    std: float

    @property
    def width(self) -> int:
        """The hidden values of one token."""
        return self.hidden * self.active

    def build(self, dim: int) -> nn.Module:
        return Experts(dim, **vars(self))


class Experts(layers.Experts):
    """Called as all of a block's parts are."""

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        y, load = super().forward(x, context.segments >= 0)
        context._add_aux(EXPERT_LOAD, load)
        return y


def experts_spec(config: Config) -> ExpertsSpec:
    return ExpertsSpec(
        hidden=config.expert_dim or config.mlp_dim,
        experts=config.experts,
        active=config.active_experts,
        normalize=config.normalize_routing,
        limit=config.swiglu_limit,
        shared=config.shared_expert_dim,
        activation=config.activation,
        bias=config.mlp_bias,
        std=config.init_std,
    )
