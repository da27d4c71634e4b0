"""Gemma 4's experts, which work beside a dense MLP. Each of the two has norms of its own, and so has the router."""

from dataclasses import dataclass

from torch import Tensor, nn

import layers
from layers import Context
from layers._core import at_least_float32, unit_rms
from zoo._models.config import Config, Part
from zoo._models.experts import EXPERT_LOAD
from zoo._models.specs import MLPSpec, norm_spec


@dataclass(frozen=True)
class BesideExperts(Part):
    dense: MLPSpec
    config: Config

    @property
    def width(self) -> int:
        """The hidden values of one token."""
        return self.dense.width + self.config.active_experts * (self.config.expert_dim or self.config.mlp_dim)

    def build(self, dim: int) -> nn.Module:
        return _Experts(self.dense, self.config)


class _Experts(layers.Experts):
    """The residual stream [..., T, dim], with no norm -> [..., T, dim]."""

    def __init__(self, dense: MLPSpec, config: Config) -> None:
        dim, norm = config.dim, norm_spec(config)
        super().__init__(
            dim,
            config.expert_dim or config.mlp_dim,
            experts=config.experts,
            active=config.active_experts,
            normalize=config.normalize_routing,
            activation=config.activation,
            std=config.init_std,
        )
        self.dense, self.eps = dense.build(dim), norm.eps
        self.dense_norm, self.dense_out_norm, self.experts_norm, self.experts_out_norm = map(norm.build, [dim] * 4)
        self.router_gain, self.expert_gain = layers.weight(dim, mean=1.0), layers.weight(config.experts, mean=1.0)

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        wide = at_least_float32(x.dtype)
        weights, chosen, probabilities = self._route(unit_rms(x, self.eps) * self.router_gain * x.shape[-1] ** -0.5)
        # Unlike indexing, an embedding adds up its gradient in a fixed order.
        weights = weights * nn.functional.embedding(chosen, self.expert_gain.to(wide)[:, None])[..., 0]
        routed, load = self._mix(self.experts_norm(x), weights, chosen, probabilities, context.segments >= 0)
        context._add_aux(EXPERT_LOAD, load)
        return self.dense_out_norm(self.dense(self.dense_norm(x), context), wide) + self.experts_out_norm(routed, wide)
