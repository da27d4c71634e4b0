"""Latent attention, of DeepSeek-V2 (arXiv:2405.04434): all heads' keys and values come from one narrow vector.

Training and prompts make the keys and values, and use the ordinary kernels. A decoding step moves the matrix that
makes them to the query's side and to the output's, so the cache holds the latent alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from layers import Context, Linear, RMSNorm, Rope, sliding_window
from layers._core import nf4
from zoo._errors import InputError
from zoo._models.config import Config, Part

_EPS = 1e-6  # of the latents' norms, whatever that of the others


@dataclass(frozen=True, kw_only=True)
class Latent(Part):
    """In `mixers`. The config's `head_dim` is the width of queries and keys, whose last `rotary_dim` rotate."""

    query_rank: int | None  # None makes the queries in one product
    rank: int
    rotary_dim: int
    value_dim: int
    interleaved: bool = True  # RoPE pairs neighbours
    mscale: float = 0.0  # with YaRN, scores are multiplied by (1 + 0.1 mscale ln(factor))²

    attends = True

    def rope_dim(self, config: Config) -> int:
        return self.rotary_dim

    def resolved(self, config: Config, layer: int) -> "LatentSpec":
        unsupported = {
            **{name: getattr(config, name) for name in ("qk_norm", "attention_sinks", "attention_gate")},
            "fewer kv_heads than heads": config.kv_heads != config.heads,
            "a head_dim with nothing beside its rotary part": config.head_dim <= self.rotary_dim,
        }
        if found := [name for name, value in unsupported.items() if value]:
            raise InputError(f"Latent attention cannot have {found[0]}. Undo that change to the config.")
        rope, scale = config._ropes()[layer], config.attention_scale or config.head_dim**-0.5
        if rope is not None and rope.scaling == "yarn":
            scale *= (1 + 0.1 * self.mscale * math.log(max(rope.factor, 1))) ** 2
        return LatentSpec(
            latent=self,
            heads=config.heads,
            head_dim=config.head_dim,
            window=config._window(layer),
            bias=config.attention_bias,
            scale=scale,
            softcap=config.attention_softcap,
            std=config.init_std,
        )


@dataclass(frozen=True, kw_only=True)
class LatentSpec(Part):
    latent: Latent
    heads: int
    head_dim: int
    window: int | None
    bias: bool | str
    scale: float
    softcap: float | None
    std: float

    attends = True

    def build(self, dim: int) -> nn.Module:
        return LatentAttention(dim, self)


class LatentAttention(nn.Module):
    """[..., T, dim] -> [..., T, dim]."""

    def __init__(self, dim: int, spec: LatentSpec) -> None:
        super().__init__()
        latent, heads, std, bias = spec.latent, spec.heads, spec.std, bool(spec.bias)
        self.heads, self.window, self.scale, self.softcap = heads, spec.window, spec.scale, spec.softcap
        self.rank, self.rotary_dim, self.value_dim = latent.rank, latent.rotary_dim, latent.value_dim
        self.plain_dim, self.interleaved = spec.head_dim - latent.rotary_dim, latent.interleaved
        self.q_down = None
        if latent.query_rank:
            self.q_down = Linear(dim, latent.query_rank, bias=bias, std=std)
            self.q_norm = RMSNorm(latent.query_rank, eps=_EPS)
        self.q = Linear(latent.query_rank or dim, heads * spec.head_dim, std=std)
        self.kv_down = Linear(dim, self.rank + self.rotary_dim, bias=bias, std=std)
        self.kv_norm = RMSNorm(self.rank, eps=_EPS)
        self.kv = Linear(self.rank, heads * (self.plain_dim + self.value_dim), std=std)
        self.out = Linear(heads * self.value_dim, dim, bias=bias and spec.bias != "qkv", std=std)

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        q = self.q(x if self.q_down is None else self.q_norm(self.q_down(x)))
        q, q_rotary = q.unflatten(-1, (self.heads, -1)).split([self.plain_dim, self.rotary_dim], -1)
        compressed, k_rotary = self.kv_down(x).split([self.rank, self.rotary_dim], -1)
        compressed = self.kv_norm(compressed)
        q_rotary, k_rotary = self._rotated(q_rotary, angles), self._rotated(k_rotary[..., None, :], angles)
        latent = torch.cat([compressed[..., None, :], k_rotary], -1)
        mask, widths = None if self.window is None else sliding_window(self.window), [self.plain_dim, self.value_dim]

        def keys(compressed: Tensor, k_rotary: Tensor) -> tuple[Tensor, Tensor]:
            k, v = self.kv(compressed).unflatten(-1, (self.heads, -1)).split(widths, -1)
            return torch.cat([k, k_rotary.expand(*k.shape[:-1], -1)], -1), v

        def expand(latent: Tensor) -> tuple[Tensor, Tensor]:
            return keys(latent[..., 0, : self.rank], latent[..., self.rank :])

        def expanded(attend: Callable[..., Tensor]) -> Tensor:
            k, v = keys(compressed, k_rotary)
            return attend(torch.cat([q, q_rotary], -1), k, v, mask, scale=self.scale, softcap=self.softcap)

        def absorbed(attend: Callable[..., Tensor]) -> Tensor:
            weight = nf4.as_dense(self.kv.weight, self.rank, x.dtype)
            to_keys, to_values = weight.unflatten(0, (self.heads, -1)).split(widths, 1)
            query = torch.cat([torch.einsum("...hd,hdr->...hr", q, to_keys), q_rotary], -1)
            found = attend(query, latent, latent[..., : self.rank], mask, scale=self.scale, softcap=self.softcap)
            return torch.einsum("...hr,hdr->...hd", found, to_values)

        # What a patch makes of the keys and values need not be linear in the latent, so a cache must hold them.
        patched = hasattr(self.kv, "_taps")
        out = expanded(context.attend) if patched else context._attend_latent(latent, expanded, absorbed, expand)
        return self.out(out.flatten(-2))

    def _rotated(self, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        """x [..., T, heads, rotary_dim]. Queries and keys are reordered alike, which no score can tell."""
        if angles is None:
            return x
        return Rope.rotate(rearrange(x, "... (n two) -> ... (two n)", two=2) if self.interleaved else x, *angles)
