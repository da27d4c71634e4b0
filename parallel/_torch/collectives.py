"""torch's functional collectives over the first dimension. Each returns at once; `wait` makes its result usable."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

_OPS = torch.ops._c10d_functional
WAIT = _OPS.wait_tensor.default
ALL_REDUCE = _OPS.all_reduce.default
ALL_GATHER = _OPS.all_gather_into_tensor.default
REDUCE_SCATTER = _OPS.reduce_scatter_tensor.default
ALL_TO_ALL = _OPS.all_to_all_single.default


def place_in(group: str) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    found = _resolve_process_group(cast(Any, group))
    return found.rank(), found.size()


def wait(x: Tensor) -> Tensor:
    return WAIT(x)


def all_reduce(x: Tensor, group: str) -> Tensor:
    return ALL_REDUCE(x.contiguous(), "sum", group)


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    if x.is_cpu and type(x) is Tensor:
        # gloo's functional all-gather can corrupt the heap while another collective is in flight. This does not.
        return ALL_TO_ALL(torch.cat([x] * size), [len(x)] * size, [len(x)] * size, group)
    return ALL_GATHER(x.contiguous(), size, group)


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return REDUCE_SCATTER(x.contiguous(), "sum", size, group)


def reduce_scatter_in_place(x: Tensor, op: str, size: int, group: str) -> Tensor:
    """The sum lands in this rank's part of x [size * n], which is the one overlap that NCCL allows."""
    return _OPS.reduce_scatter_tensor_out.default(x, op, size, group, out=x.view(size, -1)[place_in(group)[0]])


def all_to_all(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    return ALL_TO_ALL(x.contiguous(), received, sent, group)


def send_and_receive(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    """Each list has a 1 for at most one rank. It waits, and gives zeros if nothing arrives."""
    arrived = wait(all_to_all(x[None][: sum(sent)], received, sent, group))
    # A rank that receives nothing still reads the result, or a trace would drop its half of the exchange.
    return arrived[0].detach() if any(received) else arrived.sum(0, dtype=x.dtype)


# The same as one operator, whose shapes are those of x on every rank.
torch.library.define("funczoo::send_and_receive", "(Tensor x, int[] received, int[] sent, str group) -> Tensor")
torch.library.impl("funczoo::send_and_receive", "default", send_and_receive)
torch.library.register_fake("funczoo::send_and_receive", lambda x, *_: x.new_empty(x.shape))
