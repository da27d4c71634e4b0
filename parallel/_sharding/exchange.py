"""Every collective, as one Function with rules for grad, jvp and vmap.

Each is linear, so its jvp is itself, and its backward pass is its transpose, which is another collective.
On real processes it calls torch's collectives. On a simulated mesh an axis is the level of `vmap` that maps the
rank's index, and the vmap rule does the exchange.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core import COMPILER, in_graph, is_fake, unwrap
from parallel._torch import collectives

Pairs = tuple[tuple[int, int], ...]  # (from, to)


class Axis(NamedTuple):
    """One axis of a mesh, as seen from inside `shard_map`."""

    size: int
    number: Tensor  # [], this rank's place along the axis
    group: str | None  # None on a simulated mesh
    rank: int | None  # `number`, where it is known while tracing


# With n ranks, x is one rank's tensor:
#   sum      x -> the sum over ranks            gather   x -> [n, ...], every rank's x
#   scatter  [n, ...] -> own row of the sum     swap     [n, ...] -> own row from each rank
#   permute  x -> the x of the rank that sends to this one, or zeros
#   start    an asynchronous `permute` among all ranks, for which `finish` waits; its derivatives are synchronous
# These lead between a whole tensor, equal on all ranks, and the inside of a map. Only real processes need them:
#   enter    whole -> the same inside           total    inside -> the sum, whole
#   take     whole [n, ...] -> own row          collect  inside -> whole [n, ...]
#   leave    inside, equal on all ranks -> whole
_TRANSPOSES = {
    "sum": "sum", "gather": "scatter", "scatter": "gather", "swap": "swap", "permute": "permute",
    "enter": "total", "total": "enter", "take": "collect", "collect": "take", "leave": "enter",
    "start": "permute",
}  # fmt: skip


def exchange(x: Tensor, axis: Axis, kind: str, pairs: Pairs = ()) -> Tensor:
    return _exchange(x, axis.number, (kind, pairs, axis.size, axis.group, axis.rank))


def start_shift(x: Tensor, axis: Axis, by: int = 1) -> Callable[[], Tensor]:
    """Send x `by` ranks on, around the ring. Calling the result waits for what arrives."""
    pairs = tuple((i, (i + by) % axis.size) for i in range(axis.size))
    if axis.group is None or axis.size == 1:
        arrived = exchange(x, axis, "permute", pairs)
        return lambda: arrived
    pending = exchange(x, axis, "start", pairs)
    return lambda: exchange(pending, axis, "finish")


def under_torch_compile(x: Tensor) -> bool:
    """Whether a tracer other than `jit` holds x. If so, all ranks must trace the same shapes.

    torch.compile moves work between the forward and backward pass by its size, so ranks with different shapes would
    run their collectives in different orders.
    """
    return COMPILER.get() is None and is_fake(unwrap(x)[0])


@in_graph
def _exchange(x: Tensor, number: Tensor, how: tuple[Any, ...]) -> Tensor:
    kind, pairs, size, *_ = how
    if size == 1 and kind in ("enter", "leave"):
        return x
    if size == 1:
        return _simulated(x[None], kind, pairs)[0]
    return _Exchange.apply(x, number, _How(*how))


class _How:
    """Not a tuple, which vmap would take apart."""

    def __init__(self, kind: str, pairs: Pairs, size: int, group: str | None, rank: int | None) -> None:
        self.kind, self.pairs, self.size, self.group, self.rank = kind, pairs, size, group, rank

    def transposed(self) -> "_How":
        return _How(_TRANSPOSES[self.kind], tuple((b, a) for a, b in self.pairs), self.size, self.group, self.rank)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, number: Tensor, how: _How) -> Tensor:
        if how.group is None or how.rank is None:
            raise RuntimeError("A collective of a simulated mesh ran outside its shard_map.")
        return _real(x, how.kind, how.pairs, how.size, how.group, how.rank)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        # The index is an argument, not a closure: with grad outside the map, the backward pass runs after its vmap.
        _, number, ctx.how = inputs
        ctx.save_for_backward(number)
        ctx.save_for_forward(number)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if ctx.how.kind == "finish":
            return cotangent, None, None
        gradient = _Exchange.apply(cotangent, *ctx.saved_tensors, ctx.how.transposed())
        return gradient / ctx.how.size if ctx.how.kind == "leave" else gradient, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        if ctx.how.kind == "finish":
            return tangent.clone()
        how = ctx.how.transposed().transposed() if ctx.how.kind == "start" else ctx.how
        return _Exchange.apply(tangent, *ctx.saved_tensors, how)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], x: Tensor, number: Tensor, how: _How) -> Any:
        if dims[1] is None:  # another vmap: carry its dimension along
            assert dims[0] is not None
            at = int(how.kind in ("scatter", "swap", "take"))
            return _Exchange.apply(x.movedim(dims[0], at), number, how), int(how.kind in ("gather", "swap", "collect"))
        ranks = x.expand(info.batch_size, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
        return _simulated(ranks, how.kind, how.pairs), 0


def _simulated(x: Tensor, kind: str, pairs: Pairs) -> Tensor:
    """x is [n, ...], all the ranks' tensors, and so is the result."""
    match kind:
        case "sum":
            return x.sum(0, dtype=x.dtype).expand(x.shape).contiguous()
        case "gather":
            return x.expand(len(x), *x.shape).clone()
        case "scatter":
            return x.sum(0, dtype=x.dtype)
        case "swap":
            return x.transpose(0, 1).clone()
    senders, parts = {to: sender for sender, to in pairs}, x.unbind(0)
    return torch.stack([parts[senders[i]] if i in senders else torch.zeros_like(parts[i]) for i in range(len(x))])


def _real(x: Tensor, kind: str, pairs: Pairs, size: int, group: str, rank: int) -> Tensor:
    match kind:
        case "enter" | "leave":
            return x.detach()
        case "take":
            return x[rank].clone(memory_format=torch.contiguous_format)
        case "total" if x.dtype in (torch.bfloat16, torch.float16):  # a gradient, which each hop would round again
            return collectives.wait(collectives.all_reduce(x.contiguous().float(), group)).to(x.dtype)
        case "sum" | "total":
            return collectives.wait(collectives.all_reduce(x, group))
        case "gather" | "collect":
            return collectives.wait(collectives.all_gather(x[None], size, group))
        case "scatter":
            return collectives.wait(collectives.reduce_scatter(x, size, group))[0].detach()
        case "swap":
            return collectives.wait(collectives.all_to_all(x, [1] * size, [1] * size, group))
        case "finish":
            return collectives.wait(x).detach()
    sent = [int((rank, other) in pairs) for other in range(size)]
    received = [int((other, rank) in pairs) for other in range(size)]
    if kind == "start":
        return collectives.all_to_all(x, [n * len(x) for n in received], [n * len(x) for n in sent], group)
    opaque = len(pairs) < size and under_torch_compile(x)
    return (torch.ops.funczoo.send_and_receive if opaque else collectives.send_and_receive)(x, received, sent, group)
