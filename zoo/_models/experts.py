"""The spec of a block's experts."""

from dataclasses import dataclass

from torch import Tensor, nn

import layers
from layers import Context, Routing
from layers._core import BIAS, Activation
from zoo._models.config import Config, Part

EXPERT_LOAD = "expert load"  # in `Context.aux`
_CHOSEN = "tokens of each expert"  # likewise, until `name_load`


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
    gated: bool = True
    routing: Routing | None = None
    latent: int | None = None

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
        if self.balancing_bias is not None:  # as integers, whose sum is the same on any mesh
            context._add_aux(_CHOSEN, load[0].long())
        return y


def name_load(context: Context, layer: int) -> None:
    """Keep the load of the block that has just run under the name of its balancing bias, for the train step.

    The block cannot: if it knew its number, no two blocks would be of one kind, and each would be compiled.
    """
    if _CHOSEN in context.aux:
        context._add_aux(f"blocks.{layer}.mlp.{BIAS}", context.aux.pop(_CHOSEN))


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
        gated=config.mlp_gated,
        routing=config.routing,
    )
