"""Attention over a sequence that is split among ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layers import Mask
from layers._core import Node, Options, check_inputs, in_graph, node_of
from parallel._sharding.collectives import find_axes
from parallel._sharding.layouts import LayoutName, exact_layout
from parallel._sharding.mesh import Mesh, as_mesh
from parallel._sharding.placement import Placement
from parallel._sharding.sharded import gather
from parallel._sharding.strategies import Strategy
from parallel._sharding.tokens import map_tokens
from parallel._torch.groups import Groups


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    axis: str = "seq",
    layout: LayoutName = "contiguous",
    **scores: Any,
) -> Any:
    """`layers.attention` inside `shard_map`, where q, k and v are this rank's tokens [..., t, heads, d].

    `mask` is that of the whole sequence, in natural order. `layout` says which tokens each rank was given; see
    `sequence_order`. `scores` are the keyword arguments of `layers.attention`.

    >>> local = lambda x: ring_attention(x, x, x, layers.causal())
    >>> shard_map(local, Mesh.simulated(seq=2), P("seq"), P("seq"))(torch.randn(8, 2, 16)).shape
    torch.Size([8, 2, 16])
    """
    (found,) = find_axes([axis])
    check_inputs(q, k, v)
    batch, length = tuple(q.shape[:-3]), found.size * q.shape[-3]
    rows, placed = torch.arange(math.prod(batch), device=q.device), exact_layout(layout, length, found.size, q.device)
    return Placement(batch, length, rows, placed, found, None, "ring").attend(q, k, v, node_of(mask), Options(**scores))


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    mesh: Any,
    layout: LayoutName | None = None,
    strategy: Strategy = "auto",
    **scores: Any,
) -> Any:
    """`layers.attention` with the work split over `mesh`. Tensors go in and come out whole, in natural order.

    Args:
        mesh: rows are split over its axis "data", and tokens over "seq" and "heads". The ranks of "heads" always
            trade their tokens for heads by an all-to-all.
        layout: "contiguous", "zigzag", "striped", or "balanced", which deals out chunks by the work that the mask
            leaves in them. By default "balanced", or "contiguous" for the all-to-all.
        strategy: how the ranks of "seq" reach each other's keys: "ring", "all_gather" or "all_to_all". "auto" chooses
            by the shapes and the mask, and logs its choice to "parallel.strategy".
        scores: the keyword arguments of `layers.attention`.

    >>> x = torch.randn(1, 10, 2, 16)
    >>> sharded_attention(x, x, x, layers.causal(), mesh=Mesh.simulated(seq=4), layout="zigzag").shape
    torch.Size([1, 10, 2, 16])
    """
    mesh, options = as_mesh(mesh), tuple(Options(**scores).recorded(q))
    handle = mesh._groups.handle if mesh._groups is not None else None
    return _sharded_attention(q, k, v, node_of(mask), mesh._axes, handle, layout, strategy, options)


@in_graph
def _sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    node: Node,
    axes: Any,
    handle: str | None,
    layout: str | None,
    strategy: str,
    options: Any,
) -> Any:
    q, k, v = gather((q, k, v))
    check_inputs(q, k, v)
    if q.shape[-3] != k.shape[-3]:
        raise ValueError(
            f"sharded_attention needs as many queries as keys, got q {tuple(q.shape)} and k {tuple(k.shape)}."
        )

    def local(placement: Placement, options: Options, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        q, k, v = blocks
        result = placement.attend(q, k, v, node, options)
        return result if options.return_lse else [result]

    # A mesh cannot be an argument in Dynamo's graph, but its handle can.
    mesh = Mesh(Groups.by_handle[handle].device_mesh) if handle else Mesh.simulated(**dict(axes))
    per_token = [(x, 0) for x in (q, k, v)]
    how: Any = {"layout": layout, "strategy": strategy, "query_heads": q.shape[-2]}
    results = map_tokens(local, mesh, node, tuple(q.shape[:-3]), per_token, Options(*options), **how)
    return tuple(results) if len(results) > 1 else results[0]
