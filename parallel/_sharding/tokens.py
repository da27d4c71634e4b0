"""Run a function of rows of tokens on a mesh: pad, deal out, map, and put back in order."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core import Grid, Node, at_trace_time, permuted, tree_map
from parallel._sharding.collectives import axes_in_scope, psum
from parallel._sharding.exchange import Axis
from parallel._sharding.layouts import make_layout
from parallel._sharding.mesh import Mesh
from parallel._sharding.placement import Placement
from parallel._sharding.shard_map import shard_map
from parallel._sharding.specs import P
from parallel._sharding.strategies import check_strategy, default_layout

AXES = "data", "seq", "heads"


def map_tokens(
    local: Callable[[Placement, Any, Sequence[Tensor]], Sequence[Tensor]],
    mesh: Mesh,
    node: Node,
    batch: tuple[int, ...],
    per_token: Sequence[tuple[Tensor, int]],
    shared: Any,
    *,
    layout: str | None,
    strategy: str,
    query_heads: int | None = None,
    summed: bool = False,
) -> list[Tensor]:
    """`local(placement, shared, blocks)` on each rank, for (tensor [*batch, T, ...], what pads it) pairs.

    Blocks are [B, t, ...], and so are the tensors in the results, which come back as [*batch, T, ...], or `summed`.
    `query_heads`, where known, guides the default layout.
    """
    check_strategy(strategy)
    if unused := [name for name, size in mesh.shape.items() if name not in AXES and size > 1]:
        raise ValueError(f"Tokens are split over the axes {', '.join(map(repr, AXES))}, so {unused[0]!r} would idle.")
    sizes = dict.fromkeys(AXES, 1) | mesh.shape
    first = per_token[0][0]
    rows, length = math.prod(batch), first.shape[len(batch)]
    grid = Grid.whole(batch, length, length, first.device)
    layout = layout or default_layout(strategy, query_heads, sizes["seq"] * sizes["heads"])
    placed = make_layout(layout, node, grid, sizes["seq"], sizes["heads"])
    order, inverse, shuffled = placed.table.flatten(), placed.inverse(), placed.name != "contiguous"
    local_rows = -(-rows // sizes["data"])
    if extra := local_rows * sizes["data"] - rows:
        _warn_of_padding(rows, sizes["data"], extra)

    def dealt(x: Tensor, fill: int) -> Tensor:
        x = x.reshape(rows, *x.shape[len(batch) :])
        if extra or len(order) != length:
            x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, len(order) - length, 0, extra), value=fill)
        return permuted(x, order, inverse) if shuffled else x

    def one_rank(shared: Any, table: Tensor, *blocks: Tensor) -> Any:
        zero = torch.zeros((), dtype=torch.int64, device=table.device)
        data, seq, heads = (axes_in_scope()[name] if name in mesh.shape else Axis(1, zero, None, 0) for name in AXES)
        own = (data.number * local_rows + torch.arange(local_rows, device=table.device)).clamp(max=rows - 1)
        placement = Placement(
            batch, length, own, placed._replace(table=table), seq, heads if heads.size > 1 else None, strategy
        )
        results = list(local(placement, shared, blocks))
        return psum(results, list(mesh.shape)) if summed else results

    spec = P(*(tuple(name for name in names if name in mesh.shape) for names in (AXES[:1], AXES[1:])))
    mapped = shard_map(one_rank, mesh, (P(), P(), *[spec] * len(per_token)), P() if summed else spec)
    results = mapped(shared, placed.table, *(dealt(x, fill) for x, fill in per_token))

    def in_order(y: Tensor) -> Tensor:
        y = permuted(y, inverse, order) if shuffled else y
        return y[:rows, :length].reshape(*batch, length, *y.shape[2:])

    return results if summed else tree_map(in_order, results)


@at_trace_time
def _warn_of_padding(rows: int, ranks: int, extra: int) -> None:
    warnings.warn(
        f"{rows} rows do not divide among data={ranks} ranks, so {extra} rows of padding are added. "
        'Use more rows a step, or move ranks to "seq".',
        stacklevel=2,
    )
