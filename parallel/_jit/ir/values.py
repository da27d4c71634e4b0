"""Value numbering across graphs: two nodes with one number hold the same values, up to rounding."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from layers._core import KERNELS, TensorSpec, expert_ops
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import region_of
from parallel._jit.ir.graphs import aten
from parallel._torch.tracing import namespace

_RESHAPING = aten.view.default, aten._unsafe_view.default, aten.expand.default

# Where it will be differentiated again, torch writes `silu_backward` out as g * σ * (x * (1 - σ) + 1).
_SIGMOID = aten.sigmoid, "x"
_ONE_MINUS = aten.sub, (aten.fill, (aten.empty_like, _SIGMOID), 1), _SIGMOID
_SILU_BACKWARD = aten.mul, (aten.mul, "g", _SIGMOID), (aten.add, (aten.mul, "x", _ONE_MINUS), 1)


def is_kernel(node: Node) -> bool:
    """One of our operators that only computes."""
    return node.target in KERNELS or node.target in (*expert_ops.OPERATORS, torch.ops.funczoo.tiled.default)


class Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._forms: dict[Node, tuple[Hashable, list[Node]] | None] = {}  # a region is walked once for each call

    def of(self, node: Node, known: Mapping[Node, Any]) -> Hashable:
        """The number of a node, given those of the nodes before it. A region's call has one for each result."""
        if region := region_of(node):
            inner = self.within(region.graph, [known[x] for x in node.args[0]])  # type: ignore[index, union-attr]
            return tuple(inner[x] for x in graphs.outputs(region.graph))
        if graphs.is_item(node) and region_of(graphs.source(node)):
            return known[graphs.source(node)][node.args[1]]
        if node not in self._forms:
            self._forms[node] = _form(node)
        if (form := self._forms[node]) is None:
            return object()
        operation, operands = form
        if operation is None:
            return known[operands[0]]
        return self._numbers.setdefault((operation, *(known[x] for x in operands)), len(self._numbers))

    def within(self, graph: fx.Graph, inputs: Sequence[Hashable]) -> dict[Node, Hashable]:
        """The numbers of all nodes, for inputs with these."""
        known = dict(zip(graphs.placeholders(graph), inputs, strict=True))
        for node in graph.nodes:
            if node not in known:
                known[node] = self.of(node, known)
        return known


def _form(node: Node) -> tuple[Hashable, list[Node]] | None:
    """What it does (None: nothing), and to which nodes. There is no form if those do not decide its value."""
    if node.op == "get_attr":
        return repr((TensorSpec.of(node.meta["constant"]), node.meta["constant"].tolist())), []
    if not (graphs.is_item(node) or namespace(node) == "aten" or is_kernel(node)) or graphs.draws(node):
        return None
    if node.target in _RESHAPING and graphs.layout(node) == graphs.layout(graphs.source(node)):
        return None, [graphs.source(node)]
    target, arguments, found = node.target, (node.args, node.kwargs), dict[str, Node]()
    if _matches(node, _SILU_BACKWARD, found):
        target, arguments = aten.silu_backward.default, ((found["g"], found["x"]), {})
    operands: list[Node] = []

    def noted(x: Node) -> str:
        operands.append(x)
        return "%"

    # As text, since 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0.
    text = repr(fx.map_arg(arguments, noted))
    return (target, text, *((x.shape, x.stride(), x.dtype) for x in graphs.values(node))), operands


def _matches(x: Any, pattern: Any, found: dict[str, Node]) -> bool:
    """A pattern is (operator, *patterns), a number, or a name for any node."""
    if isinstance(pattern, str):
        return isinstance(x, Node) and found.setdefault(pattern, x) is x
    if not isinstance(pattern, tuple):
        return bool(x == pattern)
    target, *parts = pattern
    if not isinstance(x, Node) or getattr(x.target, "overloadpacket", None) is not target or "alpha" in x.kwargs:
        return False
    return len(x.args) == len(parts) and all(_matches(*pair, found) for pair in zip(x.args, parts, strict=True))
