"""The opaque operators behind which the kernels sit. The convolution's shapes are in triton_kernels/conv.py.

A recurrence's inputs are the initial state [B, H, V, K], k [B, T, G, K], v [B, T, H, V] and log_decay [B, T, H]; then,
if it `erases`, beta [B, T, H]; then, if it `reads`, q [B, T, G, K]. Its outputs are the final state and, if it
reads, y [B, T, H, V]. starts is [B, T].
"""

from typing import Any

import torch
from torch import Tensor

from layers._core.flat import Tensors
from layers._core.kernels import register_kernel
from layers._recurrent.sizes import CHUNK, CONV_SPAN, GATES


def with_absent(inputs: Tensors, erases: bool, reads: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Any, Any]:
    """All six inputs, with None for those left out."""
    initial, k, v, log_decay = inputs[:4]
    return initial, k, v, log_decay, inputs[4] if erases else None, inputs[-1] if reads else None


def _forward(starts: Tensor, inputs: Tensors, erases: bool, reads: bool) -> list[Tensor]:
    from layers._recurrent.triton_kernels import forward

    return [y for y in forward(starts, *with_absent(inputs, erases, reads)) if y is not None]


def _backward(starts: Tensor, inputs: Tensors, cotangents: Tensors, erases: bool, reads: bool) -> list[Tensor]:
    from layers._recurrent.triton_kernels import backward

    gradients = backward(starts, *with_absent(inputs, erases, reads), cotangents[0], cotangents[1] if reads else None)
    return [x for x in gradients if x is not None]


def _forward_shapes(starts: Tensor, inputs: Tensors, erases: bool, reads: bool) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (inputs[0], inputs[2])[: 1 + reads]]


def _parts(inputs: Tensors) -> tuple[int, int, int]:
    """The bytes of the gates, of a state for each chunk, and of a square for each chunk."""
    (rows, heads, values, keys), v = inputs[0].shape, inputs[2]
    slots = rows * heads * -(-v.shape[1] // CHUNK)
    return slots * GATES * CHUNK * 4, slots * values * keys * v.itemsize, slots * CHUNK * CHUNK * v.itemsize


def _forward_scratch(gpu: bool, starts: Tensor, inputs: Tensors, erases: bool, reads: bool) -> int:
    gates, states, squares = _parts(inputs)
    return gates + states + erases * (squares + inputs[2].nbytes)


def _backward_scratch(
    gpu: bool, starts: Tensor, inputs: Tensors, cotangents: Tensors, erases: bool, reads: bool
) -> int:
    """At the peak, the gradient of q has not been allocated."""
    (gates, states, squares), k, v = _parts(inputs), inputs[1], inputs[2]
    pairs = (reads + erases) * squares * k.shape[2] // v.shape[2]
    return 2 * gates + 2 * states + pairs + erases * (v.nbytes + max(v.nbytes - k.nbytes, 0)) - reads * k.nbytes


torch.library.define("funczoo::recur", "(Tensor starts, Tensor[] inputs, bool erases, bool reads) -> Tensor[]")
torch.library.impl("funczoo::recur", "default", _forward)
torch.library.register_fake("funczoo::recur", _forward_shapes)
torch.library.define(
    "funczoo::recur_gradients",
    "(Tensor starts, Tensor[] inputs, Tensor[] cotangents, bool erases, bool reads) -> Tensor[]",
)
torch.library.impl("funczoo::recur_gradients", "default", _backward)
torch.library.register_fake("funczoo::recur_gradients", lambda _, inputs, *__: [x.new_empty(x.shape) for x in inputs])
register_kernel(torch.ops.funczoo.recur.default, _forward_scratch)
register_kernel(torch.ops.funczoo.recur_gradients.default, _backward_scratch)


def _convolve(depth: Tensor, x: Tensor, taps: Tensor, silu: bool) -> Tensor:
    from layers._recurrent.triton_kernels import conv

    return conv.forward(depth, x, taps, silu)


def _convolve_gradients(depth: Tensor, x: Tensor, taps: Tensor, dy: Tensor, silu: bool) -> tuple[Tensor, Tensor]:
    from layers._recurrent.triton_kernels import conv

    return conv.backward(depth, x, taps, dy, silu)


torch.library.define("funczoo::convolve", "(Tensor depth, Tensor x, Tensor taps, bool silu) -> Tensor")
torch.library.impl("funczoo::convolve", "default", _convolve)
torch.library.register_fake("funczoo::convolve", lambda _, x, *__: x.new_empty(x.shape))
torch.library.define(
    "funczoo::convolve_gradients", "(Tensor depth, Tensor x, Tensor taps, Tensor dy, bool silu) -> (Tensor, Tensor)"
)
torch.library.impl("funczoo::convolve_gradients", "default", _convolve_gradients)
torch.library.register_fake(
    "funczoo::convolve_gradients", lambda _, x, taps, *__: (x.new_empty(x.shape), taps.new_empty(taps.shape))
)
register_kernel(torch.ops.funczoo.convolve.default)
register_kernel(
    torch.ops.funczoo.convolve_gradients.default, lambda _, __, x, taps, *___: taps.nbytes * -(-x.shape[1] // CONV_SPAN)
)
