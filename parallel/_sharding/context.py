"""The sharded form of `layers.Context`, through which any module runs on a mesh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layers import Context, Mask
from layers._attention.api import Options
from layers._masks.mask import node_of
from parallel._sharding.collectives import join
from parallel._sharding.exchange import exchange, start_shift
from parallel._sharding.mesh import Mesh
from parallel._sharding.placement import Placement
from parallel._sharding.ring import row_of
from parallel._sharding.tokens import map_tokens


@dataclass(frozen=True, eq=False)
class ShardedContext(Context):
    _placement: Placement

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        return self._placement.attend(
            q, k, v, node_of(self.mask if mask is None else self.mask & mask), Options(**scores)
        )

    def _earlier(self, x: Tensor, by: int) -> Tensor:
        heads = self._placement.heads
        if heads is None:
            return self._earlier_in_share(x, by)
        share = self._earlier_in_share(join(exchange(x, heads, "gather"), 1), by)
        return row_of(share.unflatten(1, (heads.size, -1)).movedim(1, 0), heads.number)

    def _earlier_in_share(self, x: Tensor, by: int) -> Tensor:
        """x is [B, t, ...], a rank's share along "seq". Only the last `by` tokens of each chunk travel."""
        axis, layout = self._placement.seq, self._placement.layout
        own = row_of(layout.table, axis.number)
        wanted = (own - by).clamp(min=0)
        if layout.name == "striped":
            return (start_shift(x, axis, by)() if by % axis.size else x)[:, wanted // axis.size]
        chunks, tail = x.unflatten(1, (-1, layout.chunk)), min(by, layout.chunk)
        tails = join(exchange(chunks[:, :, -tail:], axis, "gather"), 1).flatten(1, 2)
        place = layout.inverse()[wanted.view(-1, layout.chunk)[:, :tail]]
        heads = tails[:, place // layout.chunk * tail + (place % layout.chunk - (layout.chunk - tail)).clamp(min=0)]
        return torch.cat([heads, chunks[:, :, : layout.chunk - tail]], 2).flatten(1, 2)


def map_with_context(
    local: Callable[[Any, Context, Sequence[Tensor]], Sequence[Tensor]],
    mesh: Mesh,
    context: Context,
    per_token: Sequence[tuple[Tensor, int]],
    shared: Any,
    **how: Any,
) -> list[Tensor]:
    """`local(shared, context, blocks)` on each rank; otherwise as `map_tokens`."""
    mask, dtype, remat = context.mask, context.dtype, context.remat

    def with_context(placement: Placement, shared: Any, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        positions, segments, lengths, depth, *rest = blocks
        return local(shared, ShardedContext(positions, segments, lengths, mask, dtype, remat, depth, placement), rest)

    own = [(context.positions, 0), (context.segments, -1), (context.lengths, 0), (context._depth, 0)]
    return map_tokens(
        with_context, mesh, node_of(mask), tuple(context.positions.shape[:-1]), [*own, *per_token], shared, **how
    )
