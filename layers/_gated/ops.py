"""Two opaque operators on bfloat16 matrices, with hidden = silu(gate) * up.

They have no derivatives: `jit` puts them into graphs that it has already differentiated. A result that is not asked for
has no rows.
"""

import torch
from torch import Tensor

from layers._core.kernels import register_kernel

BLOCK = 64  # `gated_product` takes this many rows of the gate's weight, as many of up's, and so on in turn
WIDTH_MULTIPLE = 4 * BLOCK  # of the hidden width: the columns of one tile of a product
# For exact strides, Inductor would store an operand a second time if another product reads it too.
_ANY_STRIDES = (torch.Tag.flexible_layout,)


def _forward_results(x: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, ...]:
    """x [M, K] and weights [2N, K] -> hidden, and with `keep` also gate and up, each [M, N]."""
    return tuple(x.new_empty(len(x) * wanted, len(weights) // 2) for wanted in (True, keep, keep))


def _backward_results(dy: Tensor, down: Tensor, gate: Tensor, up: Tensor, again: bool) -> tuple[Tensor, ...]:
    """dy [M, K] and down [K, N] -> the cotangents of gate and up side by side [M, 2N], and with `again`, hidden."""
    return dy.new_empty(len(dy), 2 * down.shape[1]), dy.new_empty(len(dy) * again, down.shape[1])


def _forward(x: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, ...]:
    from layers._gated import kernels

    kernels.forward_(x, weights, *(results := _forward_results(x, weights, keep)))
    return results


def _backward(dy: Tensor, down: Tensor, gate: Tensor, up: Tensor, again: bool) -> tuple[Tensor, ...]:
    from layers._gated import kernels

    kernels.backward_(dy, down, gate, up, *(results := _backward_results(dy, down, gate, up, again)))
    return results


torch.library.define(
    "funczoo::gated_product", "(Tensor x, Tensor weights, bool keep) -> (Tensor, Tensor, Tensor)", tags=_ANY_STRIDES
)
torch.library.impl("funczoo::gated_product", "cuda", _forward)
torch.library.register_fake("funczoo::gated_product", _forward_results)
torch.library.define(
    "funczoo::gated_gradient",
    "(Tensor dy, Tensor down, Tensor gate, Tensor up, bool again) -> (Tensor, Tensor)",
    tags=_ANY_STRIDES,
)
torch.library.impl("funczoo::gated_gradient", "cuda", _backward)
torch.library.register_fake("funczoo::gated_gradient", _backward_results)
PRODUCT, GRADIENT = torch.ops.funczoo.gated_product.default, torch.ops.funczoo.gated_gradient.default
register_kernel(PRODUCT)
register_kernel(GRADIENT)
