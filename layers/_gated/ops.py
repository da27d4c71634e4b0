"""Opaque operators on bfloat16 matrices, with hidden = silu(gate) * up.

They have no derivatives: `jit` puts them into graphs that it has already differentiated. A result that is not asked for
has no rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._core.kernels import register_kernel

BLOCK = 64  # `gated_product` takes this many rows of the gate's weight, as many of up's, and so on in turn
WIDTH_MULTIPLE = 4 * BLOCK  # of the hidden width: the columns of one tile of a product
RANK_MULTIPLE = 16  # of an adapter's R, so that its rows are aligned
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


def _adapted_forward_results(
    x: Tensor, weights: list[Tensor], inner: Tensor, b: list[Tensor], keep: bool
) -> tuple[Tensor, ...]:
    """Gate and up are each x @ weights[i].T + inner @ b[i].T, with weights [N, K], inner [M, R] and b [N, R]."""
    return tuple(x.new_empty(len(x) * wanted, len(weights[0])) for wanted in (True, keep, keep))


def _adapted_backward_results(dy: Tensor, down: Tensor, dinner: Tensor, a: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Hidden's cotangent is dy @ down + dinner @ a, with dinner [M, R] and a [R, N]."""
    return _backward_results(dy, down, *rest)


def _adapted_forward(*args: Any) -> tuple[Tensor, ...]:
    from layers._gated import kernels

    kernels.adapted_forward_(*args[:-1], *(results := _adapted_forward_results(*args)))
    return results


def _adapted_backward(*args: Any) -> tuple[Tensor, ...]:
    from layers._gated import kernels

    kernels.adapted_backward_(*args[:-1], *(results := _adapted_backward_results(*args)))
    return results


def _define(name: str, schema: str, run: Callable[..., Any], results: Callable[..., Any]) -> Any:
    torch.library.define(f"funczoo::{name}", schema, tags=_ANY_STRIDES)
    torch.library.impl(f"funczoo::{name}", "cuda", run)
    torch.library.register_fake(f"funczoo::{name}", results)
    register_kernel(op := getattr(torch.ops.funczoo, name).default)
    return op


PRODUCT = _define(
    "gated_product", "(Tensor x, Tensor weights, bool keep) -> (Tensor, Tensor, Tensor)", _forward, _forward_results
)
GRADIENT = _define(
    "gated_gradient",
    "(Tensor dy, Tensor down, Tensor gate, Tensor up, bool again) -> (Tensor, Tensor)",
    _backward,
    _backward_results,
)
ADAPTED_PRODUCT = _define(
    "adapted_gated_product",
    "(Tensor x, Tensor[] weights, Tensor inner, Tensor[] b, bool keep) -> (Tensor, Tensor, Tensor)",
    _adapted_forward,
    _adapted_forward_results,
)
ADAPTED_GRADIENT = _define(
    "adapted_gated_gradient",
    "(Tensor dy, Tensor down, Tensor dinner, Tensor a, Tensor gate, Tensor up, bool again) -> (Tensor, Tensor)",
    _adapted_backward,
    _adapted_backward_results,
)
