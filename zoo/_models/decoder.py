"""The decoder that every family is an option of."""

import dataclasses

import torch
from torch import Tensor, nn

from layers import Context, Embedding, Experts, Linear, Logits
from zoo._models.block import Block
from zoo._models.config import Config, Part
from zoo._models.experts import EXPERT_LOAD, name_load
from zoo._models.score_head import RoutedScores, ScoreHead, Scores
from zoo._models.specs import layer_spec, norm_spec

Angles = tuple[Tensor, Tensor] | None


class Decoder(nn.Module):
    """Tokens [..., T] -> their logits, or with `config.labels` their scores."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, dim, std = config, config.dim, config.init_std
        # A `Model` never hands it out, so `jit` need not watch its modules, unless some are the user's.
        self._is_constant = all(isinstance(x, str | bool | Part | None) for x in (*config.mixers, *config.mlps))
        self.embed = Embedding(config.vocab_size, dim, std=std)
        self.position_embed = Embedding(config.max_length, dim, std=std) if config.learned_positions else None
        self.blocks = nn.ModuleList(self._block(n) for n in range(config.layers))
        self.norm = norm_spec(config).build(dim)
        self.head = None if config.tie_embeddings or config.labels else Linear(dim, config.vocab_size, std=std)
        self.score = ScoreHead(dim, config.labels, std) if config.labels else None
        # Blocks are handed their angles, so those that differ only in their RoPE are of one kind.
        ropes = [(rope, config._rope_dim(n)) for n, rope in enumerate(config._ropes())]
        self.ropes = tuple(dict.fromkeys(ropes))
        self.rope_of_block = tuple(map(self.ropes.index, ropes))

    def forward(self, tokens: Tensor, context: Context) -> Logits:
        config, x = self.config, self._embed(tokens, context)
        angles = [
            None if rope is None else rope.angles(context.positions, width, x.dtype, lengths=context.lengths)
            for rope, width in self.ropes
        ]
        if self._is_constant:  # None of our blocks reads the lengths, so `jit` can drop the work of finding them.
            context = dataclasses.replace(context, lengths=None)  # type: ignore[arg-type]
        x = self._through_blocks(x, tokens, context, [angles[which] for which in self.rope_of_block])
        load = context.aux.pop(EXPERT_LOAD, None)
        if self.score is not None:
            hidden = self.norm(x)
            fields = {"hidden": hidden.to(context.dtype), "values": self.score(hidden)}
            return Scores(**fields) if load is None else RoutedScores(**fields, load=load, balancing=config.balancing)
        head = self.embed if self.head is None else self.head
        logits = Logits(self._for_head(x, context), head.weight, config.logit_softcap)
        return logits if load is None else Experts.balanced(logits, load, config.balancing)

    def _block(self, layer: int) -> Block:
        return Block(layer_spec(self.config, layer), self.config.dim)

    def _through_blocks(self, x: Tensor, tokens: Tensor, context: Context, angles: list[Angles]) -> Tensor:
        """The residual stream [..., T, dim], from the embeddings on."""
        for n, (block, own) in enumerate(zip(self.blocks, angles, strict=True)):
            x = context.block(block, x, context, own)
            name_load(context, n)
        return x

    def _for_head(self, x: Tensor, context: Context) -> Tensor:
        return self.norm(x, context.dtype)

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


def build_decoder(config: Config) -> nn.Module:
    return Decoder(config) if config.wiring is None else config.wiring.decoder(config)
