"""What each layer of a decoder is made of. A `Config` resolves to one `LayerSpec` for each.

A spec is a frozen dataclass whose `build(dim)` gives a module. A new kind of mixer or MLP is a new spec.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

import layers
from layers import Context
from layers._core import Activation, LayerNorm
from zoo._models.config import Config, Norm, NormPlacement, Part, Spec
from zoo._models.experts import experts_spec


@dataclass(frozen=True)
class NormSpec:
    kind: Norm
    eps: float

    def build(self, dim: int) -> nn.Module:
        if self.kind == "layer":
            return LayerNorm(dim, eps=self.eps)
        return layers.RMSNorm(dim, eps=self.eps, offset=self.kind == "offset_rms")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Part):
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    bias: bool | Literal["qkv"]
    qk_norm: Literal["head", "full"] | None
    norm: NormSpec
    scale: float | None
    softcap: float | None
    sinks: bool
    gated: bool
    std: float
    module: Callable[..., nn.Module] = layers.SelfAttention  # or one that takes the same options

    attends = True

    def build(self, dim: int) -> nn.Module:
        options: dict[str, Any] = vars(self) | {"norm": self.norm.build}
        return options.pop("module")(dim, **options)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(Part):
    heads: int
    key_heads: int
    head_dim: int
    key_dim: int
    conv_width: int
    activation: Activation
    eps: float
    std: float
    module: Callable[..., nn.Module] = layers.GatedDeltaNet

    def build(self, dim: int) -> nn.Module:
        # A small state is cheaper to pass on than a long chunk is to solve.
        options: dict[str, Any] = vars(self) | {"chunk_size": 16 if self.key_dim <= 32 else 64}
        return options.pop("module")(dim, **options)


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(Part):
    heads: int
    groups: int
    head_dim: int
    state_dim: int
    conv_width: int
    conv_bias: bool
    bias: bool
    dt_limit: tuple[float, float]
    activation: Activation
    eps: float
    std: float

    def build(self, dim: int) -> nn.Module:
        return layers.Mamba2(dim, **vars(self))


@dataclass(frozen=True, kw_only=True)
class MLPSpec(Part):
    hidden: int
    gated: bool
    activation: Activation
    bias: bool
    std: float

    @property
    def width(self) -> int:
        """The hidden values of one token."""
        return self.hidden

    def build(self, dim: int) -> nn.Module:
        return MLP(dim, **vars(self))


class MLP(layers.MLP):
    """Called as all of a block's parts are."""

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        return super().forward(x)


class LayerSpec(NamedTuple):
    mixer: Spec | None
    attends: bool
    mlp: Spec | None
    norm: NormSpec
    norm_placement: NormPlacement
    parallel_residual: bool


def layer_spec(config: Config, layer: int) -> LayerSpec:
    parts = _mixer(config, layer), config._attends(layer), _mlp(config, layer)
    return LayerSpec(*parts, norm_spec(config), config.norm_placement, config.parallel_residual)


def norm_spec(config: Config) -> NormSpec:
    return NormSpec(config.norm, config.norm_eps)


def attention_spec(config: Config, layer: int) -> AttentionSpec:
    return AttentionSpec(
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        window=config._window(layer),
        bias=config.attention_bias,
        qk_norm=config.qk_norm,
        norm=norm_spec(config),
        scale=config.attention_scale,
        softcap=config.attention_softcap,
        sinks=config.attention_sinks,
        gated=config.attention_gate,
        std=config.init_std,
    )


def mlp_spec(config: Config) -> MLPSpec:
    options: dict[str, Any] = {"activation": config.activation, "bias": config.mlp_bias, "std": config.init_std}
    return MLPSpec(hidden=config.mlp_dim, gated=config.mlp_gated, **options)


def _mixer(config: Config, layer: int) -> Spec | None:
    if not isinstance(kind := config._mixer(layer), str):
        return kind.resolved(config, layer) if isinstance(kind, Part) else kind
    if kind == "attention":
        return attention_spec(config, layer)
    heads, groups, head_dim, state_dim = config._mixer_sizes()
    shared: dict[str, Any] = {"heads": heads, "head_dim": head_dim, "conv_width": config.conv_width}
    shared |= {"activation": config.activation, "eps": config.norm_eps, "std": config.init_std}
    if kind == "delta_net":
        return DeltaNetSpec(key_heads=groups, key_dim=state_dim, **shared)
    shared |= {"conv_bias": config.conv_bias, "bias": config.mixer_bias, "dt_limit": config.dt_limit}
    return Mamba2Spec(groups=groups, state_dim=state_dim, **shared)


def _mlp(config: Config, layer: int) -> Spec | None:
    if (own := config.mlps[layer % len(config.mlps)]) is not None:
        return own.resolved(config, layer) if isinstance(own, Part) else own or None
    if config._has_experts(layer):
        return experts_spec(config)
    return mlp_spec(config) if config.mlp_dim else None
