"""DTensors to and from their local tensors, outside autograd. Importing DTensor is slow, so it waits until needed."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Placed(NamedTuple):
    """All of a DTensor but its values."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    strides: tuple[int, ...]


def is_dtensor(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and type(x) is not Tensor and isinstance(x, module.DTensor)


def to_local(tensors: Sequence[Any]) -> tuple[list[Tensor], list[Placed | None]]:
    """Plain tensors pass through, placed as None."""
    placed = [
        Placed(x.device_mesh, tuple(x.placements), x.shape, x.stride()) if is_dtensor(x) else None for x in tensors
    ]
    return [x._local_tensor if p else x for x, p in zip(tensors, placed, strict=True)], placed


def from_local(tensors: Sequence[Tensor], placed: Sequence[Placed | None]) -> list[Tensor]:
    if not any(placed):
        return list(tensors)
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    def wrap(x: Tensor, p: Placed) -> Tensor:
        spec = DTensorSpec(p.mesh, p.placements, TensorMeta(p.shape, p.strides, x.dtype))
        return DTensor(x, spec, requires_grad=False)  # type: ignore[call-arg, arg-type]

    return [wrap(x, p) if p else x for x, p in zip(tensors, placed, strict=True)]
