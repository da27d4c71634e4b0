"""The decoder that every family is an option of."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from layers import MLP, Context, Embedding, Linear, Logits, RMSNorm, SelfAttention
from layers._experts.layer import Experts, RoutedLogits
from layers._nn.basic import LayerNorm
from zoo._models.config import Config


def _norm(config: Config, dim: int) -> nn.Module:
    if config.norm == "layer":
        return LayerNorm(dim, eps=config.norm_eps)
    return RMSNorm(dim, eps=config.norm_eps, offset=config.norm == "offset_rms")


def _mlp(config: Config, layer: int) -> nn.Module:
    shared: dict[str, Any] = {"activation": config.activation, "bias": config.mlp_bias, "std": config.init_std}
    if not config._has_experts(layer):
        return MLP(config.dim, config.mlp_dim, gated=config.mlp_gated, **shared)
    return Experts(
        config.dim,
        config.expert_dim or config.mlp_dim,
        experts=config.experts,
        active=config.active_experts,
        normalize=config.normalize_routing,
        limit=config.swiglu_limit,
        shared=config.shared_expert_dim,
        **shared,
    )


class Block(nn.Module):
    """[..., T, dim] -> [..., T, dim], and with experts, a pair of that and their load.

    The residual stream keeps its dtype; products run in the context's.
    """

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        norm = functools.partial(_norm, config)
        before, after = config.norm_placement != "after", config.norm_placement != "before"
        self.parallel_residual, self.routed = config.parallel_residual, config._has_experts(layer)
        self.attention_norm = norm(config.dim) if before else None
        self.attention = SelfAttention(
            config.dim,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            window=config.window(layer),
            bias=config.attention_bias,
            qk_norm=config.qk_norm,
            norm=norm,
            scale=config.attention_scale,
            softcap=config.attention_softcap,
            sinks=config.attention_sinks,
            gated=config.attention_gate,
            std=config.init_std,
        )
        self.attention_out_norm = norm(config.dim) if after else None
        self.mlp_norm = norm(config.dim) if before else None
        self.mlp = _mlp(config, layer)
        self.mlp_out_norm = norm(config.dim) if after else None

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None) -> Any:
        def read(x: Tensor, norm: nn.Module | None) -> Tensor:
            return x.to(context.dtype) if norm is None else norm(x, context.dtype)

        def add(x: Tensor, out: Tensor, norm: nn.Module | None) -> Tensor:
            return x + (out if norm is None else norm(out, x.dtype))

        y = add(x, self.attention(read(x, self.attention_norm), context, angles), self.attention_out_norm)
        inner = read(x if self.parallel_residual else y, self.mlp_norm)
        if not self.routed:
            return add(y, self.mlp(inner), self.mlp_out_norm)
        out, load = self.mlp(inner, context.segments >= 0)
        return add(y, out, self.mlp_out_norm), load


class Decoder(nn.Module):
    """Tokens [..., T] -> their logits."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, dim, std = config, config.dim, config.init_std
        self.embed = Embedding(config.vocab_size, dim, std=std)
        self.position_embed = Embedding(config.max_length, dim, std=std) if config.learned_positions else None
        self.blocks = nn.ModuleList(Block(config, i) for i in range(config.layers))
        self.norm = _norm(config, dim)
        self.head = None if config.tie_embeddings else Linear(dim, config.vocab_size, std=std)
        # Blocks are handed their angles, so those that differ only in their RoPE are of one kind.
        self.ropes = tuple(dict.fromkeys(config._ropes()))
        self.rope_of_block = tuple(self.ropes.index(rope) for rope in config._ropes())

    def forward(self, tokens: Tensor, context: Context) -> Logits:
        config, x = self.config, self._embed(tokens, context)
        angles = [
            None if rope is None else rope.angles(context.positions, config.head_dim, x.dtype, lengths=context.lengths)
            for rope in self.ropes
        ]
        # No block reads the lengths. Unless the angles did, `jit` then drops the work of finding them.
        context = dataclasses.replace(context, lengths=None)  # type: ignore[arg-type]
        loads = []
        for block, which in zip(self.blocks, self.rope_of_block, strict=True):
            x = context.block(block, x, context, angles[which])
            if isinstance(x, tuple):
                x, load = x
                loads.append(load)
        head = self.embed if self.head is None else self.head
        parts = self.norm(x, context.dtype), head.weight, config.logit_softcap
        return RoutedLogits(*parts, load=torch.stack(loads).sum(0)) if loads else Logits(*parts)

    def _embed(self, tokens: Tensor, context: Context) -> Tensor:
        x = self.embed(tokens)
        x = x.to(torch.promote_types(x.dtype, context.dtype))
        if self.config.scale_embeddings:
            x = x * self.config.dim**0.5
        if self.position_embed is None:
            return x
        try:
            return x + self.position_embed(context.positions)
        except IndexError:
            raise IndexError(
                f"This model has learned positions 0 to {self.config.max_length - 1} and no others. "
                f"Cut documents to {self.config.max_length} tokens."
            ) from None
