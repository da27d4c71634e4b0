"""The rewrites of `fusions.py` for a gated MLP with LoRA, where each product is a large one plus thin ones."""

from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from layers._core import ADAPTED_GRADIENT, ADAPTED_PRODUCT, RANK_MULTIPLE, WIDTH_MULTIPLE, takes_adapted_products
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import append, aten, source
from parallel._jit.ir.sums import identity, is_thin, products_in_sum
from parallel._jit.passes.fusions import gate_of, gradients_of_gate, replace_gate, replace_gate_gradient


class _Layer(NamedTuple):
    """x @ matrix, plus the products of its adapters."""

    x: Node
    matrix: Node
    adapters: list[Node]


def fuse_adapted_gates(graph: fx.Graph) -> None:
    products = graph.find_nodes(op="call_function", target=aten.mm.default)
    if not any(is_thin(x) and takes_adapted_products(x.meta["val"]) for x in products):
        return
    for target, rewrite in (aten.silu_backward.default, _fuse_gradient), (aten.silu.default, _fuse_gate):
        while any(rewrite(graph, node) for node in reversed(graph.find_nodes(op="call_function", target=target))):
            graphs.put_in_order(graph)


def _fuse_gate(graph: fx.Graph, silu: Node) -> bool:
    found = gate_of(silu)
    if not (found and found.gate is not found.up and (gate := _layer(found.gate)) and (up := _layer(found.up))):
        return False
    adapters, matrices = [*gate.adapters, *up.adapters], [gate.matrix, up.matrix]
    if not adapters or identity(gate.x) != identity(up.x) or not all(x.meta["val"].T.is_contiguous() for x in matrices):
        return False
    if not graphs.depending_on(graph, [found.gate, found.up]).isdisjoint([*matrices, *adapters]):
        return False
    inner, start = _joined(graph, [source(x) for x in adapters], 1), 0
    weights, b = [append(graph, aten.t.default, x) for x in matrices], []
    for layer in gate, up:  # each has zeros for the other's columns of `inner`
        parts = [append(graph, aten.t.default, x.args[1]) for x in layer.adapters]
        b.append(_padded(graph, parts, start, weights[0].meta["val"].shape[0], inner))
        start += sum(x.meta["val"].shape[1] for x in parts)
    replace_gate(graph, found, ADAPTED_PRODUCT, gate.x, weights, inner, b)
    return True


def _fuse_gradient(graph: fx.Graph, dgate: Node) -> bool:
    for found in gradients_of_gate(graph, dgate):
        if (down := _layer(found.dhidden)) and down.adapters and down.matrix.meta["val"].is_contiguous():
            dinner, a = (_joined(graph, [x.args[n] for x in down.adapters], 1 - n) for n in range(2))
            replace_gate_gradient(graph, found, ADAPTED_GRADIENT, down.x, down.matrix, dinner, a)
            return True
    return False


def _layer(node: Node) -> _Layer | None:
    """If the kernels can make `node`."""
    terms = [node] if node.target is aten.mm.default else products_in_sum(node)
    if not terms:
        return None
    *adapters, large = sorted(terms, key=_depth)
    result = large.meta["val"]
    fits = takes_adapted_products(result) and _depth(large) % 16 == result.shape[1] % WIDTH_MULTIPLE == 0
    if not (fits and result.numel() and all(map(_depth, terms)) and all(map(is_thin, adapters))):
        return None
    return _Layer(*large.args, adapters)  # type: ignore[call-arg,arg-type]


def _depth(product: Node) -> int:
    return source(product).meta["val"].shape[1]


def _joined(graph: fx.Graph, parts: list[Any], dim: int) -> Node:
    """Side by side, and then zeros up to a rank that the kernels take."""
    whole = append(graph, aten.cat.default, parts, dim) if parts[1:] else parts[0]
    missing = -whole.meta["val"].shape[dim] % RANK_MULTIPLE
    return append(graph, aten.constant_pad_nd.default, whole, [0, 0] * (1 - dim) + [0, missing]) if missing else whole


def _padded(graph: fx.Graph, parts: list[Node], start: int, rows: int, like: Node) -> Node:
    """A matrix as wide as `like`, with the parts side by side from column `start` on, and zeros elsewhere."""
    (_, width), _, dtype, device = graphs.layout(like)
    if not parts:
        return append(graph, aten.zeros.default, [rows, width], dtype=dtype, device=device)
    whole = append(graph, aten.cat.default, parts, 1) if parts[1:] else parts[0]
    return append(graph, aten.constant_pad_nd.default, whole, [start, width - start - whole.meta["val"].shape[1]])
