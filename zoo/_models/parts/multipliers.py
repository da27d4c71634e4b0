"""Granite's constant factors, which come from the maximal update parametrisation."""

from dataclasses import dataclass

from torch import Tensor, nn

from layers import Context
from zoo._models.block import Block
from zoo._models.config import Config, Wiring
from zoo._models.decoder import Decoder
from zoo._models.specs import layer_spec


@dataclass(frozen=True, kw_only=True)
class Multipliers(Wiring):
    embedding: float = 1.0
    residual: float = 1.0  # of what each mixer and MLP adds
    logit_divisor: float = 1.0

    def decoder(self, config: Config) -> nn.Module:
        return _Decoder(config)


class _Decoder(Decoder):
    @property
    def _factors(self) -> Multipliers:
        assert isinstance(self.config.wiring, Multipliers)
        return self.config.wiring

    def _block(self, layer: int) -> Block:
        return Block(layer_spec(self.config, layer), self.config.dim, self._factors.residual)

    def _embed(self, tokens: Tensor, context: Context) -> Tensor:
        return super()._embed(tokens, context) * self._factors.embedding

    def _for_head(self, x: Tensor, context: Context) -> Tensor:
        return (self.norm(x) / self._factors.logit_divisor).to(context.dtype)  # the logits are never all there
