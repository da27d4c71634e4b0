"""One layer of the decoder."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers import Context, SelfAttention
from layers._core import TokenDropout, tile_of_places
from zoo._models.config import Part, Spec
from zoo._models.specs import LayerSpec

_TILE = 1 << 27  # of the MLP's hidden values at once: 16,384 tokens of the 1b preset
_LONG = 1 << 29  # values in the residual stream, from which all but attention is tiled: 262,144 tokens of that preset


class Block(nn.Module):
    """[..., T, dim] -> [..., T, dim]. The residual stream keeps its dtype; products run in the context's."""

    _mixer_dropout: TokenDropout | None = None
    _mlp_dropout: TokenDropout | None = None

    def __init__(self, spec: LayerSpec, dim: int, scale: float = 1.0) -> None:
        """`scale` multiplies what the mixer and the MLP add."""
        super().__init__()
        self.attention_norm, self.attention, self.attention_out_norm = _parts(spec, spec.mixer, dim, spec.attends)
        self.mixer_norm, self.mixer, self.mixer_out_norm = _parts(spec, spec.mixer, dim, not spec.attends)
        self.mlp_norm, self.mlp, self.mlp_out_norm = _parts(spec, spec.mlp, dim)
        self.parallel_residual, self.scale = spec.parallel_residual, scale
        self.tile = _tokens_in_tile(spec.mlp)

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        is_long = context.remat != "none" and self.tile is not None and x.numel() >= _LONG
        if is_long and type(self.attention) is SelfAttention:  # a subclass may mix tokens anywhere
            return self._around_attention(x, context, angles)
        if self.attention is not None:
            h = self._mixing(self.attention_norm, self.attention, self.attention_out_norm)(x, None, context, angles)
        else:
            h = self._mixing(self.mixer_norm, self.mixer, self.mixer_out_norm)(x, None, context)
        return self._with_mlp(h, x if self.parallel_residual else None, context)

    def _with_mlp(self, x: Tensor, source: Tensor | None, context: Context) -> Tensor:
        return _in_tiles(self._mlp_residual(), self.tile, x, source, context)

    def _mixing(self, before: Any, module: Any, after: Any) -> "_Residual":
        return _Residual(before, module, after, self.scale, self._mixer_dropout)

    def _mlp_residual(self) -> "_Residual":
        return _Residual(self.mlp_norm, self.mlp, self.mlp_out_norm, self.scale, self._mlp_dropout)

    def _around_attention(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        """`forward` in tiles before attention and after it, so that only its inputs and output are ever whole."""
        attention, tokens = self.attention, x.shape[:-1]

        def tiles(whole: Tensor) -> Sequence[Tensor]:
            return whole.flatten(0, len(tokens) - 1).split(self.tile)

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts)).unflatten(0, tokens)

        xs, before = tiles(x), _BeforeAttention(self.attention_norm, attention._inward())
        turns = [None] * len(xs) if angles is None else zip(*map(tiles, angles), strict=True)
        heads = _each_tile(context, before, self.tile, ((a, b, context.dtype) for a, b in zip(xs, turns, strict=True)))
        found = tiles(attention._mix(*map(joined, zip(*heads, strict=True)), context))

        outward = attention._outward()
        norm = None if outward.gate is None else self.attention_norm  # only a gate reads the input again
        projection = self._mixing(norm, _Projection(outward), self.attention_out_norm)
        after = _AfterAttention(projection, self._mlp_residual(), self.parallel_residual)
        each = zip(xs, found, tiles(context.segments), strict=True)
        return joined(_each_tile(context, after, self.tile, ((a, b, context._of_tile(c)) for a, b, c in each)))


class _Residual(NamedTuple):
    """x + scale × dropout(after(module(before(source)))). The source is x by default, and any part may be missing."""

    before: Any
    module: Any
    after: Any
    scale: float
    dropout: TokenDropout | None

    def __call__(self, x: Tensor, source: Tensor | None, context: Context, *args: Any) -> Tensor:
        if self.module is None:
            return x
        h = self.module(_normed(self.before, x if source is None else source, context.dtype), context, *args)
        h = h if self.after is None else self.after(h, x.dtype)
        h = h if self.dropout is None else self.dropout(h)
        return x + (h if self.scale == 1 else h.to(x.dtype) * self.scale)


class _BeforeAttention(NamedTuple):
    """A tile [N, dim] -> its queries, keys and values."""

    norm: Any
    inward: Any

    def __call__(self, x: Tensor, angles: tuple[Tensor, Tensor] | None, dtype: torch.dtype) -> Any:
        return self.inward(_normed(self.norm, x, dtype), angles)


class _Projection(NamedTuple):
    """The end of an attention layer, as the module of a `_Residual`."""

    outward: Any

    def __call__(self, x: Tensor, context: Context, found: Tensor) -> Tensor:
        return self.outward(found, x)


class _AfterAttention(NamedTuple):
    """A tile [N, dim], and what its heads found [N, heads, head_dim] -> the block's result for it."""

    attention: _Residual
    mlp: _Residual
    parallel_residual: bool

    def __call__(self, x: Tensor, found: Tensor, context: Context) -> Tensor:
        return self.mlp(self.attention(x, None, context, found), x if self.parallel_residual else None, context)


def _normed(norm: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if norm is None else norm(x, dtype)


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
    each = ((a, b, context._of_tile(c)) for a, b, c in zip(xs, sources, segments, strict=True))
    return torch.cat(_each_tile(context, mlp, tile, each)).view(x.shape)


def _each_tile(context: Context, f: Any, tile: Any, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
    """f as a block, for each run of `tile` tokens."""
    results, each = [], list(arguments)
    for n, args in enumerate(each):
        with tile_of_places(slice(n * tile, (n + 1) * tile), n == len(each) - 1):
            results.append(context.block(f, *args))
    return results
