"""Attention whose scores are scaled by the layer or by the position."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

import layers
from layers import Context
from layers._core import at_least_float32
from zoo._models.config import Config, Part, Spec
from zoo._models.specs import attention_spec


@dataclass(frozen=True)
class ScaledByLayer(Part):
    """Layer n divides its scores by n + 1. No two blocks are then of one kind, so each compiles by itself."""

    attends = True

    def resolved(self, config: Config, layer: int) -> Spec:
        scale = config.attention_scale or config.head_dim**-0.5
        return replace(attention_spec(config, layer), scale=scale / (layer + 1))


@dataclass(frozen=True)
class ScaledByPosition(Part):
    """A query is multiplied by 1 + beta × ln(1 + position // length), so that attention stays sharp."""

    beta: float
    length: int

    attends = True

    def resolved(self, config: Config, layer: int) -> Spec:
        return replace(attention_spec(config, layer), module=partial(_Attention, **vars(self)))


class _Attention(layers.SelfAttention):
    def __init__(self, dim: int, *, beta: float, length: int, **options: Any) -> None:
        super().__init__(dim, **options)
        self.beta, self.length = beta, length

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context) -> Tensor:
        factor = 1 + self.beta * (context.positions // self.length).to(at_least_float32(q.dtype)).log1p()
        return super()._attend((q * factor[..., None, None]).to(q.dtype), k, v, x, context)
