"""Hybrid sharding: parameters are split over a few neighbouring ranks, and all such groups hold the same."""

from typing import Any, NamedTuple, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group


class Replicas(NamedTuple):
    shards: DeviceMesh  # this rank and its neighbours, on which its DTensors live
    across: Any  # the process group of the ranks that hold the same shares as this one
    everyone: DeviceMesh


# By the process group of `shards`, and not by its name, which a later group may take.
_KNOWN: dict[Any, Replicas] = {}
_MADE: dict[Any, Replicas] = {}


def make_replicas(everyone: DeviceMesh, shard_over: int) -> Replicas:
    """Every process must call it. `everyone` has them all, in one dimension."""
    if (key := (dist.group.WORLD, everyone.device_type, shard_over)) not in _MADE:
        names = "funczoo_replicas", "funczoo_shards"
        grid = DeviceMesh(everyone.device_type, everyone.mesh.view(-1, shard_over), mesh_dim_names=names)
        _MADE[key] = _KNOWN[grid.get_group(1)] = Replicas(grid[names[1]], grid.get_group(0), everyone)
    return _MADE[key]


def replicas_of(group: Any) -> Replicas | None:
    """For the process group of a DTensor, or its name."""
    return _KNOWN.get(_resolve_process_group(cast(Any, group)) if isinstance(group, str) else group)
