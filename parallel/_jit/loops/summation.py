"""A sum over parts, as in gradient accumulation: a loop whose body is traced once, and adds to its totals in place.

Unlike the body of a `scan`, this one is treated as a whole function. It may hold blocks and collectives, goes through
every pass, and has no derivative. The totals keep the dtypes of their terms.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from layers._core import (
    COMPILER,
    FlatCall,
    ForeignTensor,
    Tensors,
    TensorSpec,
    cut,
    select,
    tree_flatten,
    tree_map,
    tree_unflatten,
)
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION, Opaque, traced
from parallel._jit.ir.graphs import Copier, aten
from parallel._torch.dtensor import Placed, from_local, to_local

T = TypeVar("T")
Run = Callable[..., Tensors]

# Two parts need no totals: the first one's weight gradients can wait in 16 bits, at half the memory.
_FEWEST_LOOPED = 3


def summed(f: Callable[[Tensors], T], xs: Tensors, name: str) -> T:
    """The sum of f(each tensor's row i) over i, for tensors [parts, ...]. f returns a pytree of tensors.

    `name` is what a warning calls f.
    """
    if COMPILER.get() is None or len(xs[0]) < _FEWEST_LOOPED:
        return _in_python(f, xs)
    call = FlatCall(_on_rows, ([x[0] for x in xs], f), {})
    if not (obstacle := call.iterator()):
        try:
            record, obstacle = _traced_once(call, xs)
        except ForeignTensor:
            obstacle = "reads a tensor that is neither an argument nor found in its closure"
        if not obstacle:
            return call.finish(record(), len(xs[0]))  # type: ignore[no-any-return]
        call.rewind()
    total = _in_python(f, xs)  # first, as it may raise an error that says more
    warnings.warn(
        f"{name} {obstacle}, so it is traced for each of the {len(xs[0])} parts, which takes more time and memory. "
        "Pass what it reads in the batch, and return what it collects as a metric.",
        stacklevel=2,
    )
    return total


def _on_rows(rows: Tensors, f: Callable[[Tensors], T]) -> T:
    return f(rows)


def _in_python(f: Callable[[Tensors], T], xs: Tensors) -> T:
    total = f([x[0] for x in xs])
    for i in range(1, len(xs[0])):
        terms = tree_flatten(tree_map(lambda _, x: x, total, f([x[i] for x in xs])))[0]  # in the total's order
        leaves, structure = tree_flatten(total)
        del total
        for at in range(len(leaves)):  # each old total and term is freed before the next sum is made
            leaves[at], terms[at] = leaves[at] + terms[at], None
        total = tree_unflatten(leaves, structure)
    return total


def _traced_once(call: FlatCall, xs: Tensors) -> tuple[Callable[[], Tensors], str | None]:
    """A function that records the loop in the enclosing graph, and why one run cannot stand for all, if so."""
    local, placed = to_local(call.tensors)
    placed_terms: list[Placed | None] = []

    def body(*tensors: Tensor) -> Tensors:
        terms, placed_terms[:] = to_local(call.flat.fn(*from_local(tensors, placed)))
        return terms

    graph = traced(body, list(map(TensorSpec.of, local)))
    graphs.eliminate_dead_code(graph)

    def record() -> Tensors:
        read = [i < len(xs) or bool(node.users) for i, node in enumerate(graphs.placeholders(graph))]
        loop = Summation(graph, select(graphs.placeholders(graph), read), len(xs), len(xs[0]))
        COMPILER.get().cache[loop] = loop  # until the enclosing graph is finished, it holds only a number
        return from_local(loop(select([*xs, *local[len(xs) :]], read)), placed_terms)

    return record, call.unrepeatable([node.meta["val"] for node in graphs.outputs(graph)])


class Summation(Opaque):
    """(*xs, *constants) -> totals. Its `graph` takes (*totals, *rows, *constants), and stores into the totals."""

    def __init__(self, terms: fx.Graph, inputs: list[Node], xs: int, length: int) -> None:
        results, body = graphs.outputs(terms), Copier(lambda _: False)
        layouts = [graphs.layout(node).dense() for node in results]
        totals = list(map(body.add_input, layouts))
        for node in inputs:
            body.placeholder(node)
        for node in graphs.operations(terms):
            body.copy(node)
        self.graph = graph = body.finish(results)
        for total, term in zip(totals, graphs.outputs(graph), strict=True):
            with graph.inserting_before(graph.output_node()):
                new = graph.call_function(aten.add.Tensor, (total, term))
                store = graph.call_function(aten.copy_.default, (total, new))
            new.meta["val"] = store.meta["val"] = total.meta["val"]
        graph.output_node().args = ((),)
        self.xs, self.length, self.alias_groups = xs, length, []
        super().__init__(layouts, graph)

    def run(self, body: Run, *tensors: Tensor) -> Tensors:
        xs, constants = cut(tensors, self.xs)
        totals = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in self.outputs]
        for rows in zip(*(x.unbind() for x in xs), strict=True):
            body(*totals, *rows, *constants)
        return totals

    def link(self, body: Run) -> Run:
        return functools.partial(self.run, body)


def summation_of(node: Node) -> Summation | None:
    called: Any = node.meta.get("region")
    return called if node.target is REGION and isinstance(called, Summation) else None


def summations(graph: fx.Graph) -> list[Summation]:
    return [loop for node in graph.find_nodes(op="call_function", target=REGION) if (loop := summation_of(node))]


def calls_of_regions(graph: fx.Graph) -> list[Node]:
    """The calls beside which a pass may overlap other work. A summation is far too long for that."""
    return [node for node in graph.nodes if node.target is REGION and not summation_of(node)]
