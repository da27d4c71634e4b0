"""Let thin matrix products, such as LoRA's, share their passes over a large matrix. Reading it is their whole cost."""

import operator
from collections import defaultdict

import torch
from torch import fx
from torch.fx import Node

from layers._core import HIGHEST_PAIRED_RANK, PAIRED, takes_adapted_products
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten, call
from parallel._jit.ir.sums import Identity, identity

_HIGHEST_RANK = 64  # up to which a product is bound by reading its large operand
_FEWEST = 1 << 20  # values in that operand
_FEWEST_COLUMNS = 2048  # of dy, below which adding up the shares takes as long as reading it again


def join_thin_products(graph: fx.Graph) -> None:
    """x @ a and x @ b are the parts of x @ [a b], and likewise with x on the right, as in the gradients of a and b."""
    for side in range(2):
        while group := next((x for x in _by_operand(graph, side).values() if _can_meet(graph, x)), None):
            with graph.inserting_before(group[-1]):
                thin = [_operand(product, 1 - side) for product in group]
                # Stacked by rows, the weights keep their layout. Their gradients' operands lie side by side.
                parts = [call(graph, aten.t.default, x) for x in thin]
                joined = call(graph, aten.t.default, call(graph, aten.cat.default, parts, side))
                operands = [_operand(group[-1], side), joined]
                whole, end = call(graph, aten.mm.default, *(operands[::-1] if side else operands)), 0
                for product in group:
                    start, end = end, end + product.meta["val"].shape[1 - side]
                    part = call(graph, aten.slice.Tensor, whole, 1 - side, start, end)
                    copy = call(graph, aten.clone.default, part, memory_format=torch.contiguous_format)
                    product.replace_all_uses_with(copy)
            graphs.put_in_order(graph)


def pair_thin_products(graph: fx.Graph) -> None:
    """dy @ b and dy.T @ inner, which an adapter's backward pass needs, are one kernel."""
    while pair := next((x for x in _pairs(graph) if _can_meet(graph, x)), None):
        (dy, b), inner = pair[0].args, _operand(pair[1], 1)
        with graph.inserting_before(max(pair)):
            # Each would be a launch of its own. The kernel casts b, and the loop that adds up the shares scales them.
            inner, scale = _before_scale(graph, inner)
            shares = call(graph, PAIRED, dy, _before_cast(b), inner)  # type: ignore[arg-type]
            dinner, db = (
                call(graph, aten.sum.dim_IntList, call(graph, operator.getitem, shares, i), [0]) for i in range(2)
            )
            db = call(graph, aten.mul.Tensor, db, scale)
            pair[0].replace_all_uses_with(dinner)
            pair[1].replace_all_uses_with(call(graph, aten._to_copy.default, db, dtype=graphs.layout(dinner).dtype))
        graphs.put_in_order(graph)


def _pairs(graph: fx.Graph) -> list[list[Node]]:
    """Each [dy @ b, dy.T @ inner] that the kernel can take."""
    products = graph.find_nodes(op="call_function", target=aten.mm.default)
    thin = [(x, rank) for x in products if 0 < (rank := x.meta["val"].shape[1]) <= HIGHEST_PAIRED_RANK]
    transposed = {(identity(_operand(x, 0), transposed=True), rank): x for x, rank in thin}
    pairs = []
    for product, rank in thin:
        dy, other = _operand(product, 0).meta["val"], transposed.get((identity(_operand(product, 0)), rank))
        if other and dy.stride(1) == 1 < dy.stride(0) and dy.shape[1] >= _FEWEST_COLUMNS and takes_adapted_products(dy):
            pairs.append([product, other])
    return pairs


def _before_cast(matrix: Node) -> Node:
    cast, _, transposed = identity(matrix)
    if cast.target is not aten._to_copy.default or transposed:
        return matrix
    wide = graphs.layout(matrix)._replace(dtype=torch.float32)
    return graphs.source(cast) if graphs.layout(graphs.source(cast)) == wide else matrix


def _before_scale(graph: fx.Graph, matrix: Node) -> tuple[Node, float]:
    """The matrix as another times a number."""
    scaled, shape, transposed = identity(matrix)
    if scaled.target is aten.mul.Tensor and isinstance(scale := scaled.args[1], int | float) and not transposed:
        x = graphs.source(scaled).meta["val"]
        if x.is_contiguous() and x.dtype == matrix.meta["val"].dtype:
            return call(graph, aten.view.default, graphs.source(scaled), list(shape)), scale
    return matrix, 1


def _operand(product: Node, side: int) -> Node:
    return product.args[side]  # type: ignore[return-value]


def _by_operand(graph: fx.Graph, side: int) -> dict[Identity, list[Node]]:
    """The thin products, by their large operand on this side."""
    groups = defaultdict(list)
    for product in graph.find_nodes(op="call_function", target=aten.mm.default):
        x, rank = _operand(product, side).meta["val"], product.meta["val"].shape[1 - side]
        if 0 < rank <= _HIGHEST_RANK < min(x.shape) and x.numel() >= _FEWEST and x.is_contiguous():
            groups[identity(_operand(product, side))].append(product)
    return dict(groups)


def _can_meet(graph: fx.Graph, products: list[Node]) -> bool:
    """Whether they can run as one before any is read, with nothing but casts of their operands made sooner for it.

    Moving other work could hold more memory than was estimated.
    """
    if len(products) < 2:
        return False
    operands = [x for product in products for x in product.all_input_nodes]
    if not graphs.depending_on(graph, products).isdisjoint(operands):
        return False
    nodes, readers = list(graph.nodes), {x for product in products for x in product.users}
    first = next((i for i, node in enumerate(nodes) if node in readers), len(nodes))
    sooner = graphs.needed(nodes[first:], operands, checks=False)
    return all(graphs.is_alias(node) or node.target is aten._to_copy.default for node in sooner)
