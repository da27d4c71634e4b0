"""Rewrite the large bfloat16 products of a piece, so that a Hopper GPU passes over its activations less often.

It works on graphs that are already differentiated, so it serves any module and needs no rules of its own. Each
rewrite changes the graph and gives None, or says why it does not apply.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from layers._core import (
    ADAPTED_GRADIENT,
    ADAPTED_PRODUCT,
    BLOCK,
    FEWEST_ADAPTED_ROWS,
    FEWEST_ROWS,
    GRADIENT,
    PRODUCT,
    WIDTH_MULTIPLE,
    runs_gluon,
    takes_fused_products,
)
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import append, aten, source

_VIEWS = aten.view.default, aten._unsafe_view.default
_ADAPTERS = f"(adapters need {FEWEST_ADAPTED_ROWS:,} rows of bfloat16 on a Hopper GPU, and a rank of 256 at most)"
_NOT_GATED = f"it is not in the form silu(x @ a.T) * (x @ b.T), with no bias or other use in between {_ADAPTERS}"
_NOT_ITS_GRADIENT = f"it is not the gradient of (silu(gate) * up) @ down, with no dropout or other use {_ADAPTERS}"
_FUSED = {PRODUCT: "silu", ADAPTED_PRODUCT: "silu", GRADIENT: "silu_backward", ADAPTED_GRADIENT: "silu_backward"}


class Gate(NamedTuple):
    """hidden = silu(gate) * up"""

    silu: Node
    hidden: Node
    gate: Node
    up: Node


class GateGradient(NamedTuple):
    """dgate = silu_backward(dhidden * up, gate), dup = dhidden * silu(gate), and hidden if that is recomputed."""

    dhidden: Node
    gate: Node
    up: Node
    dgate: Node
    dup: Node
    hidden: Node | None


def fuse_products(graph: fx.Graph) -> None:
    if all(map(_why_not_fit, graph.find_nodes(op="call_function", target=aten.mm.default))):
        return
    for target, rewrite in _REWRITES.items():
        while not all(rewrite(graph, node) for node in reversed(graph.find_nodes(op="call_function", target=target))):
            graphs.put_in_order(graph)


def explain_fusions(graph: fx.Graph) -> Iterator[str]:
    """For each SiLU and each gradient of one, that it is fused, or why not. `graph` is spoilt."""
    fuse_products(graph)
    for node in graphs.operations(graph):
        if node.target in _FUSED:
            yield f"{_FUSED[node.target]}: fused with its matrix products"
        elif node.target in (aten.silu.default, aten.silu_backward.default):
            yield f"{node.target.__name__.partition('.')[0]}: not fused, as {_REWRITES[node.target](graph, node)}"


def _why_not_fit(product: Node, multiple: int = 1) -> str | None:
    value, inner = product.meta["val"], _width(source(product))
    if not (takes_fused_products(value) and runs_gluon(value)):
        return (
            f"that takes {FEWEST_ROWS:,} rows or more of bfloat16 on a Hopper GPU, and this is {len(value):,} of "
            f"{str(value.dtype).removeprefix('torch.')} on {value.device}"
        )
    if inner % 16 or _width(product) % multiple or not _width(product):
        return f"its widths must be multiples of 16 and of {multiple}, and are {inner} and {_width(product)}"
    return None


def _is_product(node: Node) -> bool:
    return node.target is aten.mm.default


def _width(node: Node) -> int:
    return node.meta["val"].shape[-1]


def _regroups_rows(node: Node) -> bool:
    return node.target in _VIEWS and node.meta["val"].shape[-1:] == source(node).meta["val"].shape[-1:]


def _rows(node: Node) -> Node:
    """The same rows, before any regrouping of the leading dimensions."""
    return _rows(source(node)) if _regroups_rows(node) else node


def _takes_strides(node: Node) -> bool:
    """Whether its views would still work with gaps between its rows."""
    return all(
        _keeps_its_shape(view)  # as the operand of a batched product does
        if view.target is aten.permute.default
        else (_regroups_rows(view) or view.target is aten.t.default) and _takes_strides(view)
        for view in filter(graphs.is_alias, node.users)
    )


def _keeps_its_shape(node: Node) -> bool:
    """Whether none of its views changes anything."""
    return all(
        view.target in (aten.view.default, aten.expand.default)
        and view.meta["val"].shape == node.meta["val"].shape
        and _keeps_its_shape(view)
        for view in filter(graphs.is_alias, node.users)
    )


def _factor(node: Node, known: Node) -> Node | None:
    """The other factor, if node multiplies `known` by a tensor of its own shape and dtype."""
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    if any(graphs.layout(x) != graphs.layout(node).dense() for x in node.all_input_nodes):
        return None
    others = [x for x in node.all_input_nodes if _rows(x) is not _rows(known)]
    return others[0] if len(others) == 1 else None


def _multiple(of: Node, by: Node) -> Node | None:
    return next((user for user in of.users if (x := _factor(user, of)) and _rows(x) is _rows(by)), None)


def gate_of(silu: Node) -> Gate | None:
    hidden = next(iter(silu.users))
    factor = _factor(hidden, silu) if len(silu.users) == 1 else None
    return Gate(silu, hidden, _rows(source(silu)), _rows(factor)) if factor else None


def replace_gate(graph: fx.Graph, found: Gate, op: Any, *operands: Any) -> None:
    silu, hidden, gate, up = found
    keep = {*graphs.readers(gate), *graphs.readers(up)} != {silu, hidden}
    results = append(graph, op, *operands, keep)
    for i, node in enumerate((hidden, gate, up) if keep else (hidden,)):
        _replace(graph, node, _item(graph, results, i))


def _gated_product(graph: fx.Graph, silu: Node) -> str | None:
    """silu(x @ a.T) * (x @ b.T)"""
    gate = _rows(source(silu))
    if _is_product(gate) and (reason := _why_not_fit(gate, WIDTH_MULTIPLE)):
        return reason
    if not (_is_product(gate) and (found := gate_of(silu))):
        return _NOT_GATED
    up = found.up
    if not _is_product(up) or up is gate or _rows(source(up)) is not _rows(source(gate)):
        return _NOT_GATED
    matrices: list[Any] = [gate.args[1], up.args[1]]
    if not graphs.depending_on(graph, [gate, up]).isdisjoint(matrices):
        return "one product's weight depends on the other product"
    blocks = [
        append(graph, aten.unflatten.int, append(graph, aten.t.default, matrix), 0, [-1, BLOCK]) for matrix in matrices
    ]
    weights = append(graph, aten.flatten.using_ints, append(graph, aten.stack.default, blocks, 1), 0, 2)
    replace_gate(graph, found, PRODUCT, source(gate), weights)
    return None


def gradients_of_gate(graph: fx.Graph, dgate: Node) -> Iterator[GateGradient]:
    """Each way to read a `silu_backward` as one that the kernel can take, if it makes dhidden itself."""
    scaled, gate = dgate.all_input_nodes[0], dgate.all_input_nodes[-1]
    for d, silu in itertools.product(scaled.all_input_nodes, graphs.readers(_rows(gate))):
        up, product = _factor(scaled, d), _rows(d)
        if not (up and silu.target is aten.silu.default and _rows(source(silu)) is _rows(gate)):
            continue
        dup = _multiple(silu, d)
        if not (dup and set(graphs.readers(product)) == {scaled, dup}):
            continue
        if len(scaled.users) > 1 or not (_takes_strides(dgate) and _takes_strides(dup)):
            continue
        if not gate.meta["val"].is_contiguous() or not graphs.depending_on(graph, [product]).isdisjoint([gate, up]):
            continue
        hidden = _multiple(silu, up)
        if hidden and product in graphs.depending_on(graph, [hidden]):  # the forward pass is in this graph too
            hidden = None
        yield GateGradient(product, gate, up, dgate, dup, hidden)


def replace_gate_gradient(graph: fx.Graph, found: GateGradient, op: Any, *operands: Any) -> None:
    flat = [append(graph, aten.view.default, x, [-1, _width(x)]) for x in (found.gate, found.up)]
    results = append(graph, op, *operands, *flat, found.hidden is not None)
    for node, half in zip((found.dgate, found.dup), _halves(_item(graph, results, 0)), strict=True):
        _replace(graph, node, append(graph, aten.slice.Tensor, *half))
    if found.hidden:
        _replace(graph, found.hidden, _item(graph, results, 1))


def _gated_gradient(graph: fx.Graph, dgate: Node) -> str | None:
    """The gate's gradient, where dhidden = dy @ down."""
    found = next((each for each in gradients_of_gate(graph, dgate) if _is_product(each.dhidden)), None)
    if not found:
        return _NOT_ITS_GRADIENT
    if reason := _why_not_fit(found.dhidden, WIDTH_MULTIPLE):
        return reason
    replace_gate_gradient(graph, found, GRADIENT, *found.dhidden.args)
    return None


def _joined_sum(graph: fx.Graph, total: Node) -> str | None:
    """a @ v + b @ w is [a b] @ [v; w], where a and b lie side by side already, as `_gated_gradient` leaves them."""
    terms = [_rows(x) for x in total.all_input_nodes]
    if len(terms) != 2 or total.kwargs or not all(_is_product(x) and [*graphs.readers(x)] == [total] for x in terms):
        return "it is no sum of two products"
    if reason := _why_not_fit(terms[0]) or _why_not_fit(terms[1]):
        return reason
    parts = [_rows(source(term)) for term in terms]
    whole = source(parts[0]) if all(part.target is aten.slice.Tensor for part in parts) else None
    if whole is None or whole.meta["val"].dim() != 2 or {part.args for part in parts} != set(_halves(whole)):
        return "their first operands are not the halves of one matrix"
    if any(x.meta["val"].shape != total.meta["val"].shape for x in total.all_input_nodes):
        return "the sum broadcasts"
    matrices = [term.args[1] for term in terms][:: 1 if parts[0].args == _halves(whole)[0] else -1]
    _replace(graph, total, append(graph, aten.mm.default, whole, append(graph, aten.cat.default, matrices)))
    return None


_REWRITES: dict[Any, Any] = {
    aten.silu_backward.default: _gated_gradient,
    aten.silu.default: _gated_product,
    aten.add.Tensor: _joined_sum,
}


def _item(graph: fx.Graph, results: Node, i: int) -> Node:
    return append(graph, operator.getitem, results, i)


def _replace(graph: fx.Graph, old: Node, new: Node) -> None:
    old.replace_all_uses_with(append(graph, aten.view.default, new, list(old.meta["val"].shape)))


def _halves(matrix: Node) -> list[tuple[Node, int, int, int]]:
    """The arguments of `slice` for its left and right half."""
    return [(matrix, 1, 0, _width(matrix) // 2), (matrix, 1, _width(matrix) // 2, _width(matrix))]
