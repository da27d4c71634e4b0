"""The rules of the recurrences' kernels for grad, jvp and vmap. Arguments are those of the operators.

Kernels serve the value and the gradient, which keeps nothing but the inputs. Every other derivative is that of the same
recurrence on torch's operators, and costs their time and memory.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from layers._core.flat import Flat, Tensors, autocast_as, pullback, pushforward
from layers._core.fold import fold_into_batch
from layers._core.tiled import zeros_for_none
from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import inside_jvp_rule
from layers._recurrent import delta_chunks, ssd_chunks
from layers._recurrent.ops import with_absent
from layers._recurrent.recurrence import Recurrence
from layers._recurrent.sizes import CHUNK


@in_graph
def recur(erases: bool, reads: bool, starts: Tensor, *inputs: Tensor) -> Tensors:
    return _Kernels.apply(erases, reads, False, starts, *inputs)


def _in_torch(erases: bool, reads: bool, starts: Tensor, *inputs: Tensor) -> Tensors:
    initial, k, v, log_decay, beta, q = with_absent(inputs, erases, reads)
    q = k if q is None else q
    if erases:
        recurrence = Recurrence(delta_chunks.summarize, CHUNK, True, None)
        y, final = recurrence.over(starts, [q, k, v, beta, log_decay], initial.mT)
    else:
        y, final = Recurrence(ssd_chunks.summarize, CHUNK, False, None).over(starts, [q, k, v, log_decay], initial)
    return (final.mT if erases else final, y)[: 1 + reads]


def _plain(erases: bool, reads: bool, gradients: bool) -> Flat:
    """What `_Kernels` computes from its tensors."""
    flat = Flat(("recur", erases, reads), functools.partial(_in_torch, erases, reads))
    return pullback(flat, _floating(5 + erases + reads), (True,) * (1 + reads)) if gradients else flat


def _floating(tensors: int) -> tuple[bool, ...]:
    return False, *[True] * (tensors - 1)


class _Kernels(torch.autograd.Function):
    """The outputs. Or, with `gradients`, those of the inputs, after which comes a cotangent for each output."""

    vmap = staticmethod(fold_into_batch(lambda *args: _Kernels.apply(*args)))

    @staticmethod
    def forward(erases: bool, reads: bool, gradients: bool, starts: Tensor, *tensors: Tensor) -> Tensors:
        if not gradients:
            return tuple(torch.ops.funczoo.recur(starts, tensors, erases, reads))
        count = 4 + erases + reads
        return tuple(torch.ops.funczoo.recur_gradients(starts, tensors[:count], tensors[count:], erases, reads))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.form = inputs[:3]
        ctx.save_for_backward(*inputs[3:])
        ctx.save_for_forward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        (erases, reads, gradients), saved = ctx.form, ctx.saved_tensors
        if not gradients:
            return *[None] * 4, *_Kernels.apply(erases, reads, True, *saved, *cotangents)
        pull = pullback(_plain(*ctx.form), _floating(len(saved)), (True,) * len(cotangents))
        with autocast_as(()):
            return *[None] * 4, *pull.fn(*saved, *cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as saved, autocast_as(()):
            push = pushforward(_plain(*ctx.form), _floating(len(saved)))
            return tuple(push.fn(*saved, *zeros_for_none(tangents[4:], saved[1:])))
