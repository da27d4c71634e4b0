"""Bucketing: many tensors travel in one collective, which pays the link's latency once.

A bucket is [ranks, width], flattened. Each rank's row holds that rank's share of every tensor, one after another. So a
bucket is packed before the collective and unpacked after it, and each of those is a copy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from layers._core import copy_rows
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten, source
from parallel._torch.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, WAIT

T = TypeVar("T")

# In elements of the whole tensors. For a larger tensor the copy costs more time and memory than a collective of its
# own. A block of an 8B model just fits a bucket.
_LARGEST_MEMBER, _LARGEST_BUCKET = 1 << 26, 1 << 28


def buckets(members: Sequence[T], start_of: Callable[[T], Node]) -> Iterator[list[T]]:
    """The members, grouped by whether their collectives can be one."""
    filling: dict[object, tuple[list[T], int]] = {}
    for member in members:
        start = start_of(member)
        size = max(start.meta["val"].numel(), source(start).meta["val"].numel())
        if not 0 < size <= _LARGEST_MEMBER:
            yield [member]
            continue
        _, _, dtype, device = graphs.layout(start)
        kind = start.target, start.args[1:], device, start.target is ALL_GATHER or dtype  # a gather moves mere bytes
        bucket, filled = filling.get(kind, ([], 0))
        if filled + size > _LARGEST_BUCKET:
            yield bucket
            bucket, filled = [], 0
        filling[kind] = [*bucket, member], filled + size
    yield from (bucket for bucket, _ in filling.values())


def start_bucket(graph: fx.Graph, starts: Sequence[Node]) -> Node:
    """One collective that does the work of these, at the insertion point. A cast before one joins the packing."""
    target, args = starts[0].target, starts[0].args[1:]
    given = [source(x) if is_cast(x := source(start)) else x for start in starts]
    rows = 1 if target in (ALL_GATHER, ALL_REDUCE) else args[1]
    return graphs.call(graph, target, graphs.call(graph, PACK, given, _dtypes(starts), rows), *args)  # type: ignore[arg-type]


def finish_bucket(graph: fx.Graph, bucket: Node, starts: Sequence[Node]) -> list[Node]:
    """What a wait for each of `starts` would give, at the insertion point."""
    shapes, rows = [list(x.meta["val"].shape) for x in starts], bucket.args[1] if bucket.target is ALL_GATHER else 1
    unpacked = graphs.call(graph, UNPACK, graphs.call(graph, WAIT, bucket), _dtypes(starts), shapes, rows)
    items = [graph.call_function(getitem, (unpacked, i)) for i in range(len(starts))]
    for item, value in zip(items, unpacked.meta["val"], strict=True):
        item.meta["val"] = value
    return items


def sums_in_place(node: Node) -> bool:
    """Whether it reduce-scatters a bucket. Nothing else reads one, so the result needs no memory of its own."""
    return node.target is REDUCE_SCATTER and source(node).target is PACK


def is_cast(node: Node) -> bool:
    """Whether it changes a tensor's dtype and nothing else."""
    if node.target is not aten._to_copy.default or not node.all_input_nodes:
        return False
    return graphs.layout(node) == graphs.layout(source(node))._replace(dtype=graphs.layout(node).dtype)


def _dtypes(nodes: Sequence[Node]) -> list[str]:
    return [str(graphs.layout(node).dtype).removeprefix("torch.") for node in nodes]


def _widths(sizes: Sequence[int], dtypes: Sequence[str], rows: int) -> dict[int, int]:
    """The bytes that each tensor takes of a row. The widest dtypes come first, so that each is aligned."""
    itemsizes = [getattr(torch, name).itemsize for name in dtypes]
    return {i: sizes[i] // rows * itemsizes[i] for i in sorted(range(len(sizes)), key=lambda i: -itemsizes[i])}


def _empty_bucket(tensors: Sequence[Tensor], dtypes: Sequence[str], rows: int) -> Tensor:
    dtype = getattr(torch, dtypes[0]) if len(set(dtypes)) == 1 else torch.uint8
    size = sum(_widths([x.numel() for x in tensors], dtypes, 1).values())
    return tensors[0].new_empty(size // dtype.itemsize, dtype=dtype)


def _pack(tensors: Sequence[Tensor], dtypes: Sequence[str], rows: int) -> Tensor:
    bucket, widths = _empty_bucket(tensors, dtypes, rows), _widths([x.numel() for x in tensors], dtypes, rows)
    table = bucket.view(torch.uint8).view(rows, -1) if rows > 1 else bucket.view(torch.uint8)
    for i, home in zip(widths, table.split(list(widths.values()), -1), strict=True):
        home = torch.atleast_2d(home.view(getattr(torch, dtypes[i])))
        copy_rows(home, tensors[i].reshape(home.shape))
    return bucket


def _empty_tensors(bucket: Tensor, dtypes: Sequence[str], shapes: Sequence[Sequence[int]], rows: int) -> list[Tensor]:
    return [bucket.new_empty(shape, dtype=getattr(torch, name)) for name, shape in zip(dtypes, shapes, strict=True)]


def _unpack(bucket: Tensor, dtypes: Sequence[str], shapes: Sequence[Sequence[int]], rows: int) -> list[Tensor]:
    tensors, widths = _empty_tensors(bucket, dtypes, shapes, rows), _widths(list(map(math.prod, shapes)), dtypes, rows)
    homes = [tensors[i].view(rows, -1).view(torch.uint8) for i in widths]
    # One kernel on a GPU, however many tensors there are.
    torch.split_with_sizes_copy(bucket.view(torch.uint8).view(rows, -1), list(widths.values()), 1, out=homes)
    return tensors


torch.library.define("funczoo::pack", "(Tensor[] tensors, str[] dtypes, int rows) -> Tensor")
torch.library.impl("funczoo::pack", "default", _pack)
torch.library.register_fake("funczoo::pack", _empty_bucket)
torch.library.define("funczoo::unpack", "(Tensor bucket, str[] dtypes, int[][] shapes, int rows) -> Tensor[]")
torch.library.impl("funczoo::unpack", "default", _unpack)
torch.library.register_fake("funczoo::unpack", _empty_tensors)
PACK, UNPACK = torch.ops.funczoo.pack.default, torch.ops.funczoo.unpack.default
