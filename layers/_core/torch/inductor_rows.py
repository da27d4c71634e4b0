"""Two rewrites for gathers of whole rows, as experts have, for which Inductor's loops move or wait far too much."""

import functools

import torch
from torch import fx
from torch._inductor import inductor_prims
from torch.fx import Node

from layers._core.torch.inductor_passes import HALVES, aten

_MOST_TERMS = 16
_NARROWEST, _FEWEST = 256, 1 << 20  # values in a row, and in a tensor
_VIEWS = aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default


def _is_large(node: Node) -> bool:
    value = node.meta.get("val")
    return value is not None and value.dim() > 1 and value.shape[-1] >= _NARROWEST and value.numel() >= _FEWEST


def unroll_sums_of_rows(graph: fx.Graph) -> None:
    """As a reduction, a sum of a few wide rows reads across them in place of along them, at a third of the speed."""
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if node.kwargs or not _is_large(node) or not node.meta["val"].is_contiguous():
            continue
        x, dims, *keepdim = node.args
        assert isinstance(x, Node)
        shape, dtype = x.meta["val"].shape, x.meta["val"].dtype
        if dims not in ([-2], [len(shape) - 2]) or not 1 < shape[-2] <= _MOST_TERMS or not dtype.is_floating_point:
            continue
        with graph.inserting_before(node):
            wide = graph.call_function(aten._to_copy.default, (x,), {"dtype": torch.float}) if dtype in HALVES else x
            rows = [graph.call_function(aten.select.int, (wide, -2, n)) for n in range(shape[-2])]
            total = functools.reduce(lambda *pair: graph.call_function(aten.add.Tensor, pair), rows)
            total = graph.call_function(aten._to_copy.default, (total,), {"dtype": dtype})
            total = graph.call_function(aten.unsqueeze.default, (total, -2)) if any(keepdim) else total
            total = graph.call_function(aten.clone.default, (total,), {"memory_format": torch.contiguous_format})
        node.replace_all_uses_with(total, propagate_meta=True)  # a later sum may read this one
        graph.erase_node(node)


def store_repeated_rows(graph: fx.Graph) -> None:
    """Rows that are repeated and then gathered are stored first. Each copy would read all that they are made from."""
    for node in graph.find_nodes(op="call_function", target=aten.expand.default):
        rows = node.all_input_nodes[0]
        if _is_large(rows) and rows.meta["val"].is_contiguous() and _is_gathered(node):
            with graph.inserting_before(node):
                stored = graph.call_function(inductor_prims.force_stride_order, (rows, rows.meta["val"].stride()))
            node.replace_input_with(rows, stored)


def _is_gathered(node: Node) -> bool:
    return any(
        _is_gathered(user) if user.target in (*_VIEWS, aten.clone.default) else user.target is aten.index.Tensor
        for user in node.users
    )
