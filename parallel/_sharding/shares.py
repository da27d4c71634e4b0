"""Which rows of a tensor a rank writes to a file, and which it needs back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from parallel._sharding.mesh import Mesh
from parallel._sharding.sharded import _rows_group, by_rows, gather, is_sharded_by_rows, placed_like
from parallel._torch.dtensor import from_local, is_dtensor, to_local
from parallel._torch.replicas import replicas_of


def mesh_of(tensors: list[Any]) -> Mesh | None:
    """The ranks over which these are sharded, with those that hold replicas."""
    for x in filter(is_dtensor, tensors):
        replicas = replicas_of(_rows_group(x))
        return Mesh(replicas.everyone if replicas else _named(x.device_mesh))
    return None


@functools.cache
def _with_names(mesh: DeviceMesh, *groups: Any) -> DeviceMesh:
    names = tuple(f"axis{n}" for n in range(mesh.ndim))
    return DeviceMesh.from_group(list(groups), mesh.device_type, mesh.mesh, mesh_dim_names=names)


def _named(mesh: DeviceMesh) -> DeviceMesh:
    """A `Mesh` needs names, which the DeviceMesh of the user's own DTensors may lack."""
    return mesh if mesh.mesh_dim_names else _with_names(mesh, *mesh.get_all_groups())


def share(x: Any, rank: int, size: int) -> tuple[range, Tensor]:
    """This rank's rows of x; a scalar has one. Every rank must call it, and together they have each row once."""
    if is_sharded_by_rows(x):
        rows, own = rows_held(x), to_local([x])[0][0].detach()
        if (replicas := replicas_of(_rows_group(x))) is None:
            return rows, own
        part = _rows(len(rows), replicas.across.rank(), replicas.across.size())
        return rows[part.start : part.stop], own[part.start : part.stop]
    whole = gather(x.detach())
    whole = whole if whole.dim() else whole[None]
    rows = _rows(len(whole), rank, size)
    own = whole[rows.start : rows.stop]
    return rows, own.clone() if is_dtensor(x) else own  # a view would keep the whole


def rows_held(x: Any) -> range:
    """The rows from which `from_rows` makes a tensor like x."""
    if is_sharded_by_rows(x):
        group = _rows_group(x)
        return _rows(len(x), group.rank(), group.size())
    return range(len(x) if x.dim() else 1)


def from_rows(rows: Tensor, like: Any) -> Tensor:
    """A tensor with the device and the sharding of `like`, from the rows that `rows_held` named."""
    rows = rows.pin_memory() if like.is_cpu and to_local([like])[0][0].is_pinned() else rows.to(like.device)
    if is_sharded_by_rows(like):
        return from_local([rows], to_local([like])[1])[0]
    return placed_like(rows.reshape(like.shape), like)


def from_own_rows(make: Callable[[range], Tensor], count: int, mesh: Mesh) -> Tensor:
    """`shard` of a tensor with `count` rows, which need never be whole. `make` gives those that it is asked for."""
    assert mesh._groups is not None
    shards = mesh._groups.shards
    rows = _rows(count, shards.get_local_rank(), shards.size())
    own = make(rows) if rows else make(range(1))[:0].clone()  # a rank without rows still needs their shape and dtype
    return from_local([own.to(mesh.device)], [by_rows(shards, torch.Size((count, *own.shape[1:])))])[0]


def _rows(count: int, rank: int, size: int) -> range:
    each = -(-count // size)
    return range(min(rank * each, count), min((rank + 1) * each, count))
