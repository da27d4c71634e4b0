"""How Gemma 4 joins its blocks: the last ones reuse keys and values, and each has an embedding of its own."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

import layers
from layers import Context, Embedding, Linear
from layers._core import activate
from zoo._errors import InputError
from zoo._models.block import Block
from zoo._models.config import Config, Wiring, check_limit
from zoo._models.decoder import Angles, Decoder
from zoo._models.parts.gemma4_attention import Gemma4Attention, Keys
from zoo._models.parts.gemma4_experts import BesideExperts
from zoo._models.specs import layer_spec, mlp_spec, norm_spec


@dataclass(frozen=True, kw_only=True)
class Gemma4(Wiring):
    sharing_layers: int = 0  # the last ones; each uses the keys of the last layer of its kind that has its own
    double_mlp: bool = False  # in those layers
    embedding_dim: int = 0  # of each layer's embedding; 0 for none
    embedding_rows: int = 0

    def __post_init__(self) -> None:
        check_limit("dim", self.embedding_dim, "The width of a layer's embedding")
        check_limit("vocab_size", self.embedding_rows, "The vocabulary of a layer's embedding")

    def decoder(self, config: Config) -> nn.Module:
        usual = config.norm_placement == "both" and not (config.parallel_residual or config.shared_expert_dim)
        usual = usual and config.routing is None and (config.mlp_gated or not config.experts)
        if not (usual and config.mlps == (None,) and all(isinstance(x, Gemma4Attention) for x in config.mixers)):
            raise InputError("Gemma 4's wiring needs its own mixers, MLPs and norms. Leave those fields as they were.")
        if self.embedding_dim and self.embedding_rows < config.vocab_size:
            raise InputError(
                f"This Gemma 4 has embeddings for each layer for {self.embedding_rows:,} tokens, fewer than its "
                f"vocabulary of {config.vocab_size:,}. In place of new tokens, take the unused ones that it has."
            )
        return _Decoder(config, self)

    def sources(self, config: Config) -> list[int]:
        """For each layer, the one whose keys and values it uses."""
        first = config.layers - self.sharing_layers
        kinds = [(config._window(n), config._mixer(n), rope) for n, rope in enumerate(config._ropes())]
        last = {kind: n for n, kind in enumerate(kinds[: max(first, 0)])}
        if not last.keys() >= set(kinds):
            raise InputError(
                f"The last {self.sharing_layers} of {config.layers} layers share keys and values, but no earlier layer "
                "is of their kind. Share fewer."
            )
        return [n if n < first else last[kind] for n, kind in enumerate(kinds)]


class _Decoder(Decoder):
    def __init__(self, config: Config, wiring: Gemma4) -> None:
        self.wiring, self.sources = wiring, tuple(wiring.sources(config))
        super().__init__(config)
        self.layer_embed = _LayerEmbeddings(config, wiring) if wiring.embedding_dim else None

    def _block(self, layer: int) -> Block:
        return _Block(self.config, self.wiring, layer, self.sources)

    def _through_blocks(self, x: Tensor, tokens: Tensor, context: Context, angles: list[Angles]) -> Tensor:
        embeddings = (
            [None] * len(angles) if self.layer_embed is None else self.layer_embed(tokens, x, context).unbind(-2)
        )
        keys: dict[int, Keys] = {}
        for n, block in enumerate(self.blocks):
            x = context.block(block, x, context, angles[n], keys.get(self.sources[n]), embeddings[n])
            if block.lends_keys:
                x, keys[n] = x
        return x


class _Block(Block):
    """A block that lends its keys and values returns them too."""

    def __init__(self, config: Config, wiring: Gemma4, layer: int, sources: tuple[int, ...]) -> None:
        borrows, routed = sources[layer] != layer, config._has_experts(layer)
        dense = replace(mlp_spec(config), hidden=config.mlp_dim * (2 if borrows and wiring.double_mlp else 1))
        spec = layer_spec(config, layer)._replace(mlp=BesideExperts(dense, config) if routed else dense)
        super().__init__(spec, config.dim)
        self.lends_keys = not borrows and sources.count(layer) > 1
        if borrows:
            self.attention.drop_keys()
        if routed:
            self.mlp_norm = None
        self.layer_input = _LayerInput(config, wiring.embedding_dim) if wiring.embedding_dim else None
        self.constant_gain = layers.weight(1, mean=1.0)  # checkpoints store it, and nothing trains it

    def forward(  # type: ignore[override]
        self, x: Tensor, context: Context, angles: Angles, keys: Keys | None, embedding: Tensor | None
    ) -> Any:
        h = self.attention_norm(x, context.dtype)
        keys = self.attention.keys(h, angles) if self.lends_keys else keys
        h = self.attention_out_norm(self.attention(h, context, angles, keys), x.dtype)
        x = x + (h if self._mixer_dropout is None else self._mixer_dropout(h))
        x = self._with_mlp(x, None, context)
        if self.layer_input is not None:
            x = x + self.layer_input(x, embedding)
        x = x * self.constant_gain.detach().to(x.dtype)
        return (x, keys) if self.lends_keys else x


class _LayerEmbeddings(nn.Module):
    """Tokens [..., T] and their embeddings [..., T, dim] -> [..., T, layers, width]."""

    def __init__(self, config: Config, wiring: Gemma4) -> None:
        super().__init__()
        self.width, std = wiring.embedding_dim, config.init_std
        self.table = Embedding(wiring.embedding_rows, config.layers * self.width, std=std)
        self.projection = Linear(config.dim, config.layers * self.width, std=std)
        self.norm = norm_spec(config).build(self.width)

    def forward(self, tokens: Tensor, x: Tensor, context: Context) -> Tensor:
        looked_up = self.table(tokens).to(x.dtype).unflatten(-1, (-1, self.width)) * self.width**0.5
        projected = self.projection(x.to(context.dtype)).to(x.dtype).view_as(looked_up) * x.shape[-1] ** -0.5
        return ((looked_up + self.norm(projected)) * 0.5**0.5).to(context.dtype)


class _LayerInput(nn.Module):
    """The residual stream [..., T, dim] gates the layer's embedding [..., T, width] -> [..., T, dim]."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate = Linear(config.dim, width, std=config.init_std)
        self.out = Linear(width, config.dim, std=config.init_std)
        self.norm = norm_spec(config).build(config.dim)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.norm(self.out(activate(self.gate(x.to(embedding.dtype)), self.activation) * embedding), x.dtype)
