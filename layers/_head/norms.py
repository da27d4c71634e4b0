"""The head for the norms of examples' gradients, with one example's gradient for the weight at a time."""

from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import autocast_as
from layers._core.kernels import register_kernel
from layers._head.ops import add_product_, chunk_gradients_, chunks, head_scratch

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def head_norms(
    hidden: Tensor, weight: Tensor, targets: Tensor, ids: Tensor, softcap: float | None, frozen: bool
) -> Results:
    """For one example's hidden [N, D] and targets [N], and weight [V, D]. It has no derivative.

    It gives the total loss [], its gradient for hidden, and of its gradient for the weight the squared norm [] and the
    rows `ids` [M], as [M, D]. The last two are zeros, and cost nothing, if the weight is `frozen`.
    """
    found = torch.ops.funczoo.head_norms(
        hidden.detach()[None], weight.detach(), targets[None], ids[None], softcap, frozen
    )
    return found[0][0].sum(), found[1][0], found[2][0], found[3][0]


def _empty(hidden: Tensor, weight: Tensor, targets: Tensor, ids: Tensor, *_: Any) -> Results:
    """Each tensor but the weight has a first dimension of examples."""
    shapes = targets.shape, hidden.shape[:1], (*ids.shape, hidden.shape[2])
    losses, squares, rows = (hidden.new_zeros(shape, dtype=at_least_float32(hidden.dtype)) for shape in shapes)
    return losses, hidden.new_empty(hidden.shape), squares, rows


@autocast_as(())
def _run(hidden: Tensor, weight: Tensor, targets: Tensor, ids: Tensor, softcap: float | None, frozen: bool) -> Results:
    losses, dhidden, squares, picked = results = _empty(hidden, weight, targets, ids)
    length, matrix = hidden.shape[1], weight.to(hidden.dtype)
    # A chunk of logits spans several examples, so that short ones still fill the products.
    hidden, dhidden, targets, losses = (x.flatten(0, 1) for x in (hidden, dhidden, targets, losses))
    dweight = losses.new_empty(0 if frozen else weight.shape)
    for _, chunk in chunks(hidden[None], len(weight)):
        ones = torch.ones_like(losses[chunk])
        losses[chunk], a, b = chunk_gradients_(
            hidden[chunk], matrix, targets[chunk], ones, dhidden[chunk], softcap, hidden
        )
        for example in () if frozen else range(chunk.start // length, -(-(chunk.start + len(a)) // length)):
            start, end = example * length - chunk.start, (example + 1) * length - chunk.start
            add_product_(dweight, a[max(start, 0) : end].T, b[max(start, 0) : end], first=start >= 0)
            if end <= len(a):
                # By rows, since a CPU adds up a long norm in one float, and loses digits.
                torch.sum(torch.linalg.vector_norm(dweight, dim=1).square(), 0, out=squares[example])
                torch.index_select(dweight, 0, ids[example], out=picked[example])
        del a
    return results


def _mapped(info: Any, dims: Any, *args: Any) -> Any:
    size, (weight, options) = info.batch_size, (args[1], args[4:])
    own = [args[i].expand(size, *args[i].shape) if dims[i] is None else args[i].movedim(dims[i], 0) for i in (0, 2, 3)]
    if dims[1] is None:
        hidden, targets, ids = (x.flatten(0, 1) for x in own)
        found = torch.ops.funczoo.head_norms(hidden, weight, targets, ids, *options)
        return tuple(y.unflatten(0, (size, -1)) for y in found), (0,) * 4
    each = zip(own[0], weight.movedim(dims[1], 0), *own[1:], strict=True)
    found = zip(*(torch.ops.funczoo.head_norms(*tensors, *options) for tensors in each), strict=True)
    return tuple(map(torch.stack, found)), (0,) * 4


def _scratch(gpu: bool, hidden: Tensor, weight: Tensor, *rest: Any) -> int:
    gradient = 0 if rest[-1] else weight.numel() * at_least_float32(hidden.dtype).itemsize
    return head_scratch(gpu, hidden.flatten(0, 1)[None], weight[None]) + gradient


torch.library.define(
    "funczoo::head_norms",
    "(Tensor hidden, Tensor weight, Tensor targets, Tensor ids, float? softcap, bool frozen)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
torch.library.impl("funczoo::head_norms", "default", _run)
torch.library.register_fake("funczoo::head_norms", _empty)
torch.library.register_vmap("funczoo::head_norms", _mapped)
register_kernel(torch.ops.funczoo.head_norms.default, _scratch)
