"""The process groups of a mesh."""

import datetime
import functools
import itertools
import math
import operator
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group

from layers._core import at_trace_time
from parallel._torch.replicas import make_replicas


class Group(NamedTuple):
    name: str  # what a functional collective takes
    rank: int


class Groups:
    """One group along each axis, and one of all the ranks."""

    by_handle: ClassVar[dict[str, "Groups"]] = {}

    @classmethod
    def of(cls, device_mesh: Any) -> "Groups":
        handle = str(id(device_mesh))  # never reused, as the table keeps the mesh alive
        if handle not in cls.by_handle:
            cls.by_handle[handle] = cls(device_mesh, handle)
        return cls.by_handle[handle]

    def __init__(self, device_mesh: Any, handle: str) -> None:
        ranks = device_mesh.mesh
        if any((ranks.diff(dim=dim) < 0).any() for dim in range(ranks.dim())):
            # A process group numbers its members in increasing order, whatever their order in the mesh.
            raise ValueError(f"A DeviceMesh's ranks must increase along each dimension, got {ranks.tolist()}.")
        self.handle, self.ranks = handle, ranks.tolist()
        self.device_mesh = device_mesh
        self.flat = device_mesh if device_mesh.ndim == 1 else device_mesh._flatten("funczoo_all")
        self.along = {name: _describe(device_mesh.get_group(name)) for name in device_mesh.mesh_dim_names}
        self.process_group = self.flat.get_group()
        self.everyone = _describe(self.process_group)
        self.shards = self.flat  # where DTensors live
        self.apart: list[Any] = []  # process groups beside those of `device_mesh`
        self.members = dist.get_process_group_ranks(self.process_group)

    @staticmethod
    def create(
        axes: tuple[tuple[str, int], ...], device_type: str, timeout: datetime.timedelta, shard_over: int | None = None
    ) -> "Groups":
        """Equal meshes share their groups, and so their compilations."""
        key = axes, device_type, shard_over, dist.group.WORLD
        if key not in _MADE:
            names, sizes = zip(*axes, strict=True)
            _MADE[key] = Groups.of(
                DeviceMesh(device_type, torch.arange(math.prod(sizes)).view(sizes), mesh_dim_names=names)
            )
            _MADE[key]._set_weights_apart(shard_over)
        groups = _MADE[key]
        # A new group does not inherit the timeout of the default one.
        for group in (groups.process_group, *groups.device_mesh.get_all_groups(), *groups.apart):
            set_timeout(group, timeout)
        return groups

    def _set_weights_apart(self, shard_over: int | None) -> None:
        """A group's collectives run in turn, so in the weights' group attention would wait for the next block's."""
        if shard_over:
            replicas = make_replicas(self.flat, shard_over)
            self.shards, self.apart = replicas.shards, [replicas.shards.get_group(), replicas.across]
        for name in [name for name, group in self.along.items() if group == self.everyone]:
            self.apart.append(dist.new_group(backend=dist.get_backend(self.process_group)))
            self.along[name] = _describe(self.apart[-1])


_MADE: dict[Any, Groups] = {}


def set_timeout(group: Any, timeout: datetime.timedelta) -> None:
    if dist.get_backend(group) != "fake":
        (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)  # since 2.14


def timeout_of(group: Any) -> datetime.timedelta:
    """A group has a backend for each kind of device, all with one timeout."""
    return group._get_backend(min(group._device_types, key=str)).options._timeout


@at_trace_time
def spanning(*names: Any) -> tuple[tuple[str, int], int, tuple[int, ...]]:
    """For the groups of several axes: the whole mesh's group, its size, and who in it is along those axes from here."""
    for groups in Groups.by_handle.values():
        along = list(groups.along.values())
        dims = {group.name: dim for dim, group in enumerate(along)}
        if all(name in dims for name in names):
            ranks = []
            for place in itertools.product(*(range(groups.device_mesh.size(dims[name])) for name in names)):
                moved = dict(zip(names, place, strict=True))
                found = functools.reduce(operator.getitem, [moved.get(g.name, g.rank) for g in along], groups.ranks)
                ranks.append(groups.members.index(found))
            return (groups.everyone.name, groups.everyone.rank), len(groups.members), tuple(ranks)
    raise ValueError("ppermute over several axes needs them to be of one mesh.")


@at_trace_time
def overlap(first: str, second: str) -> bool:
    """Whether two groups share a process other than this one."""
    a, b = (set(dist.get_process_group_ranks(_resolve_process_group(cast(Any, name)))) for name in (first, second))
    return len(a & b) > 1


def _describe(group: Any) -> Group:
    return Group(group.group_name, group.rank())
