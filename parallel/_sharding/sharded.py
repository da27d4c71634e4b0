"""Fully sharded parameters and optimizer state: DTensors whose first dimension is split over a mesh's ranks."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core import needs_gradient, outside_transforms, transforms_active, tree_map, tree_map_only, unwrap
from parallel._sharding.mesh import Mesh, as_mesh
from parallel._sharding.specs import P
from parallel._torch import collectives
from parallel._torch.dtensor import Placed, from_local, is_dtensor, to_local

Tree = TypeVar("Tree")


def shard(tree: Tree, mesh: Any) -> Tree:
    """Each rank keeps its share of the rows of every tensor, which must be whole and equal on all ranks.

    Scalars stay whole, and so does everything on a simulated mesh, where there is one memory.

    >>> shard({"w": torch.ones(7, 5)}, Mesh.simulated(data=2))["w"].shape
    torch.Size([7, 5])
    """
    mesh = as_mesh(mesh)
    if mesh._groups is None:
        return tree
    shards = mesh._groups.shards

    def one(x: Tensor) -> Tensor:
        return x.to(mesh.device) if is_dtensor(x) or x.dim() == 0 else _own_share(x, shards, mesh.device)

    return tree_map_only(Tensor, one, tree)


def beside(x: Tensor, other: Any) -> Tensor:
    """The whole tensor x on the device of `other`, and sharded by rows if `other` is. Their shapes may differ."""
    if is_sharded_by_rows(other):
        return _own_share(x, other.device_mesh, other.device)
    return x.to(other.device)


def _own_share(x: Tensor, shards: Any, device: torch.device) -> Tensor:
    own = _own_rows(x.detach(), shards.size(), shards.get_local_rank(), "")
    return from_local([own.to(device)], [by_rows(shards, x.shape)])[0]


def by_rows(shards: Any, shape: torch.Size) -> Placed:
    from torch.distributed.tensor import Shard

    return Placed(shards, (Shard(0),), shape, torch.empty(shape, device="meta").stride())


def gather(tree: Tree) -> Tree:
    """The pytree with whole tensors in place of sharded ones. Every rank must call it.

    >>> gather({"w": torch.ones(2)})
    {'w': tensor([1., 1.])}
    """
    return _by_name(tree)


def _by_name(tree: Any) -> Any:
    """Ranks whose dicts are in different orders must still run the same collectives."""
    if type(tree) is dict:
        return dict.fromkeys(tree) | {name: _by_name(tree[name]) for name in sorted(tree, key=str)}
    if isinstance(tree, Tensor):
        return _whole(tree)
    return tree_map(lambda x: _by_name(x) if type(x) is dict or isinstance(x, Tensor) else x, tree, is_leaf=_is_dict)


def _is_dict(x: Any) -> bool:
    return type(x) is dict


def _whole(x: Any) -> Tensor:
    if transforms_active() and is_dtensor(x) and not x.requires_grad:  # a constant, such as a reference model's
        with outside_transforms():
            return _whole(x)
    if transforms_active() and is_dtensor(unwrap(x)[0]):
        raise TypeError(
            "A torch.func transform met a DTensor, which it cannot handle. Make the tensors whole first with "
            "parallel.gather(tree), or use zoo.train_step, which keeps them sharded."
        )
    if not is_dtensor(x):
        return x
    group = _rows_group(x)
    if group is None or needs_gradient(x):
        whole = x.full_tensor()
        return whole.wait() if hasattr(whole, "wait") else whole
    local = pad_rows(to_local([x])[0][0].detach(), -(-len(x) // group.size()))
    return collectives.wait(collectives.all_gather(local, group.size(), group.group_name))[: len(x)]


def placed_like(x: Any, like: Any) -> Tensor:
    """x, which is whole or a DTensor, sharded as `like` is."""
    if not is_dtensor(like):
        return _whole(x)
    if is_dtensor(x):
        return x if x.placements == like.placements else x.redistribute(like.device_mesh, like.placements)
    if (group := _rows_group(like)) is not None:
        own = torch.ops.funczoo.own_rows(x, group.size(), group.rank(), group.group_name)
        return from_local([own], to_local([like])[1])[0]
    return _replicated(x, like.device_mesh).redistribute(like.device_mesh, like.placements)


def local_block(x: Any, spec: P, mesh: Mesh) -> Tensor | None:
    """A DTensor's block under `spec`, without making it whole; None if DTensor cannot express the spec."""
    from torch.distributed.tensor import Replicate, Shard

    names = list(mesh.shape)
    in_order = all(list(axes) == sorted(axes, key=names.index) for axes in spec._dims)
    even = all(
        x.shape[dim] % torch.Size(mesh.shape[n] for n in axes).numel() == 0 for dim, axes in enumerate(spec._dims)
    )
    if transforms_active() or mesh._groups is None or x.device_mesh != mesh._groups.device_mesh:
        return None
    if not (spec._names and in_order and even):
        return None
    dims = {name: dim for dim, axes in enumerate(spec._dims) for name in axes}
    local = x.redistribute(placements=[Shard(dims[n]) if n in dims else Replicate() for n in names]).to_local()
    return local.wait() if hasattr(local, "wait") else local


def _replicated(x: Tensor, device_mesh: Any) -> Any:
    from torch.distributed.tensor import Replicate

    return from_local([x], [Placed(device_mesh, (Replicate(),) * device_mesh.ndim, x.shape, x.stride())])[0]


def _rows_group(x: Any) -> Any:
    """The process group, if x is sharded as `shard` does it."""
    by_rows = x.device_mesh.ndim == 1 and x.placements[0].is_shard(0)
    return x.device_mesh.get_group() if by_rows else None


def is_sharded_by_rows(x: Any) -> bool:
    return is_dtensor(x) and _rows_group(x) is not None


def pad_rows(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else F.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))


def _own_rows(x: Tensor, size: int, rank: int, group: str) -> Tensor:
    share = -(-len(x) // size)
    return x[rank * share : (rank + 1) * share].clone(memory_format=torch.contiguous_format)


# An operator, so that `jit` can see an all-reduce of which a rank keeps a share, and make it a reduce-scatter.
torch.library.define("funczoo::own_rows", "(Tensor x, int size, int rank, str group) -> Tensor")
torch.library.impl("funczoo::own_rows", "default", _own_rows)
torch.library.register_fake("funczoo::own_rows", _own_rows)
