"""Gemma 4's attention: normalised values, wider heads where there is no window, and keys from an earlier layer."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

import layers
from layers import Context, Rope
from layers._core import unit_rms
from zoo._errors import InputError
from zoo._models.config import Config, Part, check_limit
from zoo._models.specs import AttentionSpec, attention_spec

Keys = tuple[Tensor, Tensor]  # and values, each [..., T, kv_heads, head_dim]


@dataclass(frozen=True, kw_only=True)
class Gemma4Attention(Part):
    head_dim: int | None = None  # by default the config's
    kv_heads: int | None = None  # likewise
    values_are_keys: bool = False  # before their norms and RoPE

    attends = True

    def __post_init__(self) -> None:
        check_limit("head_dim", self.head_dim)

    def rope_dim(self, config: Config) -> int:
        return self.head_dim or config.head_dim

    def resolved(self, config: Config, layer: int) -> AttentionSpec:
        if config.heads % (kv_heads := self.kv_heads or config.kv_heads):
            raise InputError(f"heads ({config.heads}) must be a multiple of layer {layer}'s kv_heads ({kv_heads}).")
        if config.qk_norm != "head":
            raise InputError(f'qk_norm must be "head" in Gemma 4, got {config.qk_norm!r}.')
        module = partial(Attention, values_are_keys=self.values_are_keys, eps=config.norm_eps)
        return replace(attention_spec(config, layer), head_dim=self.rope_dim(config), kv_heads=kv_heads, module=module)


class Attention(layers.SelfAttention):
    def __init__(self, dim: int, *, values_are_keys: bool, eps: float, **options: Any) -> None:
        super().__init__(dim, **options)
        self.values_are_keys, self.eps = values_are_keys, eps
        if values_are_keys:
            del self.v

    def drop_keys(self) -> None:
        """For a layer that is handed those of another."""
        for name in {"k", "v", "k_norm"} & self._modules.keys():
            delattr(self, name)

    def keys(self, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> Keys:
        """Of x [..., T, dim]."""
        k = self._heads(self.k(x))
        v = k if self.values_are_keys else self._heads(self.v(x))
        return _rotated(self.k_norm(k), angles), unit_rms(v, self.eps).to(v.dtype)

    def forward(  # type: ignore[override]
        self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None, keys: Keys | None = None
    ) -> Tensor:
        q = _rotated(self.q_norm(self._heads(self.q(x))), angles)
        return self._attend(q, *(keys or self.keys(x, angles)), x, context)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


def _rotated(x: Tensor, angles: tuple[Tensor, Tensor] | None) -> Tensor:
    return x if angles is None else Rope.rotate(x, *angles)
