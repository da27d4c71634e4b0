"""torch's functional collectives over the first dimension. Each returns at once; `wait` makes its result usable."""

import torch
from torch import Tensor

_OPS = torch.ops._c10d_functional
WAIT = _OPS.wait_tensor.default
ALL_REDUCE = _OPS.all_reduce.default
ALL_GATHER = _OPS.all_gather_into_tensor.default
REDUCE_SCATTER = _OPS.reduce_scatter_tensor.default
ALL_TO_ALL = _OPS.all_to_all_single.default


def wait(x: Tensor) -> Tensor:
    return WAIT(x)


def all_reduce(x: Tensor, group: str) -> Tensor:
    return ALL_REDUCE(x.contiguous(), "sum", group)


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    return ALL_GATHER(x.contiguous(), size, group)


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return REDUCE_SCATTER(x.contiguous(), "sum", size, group)


def all_to_all(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    return ALL_TO_ALL(x.contiguous(), received, sent, group)
