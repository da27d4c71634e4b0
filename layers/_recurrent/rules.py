"""The rules of the recurrences' and the convolution's kernels for grad, jvp and vmap. Arguments are the operators'.

Kernels serve the value and the gradient, which keeps nothing but the inputs. Every other derivative is that of the same
function on torch's operators, and costs their time and memory.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core.flat import Flat, Tensors, autocast_as, pullback, pushforward
from layers._core.fold import fold_into_batch
from layers._core.tiled import zeros_for_none
from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import inside_jvp_rule
from layers._recurrent import delta_chunks, ssd_chunks
from layers._recurrent.ops import with_absent
from layers._recurrent.recurrence import Recurrence, zero_where
from layers._recurrent.sizes import CHUNK


@in_graph
def recur(erases: bool, reads: bool, starts: Tensor, *inputs: Tensor) -> Tensors:
    return _Kernels.apply(_Recur(erases, reads), False, starts, *inputs)


@in_graph
def convolve(silu: bool, depth: Tensor, x: Tensor, taps: Tensor) -> Tensor:
    return _Kernels.apply(_Convolve(silu), False, depth, x, taps)[0]


@dataclass(frozen=True)
class _Recur:
    erases: bool
    reads: bool

    @property
    def counts(self) -> tuple[int, int]:
        """Of the floating inputs, and of the outputs."""
        return 4 + self.erases + self.reads, 1 + self.reads

    def outputs(self, starts: Tensor, inputs: Tensors) -> Tensors:
        return torch.ops.funczoo.recur(starts, inputs, self.erases, self.reads)

    def gradients(self, starts: Tensor, inputs: Tensors, cotangents: Tensors) -> Tensors:
        return torch.ops.funczoo.recur_gradients(starts, inputs, cotangents, self.erases, self.reads)

    def in_torch(self, starts: Tensor, *inputs: Tensor) -> Tensors:
        initial, k, v, log_decay, beta, q = with_absent(inputs, self.erases, self.reads)
        q = k if q is None else q
        if self.erases:
            recurrence = Recurrence(delta_chunks.summarize, CHUNK, True, None)
            y, final = recurrence.over(starts, [q, k, v, beta, log_decay], initial.mT)
        else:
            y, final = Recurrence(ssd_chunks.summarize, CHUNK, False, None).over(starts, [q, k, v, log_decay], initial)
        return (final.mT if self.erases else final, y)[: 1 + self.reads]


@dataclass(frozen=True)
class _Convolve:
    silu: bool
    counts = 2, 1

    def outputs(self, depth: Tensor, inputs: Tensors) -> Tensors:
        return [torch.ops.funczoo.convolve(depth, *inputs, self.silu)]

    def gradients(self, depth: Tensor, inputs: Tensors, cotangents: Tensors) -> Tensors:
        return torch.ops.funczoo.convolve_gradients(depth, *inputs, *cotangents, self.silu)

    def in_torch(self, depth: Tensor, x: Tensor, taps: Tensor) -> Tensors:
        *weights, y = taps.split(1, 1)
        for n, weight in enumerate(weights):
            y = y + weight * zero_where(depth < n, F.pad(x, (0, 0, n, 0))[:, : x.shape[1]])
        return ((F.silu(y) if self.silu else y).to(x.dtype),)


def _plain(form: _Recur | _Convolve, gradients: bool) -> Flat:
    """What `_Kernels` computes from its tensors."""
    flat, (inputs, outputs) = Flat(form, form.in_torch), form.counts
    return pullback(flat, _floating(1 + inputs), (True,) * outputs) if gradients else flat


def _floating(tensors: int) -> tuple[bool, ...]:
    return False, *[True] * (tensors - 1)


class _Kernels(torch.autograd.Function):
    """The outputs. Or, with `gradients`, those of the inputs, after which comes a cotangent for each output."""

    vmap = staticmethod(fold_into_batch(lambda *args: _Kernels.apply(*args)))

    @staticmethod
    def forward(form: _Recur | _Convolve, gradients: bool, documents: Tensor, *tensors: Tensor) -> Tensors:
        inputs, cotangents = tensors[: form.counts[0]], tensors[form.counts[0] :]
        return tuple(form.gradients(documents, inputs, cotangents) if gradients else form.outputs(documents, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.form, ctx.gradients = inputs[:2]
        ctx.save_for_backward(*inputs[2:])
        ctx.save_for_forward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        saved = ctx.saved_tensors
        if not ctx.gradients:
            return *[None] * 3, *_Kernels.apply(ctx.form, True, *saved, *cotangents)
        pull = pullback(_plain(ctx.form, True), _floating(len(saved)), (True,) * len(cotangents))
        with autocast_as(()):
            return *[None] * 3, *pull.fn(*saved, *cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as saved, autocast_as(()):
            push = pushforward(_plain(ctx.form, ctx.gradients), _floating(len(saved)))
            return tuple(push.fn(*saved, *zeros_for_none(tangents[3:], saved[1:])))
