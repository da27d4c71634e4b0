"""A mask written out as booleans."""

import torch
from torch import Tensor

from layers._core.torch.trees import tree_leaves
from layers._masks.node import Node
from layers._masks.predicate import evaluate, result_reads
from layers._masks.resolve import Grid, intervals, predicate


def inside(lo: Tensor, hi: Tensor, keys: Tensor) -> Tensor:
    """lo and hi [..., T], keys [S] -> [..., T, S]."""
    return (keys >= lo[..., None]) & (keys < hi[..., None])


def dense(node: Node, queries: int, keys: int, batch: int | None, heads: int | None) -> Tensor:
    for name, index, size in (("batch", "b", batch), ("heads", "h", heads)):
        if size is None and function_reads(node, index):
            raise ValueError(f"This mask's function reads `{index}`, so dense() needs {name}=.")
    device = next((x.device for x in tree_leaves(node) if isinstance(x, Tensor)), torch.device("cpu"))
    grid = Grid.whole(leading_shape(node) if batch is None else (batch,), queries, keys, device)._replace(heads=heads)
    result = seen(node, grid, torch.arange(keys, device=device), heads or 1)
    return result.reshape(*grid.batch, *([heads] if heads else []), queries, keys)


def seen(node: Node, grid: Grid, keys: Tensor, heads: int) -> Tensor:
    """[B, heads, T, S] for the grid's rows and queries, the first heads, and keys [S]."""
    result = inside(*intervals(node, grid), keys).any(1, keepdim=True).expand(-1, heads, -1, -1)
    program, tables = predicate(node, grid)
    if not program:
        return result
    b, h = grid.rows[:, None, None, None], torch.arange(heads, device=keys.device)[:, None, None]
    return result & evaluate(program, tables, b, h, grid.positions[:, None], keys)


def leading_shape(node: Node) -> tuple[int, ...]:
    kind, _, data, parts = node
    own = (
        []
        if kind == "mask_from_fn"
        else [x.shape[:-1] if kind in ("documents", "padding", "branches") else x.shape for x in data[:1]]
    )
    return tuple(torch.broadcast_shapes((), *own, *map(leading_shape, parts)))


def function_reads(node: Node, index: str) -> bool:
    kind, static, _, parts = node
    if kind != "mask_from_fn":
        return any(function_reads(part, index) for part in parts)
    return result_reads(static[0], index)
