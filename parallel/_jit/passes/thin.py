"""On Hopper, a few rows times the weights that read them, as in decoding, become one launch of our own kernel."""

import operator
from collections import defaultdict

from torch import fx
from torch.fx import Node

from layers._core import MOST_MATRICES, THIN_PRODUCTS, takes_thin_products
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten
from parallel._jit.ir.sums import Identity, identity


def join_decoding_products(graph: fx.Graph) -> None:
    sharing: dict[Identity, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs and _weight(node):
            sharing[identity(_rows(node))].append(node)
    for products in sharing.values():
        for first in range(0, len(products), MOST_MATRICES):
            _join(graph, products[first : first + MOST_MATRICES])


def _rows(product: Node) -> Node:
    return product.args[-2]  # type: ignore[return-value]


def _weight(product: Node) -> Node | None:
    """Its matrix [N, K], if that is an input of the graph, and so can be read at any place."""
    weight, shape, transposed = identity(product.args[-1])  # type: ignore[arg-type]
    if not transposed or weight.op != "placeholder":
        return None
    return weight if weight.meta["val"].shape == shape and weight.meta["val"].is_contiguous() else None


def _join(graph: fx.Graph, products: list[Node]) -> None:
    rows, weights = _rows(products[0]), list(filter(None, map(_weight, products)))
    if not takes_thin_products(rows.meta["val"], [x.meta["val"] for x in weights]):
        return
    with graph.inserting_before(products[0]):
        joined = graphs.call(graph, THIN_PRODUCTS, rows, weights)
        results = [graphs.call(graph, operator.getitem, joined, i) for i in range(len(products))]
    for product, result in zip(products, results, strict=True):
        with graph.inserting_before(product):
            biased = product.target is aten.addmm.default
            total = graphs.call(graph, aten.add.Tensor, result, product.args[0]) if biased else result
        product.replace_all_uses_with(total)
        graph.erase_node(product)
