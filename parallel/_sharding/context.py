"""The sharded form of `layers.Context`, through which any module runs on a mesh."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from layers import Context, Mask
from layers._core import Options, Recurrence, node_of
from parallel._sharding.exchange import start_shift
from parallel._sharding.mesh import Mesh
from parallel._sharding.placement import Placement
from parallel._sharding.ring import row_of
from parallel._sharding.spans import Spans
from parallel._sharding.tokens import map_tokens


@dataclass(frozen=True, eq=False)
class ShardedContext(Context):
    _placement: Placement

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        return self._placement.attend(q, k, v, node_of(self._mask_for(mask, scores)), Options(**scores))

    @property
    def _has_whole_rows(self) -> bool:
        return not Spans.of(self._placement).axes

    def _earlier(self, x: Tensor, by: Sequence[int]) -> list[Tensor]:
        spans = Spans.of(self._placement)
        if not spans.axes:
            return super()._earlier(x, by)
        if spans.striped is not None and len(spans.axes) == 1:  # a shifted stripe is another rank's stripe
            axis = spans.striped
            own = row_of(self._placement.layout.table, axis.number)
            arrived = [start_shift(x, axis, n)() if n % axis.size else x for n in by]
            return [y[:, (own - n).clamp(min=0) // axis.size] for n, y in zip(by, arrived, strict=True)]
        return [spans.uncut(y) for y in spans.earlier(spans.cut(x), by)]

    def _recur(self, recurrence: Recurrence, starts: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        spans = Spans.of(self._placement)
        if not spans.axes:
            return super()._recur(recurrence, starts, inputs)
        enter = functools.partial(spans.entering, matrix=recurrence.matrix)
        return spans.uncut(recurrence.over(spans.cut(starts.int()) > 0, [spans.cut(x) for x in inputs], enter)[0])


def map_with_context(
    local: Callable[[Any, Context, Sequence[Tensor]], Sequence[Tensor]],
    mesh: Mesh,
    context: Context,
    per_token: Sequence[tuple[Tensor, int]],
    shared: Any,
    **how: Any,
) -> list[Tensor]:
    """`local(shared, context, blocks)` on each rank; otherwise as `map_tokens`."""
    mask, dtype, remat, packed = context.mask, context.dtype, context.remat, context._packed
    forks = [] if context._offsets is None else [(context._offsets, -1)]

    def with_context(placement: Placement, shared: Any, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        positions, segments, lengths, depth, *rest = blocks
        offsets = rest.pop(0) if forks else None
        fields = positions, segments, lengths, mask, dtype, remat, depth, packed, placement
        sharded = ShardedContext(*fields, _offsets=offsets)
        return local(shared, sharded, rest)

    own = [(context.positions, 0), (context.segments, -1), (context.lengths, 0), (context._depth, 0), *forks]
    return map_tokens(
        with_context, mesh, node_of(mask), tuple(context.positions.shape[:-1]), [*own, *per_token], shared, **how
    )
