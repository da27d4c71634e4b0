"""The decoder that every family is an option of."""

import torch
from torch import Tensor, nn

from layers import MLP, Context, Embedding, Linear, Logits, RMSNorm, SelfAttention
from zoo._models.config import Config


class Block(nn.Module):
    """[..., T, dim] -> [..., T, dim]. The residual stream keeps its dtype; products run in the context's."""

    def __init__(self, config: Config, window: int | None) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.dim, eps=config.norm_eps)
        self.attention = SelfAttention(
            config.dim,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            window=window,
            bias=config.attention_bias,
            std=config.init_std,
        )
        self.mlp_norm = RMSNorm(config.dim, eps=config.norm_eps)
        self.mlp = MLP(config.dim, config.mlp_dim, bias=config.mlp_bias, std=config.init_std)

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor]) -> Tensor:
        x = x + self.attention(self.attention_norm(x, context.dtype), context, angles)
        return x + self.mlp(self.mlp_norm(x, context.dtype))


class Decoder(nn.Module):
    """Tokens [..., T] -> their logits."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = Embedding(config.vocab_size, config.dim, std=config.init_std)
        self.blocks = nn.ModuleList(Block(config, config.window(i)) for i in range(config.layers))
        self.norm = RMSNorm(config.dim, eps=config.norm_eps)
        self.head = None if config.tie_embeddings else Linear(config.dim, config.vocab_size, std=config.init_std)

    def forward(self, tokens: Tensor, context: Context) -> Logits:
        x = self.embed(tokens)
        x = x.to(torch.promote_types(x.dtype, context.dtype))
        angles = self.config.rope.angles(context.positions, self.config.head_dim, x.dtype)
        for block in self.blocks:
            x = context.block(block, x, context, angles)
        return Logits(self.norm(x, context.dtype), (self.embed if self.head is None else self.head).weight)
