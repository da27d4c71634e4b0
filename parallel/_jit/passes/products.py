"""Peephole rewrites of matrix products, before Inductor sees them."""

import torch
from torch import Tensor, fx
from torch.fx import Node

from layers._core import at_least_float32, register_kernel
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten
from parallel._jit.ir.sums import is_thin, products_in_sum

_MOST_ROWS = 8
_SMALLEST_MATRIX = 1 << 16


def zero_ignored_addends(graph: fx.Graph) -> None:
    """Works round Inductor, which multiplies by beta=0 and so keeps a NaN. Eager addmm ignores that operand."""
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        if node.kwargs.get("beta") == 0:
            with graph.inserting_before(node):
                _, _, dtype, device = graphs.layout(node)
                node.update_arg(0, graphs.call(graph, aten.zeros.default, [], dtype=dtype, device=device))


def decompose_thin_products(graph: fx.Graph) -> None:
    """Write a few rows times a large matrix, as in decoding, as multiplications and sums, which Inductor compiles.

    Such a product is bound by reading the matrix. On a CPU, BLAS reads it on one core, or packs a copy of it first.
    """
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs and _has_few_rows(*node.args[-2:]):  # type: ignore[arg-type]
            with graph.inserting_before(node):
                node.replace_all_uses_with(_as_sums(graph, *node.args[::-1]))  # type: ignore[arg-type]
            graph.erase_node(node)


def _has_few_rows(rows: Node, matrix: Node) -> bool:
    x, w = rows.meta["val"], matrix.meta["val"]
    fits = 0 < len(x) <= _MOST_ROWS and w.numel() >= _SMALLEST_MATRIX and w.stride(0) == 1
    return fits and w.device.type == "cpu" and w.is_floating_point()


def _as_sums(graph: fx.Graph, matrix: Node, rows: Node, bias: Node | None = None) -> Node:
    """A sum for each row: Inductor fuses them into one pass over the matrix."""

    def call(*args: object, **kwargs: torch.dtype) -> Node:
        return graphs.call(graph, *args, **kwargs)  # type: ignore[arg-type]

    dtype, count = rows.meta["val"].dtype, len(rows.meta["val"])
    x, w = (call(aten._to_copy.default, y, dtype=at_least_float32(dtype)) for y in (rows, call(aten.t.default, matrix)))
    sums = [
        call(aten.sum.dim_IntList, call(aten.mul.Tensor, call(aten.select.int, x, 0, i), w), [1]) for i in range(count)
    ]
    out = call(aten.stack.default, sums)
    return call(aten._to_copy.default, out if bias is None else call(aten.add.Tensor, out, bias), dtype=dtype)


def accumulate_products(graph: fx.Graph) -> None:
    """Let the products of a sum add into one result, where some are as thin as LoRA's.

    A thin product takes as long as storing its result. So those become one, and the others add to it as they go.
    """
    for node in reversed(graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        terms = products_in_sum(node) if node.users else []
        if not (thin := list(filter(is_thin, terms))):
            continue
        with graph.inserting_before(node):
            lefts, rights = ([term.args[n] for term in terms if term not in thin] for n in range(2))
            for n, operands in enumerate((lefts, rights)):
                parts = [term.args[n] for term in thin]
                operands.insert(0, graphs.call(graph, aten.cat.default, parts, 1 - n) if parts[1:] else parts[0])
            total = graphs.call(graph, _SUMMED, lefts, rights)
            node.replace_all_uses_with(graphs.call(graph, aten.view.default, total, list(node.meta["val"].shape)))
        graphs.eliminate_dead_code(graph)


def _summed(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    total = lefts[0] @ rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


# Opaque, or Inductor would take the sum apart again.
_NAME = "funczoo::summed_products"
torch.library.define(_NAME, "(Tensor[] lefts, Tensor[] rights) -> Tensor", tags=(torch.Tag.flexible_layout,))
torch.library.impl(_NAME, "default", _summed)
torch.library.register_fake(_NAME, lambda lefts, rights: lefts[0].new_empty(len(lefts[0]), rights[0].shape[1]))
_SUMMED = torch.ops.funczoo.summed_products.default
register_kernel(_SUMMED)
