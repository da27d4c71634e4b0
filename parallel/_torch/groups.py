"""The process groups of a mesh."""

import datetime
import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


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
        self.handle = handle
        self.device_mesh = device_mesh
        self.flat = device_mesh if device_mesh.ndim == 1 else device_mesh._flatten("funczoo_all")
        self.along = {name: _describe(device_mesh.get_group(name)) for name in device_mesh.mesh_dim_names}
        self.process_group = self.flat.get_group()
        self.everyone = _describe(self.process_group)

    @staticmethod
    def create(axes: tuple[tuple[str, int], ...], device_type: str, timeout: datetime.timedelta) -> "Groups":
        """Equal meshes share their groups, and so their compilations."""
        key = axes, device_type, dist.group.WORLD
        if key not in _MADE:
            names, sizes = zip(*axes, strict=True)
            _MADE[key] = Groups.of(
                DeviceMesh(device_type, torch.arange(math.prod(sizes)).view(sizes), mesh_dim_names=names)
            )
        groups = _MADE[key]
        # A new group does not inherit the timeout of the default one.
        for group in (groups.process_group, *groups.device_mesh.get_all_groups()):
            if dist.get_backend(group) != "fake":
                dist.distributed_c10d._set_pg_timeout(timeout, group)
        return groups


_MADE: dict[Any, Groups] = {}


def _describe(group: Any) -> Group:
    return Group(group.group_name, group.rank())
