"""Let thin matrix products, such as LoRA's, share their passes over a large matrix. Reading it is their whole cost."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten, call
from parallel._jit.ir.sums import identity
from parallel._jit.passes.fusions import in_order

_HIGHEST_RANK = 64  # up to which a product is bound by reading its large operand
_FEWEST = 1 << 20  # values in that operand


def join_thin_products(graph: fx.Graph) -> fx.Graph:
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
            graph = in_order(graph)
    return graph


def _operand(product: Node, side: int) -> Node:
    return product.args[side]  # type: ignore[return-value]


def _by_operand(graph: fx.Graph, side: int) -> dict[Hashable, list[Node]]:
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
