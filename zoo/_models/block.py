"""One layer of the decoder."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers import Context
from zoo._models.config import Part, Spec
from zoo._models.specs import LayerSpec

_TILE = 1 << 27  # of the MLP's hidden values at once: 16,384 tokens of the 1b preset


class Block(nn.Module):
    """[..., T, dim] -> [..., T, dim]. The residual stream keeps its dtype; products run in the context's."""

    def __init__(self, spec: LayerSpec, dim: int, scale: float = 1.0) -> None:
        """`scale` multiplies what the mixer and the MLP add."""
        super().__init__()
        self.attention_norm, self.attention, self.attention_out_norm = _parts(spec, spec.mixer, dim, spec.attends)
        self.mixer_norm, self.mixer, self.mixer_out_norm = _parts(spec, spec.mixer, dim, not spec.attends)
        self.mlp_norm, self.mlp, self.mlp_out_norm = _parts(spec, spec.mlp, dim)
        self.parallel_residual, self.scale = spec.parallel_residual, scale
        self.tile = _tokens_in_tile(spec.mlp)

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        if self.attention is not None:
            attention = _Residual(self.attention_norm, self.attention, self.attention_out_norm, self.scale)
            h = attention(x, None, context, angles)
        else:
            h = _Residual(self.mixer_norm, self.mixer, self.mixer_out_norm, self.scale)(x, None, context)
        return self._with_mlp(h, x if self.parallel_residual else None, context)

    def _with_mlp(self, x: Tensor, source: Tensor | None, context: Context) -> Tensor:
        mlp = _Residual(self.mlp_norm, self.mlp, self.mlp_out_norm, self.scale)
        return _in_tiles(mlp, self.tile, x, source, context)


class _Residual(NamedTuple):
    """x + scale × after(module(before(source))). The source is x itself by default, and any part may be missing."""

    before: Any
    module: Any
    after: Any
    scale: float

    def __call__(self, x: Tensor, source: Tensor | None, context: Context, *args: Any) -> Tensor:
        if self.module is None:
            return x
        h = x if source is None else source
        h = h.to(context.dtype) if self.before is None else self.before(h, context.dtype)
        h = self.module(h, context, *args)
        h = h if self.after is None else self.after(h, x.dtype)
        return x + (h if self.scale == 1 else h.to(x.dtype) * self.scale)


def _parts(layer: LayerSpec, part: Spec | None, dim: int, present: bool = True) -> tuple[Any, Any, Any]:
    """The modules of a `_Residual`."""
    if part is None or not present:
        return None, None, None
    before, after = (None if layer.norm_placement == other else layer.norm.build(dim) for other in ("after", "before"))
    return before, part.build(dim), after


def _tokens_in_tile(mlp: Spec | None) -> int | None:
    """A power of two. None for a user's own module, which may need its whole context."""
    width = getattr(mlp, "width", None) if isinstance(mlp, Part) else None
    return width and 1 << max(_TILE // width, 1).bit_length() - 1


def _in_tiles(mlp: _Residual, tile: int | None, x: Tensor, source: Tensor | None, context: Context) -> Tensor:
    """An MLP that is recomputed anyway takes `tile` tokens at a time, so its wide activations are never all there."""
    if context.remat == "none" or tile is None or x.shape[:-1].numel() <= tile:
        return mlp(x, source, context)
    xs, segments = x.flatten(0, -2).split(tile), context.segments.flatten().split(tile)
    sources = [None] * len(xs) if source is None else source.flatten(0, -2).split(tile)
    tiles = [context.block(mlp, a, b, context._of_tile(c)) for a, b, c in zip(xs, sources, segments, strict=True)]
    return torch.cat(tiles).view(x.shape)
